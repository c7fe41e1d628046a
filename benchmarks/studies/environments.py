"""Measure how the algorithms do on the kinds of environment that they translate.

python -m benchmarks.studies.environments speed
python -m benchmarks.studies.environments mixed --algorithm SDAC --steps 10000 --seed 0 1 2
python -m benchmarks.studies.environments taxi --algorithm Rainbow --steps 30000 --seed 0 1 2
"""

import argparse
import itertools
import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

import sb3_extra
from sb3_extra.common.evaluation.playing import player


class Workshop(gym.Env):
    """Ten parts come in turn, each of one of three materials and with a hardness from 0 to 1. A third number counts them.

    The tool with the material's number pays 1, less the force's error as a share of its range. Another tool pays half of
    that. Each tool has its own best force, so the best policy scores 10, and a random one about 4.6.
    """

    observation_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (1,)), spaces.Box(0, 10, (1,))])
    action_space = spaces.Dict(tool=spaces.Discrete(3), force=spaces.Box(0, 200, (1,)))

    def _next_part(self) -> Any:
        self.part = int(self.np_random.integers(3)), self.np_random.random(1, np.float32)
        return *self.part, np.float32([self.done])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.done = 0
        return self._next_part(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        material, (hardness,) = self.part
        best_force = (200 * hardness, 200 * (1 - hardness), 50 + 100 * hardness**2)[action["tool"]]
        reward = (1 - abs(action["force"][0] - best_force) / 200) / (1 if action["tool"] == material else 2)
        self.done += 1
        return self._next_part(), float(reward), self.done == 10, False, {}


#: The environment, where its masks are, and the episodes of the final score.
TASKS: dict[str, tuple[Any, str | None, int]] = {
    "mixed": (Workshop, None, 100),
    "blackjack": ("Blackjack-v1", None, 20_000),
    "taxi": ("Taxi-v4", "info", 100),
    "doorkey": ("minigrid:MiniGrid-DoorKey-5x5-v0", None, 50),
}


def final_score(task: str, algorithm: str, policy: str, steps: int, seed: int) -> float:
    env, masks, n_episodes = TASKS[task]
    model = getattr(sb3_extra, algorithm)(policy, env, action_masks=masks, seed=seed).learn(steps)
    with player(model, 10_000 + seed, masks is not None) as play:
        assert play is not None
        return float(np.mean(play(n_episodes)[0]))


def steps_per_second(algorithm: str, env: Any, steps: int, **settings: Any) -> float:
    """In processor time, after a warm-up. Idle steps don't count."""
    model = getattr(sb3_extra, algorithm)("MlpPolicy", env, seed=0, **settings).learn(2000)
    before, started = model.replay_buffer.size(), time.process_time()
    model.learn(steps, reset_num_timesteps=False)
    return (model.replay_buffer.size() - before) * model.n_envs / (time.process_time() - started)


def speed(n_envs: int = 64, repeats: int = 3) -> None:
    makers = {
        "native": lambda: gym.make_vec("CartPole-v1", n_envs),
        "DummyVecEnv": lambda: make_vec_env("CartPole-v1", n_envs),
    }
    for n_updates, (name, make) in itertools.product((0, 1), makers.items()):
        runs = [steps_per_second("DQN", make(), 40_000, train_freq=1, gradient_steps=n_updates) for _ in range(repeats)]
        print(f"{name}, {n_updates} update(s) for each step of all: {np.median(runs):,.0f} steps/s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("speed", *TASKS))
    parser.add_argument("--algorithm", default="SDAC")
    parser.add_argument("--policy", default="MlpPolicy")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    if args.what == "speed":
        speed()
    for seed in args.seed if args.what in TASKS else ():
        score = final_score(args.what, args.algorithm, args.policy, args.steps, seed)
        print(f"{args.algorithm}, seed {seed}: {score:.3f}", flush=True)
