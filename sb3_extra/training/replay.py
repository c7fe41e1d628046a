"""The part that holds a model's replay buffer and demonstrations, and feeds their batches to its updates."""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecCheckNan, VecMonitor, VecNormalize, VecVideoRecorder

from sb3_extra.buffers import Batch, PrioritizedReplayBuffer, TransitionBuffer
from sb3_extra.buffers.batches import Transitions
from sb3_extra.buffers.replay import stored_shapes
from sb3_extra.buffers.sequences import sample_sequences
from sb3_extra.buffers.tools import check_fits
from sb3_extra.envs.dict_obs import by_key, map_obs
from sb3_extra.envs.layers import vec_layers
from sb3_extra.rl.support import buffer_range
from sb3_extra.training.buffer_plan import BufferPlan
from sb3_extra.training.demonstrations import Demonstrations, mix, with_imitation
from sb3_extra.training.learner import UpdateResult

# Rows are read together up to this many numbers. Priorities are never more than a few updates old.
_NUMBERS_AT_ONCE, _PRIORITIZED_BATCHES_AT_ONCE = 2**18, 4
_PASSIVE_WRAPPERS = (VecMonitor, VecCheckNan, VecVideoRecorder)


def reward_unit(normalizer: VecNormalize | None) -> float:
    """The size of one unit of normalised reward in the task's units."""
    return 1.0 if normalizer is None else float(normalizer.unnormalize_reward(np.ones(())))


class _Findings:
    """One value for each replayed position, gathered over several updates so that a device is waited for once."""

    def __init__(self) -> None:
        self.positions: list[np.ndarray] = []
        self.values: list[Any] = []

    def add(self, positions: np.ndarray | None, values: th.Tensor | None) -> None:
        if positions is not None and values is not None:
            self.positions.append(positions)
            self.values.append(values.numpy()[: len(positions)].copy() if values.is_cpu else values[: len(positions)].clone())

    def joined(self) -> tuple[np.ndarray, np.ndarray]:
        is_read = isinstance(self.values[0], np.ndarray)
        return np.concatenate(self.positions), np.concatenate(self.values) if is_read else th.cat(self.values).cpu().numpy()


class Replay:
    """The buffer and the demonstrations have files of their own. The rest of its state goes into the model's zip."""

    plan: BufferPlan
    _buffer: ReplayBuffer | None

    def __init__(self) -> None:
        #: The ``VecNormalize`` whose raw values are stored, and which normalises each batch.
        self.normalizer: VecNormalize | None = None
        self.demonstrations: Demonstrations | None = None
        #: While set, batches come from the demonstrations alone, or without any from the buffer, and all are imitated.
        self.is_offline = False
        #: Whether the model has learnt from demonstrations, which its zip doesn't hold.
        self.had_demonstrations = False
        #: Each batch's rewards are lowered by this multiple of its costs, in the task's own units.
        self.cost_weight = 0.0
        #: By this a loaded model knows the buffer that it had when it was saved.
        self._known_fingerprint: int | None = None
        self.replace(None)

    def get_state(self) -> dict[str, Any]:
        if self.n_stored and not self.has_new_rows():
            self._known_fingerprint = self._checksum()
        return {"fingerprint": self._known_fingerprint, "had_demonstrations": self.had_demonstrations}

    def set_state(self, state: dict[str, Any]) -> None:
        self._known_fingerprint, self.had_demonstrations = state["fingerprint"], state["had_demonstrations"]
        self._recognize()

    def follow(self, plan: BufferPlan) -> None:
        """Take other settings or another environment. The transitions are kept."""
        self.plan = plan
        self._observation_size = sum(map(math.prod, by_key(stored_shapes(plan.observation_space)).values()))
        if plan.env is not None:
            # Behind a wrapper that reshapes observations, VecNormalize's raw values don't fit the buffer.
            outermost = next(layer for layer in vec_layers(plan.env) if not isinstance(layer, _PASSIVE_WRAPPERS))
            self.normalizer = outermost if isinstance(outermost, VecNormalize) else None
        if self.demonstrations is not None:
            self.keep_demonstrations(self.demonstrations)
        if self._buffer is not None and (buffer := plan.convert(self._buffer)) is not self._buffer:
            self.replace(buffer, is_new=self.has_new_rows())

    # The buffer

    @property
    def buffer(self) -> ReplayBuffer:
        """It is built on first use, so that a model loaded to play allocates nothing."""
        if self._buffer is None:
            self._buffer = self.plan.build(self.plan.settings.buffer_size)
        return self._buffer

    def replace(self, buffer: ReplayBuffer | None, is_new: bool = True) -> None:
        """:param is_new: Whether ``new_observations`` has yet to give those of this buffer."""
        self._buffer, self.is_deleted = buffer, False
        #: The buffer's ``pos`` and ``size()`` when ``new_observations`` last looked.
        self._seen = (0, 0) if is_new or buffer is None else (buffer.pos, buffer.size())

    def adopt(self, buffer: ReplayBuffer, name: str, may_drop: bool = False) -> None:
        """Take a loaded buffer.

        :param may_drop: Keep only the newest transitions, if there are more than ``buffer_size``.
        """
        check_fits(buffer, self.plan.observation_space, self.plan.action_space, name)
        self.replace(self.plan.convert_loaded(buffer, may_drop))
        self._recognize()

    def _recognize(self) -> None:
        """Count the buffer's rows as seen if they are those that the model was saved with."""
        if self._known_fingerprint is not None and self.n_stored and self._checksum() == self._known_fingerprint:
            self.replace(self._buffer, is_new=False)

    def _checksum(self) -> int:
        buffer = self.buffer
        return zlib.crc32(b"".join(table[: buffer.size()].tobytes() for table in (buffer.rewards, buffer.actions)))

    @property
    def n_stored(self) -> int:
        return 0 if self._buffer is None else self._buffer.size() * self._buffer.n_envs

    def filled(self) -> list[ReplayBuffer]:
        """The buffers that batches come from."""
        logged = [] if self.demonstrations is None else [self.demonstrations.buffer]
        return [self.buffer, *logged] if self.n_stored else [*logged]

    def count_all(self) -> int:
        return self.n_stored + (0 if self.demonstrations is None else self.demonstrations.buffer.size())

    def return_range(self, gamma: float, bonus: float = 0.0) -> tuple[float, float]:
        """``buffer_range`` over all the filled buffers. No part of a log is older than another."""
        ranges = [
            buffer_range(buffer, self.normalizer, gamma, bonus, buffer is self._buffer, cost_weight=self.cost_weight)
            for buffer in self.filled()
        ]
        return min(low for low, _ in ranges), max(high for _, high in ranges)

    def add_demonstrations(self, runs: list[Transitions], share: float, imitation: float) -> Iterator[Any]:
        """Returns batches of the new observations, as the networks get them."""
        log = self.demonstrations or Demonstrations(self.plan.build_plain(1), share, imitation)
        first, log.share, log.imitation = log.buffer.size(), share, imitation
        log.add(runs, self.plan.build_plain, self.plan.env)
        self.keep_demonstrations(log)
        return self.observations(log.buffer, first, log.buffer.size())

    def keep_demonstrations(self, demonstrations: Demonstrations) -> None:
        self.plan.apply_to(demonstrations.buffer)
        demonstrations.follow(self.plan.env, self.normalizer, self.plan.adapter)
        self.demonstrations, self.had_demonstrations = demonstrations, True

    # What the observation scaler is fed

    def has_new_rows(self) -> bool:
        return self._buffer is not None and self._seen != (self._buffer.pos, self._buffer.size())

    def new_observations(self) -> Iterator[Any]:
        """Batches of the observations that were stored since the last call, by anyone, as the networks get them."""
        buffer, (old_pos, old_size) = self.buffer, self._seen
        self._seen = pos, size = buffer.pos, buffer.size()
        n_rows = size if size < old_size else max((pos - old_pos) % buffer.buffer_size, size - old_size)
        return self.observations(buffer, pos - n_rows, pos)

    def observations(self, buffer: ReplayBuffer, first: int, end: int) -> Iterator[Any]:
        """Batches of the observations in a range of rows, as the networks get them. Negative rows count from the end."""
        at_once = self._count_that_fits(buffer.n_envs)
        for start in range(first, end, at_once):
            stop = min(start + at_once, end)
            rows = slice(start, stop) if start >= 0 else np.arange(start, stop)
            obs = map_obs(lambda store, rows=rows: store[rows].reshape(-1, *store.shape[2:]), buffer.observations)  # type: ignore[misc]
            yield buffer._normalize_obs(obs, self.normalizer)

    def _count_that_fits(self, n_observations: int) -> int:
        return max(_NUMBERS_AT_ONCE // (n_observations * self._observation_size), 1)

    # Sampling

    def check_filled(self) -> None:
        if not self.count_all():
            raise ValueError(
                "The replay buffer is empty. Collect some steps, load a buffer, or add demonstrations before you train."
            )

    def can_sample(self) -> bool:
        """Hindsight needs a finished episode."""
        buffer = self.buffer
        return not isinstance(buffer, HerReplayBuffer) or bool(buffer.ep_length[: buffer.size()].any())

    def _draw(self, n_batches: int, batch_size: int, buffer: ReplayBuffer) -> list[Batch]:
        """Our own buffers give NumPy arrays, and any other gives tensors."""
        if not isinstance(buffer, TransitionBuffer):
            samples = [buffer.sample(batch_size, env=self.normalizer) for _ in range(n_batches)]
            return [Batch._make(getattr(sample, field, None) for field in Batch._fields) for sample in samples]
        if self.plan.memory_size is None:
            return self._with_costs(buffer.draw(n_batches, batch_size, self.normalizer)).split(n_batches)
        sizes: tuple[Any, Any, int] = self.plan.settings.sequence_length, self.plan.settings.burn_in, self.plan.memory_size
        return [self._with_costs(sample_sequences(buffer, batch_size, *sizes, self.normalizer)) for _ in range(n_batches)]

    def _with_costs(self, batch: Batch) -> Batch:
        if batch.costs is None and not self.cost_weight:
            return batch
        if batch.costs is None:
            raise ValueError("`cost_limit` needs the cost of each replayed step, and the buffer or the log has none.")
        return batch._replace(
            rewards=batch.rewards - self.cost_weight / reward_unit(self.normalizer) * batch.costs, costs=None
        )

    def sample(self, n_batches: int, batch_size: int, buffer: ReplayBuffer | None = None) -> list[Batch]:
        """Batches of tensors, by default from the model's own buffer."""
        buffer = buffer or self.buffer
        batches = self._draw(n_batches, batch_size, buffer)
        return list(map(buffer.on_device, batches)) if isinstance(buffer, TransitionBuffer) else batches

    def _batches(self, n_batches: int, batch_size: int) -> list[Batch]:
        log = self.demonstrations
        if log is None and not self.is_offline:
            return self._draw(n_batches, batch_size, self.buffer)
        if log is None:
            return [with_imitation(batch, 1.0) for batch in self.sample(n_batches, batch_size)]
        n_stored = 0 if self.is_offline else self.n_stored
        n_own = log.n_own(batch_size, n_stored) if n_stored and self.can_sample() else 0
        if self.plan.memory_size is not None:
            # Batches of sequences can't be joined, so the two buffers take turns.
            n_own = batch_size * (np.random.random() < n_own / batch_size)
            if n_own:
                return self.sample(n_batches, batch_size)
        logged = [batch._replace(indices=None) for batch in self.sample(n_batches, batch_size - n_own, log.buffer)]
        if log.imitation:
            logged = [with_imitation(batch, log.imitation_at(n_stored)) for batch in logged]
        return list(map(mix, self.sample(n_batches, n_own), logged)) if n_own else logged

    def feed(self, update: Callable[[Batch], UpdateResult], n_batches: int, batch_size: int, remaining: float) -> None:
        """Call ``update`` with each of so many batches, and tell the buffer what it found.

        :param remaining: The run's remaining progress, by which the importance weights anneal.
        """
        buffer: Any = self.buffer
        at_once = self._count_that_fits(batch_size)
        if isinstance(buffer, PrioritizedReplayBuffer):
            buffer.progress_remaining, at_once = remaining, min(at_once, _PRIORITIZED_BATCHES_AT_ONCE)
        elif isinstance(buffer, TransitionBuffer):
            buffer.favor_recent = self.plan.settings.favor_recent and not self.is_offline
        for done in range(0, n_batches, at_once):
            errors, marks = _Findings(), _Findings()
            for batch in self._batches(min(at_once, n_batches - done), batch_size):
                result = update(batch._replace(indices=None))
                errors.add(batch.indices, result.errors)
                marks.add(batch.indices, result.off_policy)
            if errors.values:
                buffer.update_priorities(*errors.joined())
            if marks.values:
                buffer.mark_off_policy(*marks.joined())
