"""How SDAC picks actions while it collects for the published update."""

from dataclasses import dataclass

import numpy as np

from sb3_extra.common.parts import FieldState
from sb3_extra.sdac.networks import RULED_OUT

NOVELTY, SAMPLE, ARGMAX = range(3)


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
