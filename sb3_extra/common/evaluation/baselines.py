"""Policies that have learned nothing, to be played in a model's place."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_extra.common.envs.dict_obs import by_key


class RandomPolicy:
    """Draws each action evenly from the legal ones, with a generator of its own."""

    def __init__(self, action_space: spaces.Space, seed: int) -> None:
        self.action_space: Any = copy.deepcopy(action_space)
        self.action_space.seed(seed)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, None]:
        space = self.action_space
        if action_masks is None:
            return np.array([self._action() for _ in next(iter(by_key(observation).values()))]), None
        sizes = np.full(space.shape, 2) if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        ends = np.cumsum(space.n if sizes is None else sizes)[:-1]
        choices = [[self._choice(np.flatnonzero(part)) for part in np.split(row, ends)] for row in action_masks]
        return np.reshape(choices, (-1, *space.shape)).astype(space.dtype) + getattr(space, "start", 0), None

    def _action(self) -> Any:
        return self.action_space.sample()

    def _choice(self, legal: np.ndarray) -> int:
        return self.action_space.np_random.choice(legal)


class IdlePolicy(RandomPolicy):
    """Does as little as the space allows: the action nearest to zero, or the first legal one."""

    def _action(self) -> Any:
        space = self.action_space
        zero = np.zeros(space.shape, space.dtype)
        return zero.clip(space.low, space.high) if isinstance(space, spaces.Box) else zero + getattr(space, "start", 0)

    def _choice(self, legal: np.ndarray) -> int:
        return legal[0]
