"""Load a trained model with the environment that it was trained in, and play it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rl_zoo3.utils import ALGOS
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

import sb3_extra
from sb3_extra.registry import ALGORITHMS
from sb3_extra.zoo.config.environments import find_env
from sb3_extra.zoo.registry import find_algorithm
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.runs import Run
from sb3_extra.zoo.run.scoring import uses_masks

_ENV_KEYS = ("env_wrapper", "vec_env_wrapper", "frame_stack", "monitor_kwargs")


@dataclass
class Agent:
    """:param deterministic: rl-zoo's choice: true, except on Atari and MiniGrid."""

    model: BaseAlgorithm
    env: VecEnv
    deterministic: bool


def load_agent(
    run: Run, path: Path, n_envs: int, env_kwargs: dict[str, Any], seed: int, device: str, reward_log: str | None = None
) -> Agent:
    algo, saved = run.algo and find_algorithm(run.algo), run.settings()
    statistics = run.statistics(path) if saved.get("normalize") else None
    if statistics is not None and not statistics.is_file():
        raise ValueError(f"The run normalised its observations, and their statistics ({statistics}) are missing.")
    settings = {key: saved[key] for key in _ENV_KEYS if key in saved} | {"n_timesteps": 1}
    settings["env_kwargs"] = {**(run.args.get("eval_env_kwargs") or saved.get("env_kwargs") or {}), **env_kwargs}
    experiment = Experiment(algo, find_env(run.env_id), settings, statistics, seed=seed)
    experiment.prepare()
    # Built as a training environment, which alone can write logs, from the evaluation's arguments.
    experiment.env_kwargs, experiment.save_path = experiment.eval_env_kwargs, reward_log or ""
    env = experiment.create_envs(n_envs, no_log=not reward_log)
    model = _load_model(algo, path, env, device)
    set_random_seed(seed)
    env.seed(experiment.eval_seed)
    return Agent(model, env, experiment.deterministic_eval)


def _load_model(algo: str, path: Path, env: VecEnv, device: str) -> BaseAlgorithm:
    if not algo:
        return sb3_extra.load(path, env, device)
    cls: Any = ALGOS[algo]
    # SB3's own would allocate their whole replay buffer.
    small = {"buffer_size": 1} if algo not in ALGORITHMS and issubclass(cls, OffPolicyAlgorithm) else {}
    return cls.load(path, env=env, device=device, **small)


def play(agent: Agent, n_steps: int) -> Iterator[list[dict[str, Any]]]:
    """After each step, the ``info`` of each episode that it ended."""
    model, env, masked = agent.model, agent.env, uses_masks(agent.model, agent.env)
    obs: Any = env.reset()
    state, starts = None, np.ones(env.num_envs, dtype=bool)
    for _ in range(n_steps):
        masks = {"action_masks": get_action_masks(env)} if masked else {}
        actions, state = model.predict(obs, state, starts, agent.deterministic, **masks)
        obs, _, starts, infos = env.step(actions)
        yield [info for info in infos if "episode" in info]
