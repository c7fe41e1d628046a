"""Measure self-play and teams. The games and `spread` need `pip install pettingzoo pygame-ce mpe2 supersuit`.

python -m benchmarks.studies.agents tictactoe --steps 100000 --seed 1 2 3
python -m benchmarks.studies.agents connect_four --steps 300000 --seed 1
python -m benchmarks.studies.agents spread --algorithm PPO --steps 1000000 --seed 1
python -m benchmarks.studies.agents sellers --steps 30000 --seed 1 2 3
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import sb3_extra
from benchmarks.studies import games

EPISODES, FIRST_SEED = 200, 10_000


class Sellers(ParallelEnv):
    """Each seller gets an offer from 0 to 9 every day, and leaves when it takes one or its days have run out.

    It sees the offer and the days that it has left. The third seller arrives on the second day.
    """

    metadata, render_mode = {"name": "sellers"}, None
    #: The first day, and the day after the last.
    stays = {"hurried": (0, 2), "patient": (0, 8), "late": (1, 5)}  # noqa: RUF012
    possible_agents = tuple(stays)

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        if seed is not None or not hasattr(self, "generator"):
            self.generator = np.random.default_rng(seed)
        self.day, self.sold = 0, set()
        return self._new_day([])

    def _new_day(self, acted: list[str]) -> tuple[dict, dict]:
        self.agents = [name for name, (first, end) in self.stays.items() if first <= self.day < end and name not in self.sold]
        self.offers = {name: self.generator.integers(10) for name in dict.fromkeys([*acted, *self.agents])}
        seen = {name: np.float32([offer, self.stays[name][1] - self.day]) for name, offer in self.offers.items()}
        return seen, {name: {} for name in seen}

    def step(self, actions: dict[str, int]) -> tuple[dict, dict, dict, dict, dict]:
        paid = {name: float(self.offers[name] * action) for name, action in actions.items()}
        self.sold |= {name for name, action in actions.items() if action}
        self.day += 1
        seen, infos = self._new_day([*actions])
        ended = {name: name not in self.agents for name in seen}
        return seen, dict.fromkeys(seen, 0.0) | paid, ended, dict.fromkeys(seen, False), infos


def _sellers_return(takes: Callable[[int, int, float], bool]) -> float:
    """The exact mean return of a rule, which is given the offer, the days left and the value of waiting."""
    values = [0.0]
    for days in range(1, 9):
        values.append(np.mean([offer if takes(offer, days, values[-1]) else values[-1] for offer in range(10)]))
    return float(np.mean([values[end - first] for first, end in Sellers.stays.values()]))


def judge_sellers(model: Any) -> str:
    score = _sellers_return(lambda offer, days, _: model.predict(np.float32([offer, days]), deterministic=True)[0])
    return f"{score:.3f}, where the best is {_sellers_return(lambda offer, _, waiting: offer > waiting):.3f}"


def spread() -> ParallelEnv:
    from mpe2.simple_spread import simple_spread

    return simple_spread.parallel_env()


def judge_spread(model: Any) -> str:
    """The agents' mean return, on the same episodes for every model."""
    env, returns = spread(), np.zeros(EPISODES)
    for episode in range(EPISODES):
        observations, _ = env.reset(seed=FIRST_SEED + episode)
        while env.agents:
            actions, _ = model.predict(np.stack([observations[agent] for agent in env.agents]), deterministic=True)
            observations, rewards, *_ = env.step(dict(zip(env.agents, actions, strict=True)))
            returns[episode] += np.mean([*rewards.values()])
    return f"{returns.mean():.2f}, with a standard error of {returns.std(ddof=1) / EPISODES**0.5:.2f}"


def ppo_through_supersuit(policy: str, make: Callable[[], ParallelEnv], seed: int) -> Any:
    """SB3's PPO on 8 copies of a team's environment, with batches of 256 and otherwise its defaults."""
    import supersuit
    from stable_baselines3 import PPO
    from stable_baselines3.common.utils import set_random_seed

    set_random_seed(seed)  # SuperSuit's vector has no `seed`, which PPO would call.
    env = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(make()), 8, base_class="stable_baselines3")
    return PPO(policy, env, batch_size=256, device="cpu")


#: What makes the environment, and what judges a trained model.
TASKS: dict[str, tuple[Callable[[], Any], Callable[[Any], str]]] = {
    "tictactoe": (games.tic_tac_toe, games.judge_tic_tac_toe),
    "connect_four": (games.connect_four, functools.partial(games.judge_connect_four, seed=FIRST_SEED)),
    "spread": (spread, judge_spread),
    "sellers": (Sellers, judge_sellers),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--algorithm", default="Rainbow", help="one of ours, or PPO for a team")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    make, judge = TASKS[args.task]
    algorithm = ppo_through_supersuit if args.algorithm == "PPO" else getattr(sb3_extra, args.algorithm)
    for seed in args.seed:
        model, start = algorithm("MlpPolicy", make, seed=seed), time.process_time()
        model.learn(args.steps)
        seconds = time.process_time() - start
        print(f"{args.algorithm}, seed {seed}, {model.num_timesteps:,} steps in {seconds:.0f} s: {judge(model)}", flush=True)


if __name__ == "__main__":
    main()
