"""The suite's tasks for each algorithm, with the score that its defaults should reach."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class Task(NamedTuple):
    #: For ``gym.make``, with the module that registers it before a colon.
    env_id: str
    steps: int
    #: The score of uniformly random actions.
    random: float
    #: The median that the final policies should reach. No seed should end under half of the way there.
    aim: float
    episodes: int = 10
    #: The steps in the quick version, which leaves out a task that has none.
    quick_steps: int | None = None
    #: Score by the share of episodes that have ``info["success"]`` at some step, and not by the return.
    by_success: bool = False
    policy: str = "MlpPolicy"
    env_kwargs: Mapping[str, Any] = MappingProxyType({})

    def share(self, score: float) -> float:
        """How much of the way from a random policy to the aim a score has come."""
        return (score - self.random) / (self.aim - self.random)


def _control(name: str, random: float, aim: float, **options: Any) -> dict[str, Task]:
    env_kwargs = dict(zip(("domain", "task"), name.split("/"), strict=True))
    return {name: Task("benchmarks.suite.envs:ControlSuite-v0", 50_000, random, aim, env_kwargs=env_kwargs, **options)}


def _with_images(name: str, *figures: Any, **options: Any) -> Task:
    return Task(f"benchmarks.suite.pictures:{name}", *figures, policy="CnnPolicy", **options)


def _atari(game: str, steps: int, random: float, aim: float) -> dict[str, Task]:
    """Without sticky actions, as in the published figures."""
    env_kwargs = {"repeat_action_probability": 0.0, "max_episode_steps": 10_000}
    return {f"{game}-{steps // 1000}k": Task(f"ALE/{game}-v5", steps, random, aim, policy="CnnPolicy", env_kwargs=env_kwargs)}


def _by_name(*tasks: Task) -> dict[str, Task]:
    return {task.env_id.rpartition(":")[2]: task for task in tasks}


#: By the name of the class in ``sb3_extra``, and with the cheap tasks first.
SUITES = {
    "SDAC": {
        **_by_name(
            Task("Pendulum-v1", 6_000, -1200, -150, 50, quick_steps=6_000),
            Task("benchmarks.envs:TrapCheese-v0", 5_000, -0.85, 0.5, 2000, quick_steps=5_000),
            Task("benchmarks.envs:TrapRoad-v0", 5_000, -1, 10, 200, quick_steps=5_000),
            Task("benchmarks.memory_tasks:PendulumNoVelocity-v0", 9_000, -1200, -150, 50, policy="MlpLstmPolicy"),
            Task("MountainCarContinuous-v0", 20_000, -33, 95, quick_steps=20_000),
            Task("benchmarks.suite.envs:Fuse-v0", 30_000, -35, -2, 30, quick_steps=30_000),
            Task("Reacher-v5", 30_000, -43, -4.2, 100, quick_steps=30_000),
            Task("gymnasium_robotics:PointMaze_UMaze-v3", 30_000, 0.22, 0.9, 50, by_success=True, policy="MultiInputPolicy"),
        ),
        **_control("pendulum/swingup", 0, 750, episodes=20, quick_steps=30_000),
        **_control("cartpole/swingup_sparse", 0, 500),
        **_control("ball_in_cup/catch", 0, 950, quick_steps=20_000),
        **_control("reacher/hard", 3, 850, episodes=30),
        **_control("walker/walk", 40, 900, quick_steps=30_000),
        **_by_name(
            Task("Swimmer-v5", 50_000, 0, 150, 5),
            Task("Pusher-v5", 50_000, -149, -30, 50),
            Task("benchmarks.envs:Inventory-v0", 50_000, -1_450_000, -101_000, 200, policy="MultiInputPolicy"),
            Task("HalfCheetah-v5", 100_000, -240, 7_000, 5, quick_steps=40_000),
            Task("Walker2d-v5", 100_000, 1, 3_900, quick_steps=50_000),
            Task("Ant-v5", 100_000, -60, 3_000),
            Task("LunarLanderContinuous-v3", 60_000, -220, 255, 30),
            Task("Hopper-v5", 100_000, 18, 3_245),
            Task("BipedalWalker-v3", 100_000, -100, 300),
        ),
    },
    "Rainbow": _by_name(
        Task("CartPole-v1", 20_000, 22, 500, quick_steps=20_000),
        Task("Acrobot-v1", 20_000, -500, -80, 20, quick_steps=20_000),
        Task("FrozenLake-v1", 30_000, 0.01, 0.7, 500, quick_steps=30_000),
        Task("MountainCar-v0", 40_000, -200, -100, 20, quick_steps=40_000),
        Task("CliffWalkingSlippery-v1", 40_000, -2_040, -75, 200, 40_000, env_kwargs={"max_episode_steps": 200}),
        Task("Taxi-v4", 100_000, -770, 8, 100),
        Task("LunarLander-v3", 100_000, -220, 265, 30, quick_steps=100_000),
        _with_images("Catch-v0", 10_000, -0.75, 0.9, 200, quick_steps=10_000),
        _with_images("Forage-v0", 50_000, 1.2, 11.8, 100, quick_steps=50_000),  # A greedy rule scores 14.7.
        *(
            # MinAtar has no time limit of its own, and a perfect player would never finish.
            _with_images(f"MinAtar/{game}-v1", 500_000, random, aim, 50, env_kwargs={"max_episode_steps": 10_000})
            for game, random, aim in (
                ("Asterix", 0.5, 18),
                ("Freeway", 0.1, 52),
                ("Seaquest", 0.1, 15),
                ("Breakout", 0.5, 25),
                ("SpaceInvaders", 4, 70),
            )
        ),
    )
    # At 100,000 steps the aims are the scores of data-efficient Rainbow.
    | _atari("Pong", 100_000, -20.7, -9.7)
    | _atari("Boxing", 100_000, -5, -0.3)
    | _atari("Breakout", 100_000, 1.7, 9.2)
    | _atari("Freeway", 100_000, 0, 20.9)
    | _atari("Pong", 400_000, -20.7, 15),
}
SUITES["DuelingDoubleDQN"] = {"Catch-v0": SUITES["Rainbow"]["Catch-v0"]} | _atari("Pong", 200_000, -20.7, 0)
