"""Build an agent, ours or a peer's, and its environments from a name."""

import argparse
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from benchmarks.rltools_agent import RLtoolsModel
from benchmarks.tasks import Task


@dataclass
class Agent:
    """
    :param schedule_steps: The length of run that its schedules were tuned for, where it has one.
    """

    model: BaseAlgorithm
    make_eval_env: Callable[[], VecEnv]
    schedule_steps: int | None = None


def build(name: str, env_id: str, task: Task, seed: int, settings: dict[str, Any], scratch: str) -> Agent:
    """Build ``package.Class`` with its defaults, or ``zoo.name``, ``sbx.name`` or ``tianshou.name`` with rl-zoo's config."""
    if task.imports:
        module = importlib.import_module(task.imports)
        if hasattr(module, "register_envs") and env_id not in gym.registry:
            module.register_envs()
    package, _, algorithm = name.rpartition(".")
    if package == "tianshou":
        return _from_tianshou(algorithm, env_id, task, seed, settings, scratch)
    if name == "rltools.SAC":
        return _from_rltools(env_id, seed, settings)
    if package == "sbx":
        return _from_sbx(algorithm, env_id, task, seed, settings, scratch)
    if package == "zoo":
        return _from_zoo(algorithm, env_id, task, seed, settings, scratch)
    return _from_class(getattr(importlib.import_module(package), algorithm), env_id, task, seed, settings)


def _from_class(cls: type, env_id: str, task: Task, seed: int, settings: dict[str, Any]) -> Agent:
    settings = dict(settings)
    reward_factor, frames = settings.pop("reward_factor", None), settings.pop("frame_stack", None)

    def make(n_envs: int, **kwargs: Any) -> VecEnv:
        if task.imports == "ale_py":
            return VecFrameStack(make_atari_env(env_id, n_envs), 4)
        # Given an id, SB3 would switch rendering on, which rl-zoo doesn't and which slows Box2D down.
        env = make_vec_env(functools.partial(gym.make, env_id), n_envs, **kwargs)
        return VecFrameStack(env, frames) if frames else env

    def scale_rewards(env: gym.Env) -> gym.Env:
        return gym.wrappers.TransformReward(env, lambda reward: reward * reward_factor)

    env = make(settings.pop("n_envs", 1), env_kwargs=task.env_kwargs, wrapper_class=scale_rewards if reward_factor else None)
    shape = env.observation_space.shape
    policy = settings.pop("policy", "MultiInputPolicy" if shape is None else "CnnPolicy" if len(shape) == 3 else "MlpPolicy")
    model = cls(policy, env, seed=seed, **{"device": "cpu", **settings})
    return Agent(model, lambda: make(1, env_kwargs=task.env_kwargs | task.eval_kwargs))


def _borrowed_config(name: str, entry: str, env_id: str, scratch: str) -> str:
    """A config file for ``env_id``, with the settings that rl-zoo has for the same task under the name ``entry``."""
    entries = yaml.safe_load(files("rl_zoo3").joinpath(f"hyperparams/{name}.yml").read_text())
    path = Path(scratch, "config.yml")
    path.write_text(yaml.safe_dump({env_id: entries[entry]}))
    return str(path)


def _from_zoo(name: str, env_id: str, task: Task, seed: int, settings: dict[str, Any], scratch: str) -> Agent:
    from rl_zoo3.exp_manager import ExperimentManager

    from sb3_extra.zoo import register

    register()
    settings = dict(settings)
    if entry := settings.pop("entry", None):
        settings["config"] = _borrowed_config(name, entry, env_id, scratch)
    manager = ExperimentManager(
        argparse.Namespace(),
        name,
        env_id,
        scratch,
        device=settings.pop("device", "cpu"),
        config=settings.pop("config", None),
        hyperparams=settings,
        env_kwargs=task.env_kwargs,
        eval_env_kwargs=task.env_kwargs | task.eval_kwargs,
        eval_freq=-1,
        seed=seed,
        verbose=0,
    )
    model, _ = manager.setup_experiment()
    return Agent(model, lambda: manager.create_envs(1, eval_env=True), manager.n_timesteps)


def _from_sbx(name: str, env_id: str, task: Task, seed: int, settings: dict[str, Any], scratch: str) -> Agent:
    import sbx
    from rl_zoo3 import ALGOS

    ALGOS[name] = getattr(sbx, name.upper())
    return _from_zoo(name, env_id, task, seed, settings, scratch)


def _from_rltools(env_id: str, seed: int, settings: dict[str, Any]) -> Agent:
    make_env = functools.partial(gym.make, env_id)
    return Agent(RLtoolsModel(make_env, seed, settings), lambda: make_vec_env(make_env))


def _from_tianshou(name: str, env_id: str, task: Task, seed: int, settings: dict[str, Any], scratch: str) -> Agent:
    from benchmarks.tianshou_agents import SETTINGS_OF, TianshouModel

    settings = dict(settings)
    ends = settings.pop("ends", None)
    like = _from_zoo(SETTINGS_OF[name], env_id, task, seed, settings, scratch)
    return replace(like, model=TianshouModel(name, like.model, functools.partial(gym.make, env_id, **task.env_kwargs), ends))
