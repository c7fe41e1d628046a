"""Step a ``VecEnv`` quickly, with results that no later step or reset can change.

SB3's ``VecEnv`` keeps an episode's last observation by reference while it resets. If the environment writes every observation
into one array, the reset overwrites it. So the step of SB3's two is replaced here, beneath whatever wrappers they have.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs

from sb3_extra.envs.dict_obs import map_obs
from sb3_extra.envs.masks import LAST_MASK_KEY
from sb3_extra.envs.translation import build, pick
from sb3_extra.envs.vector import GymVecEnv

Step = Callable[[Any], VecEnvStepReturn]

_IMMUTABLE = (int, float, str, np.generic, type(None))


def _copy_info(info: dict[str, Any]) -> dict[str, Any]:
    """A deep copy, which ``copy.deepcopy`` would take longer to make than many a task takes for its step."""
    return {
        key: value if isinstance(value, _IMMUTABLE) else value.copy() if type(value) is np.ndarray else copy.deepcopy(value)
        for key, value in info.items()
    }


def _step_members(venv: Any, actions: Any) -> VecEnvStepReturn:
    """A ``DummyVecEnv``'s step."""
    buffers, rewards, dones, infos = venv.buf_obs, venv.buf_rews, venv.buf_dones, []
    plain = buffers.get(None)
    for index, env in enumerate(venv.envs):
        obs, reward, terminated, truncated, info = env.step(actions[index])
        rewards[index], info = reward, _copy_info(info) if info else {}
        dones[index], info["TimeLimit.truncated"] = terminated or truncated, truncated and not terminated
        if terminated or truncated:
            info["terminal_observation"] = copy.deepcopy(obs) if plain is None else np.array(obs, plain.dtype)
            obs, venv.reset_infos[index] = env.reset()
        if plain is None:
            for key, buffer in buffers.items():
                buffer[index] = obs[key]
        else:
            plain[index] = obs
        infos.append(info)
    venv.actions, venv.buf_infos = actions, infos
    if plain is not None:
        return plain.copy(), rewards.copy(), dones.copy(), infos
    return dict_to_obs(venv.observation_space, map_obs(np.copy, buffers)), rewards.copy(), dones.copy(), infos


def _step_workers(venv: Any, actions: Any) -> VecEnvStepReturn:
    """A ``SubprocVecEnv``'s step. Its workers step and reset apart, so the last observation and mask are read in between."""
    for remote, action in zip(venv.remotes, actions, strict=True):
        remote.send(("env_method", ("step", (action,), {})))
    venv.waiting = True
    observations, paid, terminated, truncated, infos = map(list, zip(*(remote.recv() for remote in venv.remotes), strict=True))
    venv.waiting = False
    rewards, dones = np.zeros(venv.num_envs), np.logical_or(terminated, truncated)
    for index, reward in enumerate(paid):
        rewards[index], infos[index]["TimeLimit.truncated"] = reward, truncated[index] and not terminated[index]
    if ended := dones.nonzero()[0].tolist():
        if (cut := [index for index in ended if not terminated[index]]) and venv.has_attr("action_masks"):
            for index, mask in zip(cut, venv.env_method("action_masks", indices=cut), strict=True):
                infos[index][LAST_MASK_KEY] = mask
        venv.reset_infos = list(venv.reset_infos)
        for index, first in zip(ended, venv.env_method("reset", indices=ended), strict=True):
            infos[index]["terminal_observation"] = observations[index]
            observations[index], venv.reset_infos[index] = first
    obs = build(venv.observation_space, lambda path, _: np.stack([pick(each, path) for each in observations]))
    return obs, rewards, dones, infos


def _step_beneath_wrappers(env: VecEnv, base: Any, step: Step, actions: Any) -> VecEnvStepReturn:
    sent: list[Any] = []
    base.step_async, base.step_wait = sent.append, lambda: step(sent.pop())
    try:
        return env.step(actions)
    finally:
        del base.step_async, base.step_wait


class _CopyLast(gym.Wrapper):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return copy.deepcopy(obs) if terminated or truncated else obs, reward, terminated, truncated, dict(info)


def _step_subclass(env: VecEnv, base: DummyVecEnv, actions: Any) -> VecEnvStepReturn:
    members, base.envs = base.envs, [*map(_CopyLast, base.envs)]
    try:
        return env.step(actions)
    finally:
        base.envs = members


def _step_and_copy(env: VecEnv, actions: Any) -> VecEnvStepReturn:
    obs, rewards, dones, infos = env.step(actions)
    infos = [copy.deepcopy(info) if done else info for info, done in zip(infos, dones, strict=True)]
    return map_obs(np.array, obs), np.array(rewards), np.array(dones), infos


def _steps_like(env: VecEnv, kind: type[VecEnv]) -> bool:
    """Whether neither a subclass nor the instance itself has changed how this kind of ``VecEnv`` steps."""
    names = ("step", "step_async", "step_wait")
    return all(getattr(getattr(env, name), "__func__", None) is getattr(kind, name) for name in names)


def stepper(env: VecEnv) -> Step:
    """The function to call in place of ``env.step``."""
    base: Any = env.unwrapped
    for kind, step in ((DummyVecEnv, _step_members), (SubprocVecEnv, _step_workers)):
        if _steps_like(base, kind):
            return partial(step, base) if env is base else partial(_step_beneath_wrappers, env, base, partial(step, base))
    if isinstance(base, DummyVecEnv):
        return partial(_step_subclass, env, base)
    return env.step if isinstance(base, GymVecEnv) else partial(_step_and_copy, env)
