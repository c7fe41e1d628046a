"""Turn a network's outputs, which are best near 1, into the task's units of reward and of action."""

import math

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

# The size of a return, in typical rewards, unless the discount allows fewer.
_REWARDS_PER_RETURN = 20.0


class ValueUnit(nn.Module):
    """Multiplies by the size of a return, which it takes from the root mean square of all rewards so far."""

    count: th.Tensor
    size: th.Tensor

    def __init__(self) -> None:
        super().__init__()
        #: Rewards are counted from the first that isn't 0.
        self.register_buffer("count", th.zeros(()))
        self.register_buffer("size", th.ones(()))

    def observe(self, rewards: np.ndarray, gamma: float) -> None:
        horizon = 1 / max(1 - gamma, 1 / _REWARDS_PER_RETURN)
        before, added = int(self.count), float(np.square(rewards, dtype=np.float64).sum()) * horizon**2
        if before or added:
            count = before + len(rewards)
            self.size.fill_(min(math.sqrt((float(self.size) ** 2 * before + added) / count), 1e30))
            self.count.fill_(count)

    def forward(self, values: th.Tensor) -> th.Tensor:
        return values * self.size


class ActionUnit(nn.Module):
    """Maps -1 and 1 to the bounds of a Box."""

    low: th.Tensor
    high: th.Tensor
    centre: th.Tensor
    radius: th.Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        radius = (high - low) / 2
        is_bounded = radius < 1e15  # The largest float stands for no bound at all.
        centre, radius = np.where(is_bounded, [low, high], 0).mean(0), np.where(is_bounded & (radius > 0), radius, 1)
        parts = {"low": low, "high": high, "centre": centre, "radius": radius}
        for name, values in parts.items():
            self.register_buffer(name, th.tensor(values, dtype=th.float32))

    def forward(self, outputs: th.Tensor) -> th.Tensor:
        return self.centre + self.radius * outputs

    def overshoot(self, means: th.Tensor) -> th.Tensor:
        """The squared distance by which each row lies outside the bounds, in radii."""
        return ((means - means.clamp(self.low, self.high)) / self.radius).square().sum(1)
