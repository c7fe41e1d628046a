"""A3C's steps per second beside those of SB3's A2C, and the cost of one gradient. It needs two idle cores.

python -m benchmarks.studies.a3c_speed
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_extra import A3C
from sb3_extra.a3c import CnnPolicy, MlpPolicy
from sb3_extra.a3c.store import Applier, Store, Update

ENV_ID = "CartPole-v1"


def cpu_seconds_of_others() -> float:
    """The machine's busy time, less that of this process and its workers. A good timing sees it stand still."""
    times, own = psutil.cpu_times(), psutil.Process()
    ours = sum(sum(process.cpu_times()[:2]) for process in [own, *own.children(recursive=True)])
    return times.user + times.nice + times.system + getattr(times, "steal", 0) - ours


class Stopwatch(BaseCallback):
    """Times ``seconds`` of training, after a warm-up that leaves out the start of the workers."""

    def __init__(self, seconds: float, warm_up_steps: int = 384) -> None:
        super().__init__()
        self.seconds, self.warm_up_steps = seconds, warm_up_steps
        self.start: tuple[float, float, int] | None = None
        self.others = 0.0
        self.result: dict[str, float] = {}

    def _on_rollout_end(self) -> None:
        now = time.perf_counter(), time.process_time(), self.model.num_timesteps
        if self.start is None:
            if now[2] >= self.warm_up_steps:
                self.start, self.others = now, cpu_seconds_of_others()
        elif now[0] - self.start[0] >= self.seconds:
            wall, cpu, steps = (end - start for end, start in zip(now, self.start, strict=True))
            self.result = {"steps_per_second": round(steps / wall), "parent_us_per_step": round(1e6 * cpu / steps, 1)}
            self.result["cores_taken_by_others"] = round((cpu_seconds_of_others() - self.others) / wall, 2)

    def _on_step(self) -> bool:
        return not self.result


def contenders(n_steps: int, with_ray: bool) -> dict[str, Callable[[int], BaseAlgorithm]]:
    def a3c(n_workers: int, backend: Any = "local") -> Callable[[int], BaseAlgorithm]:
        return lambda seed: A3C("MlpPolicy", ENV_ID, n_steps=n_steps, n_workers=n_workers, backend=backend, seed=seed)

    def a2c(cls: Any, **kwargs: Any) -> Callable[[int], BaseAlgorithm]:
        return lambda seed: A2C(
            "MlpPolicy",
            make_vec_env(ENV_ID, 2, vec_env_cls=cls, vec_env_kwargs=kwargs),
            n_steps=n_steps,
            seed=seed,
            device="cpu",
        )

    if with_ray:
        return {"A3C, 2 workers on Ray": a3c(2, "ray")}
    return {
        "A3C, 1 worker": a3c(1),
        "A3C, 2 workers": a3c(2),
        "A2C, DummyVecEnv": a2c(DummyVecEnv),
        "A2C, SubprocVecEnv": a2c(SubprocVecEnv, start_method="fork"),
    }


def time_training(makers: dict[str, Callable[[int], BaseAlgorithm]], seconds: float, rounds: int) -> dict[str, Any]:
    """The contenders take turns, so that a change in the machine's speed meets them all."""
    results: dict[str, Any] = {name: [] for name in makers}
    for seed in range(rounds):
        for name, make in makers.items():
            model, stopwatch = make(seed), Stopwatch(seconds)
            model.learn(10**9, stopwatch).get_env().close()
            results[name].append(stopwatch.result)
    for name, runs in results.items():
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        print(name, medians, flush=True)
    return results


def time_one_gradient(policy_class: type, observation_space: spaces.Space) -> dict[str, float]:
    """The median time that the default optimizer takes to apply a gradient to the store."""
    policy = policy_class(observation_space, spaces.Discrete(2), lambda _: 1e-3)
    store = Store(policy, 1)
    applier, gradient, times = Applier(store, policy, True), th.randn_like(store.weights), []
    for _ in range(100):
        start = time.perf_counter()
        applier.apply(0, Update(gradient.numpy(), store.buffers.numpy(), 0, 1e-3, None))
        times.append(time.perf_counter() - start)
    return {"parameters": len(gradient), "microseconds": round(1e6 * statistics.median(times))}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--n-steps", type=int, nargs="+", default=[64, 5], help="Ray runs at the first of these")
    parser.add_argument("--seconds", type=float, default=2.0, help="of each timing")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args(argv)
    th.set_num_threads(1)
    results = {f"n_steps={n}": time_training(contenders(n, False), args.seconds, args.rounds) for n in args.n_steps}
    results["one gradient"] = {
        "MlpPolicy": time_one_gradient(MlpPolicy, spaces.Box(-1, 1, (4,))),
        "CnnPolicy": time_one_gradient(CnnPolicy, spaces.Box(0, 255, (4, 84, 84), "uint8")),
    }
    print(results["one gradient"], flush=True)
    if not args.no_ray:
        results[f"n_steps={args.n_steps[0]}"] |= time_training(contenders(args.n_steps[0], True), 2 * args.seconds, 1)
    if args.out:
        args.out.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
