"""Memory over a long run, and the memory of stacked Atari frames against SB3's buffer.

python -m benchmarks.studies.memory
"""

import argparse
import json
import multiprocessing
import time

import gymnasium as gym
import numpy as np
import psutil
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import sb3_extra
from benchmarks.records import RESULTS


def megabytes() -> float:
    process = psutil.Process()
    return sum(member.memory_info().rss for member in (process, *process.children(recursive=True))) / 2**20


def long_run(name: str, steps: int) -> dict:
    """Resident memory and CPU time per step in each tenth of a run whose buffer is full within the first."""
    settings = {"buffer_size": steps // 10} if name in ("SDAC", "DQN", "Rainbow") else {}
    model = getattr(sb3_extra, name)("MlpPolicy", gym.make("CartPole-v1"), seed=0, device="cpu", **settings)
    memory, clock = [], [time.perf_counter()]

    def read(*_: object) -> bool:
        memory.append(round(megabytes(), 1))
        clock.append(time.perf_counter())
        return True

    model.learn(steps, EveryNTimesteps(steps // 10, ConvertCallback(read)))
    return {"steps": steps, "megabytes": memory, "microseconds_per_step": (np.diff(clock) * 1e7 / steps).round().tolist()}


def atari_frames(package: str, steps: int) -> dict:
    """Resident bytes for each transition of random Breakout, whose short lives are the worst case for sharing frames."""
    import ale_py  # noqa: F401

    env = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=0), 4)
    model = {"sb3": sb3, "sb3_extra": sb3_extra}[package].DQN("CnnPolicy", env, buffer_size=2 * steps, learning_starts=10**9)
    model.learn(1000)
    before = megabytes()
    model.learn(steps, reset_num_timesteps=False)
    return {"steps": steps, "bytes_per_transition": round((megabytes() - before) * 2**20 / steps)}


JOBS = {
    **{f"frames {package}": (atari_frames, package, 20_000) for package in ("sb3_extra", "sb3")},
    **{name: (long_run, name, steps) for name, steps in (("SDAC", 70_000), ("Rainbow", 100_000), ("DQN", 200_000))},
    **{name: (long_run, name, 200_000) for name in ("REINFORCE", "A3C")},
}


def run(job: str) -> None:
    th.set_num_threads(1)
    function, *arguments = JOBS[job]
    result, path = function(*arguments), RESULTS / "memory.json"
    print(job, result, flush=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | {job: result}) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", nargs="+", choices=JOBS, default=list(JOBS))
    for job in parser.parse_args().job:
        process = multiprocessing.get_context("spawn").Process(target=run, args=(job,))
        process.start()
        process.join()
