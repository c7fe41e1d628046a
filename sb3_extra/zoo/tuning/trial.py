"""What one trial's process does: train one config on one seed, and report each evaluation."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed

from sb3_extra.common.checks import check_choice, check_int
from sb3_extra.common.evaluation.baselines import RandomPolicy
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.scoring import Scorer
from sb3_extra.zoo.run.writing import save_or_warn, write_or_warn

#: The id under which a function that makes environments is registered.
FACTORY_ID = "sb3_extra/Factory-v0"


class CurvePoint(NamedTuple):
    steps: int
    #: Training time, without that of the evaluations.
    seconds: float
    mean_return: float


class RandomScore(NamedTuple):
    mean_return: float


Report = Callable[[CurvePoint | RandomScore], None]


@dataclass(frozen=True)
class Environment:
    spec: EnvSpec
    #: For the study's name, and a longer text that tells this environment from others.
    name: str
    description: str
    #: Whether the spec's entry point makes several environments at once.
    is_vector: bool = False


@dataclass(frozen=True)
class Task:
    """What all the trials of a study share. It holds the class and the spec, which a spawned process may not know.

    :param threshold: End training at the first evaluation that reaches this return.
    :param options: For ``ExperimentManager``.
    """

    algo: str
    cls: type
    environment: Environment
    n_evaluations: int
    eval_episodes: int
    threshold: float | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_int("n_evaluations", self.n_evaluations, 1)
        check_int("eval_episodes", self.eval_episodes, 1)
        check_int("n_eval_envs", self.options["n_eval_envs"], 1)
        check_choice("vec_env", self.options["vec_env_type"], ("dummy", "subproc"))

    def experiment(self, settings: dict[str, Any], seed: int, **options: Any) -> Experiment:
        spec = self.environment.spec
        ALGOS[self.algo], gym.registry[spec.id] = self.cls, spec
        experiment = Experiment(
            self.algo, spec.id, settings, seed=seed, is_vector=self.environment.is_vector, **self.options | options
        )
        experiment.prepare()
        return experiment


class _Reporter(BaseCallback):
    """Evaluates at the same steps in every trial. The last evaluation comes after the last update."""

    def __init__(self, task: Task, experiment: Experiment, report: Report, folder: Path | None) -> None:
        super().__init__()
        self.task, self.experiment, self.report, self.folder = task, experiment, report, folder
        self.steps: list[int] = []
        self.returns: list[list[float]] = []
        self.reached = False

    def _on_training_start(self) -> None:
        self.scorer = Scorer(self.experiment, self.model)
        self.clock_zero = time.perf_counter()

    def _on_step(self) -> bool:
        due = min(self.num_timesteps * self.task.n_evaluations // self.experiment.n_timesteps, self.task.n_evaluations - 1)
        while len(self.steps) < due and not self.reached:
            self._evaluate()
        return not self.reached

    def _on_training_end(self) -> None:
        while len(self.steps) < self.task.n_evaluations and not self.reached:
            self._evaluate()

    def _evaluate(self) -> None:
        seconds = time.perf_counter() - self.clock_zero
        returns, _ = self.scorer.play(self.model, self.task.eval_episodes)
        mean = float(np.mean(returns))
        if not math.isfinite(mean):
            raise ValueError(f"The return is {mean} after {self.model.num_timesteps:,} steps.")
        is_best = all(mean > np.mean(earlier) for earlier in self.returns)
        self.steps.append(self.model.num_timesteps)
        self.returns.append(returns)
        if self.folder is not None:
            write_or_warn(self.folder / "evaluations.npz", partial(np.savez, timesteps=self.steps, results=self.returns))
            if is_best:
                save_or_warn(self.model, self.folder / "best_model.zip", self.folder / "vecnormalize.pkl")
        self.report(CurvePoint(self.model.num_timesteps, seconds, mean))
        self.reached = self.task.threshold is not None and mean >= self.task.threshold
        self.clock_zero = time.perf_counter() - seconds


def train(
    task: Task, settings: dict[str, Any], seed: int, report: Report, folder: Path | None = None, plays_random: bool = False
) -> None:
    """
    :param folder: Where to keep the evaluations and the best model, if anywhere.
    :param plays_random: Whether to score a random policy first.
    """
    set_random_seed(seed)
    with contextlib.closing(task.experiment(settings, seed)) as experiment:
        model = experiment.new_model(experiment.training_env(no_log=True))
        if plays_random:
            scorer = Scorer(experiment, model)
            returns, _ = scorer.play(RandomPolicy(model.action_space, seed), task.eval_episodes)
            scorer.env.close()
            report(RandomScore(float(np.mean(returns))))
        experiment.callbacks.append(_Reporter(task, experiment, report, folder))
        experiment.learn(model)
    # The argmax of NaN is an action like any other, so a ruined policy can still get a finite return.
    if not all(weights.isfinite().all() for weights in model.policy.parameters()):
        raise ValueError("The policy's weights are NaN or infinite.")
