"""The two stages of tuning: the search, and running its best configs again on fresh seeds."""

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

from sb3_extra.common.evaluation.report import number
from sb3_extra.zoo.config.yaml_io import dump_yaml, parse_yaml
from sb3_extra.zoo.tuning.plan import Plan
from sb3_extra.zoo.tuning.runner import claim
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
    state = "lost" if is_lost(trial) else "pruned" if trial.state == TrialState.PRUNED else "failed"
    return f"{state}: {trial.user_attrs.get('reason')}"


class Search:
    """:param trial_folder: Where each trial keeps its evaluations and its best model, if anywhere."""

    def __init__(
        self, plan: Plan, study: optuna.Study, budget: Budget, strategy: Strategy, trial_folder: str | os.PathLike | None
    ) -> None:
        self.plan, self.study, self.budget, self.strategy, self.trial_folder = plan, study, budget, strategy, trial_folder
        # The first release always took the most, and its studies have those runs.
        self.n_top, self.n_seeds = budget.recheck(scaled="release" in study.user_attrs)
        self.n_reruns, self.run_steps = (self.n_top + 1) * self.n_seeds, plan.start["n_timesteps"]
        self.total_steps = (budget.n_trials + self.n_reruns) * self.run_steps

    def introduction(self) -> str:
        plan = self.plan
        return (
            f"Tuning {plan.task.algo} on {plan.task.environment.name} for the {plan.objective.label}, from {plan.origin}.\n"
            f"Searching {', '.join(plan.space)}.\n"
            f"That takes {self.budget.n_trials} trials of {self.run_steps:,} steps. Then the best {self.n_top} and the "
            f"starting config run on {self.n_seeds} fresh seeds, which is {self.n_reruns} more runs: at most "
            f"{self.total_steps:,} steps in all."
        )

    def start(self) -> tuple[optuna.Trial, Callable[..., None]] | None:
        if len(counted_trials(self.study)) >= self.budget.n_trials:
            return None
        plan, trial = self.plan, claim(self.study)
        # A sampler for each trial, so that no resumed or parallel search repeats a point.
        self.study.sampler = self.strategy.make_sampler(plan.space, plan.derive_seed("sampler", trial.number))
        is_first = not any(is_start(other) for other in counted_trials(self.study) if other.number < trial.number)
        if is_first:
            trial.set_user_attr(START, True)
            settings, point = plan.start, plan.starting_point()
            self.study.sampler = PartialFixedSampler(point, self.study.sampler)
            for name in point:
                plan.space[name].suggest(trial, name)
        else:
            settings = plan.settings({name: dimension.suggest(trial, name) for name, dimension in plan.space.items()})
        seed = plan.derive_seed("search", trial.number)
        trial.set_user_attr("seed", seed)
        trial.set_user_attr("config", dump_yaml(settings))
        folder = Path(self.trial_folder, f"trial_{trial.number}") if self.trial_folder else None
        return trial, partial(train, plan.task, settings, seed, folder=folder, plays_random=is_first)

    def should_prune(self, trial: optuna.Trial, curve: list[CurvePoint]) -> bool:
        objective = self.plan.objective
        trial.report(objective.progress(curve), len(curve))
        if self._is_whole(curve) or trial.user_attrs.get(START):
            return False
        ended = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED])
        rivals = list(filter(self._is_whole, map(curve_of, ended)))
        return trial.should_prune() or self.strategy.is_losing_race(objective, curve, rivals)

    def _is_whole(self, curve: list[CurvePoint]) -> bool:
        objective = self.plan.objective
        return len(curve) == self.plan.task.n_evaluations or (
            objective.threshold is not None and objective.score(curve) is not None
        )

    def value(self, curve: list[CurvePoint]) -> float | None:
        score = self.plan.objective.score(curve)
        return None if score is None else self.plan.objective.sign * score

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

    def status(self, curves: list[list[CurvePoint]], reruns_done: int = 0) -> tuple[int, str]:
        runs = min(self._done(), self.budget.n_trials) + reruns_done
        trials = self.study.get_trials(deepcopy=False)
        scores = {
            "score": [curve[-1].mean_return for curve in curves],
            "best": [curve_of(trial)[-1].mean_return for trial in trials if trial.state == TrialState.COMPLETE],
            "random": [trial.user_attrs["random"] for trial in trials if "random" in trial.user_attrs],
        }
        text = ", ".join(f"{name} {number(max(values))}" for name, values in scores.items() if values)
        return runs * self.run_steps + sum(min(curve[-1].steps, self.run_steps) for curve in curves), text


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
        for trial in search.ranking():
            name = START if is_start(trial) else f"trial {trial.number}"
            self.in_search[name], settings = search.score(trial), parse_yaml(trial.user_attrs["config"], name)
            if name != START and len(self.candidates) <= search.n_top and settings not in self.candidates.values():
                self.candidates[name] = settings
        if not self.in_search:
            raise RuntimeError(f"No trial finished with a score. {commonest_failure(search.study)}")
        # What failed in an earlier call gets new attempts, since that may have been an outage.
        self.forgiven = {trial.number for trial in study.get_trials(deepcopy=False, states=[TrialState.FAIL])}

    def introduction(self) -> str:
        runs = len(self.candidates) * len(self.seeds) - self._done()
        each = statistics.median(trial.duration or timedelta() for trial in self.search.ranking())  # type: ignore[type-var]
        took = timedelta(seconds=round(each.total_seconds() * -(-runs // self.search.budget.n_jobs)))
        return f"Running {', '.join(self.candidates)} again on {len(self.seeds)} fresh seeds: {runs} runs to go, about {took}."

    def _attempts(self, name: str, seed: int) -> list[FrozenTrial]:
        trials = (trial for trial in counted_trials(self.study) if trial.number not in self.forgiven)
        return [trial for trial in trials if trial.user_attrs.get("run") == [name, seed]]

    def runs(self, name: str) -> list[FrozenTrial | None]:
        """A candidate's run on each seed. None unless an attempt has run to its end."""
        complete = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        return [next((trial for trial in complete if trial.user_attrs["run"] == [name, seed]), None) for seed in self.seeds]

    def _done(self) -> int:
        return sum(run is not None for name in self.candidates for run in self.runs(name))

    def start(self) -> tuple[optuna.Trial, Callable[..., None]] | None:
        for name, settings in self.candidates.items():
            for seed in self.seeds:
                attempts = self._attempts(name, seed)
                if any(trial.state != TrialState.FAIL for trial in attempts):
                    continue
                if len(attempts) >= _ATTEMPTS_PER_SEED:
                    break
                trial = claim(self.study)
                trial.set_user_attr("run", [name, seed])
                return trial, partial(train, self.plan.task, settings, seed, plays_random=True)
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
            outcome = "it didn't reach the threshold" if score is None else number(score)
        return f"[{self._done()}/{len(self.candidates) * len(self.seeds)}] {name} on seed {seed}: {outcome}"

    def status(self, curves: list[list[CurvePoint]]) -> tuple[int, str]:
        left = len(self.candidates) * len(self.seeds) - self._done()
        return self.search.status(curves, self.search.n_reruns - left)
