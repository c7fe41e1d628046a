"""The time of one SDAC update, over that of its matrix multiplies alone: with the shortcuts, without, and compiled.

python -m benchmarks.studies.update_cost
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import gymnasium as gym
import torch as th
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.records import RESULTS
from sb3_extra import SDAC
from sb3_extra.common.fast.runtime import training_runtime

UPDATES, ROUNDS = 8, 15


class Multiplies(TorchDispatchMode):
    """Notes each matrix product that torch makes, forward and backward, as plain matrices of the same shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[tuple[th.Size, th.Size]] = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm"):
            left, right = args[-2:]
            self.shapes += [(left.shape[-2:], right.shape[-2:])] * left.shape[:-2].numel()
        return operation(*args, **(kwargs or {}))

    def replay(self) -> Callable[[], object]:
        """One set of matrices for each shape, always in cache and with no allocation: the best case."""
        tensors = {pair: (th.randn(pair[0]), th.randn(pair[1]), th.empty(pair[0][0], pair[1][1])) for pair in self.shapes}
        return lambda: [th.mm(*tensors[pair][:2], out=tensors[pair][2]) for pair in self.shapes]


def measure(task: str, net_arch: list[int], batch_size: int) -> dict:
    def updater(**switches: bool) -> Callable[[], None]:
        settings = {"batch_size": batch_size, "policy_kwargs": {"net_arch": net_arch}, "learning_starts": 2000}
        model = SDAC("MlpPolicy", gym.make(task), seed=0, device="cpu", **settings, **switches).learn(2000)
        return lambda: model.train(UPDATES, batch_size)

    jobs = {"shortcuts": updater(), "eager": updater(shortcuts=False), "compiled": updater(compile=True)}
    with training_runtime(threads=False):
        start = time.perf_counter()
        jobs["compiled"]()
        compile_seconds = time.perf_counter() - start
        with Multiplies() as multiplies:
            jobs["eager"]()
        jobs["multiplies"] = multiplies.replay()
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(ROUNDS):
            for name, job in jobs.items():
                start = time.perf_counter()
                job()
                times[name].append((time.perf_counter() - start) * 1000 / UPDATES)
    milliseconds = {f"{name}_ms": round(statistics.median(values), 2) for name, values in times.items()}
    return {
        "task": task,
        "net_arch": net_arch,
        "batch_size": batch_size,
        **milliseconds,
        "compile_seconds": round(compile_seconds),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    th.set_num_threads(1)
    rows = []
    for net_arch, batch_size in (([256] * 3, 256), ([128] * 2, 64)):
        rows.append(measure("LunarLanderContinuous-v3", net_arch, batch_size))
        print(rows[-1], flush=True)
        (RESULTS / "update_cost.json").write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
