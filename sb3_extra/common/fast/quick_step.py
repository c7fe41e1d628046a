"""Step a ``DummyVecEnv`` without its deep copies of empty infos, which take longer than a step of CartPole."""

import copy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_extra.common.envs.pixels import WindowVecEnv


def can_step_quickly(env: Any) -> bool:
    return type(env) in (DummyVecEnv, WindowVecEnv) and env.keys == [None] and not {"step", "step_wait"} & set(vars(env))


def quick_step(venv: Any, actions: np.ndarray) -> VecEnvStepReturn:
    venv.actions, obs, infos = actions, venv.buf_obs[None], []
    for index, env in enumerate(venv.envs):
        obs[index], venv.buf_rews[index], terminated, truncated, info = env.step(actions[index])
        info = copy.deepcopy(info) if info else {}
        venv.buf_dones[index], info["TimeLimit.truncated"] = terminated or truncated, truncated and not terminated
        if terminated or truncated:
            info["terminal_observation"] = obs[index].copy()
            obs[index], venv.reset_infos[index] = env.reset()
        infos.append(info)
    venv.buf_infos = infos
    return obs.copy(), venv.buf_rews.copy(), venv.buf_dones.copy(), infos
