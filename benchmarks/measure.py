"""Train one agent on one seed in this process, and measure it."""

import contextlib
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from benchmarks.agents import Agent, build
from benchmarks.records import processor
from benchmarks.tasks import TASKS
from sb3_extra import ResumeCallback
from sb3_extra.envs.dict_obs import join_obs

EVAL_SEED = 1_000_000
FRESH_SEED = 2_000_000


def play(agent: Agent, envs: list[VecEnv], first_seed: int) -> list[float]:
    """The return of one deterministic episode in each environment."""
    model, observations, returns = agent.model, {}, []
    for index, env in enumerate(envs):
        if model.get_vec_normalize_env() is not None:
            sync_envs_normalization(model.get_env(), env)
        env.seed(first_seed + index)
        observations[index] = env.reset()
    state = None
    while playing := list(observations):
        actions, state = model.predict(join_obs(list(observations.values())), state, deterministic=True)
        for row, index in enumerate(playing):
            observations[index], _, _, infos = envs[index].step(actions[row : row + 1])
            if "episode" in infos[0]:
                returns.append(infos[0]["episode"]["r"])
                del observations[index]
        if state is not None:
            state = tuple(part[:, np.isin(playing, list(observations))] for part in state)
    return returns


def score(agent: Agent, envs: list[VecEnv], first_seed: int) -> float:
    return float(np.mean(play(agent, envs, first_seed)))


def _cpu_seconds() -> float:
    """CPU time of this process and of its workers, alive or ended."""
    process, total = psutil.Process(), 0.0
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += sum(member.cpu_times()[:4])
    return total


class Meter(BaseCallback):
    """Evaluates at fixed steps with the clocks stopped, and ends the run at its threshold or its limits."""

    def __init__(self, agent: Agent, spec: dict[str, Any]) -> None:
        super().__init__()
        self.agent, self.spec = agent, spec
        self.envs = [agent.make_eval_env() for _ in range(spec["eval_episodes"])]
        self.curve: list[list[float]] = []
        self.reached: dict[str, float] | None = None
        self.finished = False
        self.next_eval = spec["eval_every"]
        self.wall_zero, self.cpu_zero = time.perf_counter(), _cpu_seconds()

    def reading(self) -> dict[str, float]:
        return {
            "steps": self.agent.model.num_timesteps,
            "seconds": round(time.perf_counter() - self.wall_zero, 2),
            "cpu_seconds": round(_cpu_seconds() - self.cpu_zero, 2),
        }

    @contextlib.contextmanager
    def _clocks_stopped(self) -> Iterator[None]:
        wall, cpu = time.perf_counter(), _cpu_seconds()
        yield
        self.cpu_zero += _cpu_seconds() - cpu
        self.wall_zero += time.perf_counter() - wall

    def _on_step(self) -> bool:
        spec = self.spec
        if self.envs and self.num_timesteps >= self.next_eval:
            self.next_eval += spec["eval_every"]
            now = self.reading()
            with self._clocks_stopped():
                mean = score(self.agent, self.envs, EVAL_SEED)
            self.curve.append([now["steps"], now["seconds"], round(mean, 2)])
            print(*self.curve[-1], file=sys.stderr, flush=True)
            if self.reached is None and mean >= spec["threshold"]:
                self.reached = now
        self.finished = (
            (self.reached is not None and not spec["keep_going"])
            or self.num_timesteps >= spec["steps"]
            or (spec["seconds"] is not None and time.perf_counter() - self.wall_zero >= spec["seconds"])
        )
        return not self.finished


def measure(spec: dict[str, Any], checkpoints: str | None = None) -> dict[str, Any]:
    """Run what ``spec`` describes (see ``run.py``) and return its record. Writing checkpoints counts as training time."""
    th.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        # Settings are Python expressions, as on rl-zoo's command line.
        settings = {
            key: eval(text, {"th": th, "nn": th.nn, "NormalActionNoise": NormalActionNoise})
            for key, text in spec["settings"].items()
        }
        agent = build(spec["agent"], spec["task"], TASKS[spec["task"]], spec["seed"], settings, scratch)
        meter = Meter(agent, spec)
        callbacks = [meter, ResumeCallback(checkpoints)] if checkpoints else meter
        agent.model.learn(agent.schedule_steps or spec["steps"], callback=callbacks)
        if not meter.finished:
            agent.model.learn(spec["steps"] - agent.model.num_timesteps, callback=callbacks, reset_num_timesteps=False)
        total = meter.reading()
        episodes = TASKS[spec["task"]].final_episodes if meter.envs else 0
        envs = [*meter.envs, *(agent.make_eval_env() for _ in range(episodes - len(meter.envs)))]
        final = round(score(agent, envs, FRESH_SEED), 3) if envs else None
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {
        "spec": spec,
        "processor": processor(),
        "gpu": th.cuda.get_device_name() if str(getattr(agent.model, "device", "")).startswith("cuda") else None,
        "reached": meter.reached,
        "total": total,
        "final_score": final,
        "peak_mb": round(peak / (2**20 if sys.platform == "darwin" else 2**10)),
        "curve": meter.curve,
    }
