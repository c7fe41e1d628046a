"""How SDAC picks actions while it collects."""

from dataclasses import dataclass

import numpy as np

from sb3_extra.common.parts import FieldState
from sb3_extra.sdac.networks import RULED_OUT

NOVELTY, SAMPLE, ARGMAX = range(3)
# For one action dimension. Several that all push astray for long wreck an episode, so they share these steps.
_LONGEST_HOLD = 60


@dataclass
class HeldLevels(FieldState):
    """The random numbers behind each environment's draws from the policy, held for k steps with a chance of 0.61 / k ** 2.

    Every single action is still a draw from the policy, but the errors of successive ones add up and don't cancel.
    """

    levels: np.ndarray
    left: list[int]

    @classmethod
    def none(cls) -> "HeldLevels":
        return cls(np.zeros((0, 0), np.float32), [])

    def step(self, n_envs: int, n_dims: int) -> np.ndarray:
        """The levels (n_envs, n_dims), above 0 and up to 1, at which to invert the policy's CDF."""
        if len(self.left) != n_envs:
            self.levels, self.left = np.zeros((n_envs, n_dims), np.float32), [0] * n_envs
        for index, left in enumerate(self.left):
            self.left[index] = (left or min(int(np.random.zipf(2)), max(_LONGEST_HOLD // n_dims, 1))) - 1
            if not left:
                self.levels[index] = 1 - np.random.random(n_dims)
        return self.levels


@dataclass
class Explorer(FieldState):
    """As published: the mode of each environment, and the step at which each bin was last used."""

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
