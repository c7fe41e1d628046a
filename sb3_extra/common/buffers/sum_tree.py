"""Draw indices in proportion to their weights."""

import numpy as np

# NumPy's cost is per call, so a wide, shallow tree beats a binary one: a million leaves take 5 levels.
_FANOUT = 16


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
        for level in self.levels:
            level.reshape(-1)[indices] = weights
            indices = indices // _FANOUT
            weights = level.take(indices, axis=0).sum(axis=1)

    def sample(self, n: int) -> np.ndarray:
        """A fresh draw at each level, so that an index of weight zero is never reached."""
        indices = np.zeros(n, dtype=np.int64)
        for level, draw in zip(reversed(self.levels), np.random.random((len(self.levels), n, 1)), strict=True):
            running = level.take(indices, axis=0).cumsum(axis=1)
            indices = indices * _FANOUT + (running > draw * running[:, -1:]).argmax(axis=1)
        return indices
