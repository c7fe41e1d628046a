"""Stop a NaN or an infinity from the environment before it reaches anything that is kept."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_extra.common.envs.dict_obs import map_obs
from sb3_extra.common.envs.layers import running_statistics
from sb3_extra.common.envs.reuse import step_unshared
from sb3_extra.common.fast.quick_step import can_step_quickly, quick_step


class NonFiniteError(ValueError):
    """The environment returned a NaN or an infinity."""


def _first_bad_row(values: Any) -> int | None:
    """The first index along the leading axis that holds a NaN or an infinity."""
    if type(values) is not np.ndarray:
        if isinstance(values, dict):
            return next((row for part in values.values() if (row := _first_bad_row(part)) is not None), None)
        values = np.asarray(values)
    if values.dtype.kind != "f":
        return None
    # A Python sum is several times quicker than NumPy's reductions on the few numbers of a typical step.
    if values.size <= 64 and math.isfinite(sum(values.ravel().tolist())):
        return None
    bad = ~np.isfinite(values).reshape(len(np.atleast_1d(values)), -1).all(axis=1)
    return int(bad.argmax()) if bad.any() else None


class FiniteGuard:
    """Steps and resets a ``VecEnv``, and raises :class:`NonFiniteError` with ``VecNormalize`` left as it was.

    :param first_index: The number by which the user knows the first of these environments.
    """

    def __init__(self, env: VecEnv, vec_normalize: VecNormalize | None, first_index: int = 0) -> None:
        self.env, self.vec_normalize, self.first_index = env, vec_normalize, first_index
        self.is_plain = can_step_quickly(env)

    def reset(self, step: int) -> VecEnvObs:
        before = self._statistics()
        obs = map_obs(np.array, self.env.reset())
        raw_obs = obs if self.vec_normalize is None else self.vec_normalize.old_obs
        self._refuse("first observation", _first_bad_row(raw_obs), step, before)
        return obs

    def step(self, actions: np.ndarray, step: int) -> VecEnvStepReturn:
        """:param step: The step count that this step would bring the run to."""
        before, normalizer = self._statistics(), self.vec_normalize
        obs, rewards, dones, infos = quick_step(self.env, actions) if self.is_plain else step_unshared(self.env, actions)
        # VecNormalize clips an infinity, so look at what it was given.
        self._refuse("reward", _first_bad_row(rewards if normalizer is None else normalizer.old_reward), step, before)
        self._refuse("observation", _first_bad_row(obs if normalizer is None else normalizer.old_obs), step, before)
        for index, info in enumerate(infos):
            if "terminal_observation" in info and _first_bad_row(info["terminal_observation"]) is not None:
                self._refuse("last observation of an episode", index, step, before)
        return obs, rewards, dones, infos

    def _statistics(self) -> list[tuple[RunningMeanStd, dict[str, Any]]]:
        """``RunningMeanStd`` replaces its arrays at an update, so a shallow copy is enough to undo one."""
        if self.vec_normalize is None:
            return []
        return [(member, dict(vars(member))) for member in running_statistics(self.vec_normalize)]

    def _refuse(self, what: str, index: int | None, step: int, before: list[tuple[RunningMeanStd, dict[str, Any]]]) -> None:
        if index is None:
            return
        for member, state in before:
            vars(member).update(state)
        raise NonFiniteError(
            f"Environment {self.first_index + index} returned a NaN or infinite {what} at step {step}. "
            "Nothing from this step was stored or learned, so the model can still be saved. "
            "Fix the environment (stable_baselines3.common.env_checker.check_env helps), then call learn() again."
        )
