"""Notice episodes that found nothing, so that the next ones explore throughout."""

from dataclasses import dataclass, field

import numpy as np

from sb3_extra.common.parts import FieldState


@dataclass
class Stuck(FieldState):
    """An episode whose return equals the worst so far has found nothing. That seldom happens where rewards guide the way.

    At most every second episode is given up to exploring, so that the policy's own are still seen.
    """

    worst: float | None = None
    #: For each environment, the return of its episode so far, and whether that episode is for exploring.
    returns: list[float] = field(default_factory=list)
    is_exploring: list[bool] = field(default_factory=list)

    def step(self, rewards: np.ndarray, dones: np.ndarray, chance: float) -> None:
        """:param chance: That an episode for exploring follows one that found nothing."""
        if not self.returns:
            self.returns, self.is_exploring = [0.0] * len(dones), [False] * len(dones)
        self.returns = [total + reward for total, reward in zip(self.returns, rewards.tolist(), strict=True)]
        for index in dones.nonzero()[0].tolist():
            total, self.returns[index] = self.returns[index], 0.0
            self.is_exploring[index] = total == self.worst and not self.is_exploring[index] and np.random.random() < chance
            self.worst = total if self.worst is None else min(self.worst, total)
