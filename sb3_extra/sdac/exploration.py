"""How SDAC picks actions while it collects."""

from dataclasses import dataclass

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_extra.common.buffers.tools import oldest_first
from sb3_extra.common.exploration.state import FieldState
from sb3_extra.sdac.networks import RULED_OUT

NOVELTY, SAMPLE, ARGMAX = range(3)
# A reward is sparse if no more than this share of the newest ones is news, and is found once there are this many.
_NEWEST, _SPARSE_SHARE, _ENOUGH_NEWS = 50_000, 0.02, 3
_RATE_ONCE_FOUND = 0.2


@dataclass
class Explorer(FieldState):
    """The mode of each environment, and the step at which each bin was last used."""

    modes: np.ndarray
    last_used: np.ndarray
    n_steps: int = 0

    @classmethod
    def new(cls, sizes: np.ndarray) -> "Explorer":
        exists = np.arange(sizes.max()) < sizes[:, None]
        return cls(np.zeros(0, np.int64), np.where(exists, -1, np.iinfo(np.int64).max))

    def choose(
        self, logits: np.ndarray, mode_probabilities: tuple[float, ...], interval: int, novelty_rate: float
    ) -> np.ndarray:
        """(n_envs, n, m) -> bins (n_envs, n)"""
        n_envs, n_dims, _ = logits.shape
        if self.n_steps % interval == 0 or len(self.modes) != n_envs:
            self.modes = np.random.choice(3, (n_envs,), p=np.divide(mode_probabilities, sum(mode_probabilities)))
        self.n_steps += 1
        # The argmax after adding Gumbel noise is a sample from the softmax.
        bins = (logits + np.random.gumbel(size=logits.shape) * (self.modes != ARGMAX)[:, None, None]).argmax(-1)
        novel = np.random.random(bins.shape) < (self.modes == NOVELTY)[:, None] * (novelty_rate / n_dims)
        if not novel.any():
            return bins
        return np.where(novel, np.where(logits > RULED_OUT, self.last_used, np.inf).argmin(-1), bins)

    def note(self, bins: np.ndarray) -> None:
        """Record the bins that ran."""
        self.last_used[np.arange(bins.shape[1]), bins] = self.n_steps


def search_rate(buffer: ReplayBuffer) -> float:
    """The chance of a burst that the rewards call for: 1 until a sparse reward is found, and 0 for a dense one.

    A reward is no news if it is a constant and a cost of the action, which says nothing of where to go.
    """
    rows = oldest_first(buffer)[-max(_NEWEST // buffer.n_envs, 1) :]
    rewards = buffer.rewards[rows].ravel().astype(np.float64)
    actions = buffer.actions[rows].reshape(len(rewards), -1)
    terms = np.column_stack([np.ones(len(rewards)), actions**2, np.abs(actions)])
    low, high = np.quantile(rewards, [_SPARSE_SHARE, 1 - _SPARSE_SHARE])
    usual = (low <= rewards) & (rewards <= high)
    errors = rewards - terms @ np.linalg.lstsq(terms[usual], rewards[usual], rcond=None)[0]
    n_news = np.count_nonzero(np.abs(errors) > 1e-3 * (high - low) + 1e-6 * abs(high))
    return 0.0 if n_news > _SPARSE_SHARE * len(rewards) else 1.0 if n_news < _ENOUGH_NEWS else _RATE_ONCE_FOUND
