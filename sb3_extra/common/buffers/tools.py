"""Operations on any SB3 replay buffer: ours, SB3's own or a user's."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_extra.common.buffers.frames import FrameView
from sb3_extra.common.buffers.prioritized import PrioritizedReplayBuffer
from sb3_extra.common.buffers.replay import MASKS_KEY, MEMORY_KEY, TransitionBuffer
from sb3_extra.common.envs.dict_obs import by_key, take_rows
from sb3_extra.common.envs.masks import LAST_MASK_KEY


def oldest_first(buffer: ReplayBuffer) -> np.ndarray:
    """The filled rows, in the order in which they were written."""
    shares_rows = buffer.optimize_memory_usage and not isinstance(buffer, TransitionBuffer)
    n_rows = buffer.size() - (buffer.full and shares_rows)
    return np.arange(buffer.pos - n_rows, buffer.pos) % buffer.buffer_size


def with_masks(infos: list[dict[str, Any]], dones: np.ndarray, before: np.ndarray, after: np.ndarray) -> list[dict[str, Any]]:
    """A step's infos, with the action masks that a buffer takes from them."""
    pairs = np.stack([before, after], axis=1)
    for index in dones.nonzero()[0]:  # There, ``after`` belongs to the next episode.
        timed_out = infos[index].get("TimeLimit.truncated", False)
        pairs[index, 1] = np.ravel(infos[index].get(LAST_MASK_KEY, False)) if timed_out else True
    return [info | {MASKS_KEY: pair} for info, pair in zip(infos, pairs, strict=True)]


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
    buffer.timeouts[buffer.pos - 1, unfinished] = isinstance(buffer, TransitionBuffer) or not buffer.optimize_memory_usage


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
    rows = rows[times]
    cut = times == len(oldest_first(source)) - 1
    cut[-1] = source.n_envs != target.n_envs
    cut &= source.dones[rows, envs] == 0
    dones = np.maximum(source.dones[rows, envs], cut)
    timeouts = np.maximum(source.timeouts[rows, envs], cut) > 0
    tables = {MASKS_KEY: getattr(source, "action_masks", None), MEMORY_KEY: getattr(source, "memory_states", None)}
    old_infos = getattr(source, "infos", None)

    for step, index in enumerate(zip(rows, envs, strict=True)):
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": timeout} for timeout in timeouts[step]]
        for position, info in zip(zip(*index, strict=True), infos, strict=True):
            info.update({key: table[position] for key, table in tables.items() if table is not None})
            if old_infos is not None:
                info.update(old_infos[position] | info)
        if hasattr(source, "next_observations"):
            next_obs = take_rows(source.next_observations, index)
        else:
            next_obs = take_rows(source.observations, ((index[0] + 1) % source.buffer_size, index[1]))
        target.add(
            take_rows(source.observations, index), next_obs, source.actions[index], source.rewards[index], dones[step], infos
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
