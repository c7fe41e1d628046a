"""The part of a model that builds, samples, saves and loads its replay buffer."""

import io
import math
import pathlib
import pickle
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecCheckNan, VecMonitor, VecNormalize, VecVideoRecorder

from sb3_extra.common.buffers import Batch, PrioritizedReplayBuffer, TransitionBuffer
from sb3_extra.common.buffers.frames import detect_stacking
from sb3_extra.common.buffers.packing import dump_buffer
from sb3_extra.common.buffers.replay import stored_shapes
from sb3_extra.common.buffers.sequences import sample_sequences
from sb3_extra.common.buffers.tools import transfer
from sb3_extra.common.envs.dict_obs import by_key, map_obs
from sb3_extra.common.envs.layers import vec_layers
from sb3_extra.common.saving.files import atomic_write, open_to_read

Path = str | pathlib.Path | io.BufferedIOBase

# Rows are read together up to this many numbers. Priorities are never more than a few updates old.
_NUMBERS_AT_ONCE, _PRIORITIZED_BATCHES_AT_ONCE = 2**18, 4
_PASSIVE_WRAPPERS = (VecMonitor, VecCheckNan, VecVideoRecorder)
_STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, TransitionBuffer, PrioritizedReplayBuffer)


class Replay:
    """Its state is the buffer, which has a file of its own.

    :param model: Where it reads its settings and the environment, by their public names.
    """

    #: The space of the actions as they are stored.
    action_space: spaces.Space

    def __init__(self, model: Any) -> None:
        self.model = model
        #: The ``VecNormalize`` whose raw values are stored, and which normalises each batch.
        self.normalizer: VecNormalize | None = None
        self.replace(None)

    @property
    def buffer(self) -> ReplayBuffer:
        """Built on first use, so that a model loaded to play allocates nothing."""
        if self._buffer is None:
            self._buffer = self._build(self.model.buffer_size)
        return self._buffer

    def replace(self, buffer: ReplayBuffer | None) -> None:
        self._buffer = buffer
        #: The buffer's ``pos`` and ``size()`` when ``new_observations`` last looked.
        self._seen = (0, 0)

    @property
    def n_stored(self) -> int:
        return 0 if self._buffer is None else self._buffer.size() * self._buffer.n_envs

    def fingerprint(self) -> int | None:
        """Tells these transitions from any others. None while some are new."""
        if not self.n_stored or self.has_new_rows():
            return None
        return zlib.crc32(
            b"".join(table[: self.buffer.size()].tobytes() for table in (self.buffer.rewards, self.buffer.actions))
        )

    def _buffer_class(self) -> type[ReplayBuffer]:
        model = self.model
        return model.replay_buffer_class or (PrioritizedReplayBuffer if model.prioritized_replay else TransitionBuffer)

    def _build(self, size: int) -> ReplayBuffer:
        model, cls, arguments = self.model, self._buffer_class(), dict(self.model.replay_buffer_kwargs)
        if issubclass(cls, TransitionBuffer | NStepReplayBuffer):
            arguments |= {"n_steps": model.n_steps, "gamma": model.gamma}
        if issubclass(cls, TransitionBuffer) and model.env is not None:
            arguments.setdefault("frame_stacking", detect_stacking(model.env))
        if issubclass(cls, HerReplayBuffer):
            arguments["env"] = model.env
        for name, value in (("alpha", model.priority_alpha), ("beta", model.priority_beta)):
            if value is not None:
                arguments[name] = value
        arguments |= {name: getattr(model, name) for name in ("device", "n_envs", "optimize_memory_usage")}
        try:
            return cls(size, model.observation_space, self.action_space, **arguments)
        except MemoryError as error:
            raise MemoryError(
                f"A replay buffer of {size:,} transitions doesn't fit in memory. Lower `buffer_size`."
            ) from error

    def follow_env(self) -> None:
        # Behind a wrapper that reshapes observations, VecNormalize's raw values don't fit the buffer.
        outermost = next(layer for layer in vec_layers(self.model.env) if not isinstance(layer, _PASSIVE_WRAPPERS))
        self.normalizer = outermost if isinstance(outermost, VecNormalize) else None
        if not self.n_stored:
            self.replace(None)
        self._convert(self.buffer, is_new=self.has_new_rows())

    def _convert(self, buffer: ReplayBuffer, is_new: bool) -> None:
        """Take a buffer as it is, or its transitions where it isn't the kind that the settings ask for."""
        model = self.model
        is_replaceable = type(buffer) in _STOCK_BUFFERS or model.prioritized_replay or model.n_steps > 1
        if buffer.n_envs != model.n_envs or (type(buffer) is not self._buffer_class() and is_replaceable):
            converted = self._build(max(model.buffer_size, buffer.buffer_size * buffer.n_envs + model.n_envs - 1))
            transfer(buffer, converted)
            buffer = converted
        buffer.device = model.device
        if isinstance(buffer, TransitionBuffer | NStepReplayBuffer):
            buffer.n_steps, buffer.gamma = model.n_steps, model.gamma
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = model.env
        self._buffer, self._seen = buffer, (0, 0) if is_new else (buffer.pos, buffer.size())

    def save(self, path: Path) -> None:
        with atomic_write(path, ".pkl") as file:
            dump_buffer(self.buffer, file)

    def read(self, path: Path) -> ReplayBuffer:
        with open_to_read(path, ".pkl") as file:
            try:
                buffer = pickle.load(file)
            except (pickle.UnpicklingError, EOFError) as error:
                raise ValueError(f"{path} is cut short, or is not a saved replay buffer ({error}).") from error
        if not isinstance(buffer, ReplayBuffer):
            raise ValueError(f"{path} holds a {type(buffer).__name__}, not a replay buffer.")
        shapes = [stored_shapes(self.model.observation_space), math.prod(self.action_space.shape or ())]
        if [buffer.obs_shape, buffer.action_dim] != shapes:
            raise ValueError(
                f"{path} holds observations from {buffer.observation_space} and actions from {buffer.action_space}, but this "
                f"model has {self.model.observation_space} and {self.model.action_space}. Load a buffer from the same task."
            )
        return buffer

    def adopt(self, buffer: ReplayBuffer, own_fingerprint: int | None) -> None:
        """:param own_fingerprint: Of the transitions that the model has already taken in."""
        self._convert(buffer, is_new=False)
        if own_fingerprint is None or self.fingerprint() != own_fingerprint:
            self._seen = (0, 0)

    def has_new_rows(self) -> bool:
        return self._buffer is not None and self._seen != (self._buffer.pos, self._buffer.size())

    def new_observations(self) -> Iterator[Any]:
        """Batches of the observations that were stored since the last call, by anyone, as the networks get them."""
        buffer, (pos, size) = self.buffer, self._seen
        self._seen = buffer.pos, buffer.size()
        was_emptied = buffer.size() < size
        n_rows = buffer.size() if was_emptied else max((buffer.pos - pos) % buffer.buffer_size, buffer.size() - size)
        return self._observations(np.arange(buffer.pos - n_rows, buffer.pos) % buffer.buffer_size)

    def _observations(self, rows: np.ndarray) -> Iterator[Any]:
        at_once = self._count_that_fits(self.buffer.n_envs)
        for some in (rows[start : start + at_once] for start in range(0, len(rows), at_once)):
            obs = map_obs(lambda store, some=some: store[some].reshape(-1, *store.shape[2:]), self.buffer.observations)  # type: ignore[misc]
            yield self.buffer._normalize_obs(obs, self.normalizer)

    def _count_that_fits(self, n_observations: int) -> int:
        size = sum(map(math.prod, by_key(self.buffer.obs_shape).values()))
        return max(_NUMBERS_AT_ONCE // (n_observations * size), 1)

    def check_filled(self) -> None:
        if not self.n_stored:
            raise ValueError("The replay buffer is empty. Collect some steps, or load a buffer, before you train.")

    def can_sample(self) -> bool:
        """Hindsight needs a finished episode."""
        buffer = self.buffer
        return not isinstance(buffer, HerReplayBuffer) or bool(buffer.ep_length[: buffer.size()].any())

    def sample(self, n_batches: int, batch_size: int) -> list[Batch]:
        buffer = self.buffer
        if (memory := getattr(self.model.policy, "memory", None)) is not None:
            assert isinstance(buffer, TransitionBuffer)
            sizes = self.model.sequence_length, self.model.burn_in, memory.state_size
            return [sample_sequences(buffer, batch_size, *sizes, self.normalizer) for _ in range(n_batches)]
        if isinstance(buffer, TransitionBuffer):
            return buffer.sample_batches(n_batches, batch_size, self.normalizer)
        samples = [buffer.sample(batch_size, env=self.normalizer) for _ in range(n_batches)]
        return [Batch._make(getattr(sample, field, None) for field in Batch._fields) for sample in samples]

    def feed(self, update: Callable[[Batch], th.Tensor | None], n_batches: int, batch_size: int, remaining: float) -> None:
        """Call ``update`` with each of so many batches. For one with weights, it returns the errors that set priorities.

        :param remaining: The run's remaining progress, by which the weights anneal.
        """
        buffer, at_once = self.buffer, self._count_that_fits(batch_size)
        if isinstance(buffer, PrioritizedReplayBuffer):
            buffer.progress_remaining, at_once = remaining, min(at_once, _PRIORITIZED_BATCHES_AT_ONCE)
        for done in range(0, n_batches, at_once):
            indices, errors = [], []
            for batch in self.sample(min(at_once, n_batches - done), batch_size):
                error = update(batch if batch.indices is None else batch._replace(indices=None))
                if batch.indices is not None and error is not None:
                    indices.append(batch.indices)
                    errors.append(error.clone())
            if errors:
                buffer.update_priorities(np.concatenate(indices), th.cat(errors))  # type: ignore[attr-defined]
