"""Walk and copy a ``VecEnv`` with all its wrappers."""

import copy
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize, VecVideoRecorder


def vec_layers(env: VecEnv) -> Iterator[VecEnv]:
    """Each ``VecEnv`` wrapper from the outside in, and then what they wrap."""
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv
    yield env


def gym_layers(env: gym.Env) -> Iterator[gym.Env]:
    """Each Gymnasium wrapper from the outside in, and then the environment."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def members(env: VecEnv) -> list[gym.Env]:
    """The environments inside, if they live in this process."""
    base = env.unwrapped
    return base.envs if isinstance(base, DummyVecEnv) else []


def normalizer_statistics(normalizer: VecNormalize) -> dict[str, Any]:
    """A copy of the running statistics, by attribute name."""
    return copy.deepcopy({name: part for name, part in vars(normalizer).items() if name in ("obs_rms", "ret_rms")})


def log_writers(env: VecEnv) -> list[ResultsWriter]:
    """The open files of the monitors."""
    layers: list[Any] = [*vec_layers(env), *(layer for member in members(env) for layer in gym_layers(member))]
    return [writer for layer in layers if (writer := vars(layer).get("results_writer")) is not None]


def copy_for_evaluation(env: VecEnv) -> VecEnv | None:
    """An independent copy that writes no logs, to be reset before use. None if there can't be one."""
    inner = [layer for member in members(env) for layer in gym_layers(member)]
    if not inner or env.render_mode == "human" or any(isinstance(layer, gym.wrappers.RecordVideo) for layer in inner):
        return None
    memo: dict[int, Any] = dict.fromkeys(map(id, log_writers(env)))
    clone = None
    try:
        for layer in reversed(list(vec_layers(env))):
            if isinstance(layer, VecVideoRecorder):
                continue
            # Attribute by attribute: a wrapper's __getattr__ and VecNormalize's __getstate__ both defeat deepcopy.
            state = dict(vars(layer))
            kept = {"class_attributes": state.pop("class_attributes"), "venv": clone} if state.pop("venv", None) else {}
            clone = object.__new__(type(layer))
            vars(clone).update(copy.deepcopy(state, memo), **kept)
    except Exception:  # A simulator's handle can refuse to be copied in any way that it likes.
        return None
    return clone
