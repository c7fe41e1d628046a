"""The benchmark tasks: what counts as solved, and when every algorithm is evaluated."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Aim(NamedTuple):
    """The final score that an algorithm's defaults should have after so many steps, as the median over the seeds."""

    algorithm: str
    steps: int
    score: float
    seeds: int = 3
    policy: str | None = None


@dataclass(frozen=True)
class Task:
    """
    :param threshold: The score to reach, or None to run the whole budget.
    :param budget: Environment steps, unless ``--steps`` says otherwise.
    :param eval_every: Steps between evaluations, the same for every algorithm.
    :param final_episodes: Fresh episodes for the final score.
    :param imports: A module that registers the environment.
    :param probes: Observations of one number each, at which the final policy's action is recorded.
    """

    threshold: float | None
    budget: int
    eval_every: int
    eval_episodes: int = 20
    final_episodes: int = 20
    aim: Aim | None = None
    imports: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    eval_kwargs: dict[str, Any] = field(default_factory=dict)
    probes: tuple[float, ...] = ()


_HAZARD: dict[str, Any] = {"imports": "benchmarks.envs", "eval_kwargs": {"exact": True}}
# MinAtar has no time limit of its own, and a perfect player would never finish an evaluation.
_MINATAR: dict[str, Any] = {"imports": "minatar.gym", "env_kwargs": {"max_episode_steps": 10_000}}
_MEMORY: dict[str, Any] = {"imports": "benchmarks.memory_tasks"}
_MUJOCO: dict[str, Any] = {"eval_episodes": 5, "final_episodes": 10}

TASKS = {
    "Pendulum-v1": Task(-200, 6_000, 250, aim=Aim("SDAC", 6_000, -200)),
    "MountainCarContinuous-v0": Task(90, 50_000, 2_500, aim=Aim("SDAC", 20_000, 90)),
    "LunarLanderContinuous-v3": Task(200, 100_000, 5_000, aim=Aim("SDAC", 60_000, 260)),
    "BipedalWalker-v3": Task(300, 200_000, 10_000, aim=Aim("SDAC", 100_000, 300)),
    "HalfCheetah-v5": Task(None, 10_000_000, 10_000, aim=Aim("SDAC", 100_000, 6_500), **_MUJOCO),
    "Walker2d-v5": Task(None, 100_000, 5_000, aim=Aim("SDAC", 100_000, 3_000), **_MUJOCO),
    "Hopper-v5": Task(None, 100_000, 5_000, aim=Aim("SDAC", 100_000, 2_500), **_MUJOCO),
    "Ant-v5": Task(None, 100_000, 5_000, aim=Aim("SDAC", 100_000, 2_500), **_MUJOCO),
    "Humanoid-v5": Task(None, 200_000, 10_000, aim=Aim("SDAC", 200_000, 4_000, seeds=1), **_MUJOCO),
    "Inventory-v0": Task(
        None, 50_000, 2_500, final_episodes=200, aim=Aim("SDAC", 50_000, -103_000), imports="benchmarks.envs"
    ),
    "TrapCheese-v0": Task(0.45, 3_000, 150, aim=Aim("SDAC", 5_000, 0.45), probes=(0,), **_HAZARD),
    "TrapRoad-v0": Task(
        9.5, 10_000, 500, 50, 50, aim=Aim("SDAC", 5_000, 9.5), probes=tuple(y / 50 for y in range(-50, 51)), **_HAZARD
    ),
    "FrozenLake-v1": Task(0.68, 30_000, 1_500, 100, 500, aim=Aim("Rainbow", 30_000, 0.68, seeds=5)),
    "Taxi-v4": Task(7, 100_000, 5_000, final_episodes=100, aim=Aim("Rainbow", 100_000, 7, seeds=5)),
    "CartPole-v1": Task(475, 30_000, 1_000, aim=Aim("Rainbow", 20_000, 495, seeds=5)),
    "Acrobot-v1": Task(-100, 100_000, 2_000, aim=Aim("Rainbow", 20_000, -90, seeds=5)),
    "MountainCar-v0": Task(-110, 120_000, 5_000, aim=Aim("Rainbow", 40_000, -110, seeds=5)),
    "LunarLander-v3": Task(200, 100_000, 5_000, aim=Aim("Rainbow", 100_000, 260, seeds=5)),
    "MinAtar/Breakout-v1": Task(None, 500_000, 50_000, aim=Aim("Rainbow", 500_000, 25), **_MINATAR),
    "MinAtar/SpaceInvaders-v1": Task(None, 500_000, 50_000, aim=Aim("Rainbow", 500_000, 70), **_MINATAR),
    "MinAtar/Asterix-v1": Task(None, 500_000, 50_000, aim=Aim("Rainbow", 500_000, 15), **_MINATAR),
    "CartPoleNoVelocity-v0": Task(475, 300_000, 2_500, aim=Aim("Rainbow", 50_000, 475, 5, "MlpLstmPolicy"), **_MEMORY),
    "PendulumNoVelocity-v0": Task(-250, 300_000, 1_500, aim=Aim("SDAC", 30_000, -250, 5, "MlpLstmPolicy"), **_MEMORY),
    "Recall-v0": Task(0.95, 200_000, 1_500, 40, 200, aim=Aim("Rainbow", 30_000, 0.95, 5, "MlpLstmPolicy"), **_MEMORY),
    "popgym-RepeatPreviousEasy-v0": Task(0.9, 200_000, 1_500, imports="popgym"),
    "InvertedDoublePendulum-v5": Task(9_100, 30_000, 1_500, **_MUJOCO),
    "BipedalWalkerHardcore-v3": Task(None, 10_000_000, 100_000),
    "FetchReach-v4": Task(0.9, 20_000, 500, imports="gymnasium_robotics"),
    "PongNoFrameskip-v4": Task(None, 1_000_000, 25_000, 3, 3, imports="ale_py"),
}
