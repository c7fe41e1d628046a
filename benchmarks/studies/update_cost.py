"""The time of one SDAC update: replayed, called plainly and compiled, on a CPU or a GPU.

python -m benchmarks.studies.update_cost [--device cuda]
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th

from sb3_extra import SDAC
from sb3_extra.fast.runtime import training_runtime

UPDATES, ROUNDS = 8, 9


class Noise(gym.Env):
    """HalfCheetah's spaces, which are all that an update's time depends on."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (17,), np.float64), gym.spaces.Box(-1, 1, (6,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), False, False, {}


def measure(width: int, batch_size: int, device: str, compile: bool) -> dict:
    def updater(**switches: bool) -> Callable[[], None]:
        settings = {"batch_size": batch_size, "policy_kwargs": {"net_arch": [width] * 2}, "learning_starts": 1000}
        model = SDAC("MlpPolicy", Noise(), seed=0, device=device, **settings, **switches).learn(1000)
        return lambda: model.train(UPDATES)

    jobs = {"replayed": updater(), "plain": updater(shortcuts=False)} | (
        {"compiled": updater(compile=True)} if compile else {}
    )
    clock = time.process_time if device == "cpu" else lambda: th.cuda.synchronize() or time.perf_counter()
    with training_runtime(threads=False):
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(ROUNDS):
            for name, job in jobs.items():
                start = clock()
                job()
                times[name].append((clock() - start) * 1000 / UPDATES)
    row = {f"{name}_ms": round(statistics.median(values), 2) for name, values in times.items()}
    return {"device": device, "width": width, "batch_size": batch_size, **row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", nargs="+", default=["cpu"], choices=["cpu", "cuda"])
    parser.add_argument("--compile", action="store_true", help="time compile=True too, at the larger size")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "results" / "update_cost.json")
    arguments, rows = parser.parse_args(), []
    th.set_num_threads(1)
    for width, batch_size in ((64, 32), (128, 64), (256, 256)):
        for device in arguments.device:
            rows.append(
                measure(width, batch_size, device, arguments.compile and width == 256 and device == arguments.device[-1])
            )
            print(rows[-1], flush=True)
            arguments.out.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
