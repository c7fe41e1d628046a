"""The tasks of ``benchmarks.run``: what counts as learned, and when every algorithm is evaluated."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.suite.tasks import MINATAR_LIMIT


@dataclass(frozen=True)
class Task:
    """
    :param threshold: The score to reach.
    :param budget: Environment steps, unless ``--steps`` says otherwise.
    :param eval_every: Steps between evaluations, the same for every algorithm.
    :param final_episodes: Fresh episodes for the final score.
    :param imports: A module that registers the environment.
    """

    threshold: float
    budget: int
    eval_every: int
    eval_episodes: int = 20
    final_episodes: int = 20
    imports: str | None = None
    eval_kwargs: dict[str, Any] = field(default_factory=dict)


TASKS = {
    "Pendulum-v1": Task(-200, 6_000, 250),
    "MountainCarContinuous-v0": Task(90, 50_000, 2_500),
    "HalfCheetah-v5": Task(4_000, 100_000, 5_000, 3, 3),
    "CartPole-v1": Task(475, 30_000, 1_000),
    "Acrobot-v1": Task(-100, 100_000, 2_000),
    "LunarLander-v3": Task(200, 100_000, 5_000),
    **dict.fromkeys(
        ("MinAtar/Breakout-v1", "MinAtar/Asterix-v1"),
        Task(10, 500_000, 10_000, imports="benchmarks.suite.pictures", eval_kwargs=MINATAR_LIMIT),
    ),
    # The runner sums clipped rewards until a life is lost, which on Pong is the score of a whole game.
    "PongNoFrameskip-v4": Task(
        0, 400_000, 10_000, 2, 10, imports="ale_py", eval_kwargs={"max_num_frames_per_episode": 40_000}
    ),
    "TrapCheese-v0": Task(0.45, 3_000, 150, imports="benchmarks.envs", eval_kwargs={"exact": True}),
    "Recall-v0": Task(0.95, 200_000, 1_500, 40, 200, imports="benchmarks.memory_tasks"),
}
