"""Explore by holding each random choice for several steps, so that successive errors add up and don't cancel.

This is the idea of temporally extended epsilon-greedy (arXiv 2006.01782), for any policy that is drawn by its inverse CDF.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sb3_extra.common.parts import FieldState
from sb3_extra.envs.action_grid import ActionGrid

# For one action dimension. Several that all push astray for long wreck an episode, so they share these steps.
_LONGEST = 60


def _longest_hold(n_dims: int) -> int:
    return max(_LONGEST // n_dims, 1)


@functools.cache
def _mean_hold(n_dims: int) -> float:
    longest = _longest_hold(n_dims)
    return longest - sum((longest - steps) * 6 / (math.pi * steps) ** 2 for steps in range(1, longest))


def _uniform_bins(levels: np.ndarray, grid: ActionGrid, masks: np.ndarray | None) -> np.ndarray:
    """The bins at these levels of the CDF of a uniform choice among the legal ones."""
    if masks is None:
        return np.ceil(levels * grid.sizes).astype(np.int64) - 1
    counts = [part.cumsum(1) for part in np.split(masks, grid.sizes.cumsum()[:-1], axis=1)]
    return np.stack([(each < level[:, None] * each[:, -1:]).sum(1) for each, level in zip(counts, levels.T, strict=True)], 1)


@dataclass
class Holds(FieldState):
    """Uniform random numbers for each environment, which are drawn anew after k steps with a chance of 0.61 / k ** 2."""

    #: (n_envs, 1 + n_dims), above 0 and up to 1. The first decides on a burst, and the rest are the ``levels``.
    numbers: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    #: For how many more steps each environment keeps its numbers.
    left: list[int] = field(default_factory=list)

    def step(self, n_envs: int, n_dims: int) -> None:
        if len(self.left) != n_envs:
            self.numbers, self.left = np.zeros((n_envs, 1 + n_dims), np.float32), [0] * n_envs
        for index, left in enumerate(self.left):
            self.left[index] = (left or min(int(np.random.zipf(2)), _longest_hold(n_dims))) - 1
            if not left:
                self.numbers[index] = 1 - np.random.random(1 + n_dims)

    @property
    def levels(self) -> np.ndarray:
        """(n_envs, n_dims): where to invert the CDF of each action dimension."""
        return self.numbers[:, 1:]

    def with_bursts(
        self, choose: Callable[[], np.ndarray], grid: ActionGrid, rate: float, masks: np.ndarray | None
    ) -> np.ndarray:
        """The bins of ``choose``, except in a burst, which is a hold that draws from the uniform policy.

        :param rate: The chance that a burst starts at a step that belongs to none.
        """
        steps_in_bursts = rate * _mean_hold(grid.n_dims)
        share = steps_in_bursts / (steps_in_bursts + (1 - rate))
        in_burst = [number <= share for number in self.numbers[:, 0].tolist()]
        if not any(in_burst):
            return choose()
        bins = _uniform_bins(self.levels, grid, masks)
        return bins if all(in_burst) else np.where(np.array(in_burst)[:, None], bins, choose())
