"""Measure learning from logged data. Each run prints one line of JSON.

python -m benchmarks.studies.logged inventory mountain_car hopper --seed 0 1 2
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.envs import Inventory
from sb3_extra import SDAC, Rainbow
from sb3_extra.evaluation.playing import Player

Policy = Callable[[Any], Any]


def log_of(env_id: str, policy: Policy, seed: int, n_episodes: float = np.inf, n_steps: float = np.inf) -> list[list[Any]]:
    env, episodes = gym.make(env_id), list[list[Any]]()
    env.reset(seed=seed)
    while len(episodes) < n_episodes and sum(map(len, episodes)) < n_steps:
        episodes.append(episode := [])
        obs, done = env.reset()[0], False
        while not done:
            action = policy(obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            episode.append((obs, action, reward, next_obs, terminated, truncated))
            obs, done = next_obs, terminated or truncated
    return episodes


def mean_return(episodes: list[list[Any]]) -> int:
    return round(np.mean([sum(step[2] for step in episode) for episode in episodes]))


def score(model: Any, env_id: str, n_episodes: int) -> int:
    player = Player(model, make_vec_env(env_id, min(n_episodes, 50)))
    return round(np.mean([episode.score for episode in player.play(n_episodes, seed=10_000)]))


def curve(model: Any, env_id: str, steps: list[int], n_episodes: int) -> dict[int, int]:
    """The scores at some steps of one ``learn``, and of the final policy at the last."""
    scores = {}

    def watch(*_: Any) -> bool:
        if model.num_timesteps in steps[:-1]:
            scores[model.num_timesteps] = score(model, env_id, n_episodes)
        return True

    model.learn(steps[-1], watch)
    return scores | {steps[-1]: score(model, env_id, n_episodes)}


def inventory(seed: int, args: argparse.Namespace) -> dict[str, Any]:
    rng, largest = np.random.default_rng(seed), Inventory().action_space.high

    def noisy_rule(obs: Any) -> np.ndarray:
        order = np.clip(3.6 * Inventory.DEMAND - obs["on_hand"] - obs["pipeline"].sum(0), 0, largest)
        return np.clip(order + rng.normal(0, 0.1 * largest), 0, largest).astype(np.float32)

    log = log_of("Inventory-v0", noisy_rule, seed, n_episodes=100)
    model = SDAC("MultiInputPolicy", "Inventory-v0", seed=seed).add_demonstrations(log, **args.options)
    result = {"log": mean_return(log), "offline": score(model.learn_offline(args.updates or 1000), "Inventory-v0", 200)}
    return result if args.offline else result | curve(model, "Inventory-v0", [250, 1000, args.steps or 10_000], 200)


def mountain_car(seed: int, args: argparse.Namespace) -> dict[str, Any]:
    log = log_of("MountainCar-v0", lambda obs: 2 * int(obs[1] > 0), seed, n_episodes=10)
    model = Rainbow("MlpPolicy", "MountainCar-v0", seed=seed).add_demonstrations(log, **args.options)
    return {"log": mean_return(log)} | curve(model, "MountainCar-v0", [1, 1000, args.steps or 5000], 50)


def hopper(seed: int, args: argparse.Namespace) -> dict[str, Any]:
    """Cloning is the same run with a weight of imitation that drowns the critic."""
    if not args.agent.exists():
        SDAC("MlpPolicy", "Hopper-v5", seed=100).learn(35_000).save(args.agent)
    agent = SDAC.load(args.agent, seed=seed)
    log = log_of("Hopper-v5", lambda obs: agent.predict(obs)[0], seed, n_steps=100_000)
    result = {"log": mean_return(log), "agent": score(agent, "Hopper-v5", 20)}
    for name, options in (("offline", args.options), ("cloning", {"imitation": 1e4})):
        model = SDAC("MlpPolicy", "Hopper-v5", seed=seed).add_demonstrations(log, **options)
        result[name] = score(model.learn_offline(args.updates or 10_000), "Hopper-v5", 20)
    return result


def main() -> None:
    tasks = {task.__name__: task for task in (inventory, mountain_car, hopper)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", nargs="+", choices=tasks)
    parser.add_argument("--seed", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--updates", type=int, help="of learn_offline")
    parser.add_argument("--steps", type=int, help="of learn")
    parser.add_argument("--imitation", nargs="+", type=float, default=[None])
    parser.add_argument("--offline", action="store_true", help="don't go on with learn()")
    parser.add_argument("--agent", type=Path, default=Path("hopper_half.zip"), help="plays Hopper's log; trained if missing")
    args = parser.parse_args()
    th.set_num_threads(1)
    for name in args.task:
        for seed in args.seed:
            for imitation in args.imitation:
                args.options, start = {} if imitation is None else {"imitation": imitation}, time.process_time()
                result = {"task": name, "seed": seed, **args.options, **tasks[name](seed, args)}
                print(json.dumps(result | {"cpu_seconds": round(time.process_time() - start)}), flush=True)


if __name__ == "__main__":
    main()
