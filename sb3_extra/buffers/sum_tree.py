"""Draw indices in proportion to their weights."""

from itertools import pairwise

import numpy as np

# NumPy's cost is per call, so a wide, shallow tree beats a binary one: a million leaves take 5 levels.
_FANOUT = 16
# Products with these are several times quicker than ``sum`` and ``cumsum`` along so short an axis.
_SUM, _RUNNING_SUM = np.ones(_FANOUT), np.tri(_FANOUT)


class SumTree:
    """Each node holds the sum of its children. Sums are recomputed, never adjusted, so rounding can't build up."""

    def __init__(self, size: int) -> None:
        self.levels: list[np.ndarray] = []
        while not self.levels or size > 1:
            size = -(-size // _FANOUT)
            self.levels.append(np.zeros((size, _FANOUT)))

    @property
    def weights(self) -> np.ndarray:
        return self.levels[0].reshape(-1)

    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        self.weights[indices] = weights
        for children, level in pairwise(self.levels):
            if len(children) <= len(indices):
                level.reshape(-1)[: len(children)] = children.dot(_SUM)
            else:
                indices = indices // _FANOUT
                level.reshape(-1)[indices] = children.take(indices, axis=0).dot(_SUM)

    def sample(self, n: int) -> np.ndarray:
        """A fresh draw at each level, so that an index of weight zero is never reached."""
        draws, running = np.random.random((len(self.levels), n)), self.levels[-1][0].cumsum()
        indices = running.searchsorted(draws[0] * running[-1], "right")
        for level, draw in zip(self.levels[-2::-1], draws[1:], strict=True):
            running = _RUNNING_SUM.dot(level.take(indices, axis=0).T)
            is_passed = running[:-1] <= draw * running[-1]
            indices = indices * _FANOUT + np.add.reduce(is_passed.view(np.uint8), axis=0, dtype=np.uint8)
        return indices
