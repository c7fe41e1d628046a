"""Each timing of the table. This file runs as a script against either tree, so it uses only names that both have."""

import contextlib
import io
import json
import os
import sys
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from unittest import mock

import gymnasium as gym
import stable_baselines3
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from torch.utils._python_dispatch import TorchDispatchMode

import sb3_extra


def cpu_seconds() -> float:
    """Of this process and of its children that have ended."""
    return time.process_time() + sum(os.times()[2:4])


def timed(function: Callable[[], object]) -> float:
    start = cpu_seconds()
    with contextlib.redirect_stdout(io.StringIO()):
        function()
    return cpu_seconds() - start


def quickest(function: Callable[[], object], number: int) -> float:
    return min(timeit.repeat(function, timer=time.process_time, number=number, repeat=7)) / number


def pace(algorithm: str, env_id: str, warm_up: int, steps: int, settings: dict | None = None) -> float:
    """Steps in a second after the warm-up: of CPU time on one thread, and by the clock on several or with workers."""

    class Start(BaseCallback):
        def _on_step(self) -> bool:
            if not start and self.num_timesteps >= warm_up:
                start.extend((self.num_timesteps, clock()))
            return True

    start: list[float] = []
    clock = time.perf_counter if th.get_num_threads() > 1 or algorithm == "A3C" else time.process_time
    settings = (settings or {}) | ({"learning_starts": warm_up - 500} if algorithm in ("SDAC", "Rainbow") else {})
    model = getattr(sb3_extra, algorithm)("MlpPolicy", gym.make(env_id), seed=0, device="cpu", **settings)
    model.learn(warm_up + steps, Start())
    return (model.num_timesteps - start[0]) / (clock() - start[1])


def predict(ours: str, theirs: str, env_id: str) -> float:
    """How many times quicker than SB3's."""
    obs = gym.make(env_id).reset(seed=0)[0]
    classes = getattr(stable_baselines3, theirs), getattr(sb3_extra, ours)
    models = [cls("MlpPolicy", env_id, device="cpu") for cls in classes]
    seconds = [quickest(lambda model=model: model.predict(obs, deterministic=True), 300) for model in models]
    return seconds[0] / seconds[1]


def whole_run() -> float:
    return timed(lambda: sb3_extra.SDAC("MlpPolicy", "Pendulum-v1", seed=0).learn())


def besides_training(command: str | None) -> float:
    """The seconds of evaluating and scoring over all the rest, in ``learn()`` on Pendulum or in a command on Acrobot."""
    from sb3_extra.cli import main
    from sb3_extra.evaluation.arena import Arena

    spent, open_arena = [], Arena.open

    @contextlib.contextmanager
    def metered(*arguments: object) -> Iterator[object]:
        start = cpu_seconds()
        with open_arena(*arguments) as policy:
            yield policy
        spent.append(cpu_seconds() - start)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Arena, "open", metered):
        os.chdir(folder)
        timed(lambda: main(["train", "--env", "Acrobot-v1", "-n", "1", "--eval-freq", "-1"]))  # For the imports.
        spent.clear()
        if command is None:
            whole = whole_run()
        else:
            whole = timed(lambda: main([*command.split(), "--env", "Acrobot-v1", "--seed", "0"]))
    return sum(spent) / (whole - sum(spent))


class Multiplies(TorchDispatchMode):
    """Counts the multiply-adds of the matrix products, forward and backward, by dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[th.dtype] = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm"):
            self.counts[args[-1].dtype] += args[-2].numel() * args[-1].shape[-1]
        return operator(*args, **(kwargs or {}))


def over_multiplies() -> float:
    """An update's time over that of its multiplies at the core's peak, taken as the pace of a product in the cache."""
    from sb3_extra.fast.recording import record
    from sb3_extra.fast.runtime import training_runtime

    def seconds_for_one(dtype: th.dtype) -> float:
        left, right = th.ones(512, 256, dtype=dtype), th.ones(128, 256, dtype=dtype)
        return quickest(record(lambda: (left @ right.T)[0, 0] + 1)[1], 20) / (512 * 256 * 128)

    settings = {"learning_starts": 1000, "seed": 0, "device": "cpu"}
    quick, plain = (
        sb3_extra.SDAC("MlpPolicy", "HalfCheetah-v5", shortcuts=flag, **settings).learn(1100) for flag in (True, False)
    )
    with training_runtime(threads=False):
        with Multiplies() as multiplies:
            plain.train(8)
        least = sum(count * seconds_for_one(dtype) for dtype, count in multiplies.counts.items())
        return quickest(lambda: quick.train(8), 3) / least


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[name](*arguments)))
