"""The checks of the arguments that choose a model's replay buffer."""

from typing import Any

from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_extra.common.buffers.prioritized import PrioritizedReplayBuffer
from sb3_extra.common.buffers.replay import TransitionBuffer
from sb3_extra.common.checks import check_flag, check_int, check_number


def can_cut_returns(buffer_class: Any) -> bool:
    """SB3's own n-step buffer always goes the whole length."""
    return not (isinstance(buffer_class, type) and issubclass(buffer_class, NStepReplayBuffer))


def settle_replay_settings(model: Any, default_n_steps: int, default_prioritized: bool) -> None:
    """Where ``n_steps`` or ``prioritized_replay`` is None, it becomes the default, unless the buffer can't follow that."""
    if model.replay_buffer_class in (ReplayBuffer, DictReplayBuffer):
        model.replay_buffer_class = None
    custom = model.replay_buffer_class or TransitionBuffer
    if not (isinstance(custom, type) and issubclass(custom, ReplayBuffer)):
        raise ValueError(f"`replay_buffer_class` must be a subclass of SB3's ReplayBuffer, not {custom!r}.")
    takes_n_steps = issubclass(custom, TransitionBuffer | NStepReplayBuffer)
    for name in ("n_steps", "gamma"):
        given, own = model.replay_buffer_kwargs.pop(name, None) if takes_n_steps else None, getattr(model, name)
        if name == "n_steps" and given is not None and own in (None, 1):
            model.n_steps = given
        elif given not in (None, own):
            raise ValueError(f"`{name}` is {own} but `replay_buffer_kwargs` says {given}. Give it once, to the model.")
    if model.n_steps is None:
        model.n_steps = default_n_steps if takes_n_steps else 1
    check_int("n_steps", model.n_steps, 1)
    if model.n_steps > 1 and not takes_n_steps:
        raise ValueError(f"{custom.__name__} gives one-step returns, but `n_steps` is {model.n_steps}. Leave it out.")
    check_flag("cut_returns", model.cut_returns)
    if model.cut_returns and model.n_steps > 1 and not can_cut_returns(custom):
        raise ValueError(f"{custom.__name__} can't end a return early. Set `cut_returns` to False.")

    has_priorities = issubclass(custom, PrioritizedReplayBuffer)
    if has_priorities and model.prioritized_replay is False:
        raise ValueError(f"{custom.__name__} has priorities, but `prioritized_replay` is False. Leave one of them out.")
    if model.prioritized_replay is None:
        model.prioritized_replay = has_priorities or (default_prioritized and not model.replay_buffer_class)
    check_flag("prioritized_replay", model.prioritized_replay)
    if model.prioritized_replay and model.replay_buffer_class and not has_priorities:
        raise ValueError(f"{custom.__name__} samples uniformly, but `prioritized_replay` is set. Leave one of them out.")
    for name, high in (("alpha", float("inf")), ("beta", 1)):
        if (value := getattr(model, f"priority_{name}")) is None:
            continue
        check_number(f"priority_{name}", value, 0, high)
        if not model.prioritized_replay:
            raise ValueError(f"`priority_{name}` has no effect without `prioritized_replay=True`. Set that too.")
        if name in model.replay_buffer_kwargs:
            raise ValueError(f"`priority_{name}` is also given as {name!r} in `replay_buffer_kwargs`. Give it once.")


def settle_sequence_settings(model: Any, has_memory: bool) -> None:
    for name, default, least in (("sequence_length", 32, 1), ("burn_in", 16, 0)):
        if has_memory:
            setattr(model, name, default if getattr(model, name) is None else getattr(model, name))
            check_int(name, getattr(model, name), least)
        elif getattr(model, name) is not None:
            raise ValueError(
                f'`{name}` has no effect without memory. Choose a policy such as "MlpLstmPolicy", or leave it out.'
            )
    if has_memory and not issubclass(model.replay_buffer_class or TransitionBuffer, TransitionBuffer):
        raise ValueError(
            f"A policy with memory replays sequences, which {model.replay_buffer_class.__name__} can't give. Leave it out."
        )
