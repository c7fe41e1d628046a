"""Environments that write every observation into one array.

SB3's ``VecEnv`` keeps an episode's last observation by reference while it resets, so the reset overwrites it.
"""

import copy
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_extra.common.envs.dict_obs import by_key, map_obs
from sb3_extra.common.envs.vector import GymVecEnv

_SUSPICIOUS_ENDS = 3


class _CopyLast(gym.Wrapper):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        # The environment may reuse its `info` too, into which the VecEnv writes.
        return copy.deepcopy(obs) if terminated or truncated else obs, reward, terminated, truncated, dict(info)


def step_unshared(env: VecEnv, actions: np.ndarray) -> VecEnvStepReturn:
    """``env.step``, with results that no later step or reset can change."""
    base = env.unwrapped
    if isinstance(base, DummyVecEnv):
        envs, base.envs = base.envs, [*map(_CopyLast, base.envs)]
        try:
            return env.step(actions)
        finally:
            base.envs = envs
    obs, rewards, dones, infos = env.step(actions)
    if isinstance(base, GymVecEnv):  # It has made copies.
        return obs, rewards, dones, infos
    if isinstance(base, SubprocVecEnv):
        _watch(base, obs, infos)
    infos = [copy.deepcopy(info) if done else info for info, done in zip(infos, dones, strict=True)]
    return map_obs(np.array, obs), np.array(rewards), np.array(dones), infos


def _watch(base: SubprocVecEnv, obs: Any, infos: list[dict[str, Any]]) -> None:
    """Another process is out of reach, so warn if episodes that moved always end where the next one starts."""
    state, parts = vars(base), by_key(obs)
    for index, info in enumerate(infos):
        if info.get("TimeLimit.truncated") and "previous_obs" in state:
            last, before = by_key(info["terminal_observation"]), state["previous_obs"]
            moved = [key for key, part in parts.items() if not np.array_equal(part[index], before[key][index])]
            is_overwritten = any(np.array_equal(parts[key][index], last[key]) for key in moved)
            state["overwritten"] = state.get("overwritten", 0) + 1 if is_overwritten else -np.inf if moved else 0
            if state["overwritten"] == _SUSPICIOUS_ENDS:
                warnings.warn(
                    "Every episode ends on the next one's first observation, so the environment seems to reuse the same "
                    "array, which SubprocVecEnv then overwrites. Return a copy from `step`.",
                    stacklevel=2,
                )
    state["previous_obs"] = parts
