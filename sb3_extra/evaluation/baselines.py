"""Policies to be played in a model's place: those that have learned nothing, and the user's own."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_extra.envs.dict_obs import by_key
from sb3_extra.envs.translation import row

#: A function from one observation to an action, or a model.
Baseline = Callable[[Any], Any] | BaseAlgorithm


class RandomPolicy:
    """Draws each action evenly from the legal ones, with a generator of its own."""

    def __init__(self, action_space: spaces.Space, seed: int) -> None:
        self.action_space: Any = copy.deepcopy(action_space)
        self.action_space.seed(seed)

    def predict(self, observation: Any, *_: Any, action_masks: Any = None) -> tuple[np.ndarray, None]:
        space = self.action_space
        if action_masks is None:
            return np.array([self._action() for _ in next(iter(by_key(observation).values()))]), None
        sizes = np.full(space.shape, 2) if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        ends = np.cumsum(space.n if sizes is None else sizes)[:-1]
        choices = [[self._choice(np.flatnonzero(part)) for part in np.split(mask, ends)] for mask in action_masks]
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


#: The baselines that have learned nothing, by their kinds in a report's findings.
TRIVIAL = {"random": RandomPolicy, "idle": IdlePolicy}


class Rule:
    """A function of one observation as the environment gives it, in the place of a model's ``predict``."""

    def __init__(self, function: Any, env: VecEnv) -> None:
        self.function, self.n_envs = function, env.num_envs
        is_flattened = env.has_attr("own_observations")
        self.unflatten = env.get_attr("own_observations", [0])[0].unflatten if is_flattened else lambda obs: obs

    def predict(self, observation: Any, *_: Any) -> tuple[list[Any], None]:
        return [self.function(self.unflatten(row(observation, index))) for index in range(self.n_envs)], None


class OtherModel:
    """A model that is given unnormalised observations, and normalises them by its own statistics."""

    def __init__(self, model: BaseAlgorithm, normalizer: VecNormalize | None) -> None:
        self.model, self.normalizer = model, normalizer

    def predict(self, observation: Any, *arguments: Any, **masks: Any) -> tuple[Any, Any]:
        observation = observation if self.normalizer is None else self.normalizer.normalize_obs(observation)
        return self.model.predict(observation, *arguments, **masks)
