"""Stop a NaN, an infinity or a reward of several numbers before it reaches anything that is kept."""

import math
import traceback
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_extra.envs.dict_obs import map_obs
from sb3_extra.envs.layers import running_statistics
from sb3_extra.envs.stepping import stepper
from sb3_extra.envs.vector import RewardError

_Statistics = list[tuple[RunningMeanStd, dict[str, Any]]]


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
    if math.isfinite(sum(values.ravel().tolist())) if values.size <= 64 else np.isfinite(values).all():
        return None
    bad = ~np.isfinite(values).reshape(len(np.atleast_1d(values)), -1).all(axis=1)
    return int(bad.argmax()) if bad.any() else None


class FiniteGuard:
    """Steps and resets a ``VecEnv``, and raises :class:`NonFiniteError` with ``VecNormalize`` left as it was.

    :param first_index: The number by which the user knows the first of these environments.
    """

    def __init__(self, env: VecEnv, vec_normalize: VecNormalize | None, first_index: int = 0) -> None:
        self.env, self.vec_normalize, self.first_index = env, vec_normalize, first_index
        self._step = stepper(env)

    def reset(self, step: int) -> VecEnvObs:
        before = self._statistics()
        obs = map_obs(np.array, self.env.reset())
        if (index := _first_bad_row(obs if self.vec_normalize is None else self.vec_normalize.old_obs)) is not None:
            self._refuse("first observation", index, step, before)
        return obs

    def step(self, actions: Any, step: int) -> VecEnvStepReturn:
        """:param step: The step count that this step would bring the run to."""
        normalizer = self.vec_normalize
        before = [] if normalizer is None else self._statistics()
        try:
            outcome = obs, rewards, dones, infos = self._step(actions)
        except (TypeError, ValueError) as error:
            # The reward fails wherever it is first taken for a number, which is mostly in a Monitor.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            is_library = frame.f_globals["__name__"].startswith(("stable_baselines3.", "sb3_extra."))
            reward: Any = frame.f_locals.get("reward") if is_library else None
            if isinstance(reward, list | tuple | dict) or np.ndim(reward):
                raise RewardError(reward) from error
            raise
        if normalizer is not None:  # It clips an infinity, so look at what it was given.
            obs, rewards = normalizer.old_obs, normalizer.old_reward
        if rewards.ndim != 1:
            raise RewardError(rewards[0])
        if not math.isfinite(sum(rewards.tolist())) and (index := _first_bad_row(rewards)) is not None:
            self._refuse("reward", index, step, before)
        if (index := _first_bad_row(obs)) is not None:
            self._refuse("observation", index, step, before)
        if True in dones.tolist():
            for index, info in enumerate(infos):
                if "terminal_observation" in info and _first_bad_row(info["terminal_observation"]) is not None:
                    self._refuse("last observation of an episode", index, step, before)
        return outcome

    def _statistics(self) -> _Statistics:
        """``RunningMeanStd`` replaces its arrays at an update, so a shallow copy is enough to undo one."""
        if self.vec_normalize is None:
            return []
        return [(member, dict(vars(member))) for member in running_statistics(self.vec_normalize)]

    def _refuse(self, what: str, index: int, step: int, before: _Statistics) -> None:
        for member, state in before:
            vars(member).update(state)
        raise NonFiniteError(
            f"Environment {self.first_index + index} returned a NaN or infinite {what} at step {step}. "
            "Nothing from this step was stored or learned, so the model can still be saved. "
            "Fix the environment (stable_baselines3.common.env_checker.check_env helps), then call learn() again."
        )
