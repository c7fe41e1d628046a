"""The two stages of tuning: the search, and running its best configs again on fresh seeds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler, PartialFixedSampler
from optuna.trial import FrozenTrial, TrialState

from sb3_extra.zoo.config.yaml_io import dump_yaml
from sb3_extra.zoo.tuning.objectives import Objective, show
from sb3_extra.zoo.tuning.runner import claim, is_lost
from sb3_extra.zoo.tuning.spaces import Space, apply_point, point_of
from sb3_extra.zoo.tuning.trial import Evaluation, Task, train

START = "start"
# A crash may have had nothing to do with the config, so it takes two on one seed to rule a candidate out.
_ATTEMPTS_PER_SEED = 2


@dataclass(frozen=True)
class Plan:
    """:param start: The settings of the starting config."""

    task: Task
    objective: Objective
    start: dict[str, Any]
    space: Space
    seed: int
    say: Callable[[str], None]

    def derive_seed(self, purpose: str, index: int) -> int:
        """Seeds lie far apart, because a VecEnv gives its members consecutive ones."""
        stream = ("sampler", "search", "recheck").index(purpose)
        return int(np.random.SeedSequence([self.seed, stream, index]).generate_state(1)[0]) % 2**31

    def settings(self, point: dict[str, Any]) -> dict[str, Any]:
        return apply_point(self.task.algo, self.start, self.space, point)


def is_start(trial: FrozenTrial) -> bool:
    return trial.number == 0 or trial.user_attrs.get(START, False)


def curve_of(trial: FrozenTrial) -> list[Evaluation]:
    return [Evaluation(*point) for point in trial.user_attrs["curve"]]


def _outcome(trial: FrozenTrial) -> str:
    state = "lost" if is_lost(trial) else "pruned" if trial.state == TrialState.PRUNED else "failed"
    return f"{state}: {trial.user_attrs.get('reason')}"


@dataclass
class Search:
    """
    :param make_sampler: From a seed. Each trial gets its own, so that no resumed or parallel search repeats a point.
    :param trial_folder: Where each trial keeps its evaluations and its best model, if anywhere.
    """

    plan: Plan
    study: optuna.Study
    n_trials: int
    make_sampler: Callable[[int], BaseSampler]
    trial_folder: Path | None

    def _counted(self) -> list[FrozenTrial]:
        return [trial for trial in self.study.get_trials(deepcopy=False) if not is_lost(trial)]

    def start(self) -> tuple[optuna.Trial, Callable[..., None]] | None:
        if len(self._counted()) >= self.n_trials:
            return None
        plan, trial = self.plan, claim(self.study)
        self.study.sampler = self.make_sampler(plan.derive_seed("sampler", trial.number))
        if not any(is_start(other) for other in self._counted() if other.number < trial.number):
            trial.set_user_attr(START, True)
            settings, point = plan.start, point_of(plan.task.algo, plan.start, plan.space)
            self.study.sampler = PartialFixedSampler(point, self.study.sampler)
            for name in point:
                plan.space[name].suggest(trial, name)
        else:
            settings = plan.settings({name: dimension.suggest(trial, name) for name, dimension in plan.space.items()})
        seed = plan.derive_seed("search", trial.number)
        trial.set_user_attr("seed", seed)
        trial.set_user_attr("config", dump_yaml(settings))
        folder = self.trial_folder / f"trial_{trial.number}" if self.trial_folder else None
        return trial, partial(train, plan.task, settings, seed, folder)

    def should_prune(self, trial: optuna.Trial, curve: list[Evaluation]) -> bool:
        objective = self.plan.objective
        trial.report(objective.progress(curve), len(curve))
        is_done = len(curve) == self.plan.task.n_evaluations or (
            objective.threshold is not None and objective.score(curve) is not None
        )
        return not is_done and not trial.user_attrs.get(START) and trial.should_prune()

    def value(self, curve: list[Evaluation]) -> float | None:
        score = self.plan.objective.score(curve)
        return None if score is None else self.plan.objective.sign * score

    def ranking(self) -> list[FrozenTrial]:
        """The complete trials, best first. Of two that score alike, the one that learned sooner leads."""
        trials = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        return sorted(trials, key=lambda trial: (trial.value, sum(trial.intermediate_values.values())), reverse=True)

    def announce(self, trial: FrozenTrial) -> None:
        sign, done = self.plan.objective.sign, sum(other.state.is_finished() for other in self._counted())
        outcome = (
            show(sign * trial.value) if trial.state == TrialState.COMPLETE and trial.value is not None else _outcome(trial)
        )
        best = "".join(f" (best: {show(sign * (top.value or 0))}, trial {top.number})" for top in self.ranking()[:1])
        name = f"trial {trial.number}{' (the starting config)' if is_start(trial) else ''}"
        self.plan.say(f"[{done}/{self.n_trials}] {name}: {outcome}{best}")


@dataclass
class Recheck:
    """Trains each candidate on the same fresh seeds. These runs are trials of a second study, so machines share them.

    :param candidates: The settings of each, by its name.
    """

    plan: Plan
    study: optuna.Study
    candidates: dict[str, dict[str, Any]]
    seeds: list[int]

    def attempts(self, name: str, seed: int) -> list[FrozenTrial]:
        trials = self.study.get_trials(deepcopy=False)
        return [trial for trial in trials if trial.user_attrs.get("run") == [name, seed] and not is_lost(trial)]

    def curve(self, name: str, seed: int) -> list[Evaluation] | None:
        """None unless an attempt has run to its end."""
        return next((curve_of(trial) for trial in self.attempts(name, seed) if trial.state == TrialState.COMPLETE), None)

    def start(self) -> tuple[optuna.Trial, Callable[..., None]] | None:
        for name, settings in self.candidates.items():
            for seed in self.seeds:
                attempts = self.attempts(name, seed)
                if any(trial.state != TrialState.FAIL for trial in attempts):
                    continue
                if len(attempts) >= _ATTEMPTS_PER_SEED:
                    break
                trial = claim(self.study)
                trial.set_user_attr("run", [name, seed])
                return trial, partial(train, self.plan.task, settings, seed, None)
        return None

    def should_prune(self, trial: optuna.Trial, curve: list[Evaluation]) -> bool:
        return False

    def value(self, curve: list[Evaluation]) -> float:
        return curve[-1].mean_return

    def announce(self, trial: FrozenTrial) -> None:
        name, seed = trial.user_attrs.get("run", ("a run", None))
        done = sum(self.curve(other, each) is not None for other in self.candidates for each in self.seeds)
        if trial.state != TrialState.COMPLETE:
            outcome = _outcome(trial)
        else:
            score = self.plan.objective.score(curve_of(trial))
            outcome = "it didn't reach the threshold" if score is None else show(score)
        self.plan.say(f"[{done}/{len(self.candidates) * len(self.seeds)}] {name} on seed {seed}: {outcome}")
