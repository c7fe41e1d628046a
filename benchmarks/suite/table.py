"""The suite's results as one table."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks.suite.tasks import SUITES
from sb3_extra.zoo.compare.summary import markdown

_HEADER = "Task", "Steps", "Each seed", "Median", "Aim", "Mean share", "Worst share", "CPU seconds"


def read_results(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in folder.glob("*-seed*.json")]


def _score(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def shares_by_task(algorithm: str, results: list[dict[str, Any]]) -> dict[str, list[float]]:
    """Each run's share of the way from a random policy to the aim. It counts up to 1, so no task makes up for another."""
    shares = defaultdict(list)
    for run in results:
        shares[run["task"]].append(min(max(SUITES[algorithm][run["task"]].share(run["score"]), 0), 1))
    return dict(shares)


def table(algorithm: str, results: list[dict[str, Any]]) -> str:
    """In Markdown."""
    rows, means, worsts = [], [], []
    all_shares = shares_by_task(algorithm, results)
    for name, task in SUITES[algorithm].items():
        if not (runs := sorted((run for run in results if run["task"] == name), key=lambda run: run["seed"])):
            continue
        scores, shares = [run["score"] for run in runs], all_shares[name]
        means.append(mean(shares))
        worsts.append(min(shares))
        figures = ", ".join(map(_score, scores)), _score(median(scores)), _score(task.aim)
        seconds = f"{mean(run['cpu_seconds'] for run in runs):.0f}"
        rows.append([name, f"{runs[0]['steps']:,}", *figures, f"{means[-1]:.2f}", f"{worsts[-1]:.2f}", seconds])
    if means:
        rows.append([f"Mean of {len(means)} tasks", "", "", "", "", f"{mean(means):.2f}", f"{mean(worsts):.2f}", ""])
    return markdown(_HEADER, rows)
