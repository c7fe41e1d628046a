"""Measure how the algorithms do on the kinds of environment that they translate.

python -m benchmarks.studies.environments mixed --algorithm SDAC --steps 10000 --seed 0 1 2
python -m benchmarks.studies.environments taxi --algorithm Rainbow --steps 30000 --seed 0 1 2
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import sb3_extra
from sb3_extra.evaluation.playing import Player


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


#: The environment, and the episodes of the final score.
TASKS: dict[str, tuple[Any, int]] = {
    "mixed": (Workshop, 100),
    "blackjack": ("Blackjack-v1", 20_000),
    "taxi": ("Taxi-v4", 100),
    "doorkey": ("MiniGrid-DoorKey-5x5-v0", 50),
}


def final_score(task: str, algorithm: type, policy: str, steps: int, seed: int) -> str:
    env, n_episodes = TASKS[task]
    model = algorithm(policy, env, seed=seed).learn(steps)
    return f"{np.mean([each.score for each in Player(model, model.wrap_env(env)).play(n_episodes, 10_000 + seed)]):.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=TASKS)
    parser.add_argument("--algorithm", default="SDAC")
    parser.add_argument("--policy", default="MlpPolicy")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    for seed in args.seed:
        score = final_score(args.what, getattr(sb3_extra, args.algorithm), args.policy, args.steps, seed)
        print(f"{args.algorithm}, seed {seed}: {score}", flush=True)
