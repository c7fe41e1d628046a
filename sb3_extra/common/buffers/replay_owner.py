"""Choosing, building, sampling, saving and loading a model's replay buffer."""

import io
import pathlib
import pickle
from collections.abc import Iterator
from typing import ClassVar

from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.vec_env import VecCheckNan, VecMonitor, VecNormalize, VecVideoRecorder

from sb3_extra.common.buffers import Batch, PrioritizedReplayBuffer, TransitionBuffer
from sb3_extra.common.buffers.frames import detect_stacking
from sb3_extra.common.buffers.packing import dump_buffer
from sb3_extra.common.buffers.tools import check_memory, cut_episodes, transfer
from sb3_extra.common.checks import check_flag, check_int, check_number
from sb3_extra.common.envs.dict_obs import by_key
from sb3_extra.common.envs.layers import vec_layers
from sb3_extra.common.saving.files import atomic_write, open_to_read

Path = str | pathlib.Path | io.BufferedIOBase

# Batches are sampled together up to this many numbers. Priorities are never more than a few updates old.
_NUMBERS_PER_DRAW, _PRIORITIZED_BATCHES_PER_DRAW = 2**18, 4
_PASSIVE_WRAPPERS = (VecMonitor, VecCheckNan, VecVideoRecorder)


class ReplayOwner(OffPolicyAlgorithm):
    """``n_steps`` and ``prioritized_replay`` may be None, for a default that gives way to a buffer that can't follow it."""

    _default_n_steps: ClassVar[int] = 1
    _default_prioritized_replay: ClassVar[bool] = False

    prioritized_replay: bool | None
    priority_alpha: float | None
    priority_beta: float | None

    #: The ``VecNormalize`` whose raw values are stored, and which normalises each batch.
    _replay_normalizer: VecNormalize | None = None
    #: The remaining progress as exploration and priorities see it. Going on with a run never raises it.
    _annealing_remaining = 1.0

    @property  # type: ignore[override]
    def replay_buffer(self) -> ReplayBuffer:
        """Built on first use where there is no environment, so that a model loaded to play allocates nothing."""
        if vars(self)["replay_buffer"] is None:
            self.replay_buffer = self._build_buffer(self.buffer_size)
        return vars(self)["replay_buffer"]

    @replay_buffer.setter
    def replay_buffer(self, buffer: ReplayBuffer | None) -> None:
        vars(self)["replay_buffer"] = buffer

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_replay_normalizer"]

    def _check_replay_settings(self) -> None:
        if self.replay_buffer_class in (ReplayBuffer, DictReplayBuffer):
            self.replay_buffer_class = None
        custom = self.replay_buffer_class or TransitionBuffer
        if not (isinstance(custom, type) and issubclass(custom, ReplayBuffer)):
            raise ValueError(f"`replay_buffer_class` must be a subclass of SB3's ReplayBuffer, not {custom!r}.")
        takes_n_steps = issubclass(custom, TransitionBuffer | NStepReplayBuffer)
        for name in ("n_steps", "gamma"):
            given, own = self.replay_buffer_kwargs.pop(name, None) if takes_n_steps else None, getattr(self, name)
            if name == "n_steps" and given is not None and own in (None, 1):
                self.n_steps = given
            elif given not in (None, own):
                raise ValueError(f"`{name}` is {own} but `replay_buffer_kwargs` says {given}. Give it once, to the model.")
        if self.n_steps is None:
            self.n_steps = self._default_n_steps if takes_n_steps else 1
        check_int("n_steps", self.n_steps, 1)
        if self.n_steps > 1 and not takes_n_steps:
            raise ValueError(f"{custom.__name__} gives one-step returns, but `n_steps` is {self.n_steps}. Leave it out.")

        has_priorities = issubclass(custom, PrioritizedReplayBuffer)
        if has_priorities and self.prioritized_replay is False:
            raise ValueError(f"{custom.__name__} has priorities, but `prioritized_replay` is False. Leave one of them out.")
        if self.prioritized_replay is None:
            self.prioritized_replay = has_priorities or (self._default_prioritized_replay and not self.replay_buffer_class)
        check_flag("prioritized_replay", self.prioritized_replay)
        if self.prioritized_replay and self.replay_buffer_class and not has_priorities:
            raise ValueError(f"{custom.__name__} samples uniformly, but `prioritized_replay` is set. Leave one of them out.")
        for name, high in (("alpha", float("inf")), ("beta", 1)):
            if (value := getattr(self, f"priority_{name}")) is None:
                continue
            check_number(f"priority_{name}", value, 0, high)
            if not self.prioritized_replay:
                raise ValueError(f"`priority_{name}` has no effect without `prioritized_replay=True`. Set that too.")
            if name in self.replay_buffer_kwargs:
                raise ValueError(f"`priority_{name}` is also given as {name!r} in `replay_buffer_kwargs`. Give it once.")

    def _stored_action_space(self) -> spaces.Space:
        return self.action_space

    def _buffer_class(self) -> type[ReplayBuffer]:
        return self.replay_buffer_class or (PrioritizedReplayBuffer if self.prioritized_replay else TransitionBuffer)

    def _build_buffer(self, size: int) -> ReplayBuffer:
        cls, arguments = self._buffer_class(), dict(self.replay_buffer_kwargs)
        if issubclass(cls, TransitionBuffer | NStepReplayBuffer):
            arguments |= {"n_steps": self.n_steps, "gamma": self.gamma}
        if issubclass(cls, TransitionBuffer) and self.env is not None:
            arguments.setdefault("frame_stacking", detect_stacking(self.env))
        if issubclass(cls, HerReplayBuffer):
            arguments["env"] = self.env
        for name, value in (("alpha", self.priority_alpha), ("beta", self.priority_beta)):
            if value is not None:
                arguments[name] = value
        try:
            return cls(
                size,
                self.observation_space,
                self._stored_action_space(),
                device=self.device,
                n_envs=self.n_envs,
                optimize_memory_usage=self.optimize_memory_usage,
                **arguments,
            )
        except MemoryError as error:
            raise MemoryError(
                f"A replay buffer of {size:,} transitions doesn't fit in memory. Lower `buffer_size`."
            ) from error

    def _fit_buffer_to_env(self) -> None:
        assert self.env is not None
        # Behind a wrapper that reshapes observations, VecNormalize's raw values don't fit the buffer.
        outermost = next(layer for layer in vec_layers(self.env) if not isinstance(layer, _PASSIVE_WRAPPERS))
        self._replay_normalizer = outermost if isinstance(outermost, VecNormalize) else None
        if vars(self)["replay_buffer"] is not None and self.replay_buffer.size() == 0:
            self.replay_buffer = None
        self._adopt(self.replay_buffer)

    def _adopt(self, buffer: ReplayBuffer) -> None:
        """Take a buffer as it is, or its transitions where it isn't the kind that the settings ask for."""
        is_stock = type(buffer) in (
            ReplayBuffer,
            DictReplayBuffer,
            NStepReplayBuffer,
            TransitionBuffer,
            PrioritizedReplayBuffer,
        )
        if buffer.n_envs != self.n_envs or (
            type(buffer) is not self._buffer_class() and (is_stock or self.prioritized_replay or self.n_steps > 1)
        ):
            converted = self._build_buffer(max(self.buffer_size, buffer.buffer_size * buffer.n_envs + self.n_envs - 1))
            transfer(buffer, converted)
            buffer = converted
        buffer.device = self.device
        if isinstance(buffer, TransitionBuffer | NStepReplayBuffer):
            buffer.n_steps, buffer.gamma = self.n_steps, self.gamma
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = self.env
        self.replay_buffer = buffer

    def save_replay_buffer(self, path: Path) -> None:
        """Pickle the filled part of the buffer. An earlier file stays whole unless this succeeds."""
        with atomic_write(path, ".pkl") as file:
            dump_buffer(self.replay_buffer, file)

    def load_replay_buffer(self, path: Path, truncate_last_traj: bool = True) -> None:
        """Load a buffer saved by this package or by SB3. It is a pickle, so load only files that you trust.

        :param truncate_last_traj: End the unfinished episodes. Pass False only if the environment is still in them.
        """
        with open_to_read(path, ".pkl") as file:
            try:
                buffer = pickle.load(file)
            except (pickle.UnpicklingError, EOFError) as error:
                raise ValueError(f"{path} is cut short, or is not a saved replay buffer ({error}).") from error
        if not isinstance(buffer, ReplayBuffer):
            raise ValueError(f"{path} holds a {type(buffer).__name__}, not a replay buffer.")
        shapes = [by_key(get_obs_shape(self.observation_space)), get_action_dim(self._stored_action_space())]
        if [by_key(buffer.obs_shape), buffer.action_dim] != shapes:
            raise ValueError(
                f"{path} holds observations from {buffer.observation_space} and actions from {buffer.action_space}, but "
                f"this model has {self.observation_space} and {self.action_space}. Load a buffer from the same task."
            )
        self._adopt(buffer)
        if truncate_last_traj:
            self._cut_episodes()

    def _cut_episodes(self) -> None:
        cut_episodes(self.replay_buffer)

    def _check_room(self, n_more: int) -> None:
        check_memory(self.replay_buffer, n_more)

    def _can_sample(self) -> bool:
        """Hindsight needs a finished episode."""
        buffer = self.replay_buffer
        return not isinstance(buffer, HerReplayBuffer) or bool(buffer.ep_length[: buffer.size()].any())

    def _batches(self, n_batches: int, batch_size: int) -> Iterator[Batch]:
        buffer, normalizer = self.replay_buffer, self._replay_normalizer
        if not isinstance(buffer, TransitionBuffer):
            for _ in range(n_batches):
                samples = buffer.sample(batch_size, env=normalizer)
                yield Batch._make(getattr(samples, field, None) for field in Batch._fields)
            return
        at_once = max(_NUMBERS_PER_DRAW // (batch_size * buffer.obs_size), 1)
        if isinstance(buffer, PrioritizedReplayBuffer):
            buffer.progress_remaining = self._annealing_remaining
            at_once = min(at_once, _PRIORITIZED_BATCHES_PER_DRAW)
        for done in range(0, n_batches, at_once):
            yield from buffer.sample_batches(min(at_once, n_batches - done), batch_size, normalizer)
