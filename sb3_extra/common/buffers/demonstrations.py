"""Logged transitions, which are never overwritten and keep a share of each batch (RLPD, arXiv 2302.02948)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_extra.common.buffers.replay import Batch, TransitionBuffer
from sb3_extra.common.envs.dict_obs import by_key, map_obs, take_rows
from sb3_extra.common.nets.memory import Sequences
from sb3_extra.common.nets.recurrent import WithMemory
from sb3_extra.common.rl.returns import discounted_sums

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


@dataclass
class Demonstrations:
    """
    :param share: Of each batch.
    :param imitation: The weight of staying near the logged actions, while the model has no experience of its own.
    """

    buffer: TransitionBuffer
    share: float
    imitation: float
    updates_until_recall: int = 0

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


def update_normalizer(normalizer: VecNormalize, log: TransitionBuffer) -> None:
    """Move the statistics as playing the logged steps would have."""
    if not normalizer.training:
        return
    for start in range(0, log.size(), 1000) if normalizer.norm_obs else ():
        obs = by_key(take_rows(log.observations, (np.arange(start, min(start + 1000, log.size())), 0)))
        for key, statistics in by_key(normalizer.obs_rms).items():
            statistics.update(obs[key])
    # VecNormalize sums rewards from the episode's start on.
    rewards, goes_on = log.rewards[: log.size(), 0], np.roll(log.dones[: log.size(), 0], 1) == 0
    normalizer.ret_rms.update(discounted_sums(rewards[::-1].astype(np.float64), normalizer.gamma * goes_on[::-1]))
