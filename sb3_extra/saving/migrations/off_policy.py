"""The steps of what SDAC and the DQN family share: the loop's parts, its settings and the replay buffers."""

from numbers import Real
from typing import Any

from sb3_extra.saving.migrations.chain import MOVED, Record, SavedModel, SavedPolicy, record, step

MOVED["sb3_extra.buffers.demonstrations"] = "sb3_extra.training.demonstrations"

_LINEAR_DECAY = "sb3_extra.training.schedules.LinearDecay"


@step(2, SavedModel)
def _to_format_3(saved: SavedModel) -> None:
    if saved.algorithm not in ("SDAC", "DQN"):
        return
    data = saved.data
    data["_part_states"] |= {
        "collector": {"memory": data.pop("_last_state")},
        "replay": {"fingerprint": data.pop("_buffer_fingerprint"), "had_demonstrations": data.pop("_had_demonstrations")},
        "learner": {"remaining_at_start": data.pop("_remaining_at_start", 1.0)},
        "return_scale": dict(data.pop("_return_scale")),
    }
    data.pop("_bursts", None)  # A burst that was under way ends.
    _name_the_range(data)
    data["favor_recent"] = False
    if data["prioritized_replay"] and data["priority_beta"] is None and "beta" not in data.get("replay_buffer_kwargs", {}):
        data["priority_beta"] = 0.4

    rate, decay = data.get("learning_rate"), data.pop("learning_rate_decay", 0.0)
    if isinstance(rate, Record):  # SDAC's EarlyFall.
        data["learning_rate"] = record(_LINEAR_DECAY, start=rate["start"], end=rate["end"], most_steps=rate["most_steps"])
    elif decay and isinstance(start := getattr(rate, "val", rate), Real):  # rl-zoo wraps a number in a ConstantSchedule.
        data["learning_rate"] = record(_LINEAR_DECAY, start=start, end=start * (1 - decay), most_steps=None)


@step(2, SavedPolicy)
def _policy_to_format_3(saved: SavedPolicy) -> None:
    if "GridPolicy" in saved.bases:
        _name_the_range(saved.arguments)


def _name_the_range(arguments: dict[str, Any]) -> None:
    if arguments.get("normalize_observations") is True:
        arguments["normalize_observations"] = "range"


@step(2, "sb3_extra.common.buffers.replay.TransitionBuffer")
def _buffer_to_format_3(attributes: dict[str, Any]) -> None:
    if "strays" in attributes:
        attributes["off_policy"] = attributes.pop("strays")


@step(1, "stable_baselines3.common.buffers.ReplayBuffer")
def _buffer_from_before_sb3_1_1(attributes: dict[str, Any]) -> None:
    if "timeouts" not in attributes and "dones" in attributes:
        attributes.update(handle_timeout_termination=False, timeouts=attributes["dones"] * 0)
