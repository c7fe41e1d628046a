"""Measure what ``cvar`` trades, whether ``return_distribution`` holds, and ``cost_limit``. Each run prints a line of JSON.

python -m benchmarks.studies.risk tail --algorithm SDAC Rainbow --seed 0 1 2
python -m benchmarks.studies.risk calibration --task Inventory-v0 Acrobot-v1 --seed 0 1
python -m benchmarks.studies.risk limit --seed 0 1 2
"""

import argparse
import itertools
import json
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

import benchmarks.envs  # noqa: F401 (It registers Inventory.)
import sb3_extra
from sb3_extra.evaluation.history import Evaluation
from sb3_extra.evaluation.playing import Player
from sb3_extra.rl.risk import quantiles_of

LEVELS = np.array([0.05, 0.5, 0.95])
#: The algorithm and its steps.
TRAINING = {"Inventory-v0": ("SDAC", 4_000), "Acrobot-v1": ("Rainbow", 10_000)}


class Haul(gym.Env):
    """Ten legs, each of which pays its speed, from 0 to 1. A breakdown costs 5.

    Its chance is 0 up to a speed of 0.6, and rises evenly to 5% at full speed. So full speed has the best mean, 7.5, and
    its worst tenth is 0.06. A speed of 0.6 always scores 6.
    """

    observation_space = spaces.Box(0, 10, (1,))

    def __init__(self, discrete: bool) -> None:
        self.discrete, self.action_space = discrete, spaces.Discrete(6) if discrete else spaces.Box(0, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.leg = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        speed, self.leg = float(action / 5 if self.discrete else action[0]), self.leg + 1
        breaks = self.np_random.random() < (speed - 0.6) / 8
        return np.float32([self.leg]), speed - 5 * breaks, self.leg == 10, False, {}


def tail(algorithm: str, cvar: float, seed: int, steps: int) -> dict[str, Any]:
    make = partial(Haul, discrete=algorithm != "SDAC")
    model = getattr(sb3_extra, algorithm)("MlpPolicy", make(), cvar=cvar, seed=seed).learn(steps)
    result = Evaluation.of(Player(model, make_vec_env(make, 100)).play(2000, seed=10_000), cvar=0.1)
    scores = {"mean": round(result.score, 2), "worst_tenth": round(result.tail, 2)}
    return {"algorithm": algorithm, "cvar": cvar, "seed": seed} | scores


def first_episodes(model: Any, env_id: str, n_episodes: int) -> tuple[Any, np.ndarray]:
    """The first observations and the discounted returns of episodes on seeds that nothing else has used."""
    envs = [gym.make(env_id, disable_env_checker=True) for _ in range(n_episodes)]
    first = [env.reset(seed=20_000 + index)[0] for index, env in enumerate(envs)]
    playing, returns, discount = dict(enumerate(first)), np.zeros(n_episodes), 1.0
    while playing:
        for index, action in zip([*playing], model.predict([*playing.values()], deterministic=True)[0], strict=True):
            playing[index], reward, terminated, truncated, _ = envs[index].step(action)
            returns[index] += discount * float(reward)
            if terminated or truncated:
                del playing[index]
        discount *= model.gamma
    return first, returns


def calibration(env_id: str, seed: int, n_episodes: int = 1000) -> dict[str, Any]:
    """For each level, the share of real returns that lie below the quantile that was given at the episode's start."""
    algorithm, steps = TRAINING[env_id]
    model = getattr(sb3_extra, algorithm)("MlpPolicy", gym.make(env_id), seed=seed).learn(steps)
    first, returns = first_episodes(model, env_id, n_episodes)

    def shares(raw: bool) -> list[float]:
        return (returns[:, None] < quantiles_of(*model.return_distribution(first, raw=raw), LEVELS)).mean(0).tolist()

    record = {"task": env_id, "algorithm": algorithm, "seed": seed, "mean": round(returns.mean(), 1), "critic": shares(True)}
    model.calibrate(n_episodes, make_vec_env(partial(gym.make, env_id), 50), seed=10_000)
    return record | {"calibrated": shares(False)}


class SpeedLimit(gym.Wrapper):
    """Each step faster than 0.74 m/s costs 1."""

    def step(self, action: Any) -> tuple:
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(info["x_velocity"] > 0.74)}


def limit(seed: int) -> dict[str, Any]:
    model = sb3_extra.SDAC("MlpPolicy", SpeedLimit(gym.make("Hopper-v5")), cost_limit=25, seed=seed)
    model.default_timesteps = 100_000
    model.learn(progress_bar=False)
    episodes = Player(model, make_vec_env("Hopper-v5", wrapper_class=SpeedLimit)).play(20, seed=10_000)
    means = {name: round(float(np.mean([getattr(each, name) for each in episodes])), 1) for name in ("score", "cost")}
    return {"seed": seed, "steps": model.num_timesteps} | means


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("tail", "calibration", "limit"))
    parser.add_argument("--algorithm", nargs="+", default=["SDAC", "Rainbow"])
    parser.add_argument("--cvar", type=float, nargs="+", default=[1, 0.1])
    parser.add_argument("--steps", type=int, default=5000, help="for `tail`")
    parser.add_argument("--task", nargs="+", choices=TRAINING, default=[*TRAINING])
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    if args.what == "tail":
        for run in itertools.product(args.algorithm, args.cvar, args.seed):
            print(json.dumps(tail(*run, args.steps)), flush=True)
    elif args.what == "limit":
        for seed in args.seed:
            print(json.dumps(limit(seed)), flush=True)
    else:
        for task, seed in itertools.product(args.task, args.seed):
            print(json.dumps(calibration(task, seed)), flush=True)
