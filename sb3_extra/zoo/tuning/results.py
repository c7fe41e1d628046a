"""Choose among the candidates by their runs on fresh seeds, say how sure the gain is, and write that down."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from sb3_extra.common.evaluation.intervals import margin
from sb3_extra.common.saving.files import atomic_write
from sb3_extra.zoo.config.yaml_io import dump_yaml
from sb3_extra.zoo.tuning.objectives import Objective, show
from sb3_extra.zoo.tuning.runner import is_lost
from sb3_extra.zoo.tuning.stages import START, Recheck, Search, is_start
from sb3_extra.zoo.tuning.trial import FACTORY_ID, Evaluation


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

    def __init__(self, objective: Objective, curves: Mapping[str, Sequence[Sequence[Evaluation] | None]]) -> None:
        self.objective, self.names = objective, list(curves)
        whole = {name: [curve for curve in runs if curve] for name, runs in curves.items() if all(runs)}
        if not whole:
            raise RuntimeError("Every candidate failed on a fresh seed, the starting config too.")
        raw = {name: [objective.score(curve) for curve in runs] for name, runs in whole.items()}
        # A run that never gets there must rank behind every run that does, however cheaply it failed.
        self.penalty = 2 * max(objective.cost(curve[-1]) for runs in whole.values() for curve in runs)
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
        gain = f"{show(self.gain)} (95% interval {show(self.interval[0])} to {show(self.interval[1])})"
        if self.significant:
            return f"{winner} beats the starting config on fresh seeds by {gain}."
        return (
            f"{winner} is the best on fresh seeds, but its gain of {gain} is within noise: "
            "it may be no better than the starting config. More seeds would narrow the interval."
        )

    def table(self, in_search: Mapping[str, float]) -> str:
        """:param in_search: Each candidate's score on the one seed that it had in the search."""
        rows = [("candidate", "in the search", "on fresh seeds (95% interval)", "each seed")]
        for name in self.names:
            scores = self.scores.get(name)
            fresh = f"{show(float(np.mean(scores)))} +/- {show(margin(scores))}" if scores else "crashed"
            each = "  ".join(map(show, scores or [])) + (
                f"  ({misses} not reached)" if (misses := self.misses.get(name)) else ""
            )
            rows.append((name, show(in_search[name]) if name in in_search else "-", fresh, each))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if any(self.misses.values()):
            lines.append(f"A run that didn't reach the threshold counts as {show(self.penalty)}, twice the longest run.")
        return "\n".join(lines)


def write_result(
    search: Search, recheck: Recheck, comparison: Comparison, in_search: dict[str, float], folder: Path
) -> TuningResult:
    study, task, config = search.study, search.plan.task, recheck.candidates[comparison.winner]
    states = Counter("lost" if is_lost(trial) else trial.state.name.lower() for trial in study.trials)
    counts = ", ".join(
        f"{count} {'failed' if state == TrialState.FAIL.name.lower() else state}" for state, count in states.items()
    )
    changes = {key: value for key, value in config.items() if key not in search.plan.start or value != search.plan.start[key]}
    path = folder / "best.yml"
    lines = [
        f"Study {study.study_name!r}: {counts}. The objective is the {search.plan.objective.label}.",
        comparison.table(in_search),
        comparison.verdict(),
        *([f"It changes:\n{dump_yaml(changes).rstrip()}"] if changes else []),
        f"The config is in {path}.",
    ]
    report = "\n\n".join(lines)
    entry = "default" if task.spec.id == FACTORY_ID else task.spec.id
    note = f"# Measured with {task.algo} on {len(recheck.seeds)} fresh seeds. {comparison.verdict()}\n"
    table = study.trials_dataframe().to_csv(index=False)
    for name, text in ((path.name, note + dump_yaml({entry: config})), ("report.txt", report + "\n"), ("trials.csv", table)):
        with atomic_write(folder / name) as file:
            file.write(text.encode())
    return TuningResult(
        config,
        path,
        comparison.winner,
        comparison.scores,
        comparison.gain,
        comparison.interval,
        comparison.significant,
        report,
        study,
    )


def best_candidates(search: Search, n_top: int) -> tuple[dict[str, dict[str, Any]], dict[str, float]]:
    """The settings of the starting config and of the best trials, and what each scored in the search."""
    plan, ranking = search.plan, search.ranking()
    if not ranking:
        reasons = Counter(trial.user_attrs.get("reason") for trial in search.study.trials)
        raise RuntimeError(f"No trial finished with a score. The most common reason: {reasons.most_common(1)[0][0]}")
    candidates, in_search = {START: plan.start}, {}
    for trial in ranking:
        name = START if is_start(trial) else f"trial {trial.number}"
        in_search[name] = plan.objective.sign * (trial.value or 0)
        if name != START and len(candidates) <= n_top and (settings := plan.settings(trial.params)) not in candidates.values():
            candidates[name] = settings
    return candidates, in_search
