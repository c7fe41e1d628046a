"""The benchmark tasks: what counts as solved, and when every algorithm is evaluated."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Task:
    """
    :param threshold: The score to reach, or None to run the whole budget.
    :param budget: Environment steps, unless ``--steps`` says otherwise.
    :param eval_every: Steps between evaluations, the same for every algorithm.
    :param imports: A module that registers the environment.
    :param probes: Observations of one number each, at which the final policy's action is recorded.
    """

    threshold: float | None
    budget: int
    eval_every: int
    eval_episodes: int = 20
    imports: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    eval_kwargs: dict[str, Any] = field(default_factory=dict)
    probes: tuple[float, ...] = ()


_HAZARD: dict[str, Any] = {"imports": "benchmarks.envs", "eval_kwargs": {"exact": True}}
# MinAtar has no time limit of its own, and a perfect player would never finish an evaluation.
_MINATAR: dict[str, Any] = {"imports": "minatar.gym", "env_kwargs": {"max_episode_steps": 10_000}}

TASKS = {
    "TrapCheese-v0": Task(0.45, 3_000, 150, probes=(0,), **_HAZARD),
    "TrapRoad-v0": Task(9.5, 10_000, 500, eval_episodes=50, probes=tuple(y / 50 for y in range(-50, 51)), **_HAZARD),
    "Pendulum-v1": Task(-200, 6_000, 250),
    "CartPole-v1": Task(475, 30_000, 1_000),
    "Acrobot-v1": Task(-100, 100_000, 2_000),
    "LunarLander-v3": Task(200, 100_000, 5_000),
    "LunarLanderContinuous-v3": Task(200, 100_000, 5_000),
    "BipedalWalker-v3": Task(300, 200_000, 10_000),
    "MountainCar-v0": Task(-110, 120_000, 5_000),
    "MountainCarContinuous-v0": Task(90, 50_000, 2_500),
    "BipedalWalkerHardcore-v3": Task(None, 10_000_000, 100_000),
    "HalfCheetah-v5": Task(None, 10_000_000, 10_000, eval_episodes=5),
    "FetchReach-v4": Task(0.9, 20_000, 500, eval_episodes=20, imports="gymnasium_robotics"),
    "MinAtar/Breakout-v1": Task(None, 500_000, 50_000, **_MINATAR),
    "MinAtar/SpaceInvaders-v1": Task(None, 500_000, 50_000, **_MINATAR),
    "PongNoFrameskip-v4": Task(None, 1_000_000, 25_000, eval_episodes=3, imports="ale_py"),
}
