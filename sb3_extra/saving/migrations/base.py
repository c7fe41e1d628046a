"""The steps that every algorithm's files share. These run first, so the others find a whole model of format 2."""

from typing import Any

from sb3_extra.saving.migrations.chain import MOVED, PLAIN, Record, SavedModel, record, record_class, step, upgrade
from sb3_extra.saving.secrets import without_secrets

MOVED |= {
    f"sb3_extra.common.{module}": f"sb3_extra.common.{package}.{module}"
    for package, modules in {
        "base": ("algorithm", "learning_rates", "off_policy", "on_policy"),
        "envs": ("masks", "pixels"),
        "exploration": ("bursts", "noise"),
        "nets": ("activations", "actor_critic", "extractors", "grid_policy"),
    }.items()
    for module in modules
}
MOVED |= {
    f"sb3_extra.common.{package}": f"sb3_extra.{package}"
    for package in ("base", "buffers", "checkpoint", "envs", "evaluation", "exploration", "nets", "rl", "saving")
}
MOVED |= {
    "sb3_extra.common.auto_learn.AutoRun": "sb3_extra.common.evaluation.progress.AutoRun",
    # Gymnasium's spaces take the state of gym's, which SB3 stored before 2.0.
    "gym.spaces": "gymnasium.spaces",
    "rl_zoo3.utils.SimpleLinearSchedule": "stable_baselines3.common.utils.LinearSchedule",
}
PLAIN |= {
    "sb3_extra.common.exploration.bursts.Bursts",
    "sb3_extra.common.exploration.counts.Counts",
    "sb3_extra.common.exploration.stuck.Stuck",
    "sb3_extra.common.rl.calibration.Calibration",
    "sb3_extra.common.rl.policy_gradient.AdvantageNormalizer",
    "sb3_extra.common.rl.return_scale.ReturnScale",
    "sb3_extra.common.saving.environment.SavedEnvironment",
    "sb3_extra.sdac.defaults.EarlyFall",
    "sb3_extra.sdac.exploration.Explorer",
}

_ON_POLICY_SCALING = dict.fromkeys(("normalize_observations", "normalize_returns", "normalize_actions"), False)


@step(1, SavedModel)
def _sb3_to_format_2(saved: SavedModel) -> None:
    """A zip of SB3's own DQN counts as format 1."""
    data, tensors = saved.data, saved.tensors
    data.setdefault("policy_kwargs", {}).pop("device", None)
    if "tensors" in tensors:
        tensors["pytorch_variables"] = tensors.pop("tensors")
    if saved.algorithm != "DQN" or "double_q" in data:
        return
    if getattr(data.get("replay_buffer_class"), "__name__", None) == "NStepReplayBuffer":
        data["replay_buffer_class"] = None
        if data["replay_buffer_kwargs"].get("gamma") == data["gamma"]:
            del data["replay_buffer_kwargs"]["gamma"]
    data["_annealing_remaining"] = max(data["_current_progress_remaining"], 0.0)
    # Before SB3 2.4, the optimizer listed the target network's parameters too.
    listed = tensors["policy.optimizer"]["param_groups"][0]["params"]
    if data.get("n_steps") is None and len(listed) > sum(name.startswith("q_net.") for name in tensors["policy"]):
        del listed[len(listed) // 2 :]


@step(1, SavedModel)
def _to_format_2(saved: SavedModel) -> None:
    data = saved.data
    if run_id := data.pop("_run_id", None):
        data["_checkpoint_ids"] = (run_id,)
    if saved.algorithm in ("SDAC", "DQN"):
        ends = saved.tensors["policy"].get("support.ends")
        data["_return_scale"] = _return_scale(
            updates_until_refit=data.pop("_updates_until_refit", 0),
            ends=(0.0, 0.0) if ends is None else tuple(ends.tolist()),
            reward_unit=data.pop("_reward_unit", 1.0),
        )
    if saved.algorithm == "SDAC":
        data |= {"batch_norm": False, "cut_returns": False, "_action_bins": data["n_bins"]}
    if saved.algorithm in ("A3C", "REINFORCE"):
        data |= _ON_POLICY_SCALING
    if saved.algorithm == "A3C":
        data["staleness_tolerance"] = None


def _return_scale(**attributes: Any) -> Any:
    return record("sb3_extra.common.rl.return_scale.ReturnScale", **attributes)


def _format_2_defaults(algorithm: str | None) -> dict[str, Any]:
    """What a model of format 2 had wherever its zip, or the zip of SB3's DQN, left an attribute out."""
    defaults: dict[str, Any] = {"action_masks": None, "_action_bins": 11, "_uses_masks": False}
    defaults |= {"_own_observation_space": None, "_own_action_space": None, "report": None}
    if algorithm is not None:
        defaults["shortcuts"] = True
    if algorithm in ("SDAC", "DQN"):
        defaults |= dict.fromkeys(("sequence_length", "burn_in", "priority_alpha", "priority_beta", "v_min", "v_max"))
        defaults |= dict.fromkeys(("_net_arch", "_last_state", "_buffer_fingerprint", "_calibration", "replay_buffer_class"))
        defaults |= dict.fromkeys(("prioritized_replay", "compile", "_is_informed", "_had_demonstrations"), False)
        defaults |= {"cvar": 1.0, "burst_rate": 0.0, "_annealing_remaining": 1.0, "_calibrated_weights": 0.0}
        defaults["_return_scale"] = _return_scale(updates_until_refit=0, ends=(0.0, 0.0), reward_unit=1.0)
    if algorithm == "SDAC":
        defaults |= {"bfloat16": None, "_n_critics": 2, "_may_search": False, "_search_rate": 0.0, "_explorer": None}
    if algorithm == "DQN":
        defaults |= dict.fromkeys(("double_q", "dueling", "noisy", "munchausen", "normalize_observations"), False)
        defaults |= dict.fromkeys(("cut_returns", "layer_norm"), False)
        defaults |= dict.fromkeys(("untried_bonus", "learning_rate_decay", "advantage_learning", "weight_decay"), 0.0)
        defaults |= dict.fromkeys(("distribution", "n_atoms", "loss", "noisy_std", "munchausen_alpha", "munchausen_tau"))
        defaults |= dict.fromkeys(("exploration_eval_eps", "max_grad_value", "_counts"))
        defaults |= {"n_steps": 1, "exploration_decay": "linear", "min_anneal_steps": 0, "image_shift": 0}
        defaults |= {"_remaining_at_start": 1.0, "_n_calls": 0}
    if algorithm == "REINFORCE":
        path = "sb3_extra.common.rl.policy_gradient.AdvantageNormalizer"
        defaults |= {"_normalize_advantages": record(path, mean=0.0, square=0.0, weight=0.0), "_episode_length": 100.0}
    return defaults


@step(2, SavedModel)
def _fill_in_format_2(saved: SavedModel) -> None:
    saved.data = _format_2_defaults(saved.algorithm) | saved.data | {"_part_states": {}}
    saved.data["checkpoint_ids"] = saved.data.pop("_checkpoint_ids", ())
    upgrade(saved.data.get("_environment"), 2)


@step(2, record_class("sb3_extra.common.saving.environment.SavedEnvironment"))
def _environment(saved: Record) -> None:
    """No statistics in format 2 may also mean that the model came from format 1, which held none."""
    normalization, saved["kwargs"] = saved.pop("normalization"), without_secrets(saved["kwargs"])
    saved["statistics"] = normalization and record(
        "sb3_extra.common.saving.statistics.Statistics", vec_normalize=normalization, after_vec_normalize=[], after_gym=[]
    )


@step(2, "stable_baselines3.common.utils.LinearSchedule")
def _rl_zoo_schedule(attributes: dict[str, Any]) -> None:
    if "initial_value" in attributes:
        attributes.update(start=attributes.pop("initial_value"), end=0.0, end_fraction=1.0)


def policy_file(saved: Any) -> dict[str, Any]:
    """The entries of a policy's file. Formats 1 and 2 are alike and have no number, and a network's file was a tuple."""
    if isinstance(saved, tuple):
        saved = dict(zip(("policy_class", "data", "state_dict", "network"), saved, strict=True))
    return {"format": 2} | saved
