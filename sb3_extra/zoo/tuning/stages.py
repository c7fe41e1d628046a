"""The two stages of tuning: the search, and running its best configs again on fresh seeds."""

import math
import os
import statistics
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import optuna
from optuna.samplers import PartialFixedSampler
from optuna.trial import FrozenTrial, TrialState

from sb3_extra.evaluation.history import number
from sb3_extra.saving.migrations.zoo import study_format
from sb3_extra.saving.secrets import without_secrets
from sb3_extra.version import __version__
from sb3_extra.zoo.config.yaml_io import dump_yaml
from sb3_extra.zoo.run.processes import Work
from sb3_extra.zoo.tuning.plan import Plan
from sb3_extra.zoo.tuning.spaces import apply_point, point_of
from sb3_extra.zoo.tuning.strategy import Budget, Strategy
from sb3_extra.zoo.tuning.study import counted_trials, is_lost
from sb3_extra.zoo.tuning.trial import CurvePoint, train

START = "start"
# A crash may have had nothing to do with the config, so it takes two on one seed to rule a candidate out.
_ATTEMPTS_PER_SEED = 2


def is_start(trial: FrozenTrial) -> bool:
    return trial.number == 0 or trial.user_attrs.get(START, False)


def curve_of(trial: FrozenTrial) -> list[CurvePoint]:
    return [CurvePoint(*point) for point in trial.user_attrs["curve"]]


def commonest_failure(study: optuna.Study) -> str:
    reasons = Counter(trial.user_attrs.get("reason") for trial in counted_trials(study) if trial.state != TrialState.COMPLETE)
    return f"The most common reason: {reasons.most_common(1)[0][0]}. If that was an outage, the same call goes on."


def _why_ended(trial: FrozenTrial) -> str:
    if is_lost(trial):
        return "lost: the search that ran it was stopped"
    return f"{'pruned' if trial.state == TrialState.PRUNED else 'failed'}: {trial.user_attrs['reason']}"


class Search:
    """Proposes the trials of a study, and prunes and ranks them.

    :param trial_folder: Where each trial keeps its evaluations and its best model, if anywhere.
    """

    def __init__(
        self, plan: Plan, study: optuna.Study, budget: Budget, strategy: Strategy, trial_folder: str | os.PathLike | None
    ) -> None:
        self.plan, self.study, self.budget, self.strategy, self.trial_folder = plan, study, budget, strategy, trial_folder
        self.warm_up = max(plan.task.n_evaluations // 3, 1)
        study.pruner = strategy.make_pruner(plan.objective, self.warm_up)
        self.n_top, self.n_seeds = budget.recheck()
        self.n_reruns = (self.n_top + 1) * self.n_seeds
        self.n_runs = budget.n_trials + self.n_reruns

    def introduction(self) -> str:
        plan, task = self.plan, self.plan.task
        each, unit = (math.ceil(60 * task.minutes), "seconds") if task.minutes else (plan.start["n_timesteps"], "steps")
        episodes = f" of {task.eval_episodes} episodes" if task.eval_episodes else ""
        return (
            f"Tuning {task.algo} on {task.env_name} for the {plan.objective.label}, from {plan.origin}.\n"
            f"Searching {', '.join(plan.space)}, with {task.n_evaluations} evaluations{episodes}.\n"
            f"That takes {self.budget.n_trials} trials of {each:,} {unit}. Then the best {self.n_top} and the "
            f"starting config run on {self.n_seeds} fresh seeds, which is {self.n_reruns} more runs: at most "
            f"{self.n_runs * each:,} {unit} in all."
        )

    def start(self, claim: Callable[[], optuna.Trial]) -> tuple[optuna.Trial, Work] | None:
        """The next trial and the function that trains it, or None if all are taken."""
        if len(counted_trials(self.study)) >= self.budget.n_trials:
            return None
        plan, trial = self.plan, claim()
        # A sampler for each trial, so that no resumed or parallel search repeats a point.
        self.study.sampler = self.strategy.make_sampler(plan.space, plan.derive_seed("sampler", trial.number))
        is_first = not any(is_start(other) for other in counted_trials(self.study) if other.number < trial.number)
        if is_first:
            trial.set_user_attr(START, True)
            settings, point = plan.start, point_of(plan.task.algo, plan.start, plan.space, plan.chosen)
            self.study.sampler = PartialFixedSampler(point, self.study.sampler)
            for name in point:
                plan.space[name].suggest(trial, name)
        else:
            point = {name: dimension.suggest(trial, name) for name, dimension in plan.space.items()}
            settings = apply_point(plan.task.algo, plan.start, plan.space, point)
        seed = plan.derive_seed("search", trial.number)
        trial.set_user_attr("seed", seed)
        trial.set_user_attr("config", dump_yaml(without_secrets(settings)))
        folder = Path(self.trial_folder, f"trial_{trial.number}") if self.trial_folder else None
        return trial, partial(train, plan.task, settings, seed, folder=folder, plays_baselines=is_first)

    def should_prune(self, trial: optuna.Trial, curve: list[CurvePoint]) -> bool:
        objective = self.plan.objective
        trial.report(objective.progress(curve), len(curve))
        # Under a cost limit, the trials that break it would set the pace.
        if self._is_whole(curve) or trial.user_attrs.get(START) or self.plan.start.get("cost_limit") is not None:
            return False
        ended = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED])
        others = list(filter(self._is_whole, map(curve_of, ended)))
        return trial.should_prune() or self.strategy.is_losing_race(objective, curve, others, self.warm_up)

    def _is_whole(self, curve: list[CurvePoint]) -> bool:
        objective = self.plan.objective
        return len(curve) == self.plan.task.n_evaluations or (
            objective.threshold is not None and objective.score(curve) is not None
        )

    def value(self, curve: list[CurvePoint]) -> float | str:
        """The objective of a trial that ran to its end, or the reason to count it as pruned."""
        score = self.plan.objective.score(curve)
        return self.plan.objective.miss if score is None else self.plan.objective.sign * score

    def ranking(self) -> list[FrozenTrial]:
        """The complete trials, best first. Of two that score alike, the one that learned sooner leads."""
        trials = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        return sorted(trials, key=lambda trial: (trial.value, sum(trial.intermediate_values.values())), reverse=True)

    def score(self, trial: FrozenTrial) -> float:
        """Of a complete trial, in the objective's units."""
        return self.plan.objective.sign * (trial.value or 0)

    def _done(self) -> int:
        return sum(trial.state.is_finished() for trial in counted_trials(self.study))

    def outcome(self, trial: FrozenTrial) -> str:
        outcome = number(self.score(trial)) if trial.state == TrialState.COMPLETE else _why_ended(trial)
        best = "".join(f" (best: {number(self.score(top))}, trial {top.number})" for top in self.ranking()[:1])
        name = f"trial {trial.number}{' (the starting config)' if is_start(trial) else ''}"
        return f"[{self._done()}/{self.budget.n_trials}] {name}: {outcome}{best}"

    def status(self, curves: list[list[CurvePoint]], reruns_done: int = 0) -> tuple[float, str]:
        """How many runs are done and the scores to show, given the curves of the trials that are running here."""
        runs = min(self._done(), self.budget.n_trials) + reruns_done
        trials = self.study.get_trials(deepcopy=False)
        scores = {
            "score": [curve[-1].mean_return for curve in curves],
            "best": [curve_of(trial)[-1].mean_return for trial in trials if trial.state == TrialState.COMPLETE],
            "random": [trial.user_attrs["random"] for trial in trials if "random" in trial.user_attrs],
        }
        text = ", ".join(f"{name} {number(max(values))}" for name, values in scores.items() if values)
        return runs + sum(map(len, curves)) / self.plan.task.n_evaluations, text


class Recheck:
    """Trains the starting config and the search's best on the same fresh seeds.

    These runs are trials of a second study, so machines share them.
    """

    def __init__(self, search: Search, study: optuna.Study) -> None:
        self.search, self.plan, self.study = search, search.plan, study
        self.seeds = [self.plan.derive_seed("recheck", index) for index in range(search.n_seeds)]
        #: The settings of each candidate, and what the complete trials scored in the search, by name.
        self.candidates = {START: self.plan.start}
        self.in_search: dict[str, float] = {}
        version = study_format(search.study.user_attrs)
        for trial in search.ranking():
            name = START if is_start(trial) else f"trial {trial.number}"
            self.in_search[name] = search.score(trial)
            settings = self.plan.read_config(trial.user_attrs["config"], name, version)
            if name != START and len(self.candidates) <= search.n_top and settings not in self.candidates.values():
                self.candidates[name] = settings
        if not self.in_search:
            raise RuntimeError(f"No trial finished with a score. {commonest_failure(search.study)}")
        # Another release's defaults differ, so its runs count only if no run has to be added to them.
        releases = (trial.user_attrs.get("release") for trial in study.get_trials(deepcopy=False))
        for self.release in [*dict.fromkeys(releases), __version__]:
            if self._done() == len(self.candidates) * len(self.seeds):
                break
        # What failed in an earlier call gets new attempts, since that may have been an outage.
        self.forgiven = {trial.number for trial in study.get_trials(deepcopy=False, states=[TrialState.FAIL])}

    def introduction(self) -> str:
        runs = len(self.candidates) * len(self.seeds) - self._done()
        each = statistics.median(trial.duration or timedelta() for trial in self.search.ranking())  # type: ignore[type-var]
        took = timedelta(seconds=round(each.total_seconds() * math.ceil(runs / self.search.budget.n_jobs)))
        return f"Running {', '.join(self.candidates)} again on {len(self.seeds)} fresh seeds: {runs} runs to go, about {took}."

    def _trials(self, name: str, seed: int) -> list[FrozenTrial]:
        marks = ((trial, trial.user_attrs.get("run"), trial.user_attrs.get("release")) for trial in counted_trials(self.study))
        return [trial for trial, run, release in marks if (run, release) == ([name, seed], self.release)]

    def runs(self, name: str) -> list[FrozenTrial | None]:
        """A candidate's run on each seed. None unless an attempt has run to its end."""
        attempts = (self._trials(name, seed) for seed in self.seeds)
        return [next((trial for trial in trials if trial.state == TrialState.COMPLETE), None) for trials in attempts]

    def _done(self) -> int:
        return sum(run is not None for name in self.candidates for run in self.runs(name))

    def start(self, claim: Callable[[], optuna.Trial]) -> tuple[optuna.Trial, Work] | None:
        for name, settings in self.candidates.items():
            for seed in self.seeds:
                attempts = [trial for trial in self._trials(name, seed) if trial.number not in self.forgiven]
                if any(trial.state != TrialState.FAIL for trial in attempts):
                    continue
                if len(attempts) >= _ATTEMPTS_PER_SEED:
                    break
                trial = claim()
                trial.set_user_attr("release", self.release)
                trial.set_user_attr("run", [name, seed])
                return trial, partial(train, self.plan.task, settings, seed, plays_baselines=True)
        return None

    def should_prune(self, trial: optuna.Trial, curve: list[CurvePoint]) -> bool:
        return False

    def value(self, curve: list[CurvePoint]) -> float:
        return curve[-1].mean_return

    def outcome(self, trial: FrozenTrial) -> str:
        name, seed = trial.user_attrs.get("run", ("a run", None))
        if trial.state != TrialState.COMPLETE:
            outcome = _why_ended(trial)
        else:
            score = self.plan.objective.score(curve_of(trial))
            outcome = self.plan.objective.miss if score is None else number(score)
        return f"[{self._done()}/{len(self.candidates) * len(self.seeds)}] {name} on seed {seed}: {outcome}"

    def status(self, curves: list[list[CurvePoint]]) -> tuple[float, str]:
        left = len(self.candidates) * len(self.seeds) - self._done()
        return self.search.status(curves, self.search.n_reruns - left)
