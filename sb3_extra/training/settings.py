"""The settings that SDAC and the DQN family share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_extra.buffers.prioritized import PrioritizedReplayBuffer
from sb3_extra.buffers.replay import TransitionBuffer
from sb3_extra.common.checks import check_choice, check_int
from sb3_extra.common.settings import FIXED, Keywords, Settings, Share, integer, number


def _train_freq(name: str, value: Any) -> TrainFreq:
    frequency, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    check_int(name, frequency, 1)
    if not isinstance(unit, TrainFrequencyUnit):
        check_choice(f"{name}[1]", unit, ("step", "episode"))
    return TrainFreq(frequency, TrainFrequencyUnit(unit))


def _buffer_class(name: str, value: Any) -> type[ReplayBuffer] | None:
    """None stands for our own buffer, which also replaces SB3's two plain ones."""
    if value in (None, ReplayBuffer, DictReplayBuffer):
        return None
    if not (isinstance(value, type) and issubclass(value, ReplayBuffer)):
        raise ValueError(f"`{name}` must be a subclass of SB3's ReplayBuffer, not {value!r}.")
    return value


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(Settings):
    buffer_size: Annotated[int, integer(1), FIXED]
    learning_starts: Annotated[int, number(0)]
    batch_size: Annotated[int, integer(1)]
    tau: Share
    train_freq: Annotated[TrainFreq, _train_freq]
    gradient_steps: Annotated[int | None, integer(-1)]
    replay_buffer_class: Annotated[type[ReplayBuffer] | None, _buffer_class, FIXED]
    replay_buffer_kwargs: Keywords
    optimize_memory_usage: Annotated[bool, FIXED]
    n_steps: Annotated[int, integer(1)]
    cut_returns: bool
    favor_recent: bool
    prioritized_replay: Annotated[bool, FIXED]
    priority_alpha: Annotated[float | None, number(0), FIXED]
    priority_beta: Annotated[float | None, number(0, 1)]
    sequence_length: Annotated[int | None, integer(1)]
    burn_in: Annotated[int | None, integer(0)]
    burst_rate: Share
    normalize_observations: Annotated[bool | Literal["standard", "recent", "range", "all"], FIXED]
    cvar: Annotated[float, number(0, 1, above=True)]
    cost_limit: Annotated[float | None, number()]
    compile: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        buffer, arguments = self.replay_buffer_class or TransitionBuffer, self.replay_buffer_kwargs
        takes_n_steps = issubclass(buffer, TransitionBuffer | NStepReplayBuffer)
        if takes_n_steps and self.n_steps == 1:  # SB3's way to set it, which overrides its default.
            object.__setattr__(self, "n_steps", integer(1)("n_steps", arguments.get("n_steps", 1)))
        for name, own in (("n_steps", self.n_steps), ("gamma", self.gamma)):
            if takes_n_steps and (given := arguments.pop(name, own)) != own:
                raise ValueError(f"`{name}` is {own} but `replay_buffer_kwargs` says {given}. Give it once, to the model.")
        if self.n_steps > 1 and not takes_n_steps:
            raise ValueError(f"{buffer.__name__} gives one-step returns, but `n_steps` is {self.n_steps}. Leave it out.")
        if self.cut_returns and self.n_steps > 1 and issubclass(buffer, NStepReplayBuffer):
            raise ValueError(f"{buffer.__name__} can't end a return early. Set `cut_returns` to False.")
        if self.replay_buffer_class and issubclass(buffer, PrioritizedReplayBuffer) != self.prioritized_replay:
            does = "samples uniformly" if self.prioritized_replay else "has priorities"
            raise ValueError(
                f"{buffer.__name__} {does}, but `prioritized_replay` is {self.prioritized_replay}. Leave one of them out."
            )
        if self.favor_recent and (self.prioritized_replay or not issubclass(buffer, TransitionBuffer)):
            other = "`prioritized_replay`" if self.prioritized_replay else buffer.__name__
            raise ValueError(f"{other} draws transitions in its own way. Set `favor_recent` to False.")
        self.refuse_unused(self.prioritized_replay, "`prioritized_replay=True`", "priority_alpha", "priority_beta")
        for name, value in (("alpha", self.priority_alpha), ("beta", self.priority_beta)):
            if value is not None and name in arguments:
                raise ValueError(f"`priority_{name}` is also given as {name!r} in `replay_buffer_kwargs`. Give it once.")


def within_the_buffer(defaults: Mapping[str, Any], given: Mapping[str, Any], has_memory: bool) -> dict[str, Any]:
    """An algorithm's defaults, with those for replay giving way to what the chosen buffer can do."""
    custom = _buffer_class("replay_buffer_class", given.get("replay_buffer_class"))
    fitted = {"prioritized_replay": False, "favor_recent": False, **defaults}
    arguments = given.get("replay_buffer_kwargs", {})
    if has_memory:
        fitted |= {"sequence_length": 32, "burn_in": 16}
    if custom is not None:
        fitted["prioritized_replay"] = issubclass(custom, PrioritizedReplayBuffer)
    if given.get("prioritized_replay", fitted["prioritized_replay"]):
        # Any lower exponent leaves the learned distribution bent towards the large errors.
        fitted |= {"favor_recent": False, "priority_beta": None if "beta" in arguments else 1.0}
    if custom is not None and not issubclass(custom, TransitionBuffer):
        fitted["favor_recent"] = False
        if not issubclass(custom, NStepReplayBuffer):
            return fitted | {"n_steps": 1}
        fitted["cut_returns"] = False
    return fitted | {"n_steps": arguments.get("n_steps", fitted["n_steps"])}
