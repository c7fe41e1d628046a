"""Choose among the candidates by their runs on fresh seeds, say how sure the gain is, and write that down."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial

from sb3_extra.evaluation.history import late_rise, number, summarize
from sb3_extra.evaluation.intervals import margin
from sb3_extra.saving.secrets import redact, without_secrets
from sb3_extra.zoo.compare.summary import markdown
from sb3_extra.zoo.config.yaml_io import dump_yaml
from sb3_extra.zoo.run.writing import write_or_warn
from sb3_extra.zoo.tuning.objectives import Objective
from sb3_extra.zoo.tuning.stages import START, Recheck, commonest_failure, curve_of
from sb3_extra.zoo.tuning.study import is_lost
from sb3_extra.zoo.tuning.study_plots import plot_history, plot_importance
from sb3_extra.zoo.tuning.trial import FACTORY_ID, CurvePoint

_BASELINES = {
    "random": ("a random policy", ", and check that the reward pays for what you want"),
    "baseline": ("the baseline", ""),
}


@dataclass(frozen=True)
class TuningResult:
    """What ``tune`` found. Printing it gives the report.

    :param config: The winner's settings, in rl-zoo's format.
    :param config_path: The same as a YAML file for ``--conf-file``. The report and the plots lie beside it.
    :param winner: ``"start"``, or a name such as ``"trial 7"``.
    :param scores: Each candidate's objective on each fresh seed. A candidate that crashed is left out.
    :param gain: How much better the winner is than the starting config. None if that one crashed.
    :param gain_interval: Its 95% interval, widened for the number of candidates that had a chance to win.
    :param significant: Whether that interval lies above zero.
    """

    config: dict[str, Any]
    config_path: Path
    winner: str
    scores: dict[str, list[float]]
    gain: float | None
    gain_interval: tuple[float, float] | None
    significant: bool
    report: str
    study: optuna.Study

    def __str__(self) -> str:
        return self.report


class Comparison:
    """:param curves: For each candidate, its curve on each seed, or None where it crashed."""

    def __init__(self, objective: Objective, curves: Mapping[str, Sequence[Sequence[CurvePoint] | None]]) -> None:
        self.objective, self.names = objective, list(curves)
        whole = {name: [curve for curve in runs if curve] for name, runs in curves.items() if all(runs)}
        raw = {name: [objective.score(curve) for curve in runs] for name, runs in whole.items()}
        # A run that never gets there must rank behind every run that does, however cheaply it failed.
        points = [point for runs in whole.values() for curve in runs for point in curve]
        returns = [point.mean_return for point in points]
        self.penalty = 2 * min(returns) - max(returns) if objective.threshold is None else 2 * max(map(objective.cost, points))
        self.misses = {name: scores.count(None) for name, scores in raw.items()}
        self.scores = {name: [self.penalty if s is None else s for s in scores] for name, scores in raw.items()}
        self.winner = max(self.scores, key=lambda name: (objective.sign * np.mean(self.scores[name]), name == START))
        self.gain: float | None = None
        self.interval: tuple[float, float] | None = None
        if START in self.scores:
            gains = objective.sign * (np.array(self.scores[self.winner]) - self.scores[START])
            # The best of several looks better than it is. Bonferroni's correction keeps false claims under 5%.
            half = float(margin(gains, 1 - 0.05 / max(len(curves) - 1, 1)))
            self.gain = float(gains.mean())
            self.interval = (self.gain - half, self.gain + half)

    @property
    def significant(self) -> bool:
        return self.interval is not None and self.interval[0] > 0

    def verdict(self) -> str:
        if self.winner == START:
            return "No trial beat the starting config on fresh seeds, so the starting config is kept."
        winner = self.winner.capitalize()
        if self.gain is None or self.interval is None:
            return f"{winner} is the best on fresh seeds. The starting config crashed, so there is no gain to measure."
        gain = f"{number(self.gain)} (95% interval {number(self.interval[0])} to {number(self.interval[1])})"
        if self.significant:
            return f"{winner} beats the starting config on fresh seeds by {gain}."
        return (
            f"{winner} is the best on fresh seeds, but its gain of {gain} is within noise: "
            "it may be no better than the starting config. More seeds would narrow the interval."
        )

    def table(self, in_search: Mapping[str, float]) -> str:
        """:param in_search: Each candidate's score on the one seed that it had in the search."""
        rows = []
        for name in self.names:
            scores = self.scores.get(name, [])
            fresh = f"{number(float(np.mean(scores)))} +/- {number(margin(scores))}" if scores else "crashed"
            misses = f"  ({self.misses[name]} not reached)" if self.misses.get(name) else ""
            searched = number(in_search[name]) if name in in_search else "-"
            rows.append((name, searched, fresh, "  ".join(map(number, scores)) + misses))
        lines = [markdown(["candidate", "in the search", "on fresh seeds (95% interval)", "each seed"], rows)]
        if any(self.misses.values()):
            lines.append(f"A run counts as {number(self.penalty)}, far behind all others, if {self.objective.miss}.")
        return "\n".join(lines)


def _findings(runs: list[FrozenTrial]) -> list[str]:
    """What is amiss with the winner, from its runs on fresh seeds."""
    curves, found = [curve_of(run) for run in runs], []
    final = np.array([curve[-1].mean_return for curve in curves])
    for kind, (name, advice) in _BASELINES.items():
        theirs = np.array([run.user_attrs.get(kind, np.nan) for run in runs])
        if np.mean(final - theirs) <= 2 * np.std(final - theirs, ddof=1) / len(runs) ** 0.5:
            scores = f"{number(final.mean())} against {number(theirs.mean())}"
            found.append(f"The winner is not clearly better than {name}, at {scores}. Give each trial more steps{advice}.")
    if not found and len(set(map(len, curves))) == 1:
        moments = zip(*curves, strict=True)
        history = [summarize([point.mean_return for point in points], points[0].steps) for points in moments]
        if len({each.steps for each in history}) == len(history) and (rise := late_rise(history, 0, history[0].score)):
            found.append(
                f"The winner's return was still rising at the end, by {number(rise)} over the last evaluations. Train it for "
                "longer. Short trials favour settings that learn early, which may not be those that end highest."
            )
    found += [run.user_attrs["penalty"] for run in runs if run.user_attrs.get("penalty")][:1]
    return [f"! {finding}" for finding in found]


def write_result(recheck: Recheck, folder: Path, plots: bool) -> TuningResult:
    plan, study = recheck.plan, recheck.search.study
    runs = {name: recheck.runs(name) for name in recheck.candidates}
    if not any(map(all, runs.values())):
        raise RuntimeError(f"Every candidate failed on a fresh seed. {commonest_failure(recheck.study)}")
    comparison = Comparison(plan.objective, {name: [run and curve_of(run) for run in each] for name, each in runs.items()})  # type: ignore[misc]
    winner, config, path = comparison.winner, recheck.candidates[comparison.winner], folder / "best.yml"
    states = Counter("lost" if is_lost(trial) else trial.state.name.lower() for trial in study.trials)
    counts = ", ".join(f"{count} {'failed' if state == 'fail' else state}" for state, count in states.items())
    changes = {key: value for key, value in config.items() if key not in plan.start or value != plan.start[key]}
    notes = [run.user_attrs for run in runs[winner] if run]
    baseline = [note["baseline"] for note in notes if "baseline" in note]
    lines = [
        f"Study {study.study_name!r}: {counts}. The objective is the {plan.objective.label}.",
        comparison.table(recheck.in_search),
        comparison.verdict(),
        *([f"It changes:\n{dump_yaml(without_secrets(changes)).rstrip()}"] if changes else []),
        *(f"Its episodes on the first seed: {note['behaviour']}." for note in notes[:1] if "behaviour" in note),
        *([f"The baseline scores {number(float(np.mean(baseline)))} on the same episodes."] if baseline else []),
        *(_findings([run for run in runs[winner] if run]) if plan.objective.threshold is None else []),
        f"The config is in {path}.",
    ]
    report, env_id = "\n\n".join(lines), plan.task.spec.id
    note = f"# Measured with {plan.task.algo} on {len(recheck.seeds)} fresh seeds. {comparison.verdict()}\n"
    texts = {
        path.name: note + dump_yaml({"default" if env_id == FACTORY_ID else env_id: without_secrets(config)}),
        "report.txt": report + "\n",
        "trials.csv": redact(study.trials_dataframe().to_csv(index=False), plan.secrets),
    }
    for name, text in texts.items():
        write_or_warn(folder / name, text.encode())
    if plots:
        write_or_warn(folder / "history.png", plot_history(study, plan.objective).savefig)
        write_or_warn(folder / "importance.png", plot_importance(study).savefig)
    gain = comparison.gain, comparison.interval, comparison.significant
    return TuningResult(config, path, winner, comparison.scores, *gain, report, study)
