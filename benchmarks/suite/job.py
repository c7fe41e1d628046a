"""One run of the suite: train, score the final policy, and write the result."""

import ast
import json
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th

import sb3_extra
from benchmarks.suite.tasks import SUITES, Task
from sb3_extra.base.algorithm import ExtraAlgorithm

# No training run has an episode with one of the seeds from here on.
_FIRST_SCORING_SEED = 1_000_000


class Job(NamedTuple):
    algorithm: str
    task: str
    steps: int
    seed: int
    #: For the constructor, each as ``name=value`` with a Python literal.
    arguments: list[str]

    def path(self, folder: Path) -> Path:
        return folder / f"{self.task.replace('/', '-')}-seed{self.seed}.json"


def play(model: ExtraAlgorithm, env: gym.Env, task: Task, seed: int) -> float:
    """The score of one deterministic episode, which on Atari is a whole game."""
    obs, info = env.reset(seed=seed)
    state, succeeded = None, False
    while True:
        action, state = model.predict(obs, state, deterministic=True, action_masks=info.get("action_mask"))
        obs, _, terminated, truncated, info = env.step(action)
        succeeded = succeeded or info.get("success", False)
        if "episode" in info:
            return float(succeeded if task.by_success else info["episode"]["r"])
        if terminated or truncated:  # A life is lost.
            obs, info = env.reset()


def run(job: Job) -> dict[str, Any]:
    task = SUITES[job.algorithm][job.task]
    arguments = {name: ast.literal_eval(value) for name, value in (each.split("=", 1) for each in job.arguments)}
    env = sb3_extra.make_env(task.env_id, **task.env_kwargs)
    started = time.process_time()
    model = getattr(sb3_extra, job.algorithm)(task.policy, env, seed=job.seed, device="cpu", **arguments).learn(job.steps)
    seconds, fresh = time.process_time() - started, sb3_extra.make_env(task.env_id, **task.env_kwargs)
    scores = [play(model, fresh, task, _FIRST_SCORING_SEED + episode) for episode in range(task.episodes)]
    returns, lengths = (np.array(env.get_wrapper_attr(name)) for name in ("episode_returns", "episode_lengths"))
    tenths = (lengths.cumsum() - 1) * 10 // job.steps
    curve = [float(returns[tenths == tenth].mean()) if tenth in tenths else None for tenth in range(10)]
    return job._asdict() | {"score": float(np.mean(scores)), "cpu_seconds": seconds, "training_returns": curve}


if __name__ == "__main__":
    th.set_num_threads(1)
    asked = Job(*json.loads(sys.argv[1]))
    path = asked.path(Path(sys.argv[2]))
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(run(asked)) + "\n")
    unfinished.replace(path)
