"""What one trial's process does: train one config on one seed, and report each evaluation."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import sync_envs_normalization

from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.scoring import play_episodes

#: The id under which a function that makes environments is registered.
FACTORY_ID = "sb3_extra/Factory-v0"


class Evaluation(NamedTuple):
    steps: int
    #: Training time, without that of the evaluations.
    seconds: float
    mean_return: float


@dataclass(frozen=True)
class Task:
    """What all the trials of a study share. It holds the class and the spec, which a spawned process may not know.

    :param threshold: End training at the first evaluation that reaches this return.
    :param options: For ``ExperimentManager``.
    """

    algo: str
    cls: type
    spec: EnvSpec
    n_evaluations: int
    eval_episodes: int
    threshold: float | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def experiment(self, settings: dict[str, Any], seed: int, **options: Any) -> Experiment:
        ALGOS[self.algo], gym.registry[self.spec.id] = self.cls, self.spec
        experiment = Experiment(self.algo, self.spec.id, settings, seed=seed, **self.options | options)
        experiment.prepare()
        return experiment


class _Reporter(BaseCallback):
    """Evaluates at the same steps in every trial. The last evaluation comes after the last update."""

    def __init__(self, task: Task, experiment: Experiment, report: Callable[[Evaluation], None], folder: Path | None) -> None:
        super().__init__()
        self.task, self.experiment, self.report, self.folder = task, experiment, report, folder
        self.env = experiment.create_envs(experiment.n_eval_envs, eval_env=True)
        self.steps: list[int] = []
        self.returns: list[list[float]] = []
        self.reached = False

    def _on_training_start(self) -> None:
        self.clock_zero = time.perf_counter()

    def _on_step(self) -> bool:
        due = min(self.num_timesteps * self.task.n_evaluations // self.experiment.n_timesteps, self.task.n_evaluations - 1)
        while len(self.steps) < due and not self.reached:
            self._evaluate()
        return not self.reached

    def _on_training_end(self) -> None:
        while len(self.steps) < self.task.n_evaluations and not self.reached:
            self._evaluate()
        self.env.close()

    def _evaluate(self) -> None:
        seconds = time.perf_counter() - self.clock_zero
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, self.env)
        returns, _ = play_episodes(self.model, self.env, self.task.eval_episodes, self.experiment.deterministic_eval)
        mean = float(np.mean(returns))
        if not math.isfinite(mean):
            raise ValueError(f"The return is {mean} after {self.model.num_timesteps:,} steps.")
        is_best = all(mean > np.mean(earlier) for earlier in self.returns)
        self.steps.append(self.model.num_timesteps)
        self.returns.append(returns)
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            np.savez(self.folder / "evaluations", timesteps=self.steps, results=self.returns)
            if is_best:
                self.model.save(self.folder / "best_model.zip")
        self.report(Evaluation(self.model.num_timesteps, seconds, mean))
        self.reached = self.task.threshold is not None and mean >= self.task.threshold
        self.clock_zero = time.perf_counter() - seconds


def train(task: Task, settings: dict[str, Any], seed: int, folder: Path | None, report: Callable[[Evaluation], None]) -> None:
    """:param folder: Where to keep the evaluations and the best model, if anywhere."""
    set_random_seed(seed)
    experiment = task.experiment(settings, seed)
    env = experiment.training_env(no_log=True)
    model = experiment.new_model(env)
    experiment.callbacks.append(_Reporter(task, experiment, report, folder))
    experiment.learn(model)
    env.close()
    # The argmax of NaN is an action like any other, so a ruined policy can still get a finite return.
    if not all(weights.isfinite().all() for weights in model.policy.parameters()):
        raise ValueError("The policy's weights are NaN or infinite.")
