"""Keep the statistics of the workers' normalising wrappers, and of the parent's, in step.

A worker reports the moments of the samples that it has added, and gets the merged statistics back.
"""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_extra.envs.layers import gym_layers, gym_parts, running_statistics, vec_layers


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
    """Those of each ``VecNormalize``, and of Gymnasium's normalising wrappers, which all the environments come to share."""

    def __init__(self, env: VecEnv) -> None:
        normalizers = [layer for layer in vec_layers(env) if isinstance(layer, VecNormalize)]
        by_env = [
            [value for layer in gym_layers(part) for value in vars(layer).values() if isinstance(value, RunningMeanStd)]
            for part in gym_parts(env)
        ]
        #: The running statistics that are kept equal.
        self.groups = [(running,) for layer in normalizers for running in running_statistics(layer)]
        self.groups += zip(*by_env, strict=True)
        self._known = self.get()

    def get(self) -> list[Moments]:
        return [_moments(group[0]) for group in self.groups]

    def set(self, moments: list[Moments]) -> None:
        self._known = moments
        for group, values in zip(self.groups, moments, strict=True):
            for running in group:
                running.mean, running.var, running.count = values

    def added(self) -> list[list[Moments]]:
        """The samples that the wrappers have seen since the last ``set`` or ``add``."""
        pairs = zip(self.groups, self._known, strict=True)
        return [[added_since(known, _moments(running)) for running in group] for group, known in pairs]

    def add(self, added: list[list[Moments]]) -> None:
        for group, parts in zip(self.groups, added, strict=True):
            for values in parts:
                if values.n:
                    group[0].update_from_moments(*values)
        self.set(self.get())


def _moments(running: Any) -> Moments:
    return Moments(running.mean, running.var, running.count)
