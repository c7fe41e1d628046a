"""Build the replay buffer that a model's settings ask for, and bring any other buffer into that form."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.buffers import PrioritizedReplayBuffer, TransitionBuffer
from sb3_extra.buffers.frames import detect_stacking
from sb3_extra.buffers.tools import transfer
from sb3_extra.envs.adapter import Adapter
from sb3_extra.training.demonstrations import LogBuffer
from sb3_extra.training.settings import OffPolicySettings

_STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, TransitionBuffer, PrioritizedReplayBuffer)
_BUFFER_SETTINGS = (
    *("alpha", "initial_beta", "eps", "optimize_memory_usage", "handle_timeout_termination"),
    *("n_sampled_goal", "goal_selection_strategy", "copy_info_dict"),  # Hindsight's.
)


@dataclass(frozen=True)
class BufferPlan:
    """
    :param action_space: That of the actions as they are stored.
    :param env: None for a model that was loaded without one.
    :param memory_size: The size of the state of the policy's LSTM, or None if it has none.
    """

    settings: OffPolicySettings
    observation_space: spaces.Space
    action_space: spaces.Space
    device: th.device
    env: VecEnv | None
    n_envs: int
    memory_size: int | None
    adapter: Adapter

    @property
    def buffer_class(self) -> type[ReplayBuffer]:
        stock = PrioritizedReplayBuffer if self.settings.prioritized_replay else TransitionBuffer
        return self.settings.replay_buffer_class or stock

    def _arguments_for(self, cls: type[ReplayBuffer]) -> dict[str, Any]:
        arguments: dict[str, Any] = {"device": self.device}
        if issubclass(cls, TransitionBuffer | NStepReplayBuffer):
            arguments |= {"n_steps": self.settings.n_steps, "gamma": self.settings.gamma}
        if issubclass(cls, TransitionBuffer) and self.env is not None:
            arguments["frame_stacking"] = detect_stacking(self.env)
        if issubclass(cls, HerReplayBuffer):
            arguments["env"] = self.env
        return arguments

    def build(self, size: int) -> ReplayBuffer:
        settings, cls = self.settings, self.buffer_class
        exponents = {"alpha": settings.priority_alpha, "beta": settings.priority_beta}
        arguments = self._arguments_for(cls) | settings.replay_buffer_kwargs
        arguments |= {name: value for name, value in exponents.items() if value is not None}
        arguments |= {"n_envs": self.n_envs, "optimize_memory_usage": settings.optimize_memory_usage}
        try:
            return cls(size, self.observation_space, self.action_space, **arguments)
        except MemoryError as error:
            raise MemoryError(
                f"A replay buffer of {size:,} transitions doesn't fit in memory. Lower `buffer_size`."
            ) from error

    def build_plain(self, size: int) -> LogBuffer:
        """A buffer for logged transitions: of one environment, and without priorities."""
        return LogBuffer(size, self.observation_space, self.action_space, **self._arguments_for(LogBuffer))

    def apply_to(self, buffer: ReplayBuffer) -> None:
        """Give a buffer the settings that can change without moving its transitions."""
        settings, buffer.device = self.settings, self.device
        if isinstance(buffer, TransitionBuffer | NStepReplayBuffer):
            buffer.n_steps, buffer.gamma = settings.n_steps, settings.gamma
        if isinstance(buffer, TransitionBuffer) and not settings.cut_returns:
            buffer.off_policy = None
        if isinstance(buffer, PrioritizedReplayBuffer) and settings.priority_beta is not None:
            buffer.initial_beta = settings.priority_beta
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = self.env

    def convert(self, buffer: ReplayBuffer, size: int | None = None) -> ReplayBuffer:
        """The buffer itself, or a new one with its transitions where it isn't the kind that the settings ask for.

        :param size: Make a new one of this size in any case.
        """
        settings = self.settings
        is_replaceable = type(buffer) in _STOCK_BUFFERS or settings.prioritized_replay or settings.n_steps > 1
        if size or buffer.n_envs != self.n_envs or (type(buffer) is not self.buffer_class and is_replaceable):
            source = buffer
            buffer = self.build(size or max(settings.buffer_size, source.buffer_size * source.n_envs + self.n_envs - 1))
            transfer(source, buffer)
        self.apply_to(buffer)
        return buffer

    def convert_loaded(self, buffer: ReplayBuffer, may_drop: bool) -> ReplayBuffer:
        """:meth:`convert`, also where the buffer's own size or options would overrule the settings.

        :param may_drop: Keep only the newest transitions, if there are more than ``buffer_size``.
        """
        asked, n_stored = self.settings.buffer_size, buffer.size() * buffer.n_envs
        size = asked if may_drop else max(asked, n_stored + self.n_envs - 1)
        if n_stored > asked and not may_drop:
            warnings.warn(f"`buffer_size` is {asked:,}, but all {n_stored:,} loaded transitions are kept.", stacklevel=4)
        fits = buffer.buffer_size in (max(size // buffer.n_envs, 1), asked // buffer.n_envs)
        if type(buffer) not in (*_STOCK_BUFFERS, HerReplayBuffer):
            if not fits:
                warnings.warn(f"The loaded {type(buffer).__name__} keeps its own size, not `buffer_size`.", stacklevel=4)
            return self.convert(buffer)
        wanted, own = vars(self.build(self.n_envs)), vars(buffer)
        fits &= all(own.get(name) == wanted[name] for name in _BUFFER_SETTINGS if name in wanted)
        return self.convert(buffer, None if fits else size)
