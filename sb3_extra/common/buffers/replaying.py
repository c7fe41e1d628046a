"""The part of a model that builds, samples, saves and loads its replay buffer."""

import io
import math
import pathlib
import pickle
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecCheckNan, VecMonitor, VecNormalize, VecVideoRecorder

from sb3_extra.common.buffers import Batch, PrioritizedReplayBuffer, TransitionBuffer
from sb3_extra.common.buffers.demonstrations import Demonstrations, mix, update_normalizer, with_imitation
from sb3_extra.common.buffers.frames import detect_stacking
from sb3_extra.common.buffers.packing import dump_buffer
from sb3_extra.common.buffers.replay import stored_shapes
from sb3_extra.common.buffers.sequences import sample_sequences
from sb3_extra.common.buffers.tools import transfer
from sb3_extra.common.envs.dict_obs import by_key, map_obs
from sb3_extra.common.envs.layers import vec_layers
from sb3_extra.common.rl.support import buffer_range
from sb3_extra.common.saving.files import atomic_write, open_to_read

Path = str | pathlib.Path | io.BufferedIOBase
#: For each item of a batch: its error, if the batch has weights, and then, if returns are cut, whether its action strays.
Findings = Sequence[th.Tensor | None]

# Rows are read together up to this many numbers. Priorities are never more than a few updates old.
_NUMBERS_AT_ONCE, _PRIORITIZED_BATCHES_AT_ONCE = 2**18, 4
_PASSIVE_WRAPPERS = (VecMonitor, VecCheckNan, VecVideoRecorder)
_STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, TransitionBuffer, PrioritizedReplayBuffer)
_BUFFER_SETTINGS = (
    *("alpha", "initial_beta", "eps", "optimize_memory_usage", "handle_timeout_termination"),
    *("n_sampled_goal", "goal_selection_strategy", "copy_info_dict"),  # Hindsight's.
)


class Replay:
    """Its state is the buffer and any demonstrations, which have files of their own.

    :param model: Where it reads its settings and the environment, by their public names.
    """

    #: The space of the actions as they are stored.
    action_space: spaces.Space
    _buffer: ReplayBuffer | None

    def __init__(self, model: Any) -> None:
        self.model = model
        #: The ``VecNormalize`` whose raw values are stored, and which normalises each batch.
        self.normalizer: VecNormalize | None = None
        self.demonstrations: Demonstrations | None = None
        #: While set, batches come from the demonstrations alone, or without any from the buffer, and all are imitated.
        self.is_offline = False
        self.replace(None)

    @property
    def buffer(self) -> ReplayBuffer:
        """Built on first use, so that a model loaded to play allocates nothing."""
        if self._buffer is None:
            self._buffer = self._build(self.model.buffer_size)
        return self._buffer

    def replace(self, buffer: ReplayBuffer | None) -> None:
        self._buffer, self.is_deleted = buffer, False
        #: The buffer's ``pos`` and ``size()`` when ``new_observations`` last looked.
        self._seen = (0, 0)

    @property
    def n_stored(self) -> int:
        return 0 if self._buffer is None else self._buffer.size() * self._buffer.n_envs

    def filled(self) -> list[ReplayBuffer]:
        """The buffers that batches come from."""
        logged = [] if self.demonstrations is None else [self.demonstrations.buffer]
        return [self.buffer, *logged] if self.n_stored else [*logged]

    def count_all(self) -> int:
        return sum(buffer.size() * buffer.n_envs for buffer in self.filled())

    def return_range(self, gamma: float, bonus: float = 0.0) -> tuple[float, float]:
        """``buffer_range`` over all of those. No part of a log is older than another."""
        ranges = [buffer_range(buffer, self.normalizer, gamma, bonus, buffer is self._buffer) for buffer in self.filled()]
        return min(low for low, _ in ranges), max(high for _, high in ranges)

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

    def build_plain(self, size: int) -> TransitionBuffer:
        """For logged transitions: of one environment, and without priorities."""
        model = self.model
        stacking = None if model.env is None else detect_stacking(model.env)
        arguments: dict[str, Any] = {"n_steps": model.n_steps, "gamma": model.gamma, "frame_stacking": stacking}
        return TransitionBuffer(size, model.observation_space, self.action_space, model.device, **arguments)

    def add_demonstrations(self, log: TransitionBuffer, share: float, imitation: float) -> Iterator[Any]:
        """Returns batches of the log's observations, as the networks get them."""
        whole = log
        if self.demonstrations is not None:
            whole = self.build_plain(self.demonstrations.buffer.size() + log.size())
            for part in (self.demonstrations.buffer, log):
                transfer(part, whole)
        self.keep_demonstrations(Demonstrations(whole, share, imitation))
        if self.normalizer is not None:
            update_normalizer(self.normalizer, log)
        return self._observations(log, np.arange(log.size()))

    def keep_demonstrations(self, demonstrations: Demonstrations) -> None:
        self._follow_settings(demonstrations.buffer)
        self.demonstrations = demonstrations

    def follow_env(self) -> None:
        # Behind a wrapper that reshapes observations, VecNormalize's raw values don't fit the buffer.
        outermost = next(layer for layer in vec_layers(self.model.env) if not isinstance(layer, _PASSIVE_WRAPPERS))
        self.normalizer = outermost if isinstance(outermost, VecNormalize) else None
        if not self.n_stored:
            self.replace(None)
        self._convert(self.buffer, is_new=self.has_new_rows())

    def _convert(self, buffer: ReplayBuffer, is_new: bool, size: int | None = None) -> None:
        """Take a buffer as it is, or its transitions where it isn't the kind that the settings ask for.

        :param size: Of the buffer that takes them in any case.
        """
        model = self.model
        is_replaceable = type(buffer) in _STOCK_BUFFERS or model.prioritized_replay or model.n_steps > 1
        if size or buffer.n_envs != model.n_envs or (type(buffer) is not self._buffer_class() and is_replaceable):
            converted = self._build(size or max(model.buffer_size, buffer.buffer_size * buffer.n_envs + model.n_envs - 1))
            transfer(buffer, converted)
            buffer = converted
        self._follow_settings(buffer)
        self.replace(buffer)
        if not is_new:
            self._seen = buffer.pos, buffer.size()

    def _follow_settings(self, buffer: ReplayBuffer) -> None:
        model = self.model
        buffer.device = model.device
        if isinstance(buffer, TransitionBuffer | NStepReplayBuffer):
            buffer.n_steps, buffer.gamma = model.n_steps, model.gamma
        if isinstance(buffer, TransitionBuffer) and not model.cut_returns:
            buffer.strays = None
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = model.env

    def _size_to_convert_to(self, buffer: ReplayBuffer, may_drop: bool) -> int | None:
        """None unless a loaded buffer would overrule the model's settings."""
        model, n_stored = self.model, buffer.size() * buffer.n_envs
        size = model.buffer_size if may_drop else max(model.buffer_size, n_stored + model.n_envs - 1)
        if n_stored > model.buffer_size and not may_drop:
            warnings.warn(
                f"`buffer_size` is {model.buffer_size:,}, but all {n_stored:,} loaded transitions are kept.", stacklevel=4
            )
        fits = buffer.buffer_size == max(size // buffer.n_envs, 1) or buffer.buffer_size == model.buffer_size // buffer.n_envs
        if type(buffer) not in (*_STOCK_BUFFERS, HerReplayBuffer):
            if not fits:
                warnings.warn(f"The loaded {type(buffer).__name__} keeps its own size, not `buffer_size`.", stacklevel=4)
            return None
        wanted = self._build(model.n_envs)
        names = [name for name in _BUFFER_SETTINGS if hasattr(wanted, name)]
        return None if fits and all(getattr(buffer, name, None) == getattr(wanted, name) for name in names) else size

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
        if not hasattr(buffer, "timeouts"):  # From before SB3 1.1.
            buffer.handle_timeout_termination, buffer.timeouts = False, np.zeros_like(buffer.dones)
        self.check_fits(buffer, str(path))
        return buffer

    def check_fits(self, buffer: ReplayBuffer, name: str) -> None:
        shapes = [stored_shapes(self.model.observation_space), math.prod(self.action_space.shape or ())]
        if [buffer.obs_shape, buffer.action_dim] != shapes:
            raise ValueError(
                f"{name} holds observations from {buffer.observation_space} and actions from {buffer.action_space}, but this "
                f"model has {self.model.observation_space} and {self.model.action_space}. Load a buffer from the same task."
            )

    def adopt(self, buffer: ReplayBuffer, own_fingerprint: int | None, may_drop: bool = False) -> None:
        """
        :param own_fingerprint: Of the transitions that the model has already taken in.
        :param may_drop: Keep only the newest transitions, if there are more than ``buffer_size``.
        """
        self._convert(buffer, False, self._size_to_convert_to(buffer, may_drop))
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
        return self._observations(buffer, np.arange(buffer.pos - n_rows, buffer.pos) % buffer.buffer_size)

    def _observations(self, buffer: ReplayBuffer, rows: np.ndarray) -> Iterator[Any]:
        at_once = self._count_that_fits(buffer.n_envs)
        for some in (rows[start : start + at_once] for start in range(0, len(rows), at_once)):
            obs = map_obs(lambda store, some=some: store[some].reshape(-1, *store.shape[2:]), buffer.observations)  # type: ignore[misc]
            yield buffer._normalize_obs(obs, self.normalizer)

    def _count_that_fits(self, n_observations: int) -> int:
        size = sum(map(math.prod, by_key(self.buffer.obs_shape).values()))
        return max(_NUMBERS_AT_ONCE // (n_observations * size), 1)

    def check_filled(self) -> None:
        if not self.filled():
            raise ValueError(
                "The replay buffer is empty. Collect some steps, load a buffer, or add demonstrations before you train."
            )

    def can_sample(self) -> bool:
        """Hindsight needs a finished episode."""
        buffer = self.buffer
        return not isinstance(buffer, HerReplayBuffer) or bool(buffer.ep_length[: buffer.size()].any())

    def sample(self, n_batches: int, batch_size: int, buffer: ReplayBuffer | None = None) -> list[Batch]:
        buffer = buffer or self.buffer
        if (memory := getattr(self.model.policy, "memory", None)) is not None:
            assert isinstance(buffer, TransitionBuffer)
            sizes = self.model.sequence_length, self.model.burn_in, memory.state_size
            return [sample_sequences(buffer, batch_size, *sizes, self.normalizer) for _ in range(n_batches)]
        if isinstance(buffer, TransitionBuffer):
            return buffer.sample_batches(n_batches, batch_size, self.normalizer)
        samples = [buffer.sample(batch_size, env=self.normalizer) for _ in range(n_batches)]
        return [Batch._make(getattr(sample, field, None) for field in Batch._fields) for sample in samples]

    def _batches(self, n_batches: int, batch_size: int) -> list[Batch]:
        log, n_stored = self.demonstrations, 0 if self.is_offline else self.n_stored
        if log is None:
            batches = self.sample(n_batches, batch_size)
            return [with_imitation(batch, 1.0) for batch in batches] if self.is_offline else batches
        n_own = log.n_own(batch_size, n_stored) if n_stored and self.can_sample() else 0
        if getattr(self.model.policy, "memory", None) is not None:
            # Batches of sequences can't be joined, so the two buffers take turns.
            n_own = batch_size * (np.random.random() < n_own / batch_size)
            if n_own:
                return self.sample(n_batches, batch_size)
        logged = [batch._replace(indices=None) for batch in self.sample(n_batches, batch_size - n_own, log.buffer)]
        if log.imitation:
            logged = [with_imitation(batch, log.imitation_at(n_stored)) for batch in logged]
        return list(map(mix, self.sample(n_batches, n_own), logged)) if n_own else logged

    def feed(self, update: Callable[[Batch], Findings], n_batches: int, batch_size: int, remaining: float) -> None:
        """Call ``update`` with each of so many batches, and tell the buffer what it found.

        :param remaining: The run's remaining progress, by which the weights anneal.
        """
        buffer, at_once = self.buffer, self._count_that_fits(batch_size)
        if isinstance(buffer, PrioritizedReplayBuffer):
            buffer.progress_remaining, at_once = remaining, min(at_once, _PRIORITIZED_BATCHES_AT_ONCE)
        for done in range(0, n_batches, at_once):
            findings: dict[str, list[tuple[np.ndarray, th.Tensor]]] = {"update_priorities": [], "mark_strays": []}
            for batch in self._batches(min(at_once, n_batches - done), batch_size):
                for parts, found in zip(findings.values(), update(batch._replace(indices=None)), strict=False):
                    if found is not None and batch.indices is not None:
                        parts.append((batch.indices, found[: len(batch.indices)].clone()))
            for method, parts in findings.items():
                if parts:
                    getattr(buffer, method)(np.concatenate([part[0] for part in parts]), th.cat([part[1] for part in parts]))
