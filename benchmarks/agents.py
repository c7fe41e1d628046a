"""Build an agent, ours or a peer's, and its environments from a name."""

import argparse
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.rltools_agent import RLtoolsModel
from benchmarks.tasks import Task
from sb3_extra import make_env


@dataclass
class Agent:
    """
    :param schedule_steps: The length of run that its schedules were tuned for, where it has one.
    """

    model: BaseAlgorithm
    make_eval_env: Callable[[], VecEnv]
    schedule_steps: int | None = None


def build(name: str, env_id: str, task: Task, seed: int, settings: dict[str, Any], scratch: str) -> Agent:
    """Build ``package.Class`` with its defaults, or ``zoo.name``, ``sbx.name`` or ``tianshou.sac`` with rl-zoo's config."""
    if task.imports:
        importlib.import_module(task.imports)
    package, _, algorithm = name.rpartition(".")
    if name == "tianshou.sac":
        return _from_tianshou(env_id, task, seed, settings, scratch)
    if name == "rltools.SAC":
        return _from_rltools(env_id, seed, settings)
    if package == "sbx":
        return _from_sbx(algorithm, env_id, task, seed, settings, scratch)
    if package == "zoo":
        return _from_zoo(algorithm, env_id, task, seed, settings, scratch)
    return _from_class(getattr(importlib.import_module(package), algorithm), env_id, task, seed, settings)


def _from_class(cls: type, env_id: str, task: Task, seed: int, settings: dict[str, Any]) -> Agent:
    settings = dict(settings)
    # Given an id, SB3 would switch rendering on, which rl-zoo doesn't and which slows Box2D down.
    make = functools.partial(make_vec_env, functools.partial(make_env, env_id, monitor=lambda env: env))
    policy, env = settings.pop("policy", "MlpPolicy"), make(settings.pop("n_envs", 1))
    return Agent(cls(policy, env, seed=seed, **{"device": "cpu", **settings}), lambda: make(1, env_kwargs=task.eval_kwargs))


def _from_zoo(name: str, env_id: str, task: Task, seed: int, settings: dict[str, Any], scratch: str) -> Agent:
    from rl_zoo3.exp_manager import ExperimentManager

    from sb3_extra.zoo import register

    register()
    settings = dict(settings)
    manager = ExperimentManager(
        argparse.Namespace(),
        name,
        env_id,
        scratch,
        device=settings.pop("device", "cpu"),
        config=settings.pop("config", None),
        hyperparams=settings,
        eval_env_kwargs=task.eval_kwargs,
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
    make = functools.partial(gym.make, env_id)
    return Agent(RLtoolsModel(make, seed, settings), lambda: make_vec_env(make))


def _from_tianshou(env_id: str, task: Task, seed: int, settings: dict[str, Any], scratch: str) -> Agent:
    from benchmarks.tianshou_agent import TianshouModel

    like = _from_zoo("sac", env_id, task, seed, settings, scratch)
    return replace(like, model=TianshouModel(like.model, functools.partial(gym.make, env_id)))
