"""Keep the ``VecNormalize`` statistics of the workers and of the parent in step.

A worker reports the moments of the samples that it has added, and gets the merged statistics back.
"""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_extra.common.envs.layers import running_statistics, vec_layers


class Moments(NamedTuple):
    mean: Any
    var: Any
    n: float


def added_since(before: Moments, now: Moments) -> Moments:
    """The moments of the samples that took ``before`` to ``now``: Chan's merge, solved for its second operand."""
    n = now.n - before.n
    if n < 0.5:
        return Moments(now.mean, now.var, 0.0)
    shift = (now.mean - before.mean) * now.n / n
    squares = now.var * now.n - before.var * before.n - np.square(shift) * before.n * n / now.n
    return Moments(before.mean + shift, np.maximum(squares, 0.0) / n, n)


class Statistics:
    """The running statistics of every ``VecNormalize`` around an environment."""

    def __init__(self, env: VecEnv) -> None:
        self.normalizers = [layer for layer in vec_layers(env) if isinstance(layer, VecNormalize)]

    def _members(self) -> list[RunningMeanStd]:
        return [member for layer in self.normalizers for member in running_statistics(layer)]

    def get(self) -> list[Moments]:
        return [Moments(member.mean, member.var, member.count) for member in self._members()]

    def set(self, moments: list[Moments]) -> None:
        for member, values in zip(self._members(), moments, strict=True):
            member.mean, member.var, member.count = values

    def add(self, moments: list[Moments]) -> None:
        for member, values in zip(self._members(), moments, strict=True):
            if values.n:
                member.update_from_moments(*values)
