"""Temporally extended epsilon-greedy (arXiv 2006.01782): hold one random action for a burst of steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sb3_extra.common.parts import FieldState
from sb3_extra.envs import action_grid

# A burst lasts n steps with a chance of 0.61 / n ** 2, up to this many. That makes 3.8 steps on average.
LONGEST = 100


@dataclass
class Bursts(FieldState):
    """The action that each environment holds, as bins, and for how many more steps."""

    bins: np.ndarray
    left: list[int]

    @classmethod
    def none(cls) -> "Bursts":
        return cls(np.zeros((0, 0), np.int64), [])

    def interrupt(
        self,
        choose: Callable[[], np.ndarray],
        grid: action_grid.ActionGrid,
        n_envs: int,
        rate: float,
        masks: np.ndarray | None,
        at_once: Sequence[bool] = (),
    ) -> np.ndarray:
        """The bins of ``choose``, except where a burst is under way. One ends early when its action becomes illegal.

        :param rate: The chance that one starts, in each environment that has none.
        :param at_once: For each environment, whether one starts for certain.
        """
        if len(self.left) != n_envs:
            self.bins, self.left = np.zeros((n_envs, grid.n_dims), np.int64), [0] * n_envs
        legal = None if masks is None else grid.allows(self.bins, masks)
        for index, left in enumerate(self.left):
            self.left[index] = max(left - 1, 0) if legal is None or legal[index] else 0
            if not self.left[index] and (np.random.random() < rate or (at_once and at_once[index])):
                self.left[index] = min(int(np.random.zipf(2)), LONGEST)
                self.bins[index] = grid.random(1, None if masks is None else masks[index : index + 1])[0]
        if all(self.left):
            return self.bins.copy()
        return np.where(np.array(self.left)[:, None] > 0, self.bins, choose()) if any(self.left) else choose()
