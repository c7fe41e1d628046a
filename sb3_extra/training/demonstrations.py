"""Logged transitions, which are never overwritten and keep a share of each batch (RLPD, arXiv 2302.02948)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_extra.buffers.batches import Batch, Transitions
from sb3_extra.buffers.packing import pack, unpack
from sb3_extra.buffers.replay import TransitionBuffer
from sb3_extra.buffers.tools import all_transitions
from sb3_extra.envs.adapter import Adapter
from sb3_extra.envs.dict_obs import map_obs
from sb3_extra.logged.masks import mask_pairs
from sb3_extra.logged.wrappers import normalize_stacks, normalizers_of, update_statistics
from sb3_extra.nets.memory import Sequences
from sb3_extra.nets.recurrent import WithMemory

# The model's own transitions get their full share of a batch once there are this many for each of their places in it.
_TRANSITIONS_PER_PLACE = 8
# Keeps the passes of a policy's memory over the log cheap beside the updates: so many logged steps for each.
_RECALLED_PER_UPDATE = 128


def with_imitation(batch: Batch, weight: float) -> Batch:
    return batch._replace(imitation=th.full_like(batch.rewards, weight))


def _join(own: Any, logged: Any) -> Any:
    if isinstance(own, dict):
        return {key: _join(own[key], part) for key, part in logged.items()}
    return own if own is None else th.cat([own.to(logged.dtype), logged])


def _like(batch: Batch, other: Batch) -> Batch:
    """Give a batch the weights and masks that it lacks and the other has, with no effect."""
    ones = {
        name: part.new_ones(len(batch.rewards), *part.shape[1:])
        for name in ("weights", "action_masks", "next_action_masks")
        if getattr(batch, name) is None and (part := getattr(other, name)) is not None
    }
    return batch._replace(**ones, indices=None)


class LogBuffer(TransitionBuffer):
    """Holds values that no ``VecNormalize`` has scaled, so that they always get the statistics that the policy gets."""

    #: Those whose *scaled* values the model's own buffer stores, as when a frame stack lies outside them.
    inner_normalizers: Sequence[VecNormalize] = ()

    def _normalize_obs(self, obs: Any, env: VecNormalize | None = None) -> Any:  # type: ignore[override]
        for normalizer in self.inner_normalizers:
            obs = normalize_stacks(normalizer, obs)
        return super()._normalize_obs(obs, env)

    def _normalize_reward(self, reward: np.ndarray, env: VecNormalize | None = None) -> np.ndarray:  # type: ignore[override]
        for normalizer in self.inner_normalizers:
            reward = normalizer.normalize_reward(reward)
        return super()._normalize_reward(reward, env)

    def __getstate__(self) -> dict[str, Any]:
        return pack(self, vars(self) | {"inner_normalizers": ()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(unpack(state))


@dataclass
class Demonstrations:
    """
    :param share: Of each batch.
    :param imitation: The weight of staying near the logged actions, while the model has no experience of its own.
    """

    buffer: LogBuffer
    share: float
    imitation: float
    updates_until_recall: int = 0

    def follow(self, env: VecEnv | None, normalizer: VecNormalize | None, adapter: Adapter) -> None:
        """Take another environment, or masks that the model has found in an ``info`` since the log was added.

        :param normalizer: The one that is given to the buffers with each draw.
        """
        log = self.buffer
        log.inner_normalizers = [layer for layer in normalizers_of(env) if layer is not normalizer]
        if adapter.uses_masks and log.action_masks is None:
            pairs = mask_pairs(all_transitions(log), adapter.actions)
            log.action_masks = np.zeros((log.buffer_size, 1, *pairs.shape[1:]), bool)
            log.action_masks[: log.size(), 0] = pairs

    def add(self, runs: list[Transitions], build: Callable[[int], LogBuffer], env: VecEnv | None) -> None:
        """Append steps, and count them in the statistics of the environment's ``VecNormalize``. Call ``follow`` next.

        :param build: Makes an empty buffer of a given size. Each is twice as large as it need be, so that growth is linear.
        """
        old, size = self.buffer, self.buffer.size() + sum(len(run.rewards) for run in runs)
        if size > old.buffer_size:
            self.buffer = build(2 * size)
            if old.size():
                self.buffer.extend(all_transitions(old))
        for run in runs:
            self.buffer.extend(run)
            update_statistics(normalizers_of(env), run.observations, run.rewards, run.dones)
        self.updates_until_recall = 0

    def n_own(self, batch_size: int, n_stored: int) -> int:
        """How many of a batch come from the model's own ``n_stored`` transitions. A handful mustn't be learnt by heart."""
        count = min(batch_size - max(round(self.share * batch_size), 1), n_stored // _TRANSITIONS_PER_PLACE)
        return count if count > 1 else 0  # Hindsight can't sample a single one.

    def imitation_at(self, n_stored: int) -> float:
        """It fades with the log's share of all that the model has seen, so that the model can come to do better."""
        return self.imitation * (self.buffer.size() / (self.buffer.size() + n_stored)) ** 2

    @th.no_grad()
    def keep_memory_fresh(self, policy: WithMemory, normalizer: VecNormalize | None, n_updates: int) -> None:
        """A log has no states of the memory for its sequences to start from, so now and then the policy reads it through."""
        self.updates_until_recall -= n_updates
        if self.updates_until_recall > 0:
            return
        log, n_rounds = self.buffer, 0
        ends = log.dones[: log.size(), 0] > 0
        log.memory_states = states = policy.memory.blank(log.buffer_size)[:, None]
        rows = np.flatnonzero(np.roll(ends, 1))
        while len(rows := rows[~ends[rows]]):
            obs = map_obs(log.tensor, log.observations_at(0, rows, normalizer))
            state = policy.recall(policy.collecting_network, Sequences.step(obs, log.tensor(states[rows, 0])))[1]
            rows, n_rounds = rows + 1, n_rounds + 1
            states[rows, 0] = state.cpu().numpy()
        self.updates_until_recall = max(n_rounds, log.size() // _RECALLED_PER_UPDATE)


def mix(own: Batch, logged: Batch) -> Batch:
    """The model's own rows come first, and ``indices`` are theirs alone."""
    if logged.imitation is not None:
        own = with_imitation(own, 0.0)
    return Batch(*map(_join, _like(own, logged), _like(logged, own)))._replace(indices=own.indices)
