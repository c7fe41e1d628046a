"""Operations on any SB3 replay buffer: ours, SB3's own or a user's."""

import contextlib
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_extra.buffers.batches import Step, Transitions
from sb3_extra.buffers.frames import FrameView
from sb3_extra.buffers.prioritized import PrioritizedReplayBuffer
from sb3_extra.buffers.replay import TransitionBuffer, stored_shapes
from sb3_extra.envs.dict_obs import by_key, take_rows


def _shares_rows(buffer: ReplayBuffer) -> bool:
    """Whether it is SB3's kind that keeps each next observation as the observation of the next row."""
    return buffer.optimize_memory_usage and not isinstance(buffer, TransitionBuffer)


def oldest_first(buffer: ReplayBuffer) -> np.ndarray:
    """The filled rows, in the order in which they were written."""
    n_rows = buffer.size() - (buffer.full and _shares_rows(buffer))
    return np.arange(buffer.pos - n_rows, buffer.pos) % buffer.buffer_size


def add_step(buffer: ReplayBuffer, step: Step) -> None:
    if isinstance(buffer, TransitionBuffer):
        buffer.add_step(step)
    else:
        buffer.add(*step[:6])


def check_fits(buffer: ReplayBuffer, observation_space: spaces.Space, action_space: spaces.Space, name: str) -> None:
    """:param action_space: That of the actions as they are stored."""
    if (buffer.obs_shape, buffer.action_dim) != (stored_shapes(observation_space), math.prod(action_space.shape or ())):
        raise ValueError(
            f"{name} holds observations from {buffer.observation_space} and actions from {buffer.action_space}, but this "
            f"model stores {observation_space} and {action_space}. Load a buffer from the same task."
        )


def cut_episodes(buffer: ReplayBuffer) -> None:
    """Mark unfinished episodes as ended by a time limit, so that no return runs on into the next one."""
    if buffer.size() == 0:
        return
    if isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            buffer.truncate_last_trajectory()
        return
    unfinished = buffer.dones[buffer.pos - 1] == 0
    buffer.dones[buffer.pos - 1, unfinished] = 1
    # Where SB3's buffer shares rows, the reset overwrites the next observation, so it must not be bootstrapped from.
    buffer.timeouts[buffer.pos - 1, unfinished] = not _shares_rows(buffer)


def _steps_at(buffer: ReplayBuffer, rows: np.ndarray, envs: np.ndarray, is_last: np.ndarray) -> Transitions:
    """The steps at these places. Where ``is_last``, an unfinished episode is ended as by a time limit."""
    index, cut = (rows, envs), is_last & (buffer.dones[rows, envs] == 0)
    if _shares_rows(buffer):
        next_obs = buffer.observations[(rows + 1) % buffer.buffer_size, envs]
    else:
        next_obs = take_rows(buffer.next_observations, index)
    further = (buffer.action_masks, buffer.costs) if isinstance(buffer, TransitionBuffer) else ()
    return Transitions(
        take_rows(buffer.observations, index),
        next_obs,
        buffer.actions[index],
        buffer.rewards[index],
        np.maximum(buffer.dones[index], cut),
        np.maximum(buffer.timeouts[index], cut),
        *(None if table is None else table[index] for table in further),
    )


def all_transitions(buffer: ReplayBuffer) -> Transitions:
    """One environment's steps after another's, oldest first, with the unfinished episodes ended as by a time limit."""
    rows = oldest_first(buffer)
    envs, times = np.indices((buffer.n_envs, len(rows))).reshape(2, -1)
    return _steps_at(buffer, rows[times], envs, times == len(rows) - 1)


def transfer(source: ReplayBuffer, target: ReplayBuffer) -> None:
    """Add all of a buffer's transitions and priorities to an empty one, which may have another number of environments.

    Each environment's history is laid end to end and dealt out again in equal runs. A few transitions are stored twice
    where the runs don't come out even.
    """
    rows = oldest_first(source)
    if not len(rows):
        return
    n_transitions = len(rows) * source.n_envs
    n_rows = -(-n_transitions // target.n_envs)
    envs, times = np.divmod(np.arange(n_rows * target.n_envs).reshape(target.n_envs, n_rows).T % n_transitions, len(rows))
    is_last, rows = times == len(rows) - 1, rows[times]
    is_last[-1] = source.n_envs != target.n_envs
    memory = source.memory_states if isinstance(source, TransitionBuffer) else None
    for row, env, last in zip(rows, envs, is_last, strict=True):
        steps = _steps_at(source, row, env, last)
        infos: Any = source.infos[row, env] if isinstance(source, HerReplayBuffer) else [{}] * target.n_envs
        infos = [info | {"TimeLimit.truncated": timeout > 0} for info, timeout in zip(infos, steps.timeouts, strict=True)]
        masks = (None, None) if steps.action_masks is None else steps.action_masks.swapaxes(0, 1)
        add_step(
            target, Step(*steps[:5], infos, masks[0], masks[1], None if memory is None else memory[row, env], steps.costs)
        )
    if isinstance(source, PrioritizedReplayBuffer) and isinstance(target, PrioritizedReplayBuffer):
        positions = np.arange(n_rows * target.n_envs) % target.priorities.size
        power = target.alpha / source.alpha if source.alpha else 1.0
        target.tree.set(positions, source.priorities[rows, envs].reshape(-1) ** power)
        target.top_priority = source.top_priority**power if source.top_priority else 0.0


def _machine_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for container_limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(container_limit).read_text()))
    return min(limits)


def check_memory(buffer: ReplayBuffer, n_more: int) -> None:
    """Refuse to start a run whose transitions the machine can't hold."""
    size = 0
    for store in (store for value in vars(buffer).values() for store in by_key(value).values()):
        if isinstance(store, FrameView):
            size += store.store.bytes_per_transition if store.side == 0 else 0
        elif isinstance(store, np.ndarray) and store.shape[:2] == (buffer.buffer_size, buffer.n_envs):
            size += store.nbytes // (buffer.buffer_size * buffer.n_envs)
    n_stored, memory = min(buffer.size() * buffer.n_envs + n_more, buffer.buffer_size * buffer.n_envs), _machine_memory()
    if n_stored * size > memory:
        raise MemoryError(
            f"This run would store {n_stored:,.0f} transitions in {n_stored * size / 1e9:.1f} GB, and the machine has "
            f"{memory / 1e9:.1f} GB. Set `buffer_size` to {int(0.8 * memory / size):,} or less, or shrink the observations."
        )
