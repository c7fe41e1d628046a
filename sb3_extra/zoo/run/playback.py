"""Load a trained model with the environment that it was trained in, and play it."""

import pickle
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import sb3_extra
from sb3_extra.common.evaluation.playing import current_masks, uses_masks
from sb3_extra.common.evaluation.units import tallied
from sb3_extra.common.saving.read import read_environment
from sb3_extra.registry import ALGORITHMS
from sb3_extra.zoo.config.environments import find_env
from sb3_extra.zoo.registry import find_algorithm
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.runs import Run

_ENV_KEYS = ("env_wrapper", "vec_env_wrapper", "frame_stack", "monitor_kwargs")


@dataclass
class Agent:
    """:param deterministic: rl-zoo's choice: true, except on Atari and MiniGrid."""

    model: BaseAlgorithm
    env: VecEnv
    deterministic: bool


def lone_run(path: Path, algo: str | None, env_id: str | None) -> Run:
    """A stand-in for the run of a zip that lies in none, from what the zip has recorded."""
    saved = read_environment(path)
    if env_id is None and saved.id is None:
        raise ValueError(
            f"{path} is not in a run's folder and records no environment's id, so name that with --env. "
            "A zip of another library's algorithm needs --algo too."
        )
    is_own = env_id is None or env_id.rpartition(":")[2] == saved.id
    if is_own and saved.left_out:
        warnings.warn(f"{path} was trained with {', '.join(saved.left_out)}, which it now plays without.", stacklevel=2)
    return Run(
        path.parent, path, {"algo": algo or "", "env": env_id or saved.id, "env_kwargs": saved.kwargs if is_own else {}}
    )


def saved_normalizer(run: Run | None, path: Path) -> VecNormalize | None:
    """The ``VecNormalize`` that a model had when it was saved, if it had one."""
    normalizer = read_environment(path).normalizer()
    if normalizer is not None or run is None or run.settings().get("normalize") in (None, False):
        return normalizer
    if not (statistics := run.statistics(path)).is_file():
        raise ValueError(f"The run normalised its observations, and their statistics ({statistics}) are missing.")
    return pickle.loads(statistics.read_bytes())


def load_agent(
    run: Run,
    path: Path,
    n_envs: int,
    env_kwargs: dict[str, Any],
    seed: int,
    device: str,
    reward_log: str | None = None,
    allow_pickle: bool = True,
) -> Agent:
    algo, saved = run.algo and find_algorithm(run.algo), run.settings()
    settings = {key: saved[key] for key in _ENV_KEYS if key in saved} | {"n_timesteps": 1}
    settings["env_kwargs"] = {**(run.args.get("eval_env_kwargs") or saved.get("env_kwargs") or {}), **env_kwargs}
    experiment = Experiment(algo, find_env(run.env_id), settings, saved_normalizer(run, path), seed=seed)
    experiment.prepare()
    # Built as a training environment, which alone can write logs, from the evaluation's arguments.
    experiment.env_kwargs, experiment.save_path = experiment.eval_env_kwargs, reward_log or ""
    experiment.normalize_kwargs = {"training": False, "norm_reward": False}
    env = experiment.create_envs(n_envs, no_log=not reward_log)
    model = _load_model(algo, path, env, device, allow_pickle)
    set_random_seed(seed)
    env.seed(experiment.eval_seed)
    return Agent(model, model.env or env, experiment.deterministic_eval)


def _load_model(algo: str, path: Path, env: VecEnv, device: str, allow_pickle: bool) -> BaseAlgorithm:
    cls: Any = ALGOS.get(algo)
    if cls is None or algo in ALGORITHMS:
        return (cls or sb3_extra).load(path, env, device, allow_pickle=allow_pickle)
    if not allow_pickle:
        raise ValueError(f"--no-pickle is for this package's algorithms. A zip of {algo} can only be unpickled.")
    # SB3's own would allocate their whole replay buffer.
    return cls.load(path, env=env, device=device, **({"buffer_size": 1} if issubclass(cls, OffPolicyAlgorithm) else {}))


def play_steps(agent: Agent, n_steps: int) -> Iterator[list[tuple[float, int]]]:
    """After each step, the return and the length of each episode that it ended."""
    model, env, masked = agent.model, agent.env, uses_masks(agent.model, agent.env)
    with tallied(env) as tallies:
        obs: Any = env.reset()
        state, starts = None, np.ones(env.num_envs, dtype=bool)
        for _ in range(n_steps):
            masks = {"action_masks": current_masks(env)} if masked else {}
            actions, state = model.predict(obs, state, starts, agent.deterministic, **masks)
            for tally in tallies:
                tally.finished = None
            obs, _, starts, infos = env.step(actions)
            yield [
                (tally.finished, info["episode"]["l"])
                for tally, info in zip(tallies, infos, strict=True)
                if tally.finished is not None and "episode" in info
            ]
