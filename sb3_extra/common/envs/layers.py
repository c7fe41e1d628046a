"""Look inside a ``VecEnv`` and its wrappers."""

import copy
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize

from sb3_extra.common.envs.dict_obs import by_key
from sb3_extra.common.envs.vector import GymVecEnv


def vec_layers(env: VecEnv) -> Iterator[VecEnv]:
    """Each ``VecEnv`` wrapper from the outside in, and then what they wrap."""
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv
    yield env


def gym_layers(env: Any) -> Iterator[Any]:
    """Each Gymnasium wrapper from the outside in, and then the environment."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env
    yield env


def members(env: VecEnv) -> list[gym.Env]:
    """The environments inside, if they live in this process."""
    base = env.unwrapped
    return base.envs if isinstance(base, DummyVecEnv) else []


def gym_parts(env: VecEnv) -> list[Any]:
    """The members, or a ``VectorEnv`` as one."""
    base = env.unwrapped
    return [base.vector] if isinstance(base, GymVecEnv) else members(env)


def cores(env: VecEnv) -> list[Any]:
    """The innermost environments that live in this process. A ``VectorEnv`` counts as one."""
    return [[*gym_layers(part)][-1] for part in gym_parts(env)]


def all_layers(env: VecEnv) -> list[Any]:
    """Every wrapper and environment that lives in this process."""
    return [*vec_layers(env), *(layer for part in gym_parts(env) for layer in gym_layers(part))]


def running_statistics(normalizer: VecNormalize) -> list[RunningMeanStd]:
    """Those of the returns, and of each part of the observation that is normalised."""
    return [normalizer.ret_rms, *by_key(vars(normalizer).get("obs_rms", {})).values()]


def normalizer_statistics(normalizer: VecNormalize) -> dict[str, Any]:
    """A copy of the running statistics, by attribute name."""
    return copy.deepcopy({name: part for name, part in vars(normalizer).items() if name in ("obs_rms", "ret_rms")})


def log_writers(env: VecEnv) -> list[ResultsWriter]:
    """The open files of the monitors."""
    return [writer for layer in all_layers(env) if (writer := vars(layer).get("results_writer")) is not None]


def is_single(env: VecEnv) -> bool:
    """Whether the user gave one environment, its id or a function that makes it, and not a vectorised one."""
    return getattr(env.unwrapped, "is_single", False)


def source_of(env: VecEnv) -> Any:
    """The id or the function from which the environment was made, or None."""
    return getattr(env.unwrapped, "source", None)
