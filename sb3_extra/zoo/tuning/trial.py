"""What one trial's process does: train one config on one seed, and report each evaluation."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from rl_zoo3.utils import ALGOS, get_callback_list
from stable_baselines3.common.utils import set_random_seed

from sb3_extra.common.checks import check_choice, check_int
from sb3_extra.evaluation.arena import TRACKING
from sb3_extra.evaluation.baselines import RandomPolicy
from sb3_extra.evaluation.findings import ends_on_penalty
from sb3_extra.evaluation.history import Evaluation
from sb3_extra.evaluation.playing import Episode
from sb3_extra.evaluation.state import UNLIMITED_STEPS, Plan
from sb3_extra.zoo.run.experiment import Experiment, evaluation_seed
from sb3_extra.zoo.run.writing import EvaluationLog, save_or_warn

#: The id under which a function that makes environments is registered.
FACTORY_ID = "sb3_extra/Factory-v0"


class CurvePoint(NamedTuple):
    steps: int
    #: Training time, without that of the evaluations.
    seconds: float
    mean_return: float
    #: Whether the mean cost was above the config's ``cost_limit``.
    is_over_limit: bool = False


@dataclass(frozen=True, kw_only=True)
class Task:
    """What all the trials of a study share. It holds the class and the spec, which a spawned process may not know.

    :param env_description: Tells this environment from others, where ``env_name`` may not.
    :param eval_episodes: With None, the evaluator plays as many as the episodes' length allows.
    :param threshold: End training at the first evaluation that reaches this return.
    """

    algo: str
    cls: type
    spec: EnvSpec
    env_name: str
    env_description: str
    n_evaluations: int
    eval_episodes: int | None
    n_eval_envs: int | None
    eval_env_kwargs: dict[str, Any] | None
    threshold: float | None
    minutes: float | None
    baseline: Any
    info_keywords: Sequence[str]
    vec_env: str
    device: str

    def __post_init__(self) -> None:
        check_int("n_evaluations", self.n_evaluations, 1)
        for name, count in (("eval_episodes", self.eval_episodes), ("n_eval_envs", self.n_eval_envs)):
            if count is not None:
                check_int(name, count, 1)
        check_choice("vec_env", self.vec_env, ("dummy", "subproc"))
        Plan(minutes=self.minutes, info_keywords=self.info_keywords)  # It checks them.

    def experiment(self, settings: dict[str, Any], seed: int) -> Experiment:
        ALGOS[self.algo], gym.registry[self.spec.id] = self.cls, self.spec
        return Experiment(self.algo, self.spec.id, settings, seed, self.device, self.vec_env, self.eval_env_kwargs)


class _Curve:
    """Sends a point at each of ``n_evaluations`` even shares of the budget. The last comes after the last update."""

    def __init__(self, task: Task, experiment: Experiment, send: Callable[[Any], None], folder: Path | None) -> None:
        self.task, self.send, self.folder = task, send, folder
        self.limit = experiment.settings.get("cost_limit")
        interval = None if task.minutes else math.ceil(experiment.settings["n_timesteps"] / task.n_evaluations)
        self.plan = Plan(interval, task.eval_episodes, minutes=task.minutes, info_keywords=task.info_keywords, reports=False)
        seed = evaluation_seed(experiment.seed)
        self.evaluator = experiment.evaluator(self.plan, task.n_eval_envs, seed=seed, on_evaluation=self._add)
        self.log = folder and EvaluationLog(folder / "evaluations.npz")
        self.n_sent, self.has_arrived = 0, False

    def _add(self, evaluation: Evaluation, episodes: list[Episode], leads: bool) -> None:
        if self.has_arrived:
            return
        if not math.isfinite(evaluation.score):
            raise ValueError(f"The return is {evaluation.score} after {evaluation.steps:,} steps.")
        if self.log and self.folder:
            self.log.add(evaluation, episodes)
            if leads:
                save_or_warn(self.evaluator.model, self.folder / "best_model.zip", self.folder / "vecnormalize.pkl")
        is_over, task = self.limit is not None and (evaluation.cost or 0) > self.limit, self.task
        self.episodes, self.point = episodes, CurvePoint(evaluation.steps, evaluation.seconds, evaluation.score, is_over)
        if task.threshold is not None and evaluation.score >= task.threshold and not is_over:
            self.has_arrived = True
            self.evaluator.stop("solved")
        else:
            interval = self.plan.interval
            due = evaluation.steps // interval if interval else int(self.evaluator.time_spent * task.n_evaluations)
            self._send_up_to(min(due, task.n_evaluations - 1))

    def _send_up_to(self, count: int) -> None:
        while self.n_sent < count:
            self.send(self.point)
            self.n_sent += 1

    def end(self) -> None:
        self._send_up_to(self.n_sent + 1 if self.has_arrived else self.task.n_evaluations)


def train(
    task: Task,
    settings: dict[str, Any],
    seed: int,
    send: Callable[[CurvePoint | dict[str, Any]], None],
    folder: Path | None = None,
    plays_baselines: bool = False,
) -> None:
    """
    :param send: Takes each point of the curve, and mappings of what else the trial is to remember.
    :param folder: Where to keep the evaluations and the best model, if anywhere.
    :param plays_baselines: Whether a random policy and any baseline play the last evaluation's episodes.
    """
    set_random_seed(seed)
    with contextlib.closing(task.experiment(settings, seed)) as experiment:
        model, curve = experiment.new_model(), _Curve(task, experiment, send, folder)
        steps = UNLIMITED_STEPS if task.minutes else settings["n_timesteps"]
        experiment.learn(model, steps, [*get_callback_list(experiment.settings), curve.evaluator])
        # The argmax of NaN is an action like any other, so a ruined policy can still get a finite return.
        if not all(weights.isfinite().all() for weights in model.policy.parameters()):
            raise ValueError("The policy's weights are NaN or infinite.")
        if plays_baselines:
            player, episodes = experiment.player(model), curve.episodes
            send({"behaviour": Evaluation.of(episodes).describe(), "penalty": ends_on_penalty(episodes, player.limit)})
            for kind, actor in (("random", RandomPolicy(model.action_space, seed)), ("baseline", task.baseline)):
                if actor is not None:
                    send({kind: Evaluation.of(player.play(len(episodes), curve.evaluator.arena.seed + TRACKING, actor)).score})
    curve.end()
