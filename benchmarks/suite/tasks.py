"""The suite's tasks for each algorithm, with the score that its defaults should reach."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

#: MinAtar has no time limit of its own, and a perfect player would never finish.
MINATAR_LIMIT = {"max_episode_steps": 10_000}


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
    #: Score by the share of episodes whose ``info`` says "success" at some step.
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


def _minatar(game: str, random: float, aim: float) -> Task:
    return _with_images(f"MinAtar/{game}-v1", 500_000, random, aim, 50, env_kwargs=MINATAR_LIMIT)


def _with_memory(name: str, *figures: Any) -> Task:
    return Task(f"benchmarks.memory_tasks:{name}", *figures, policy="MlpLstmPolicy")


_CATCH = _with_images("Catch-v0", 10_000, -0.75, 0.9, 200, quick_steps=10_000)
_GOALS: dict[str, Any] = {"by_success": True, "policy": "MultiInputPolicy"}

#: By the name of the class in ``sb3_extra``. No default may be chosen by a score on the tasks that are "not tuned on".
GROUPS = {
    "SDAC": {
        "small tasks": _by_name(
            Task("Pendulum-v1", 6_000, -1200, -150, 50, quick_steps=6_000),
            Task("benchmarks.envs:TrapCheese-v0", 5_000, -0.85, 0.5, 2000, quick_steps=5_000),
            Task("benchmarks.envs:TrapRoad-v0", 5_000, -1, 10, 200, quick_steps=5_000),
            _with_memory("PendulumNoVelocity-v0", 9_000, -1200, -150, 50),
            Task("MountainCarContinuous-v0", 20_000, -33, 95, quick_steps=20_000),
            Task("benchmarks.suite.envs:Fuse-v0", 30_000, -35, -2, 30, quick_steps=30_000),
            Task("benchmarks.envs:Inventory-v0", 50_000, -1_450_000, -101_000, 200, policy="MultiInputPolicy"),
        ),
        "DeepMind Control": {
            **_control("pendulum/swingup", 0, 750, episodes=20, quick_steps=30_000),
            **_control("cartpole/swingup_sparse", 0, 500),
            **_control("ball_in_cup/catch", 0, 950, quick_steps=20_000),
            **_control("reacher/hard", 3, 850, episodes=30),
            **_control("walker/walk", 40, 900, quick_steps=30_000),
        },
        "MuJoCo and Box2D": _by_name(
            Task("Reacher-v5", 30_000, -43, -4.2, 100, quick_steps=30_000),
            Task("gymnasium_robotics:PointMaze_UMaze-v3", 30_000, 0.22, 0.9, 50, **_GOALS),
            Task("Swimmer-v5", 50_000, 0, 150, 5),
            Task("Pusher-v5", 50_000, -149, -30, 50),
            Task("HalfCheetah-v5", 100_000, -240, 7_000, 5, quick_steps=40_000),
            Task("Walker2d-v5", 100_000, 1, 3_900, quick_steps=50_000),
            Task("Ant-v5", 100_000, -60, 3_000),
            Task("LunarLanderContinuous-v3", 60_000, -220, 255, 30),
            Task("Hopper-v5", 100_000, 18, 3_245),
            Task("BipedalWalker-v3", 100_000, -100, 300),
        ),
        "not tuned on": _by_name(
            Task("InvertedPendulum-v5", 15_000, 5, 950),
            Task("InvertedDoublePendulum-v5", 20_000, 50, 9_100),
            Task("gymnasium_robotics:PointMaze_Medium-v3", 50_000, 0.16, 0.9, 30, **_GOALS),
            Task("Humanoid-v5", 200_000, 118, 5_700),
        ),
    },
    "Rainbow": {
        "vectors": _by_name(
            Task("CartPole-v1", 20_000, 22, 500, quick_steps=20_000),
            Task("Acrobot-v1", 20_000, -500, -80, 20, quick_steps=20_000),
            Task("FrozenLake-v1", 30_000, 0.01, 0.7, 500, quick_steps=30_000),
            Task("MountainCar-v0", 40_000, -200, -100, 20, quick_steps=40_000),
            Task("CliffWalkingSlippery-v1", 40_000, -2_040, -75, 200, 40_000, env_kwargs={"max_episode_steps": 200}),
            Task("Taxi-v4", 100_000, -770, 8, 100),
            Task("LunarLander-v3", 100_000, -220, 265, 30, quick_steps=100_000),
            _with_memory("CartPoleNoVelocity-v0", 50_000, 22, 475),
            _with_memory("Recall-v0", 30_000, 0.5, 0.95, 200),
        ),
        "images": {
            **_by_name(
                _CATCH,
                _with_images("Forage-v0", 50_000, 1.2, 11.8, 100, quick_steps=50_000),  # A greedy rule scores 14.7.
                _minatar("Asterix", 0.5, 18),
                _minatar("Seaquest", 0.1, 15),
                _minatar("Breakout", 0.5, 25),
                _minatar("SpaceInvaders", 4, 70),
                _minatar("Freeway", 0.3, 52),
            ),
            # At 100,000 steps the aims on Atari are the scores of data-efficient Rainbow.
            **_atari("Pong", 100_000, -20.7, -9.7),
            **_atari("Pong", 400_000, -20.7, 15),
        },
        "not tuned on": {
            "LunarLander-windy": Task("LunarLander-v3", 100_000, -260, 200, 30, env_kwargs={"enable_wind": True}),
            **_by_name(
                Task("FrozenLake8x8-v1", 100_000, 0, 0.85, 500),
                Task("MiniGrid-LavaGapS7-v0", 50_000, 0.02, 0.9, 100),
                Task("MiniGrid-Dynamic-Obstacles-6x6-v0", 50_000, -1, 0.9, 100),
            ),
            **_atari("Boxing", 100_000, 0.1, 9),  # DrQ's, since data-efficient Rainbow is no better than chance.
            **_atari("Breakout", 100_000, 1.7, 9.2),
            **_atari("Freeway", 100_000, 0, 20.9),
        },
    },
    "DuelingDoubleDQN": {"images": _by_name(_CATCH) | _atari("Pong", 150_000, -20.7, 0)},
}
SUITES = {
    algorithm: {name: task for tasks in groups.values() for name, task in tasks.items()}
    for algorithm, groups in GROUPS.items()
}
