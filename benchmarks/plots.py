"""The pictures of the results page."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.records import Groups, Heat, Runs, is_ours
from benchmarks.tasks import TASKS

_COLOURS = {"A3C,": "tab:cyan", "SB3": "tab:orange", "sb3-contrib": "tab:red", "SBX": "tab:green", "Tianshou": "tab:purple"}


def _panels(titles: list[str], columns: int, path: Path) -> Iterator[tuple[str, Axes]]:
    """Each title with its axes. The figure is saved after the last."""
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(max(4.2 * columns, 7), 3.1 * rows), layout="constrained")
    for index, title in enumerate(titles):
        yield title, figure.add_subplot(rows, columns, index + 1, title=title)
    figure.savefig(path, dpi=80)


def _points(run: dict) -> np.ndarray:
    """Steps, seconds and scores. A run that reached no threshold may stop between evaluations, so its final score ends it."""
    final = [run["total"]["steps"], run["total"]["seconds"], run["final_score"]]
    return np.array(run["curve"] + [final] * (run["reached"] is None))


def _band(axes: Axes, runs: Runs, column: int, name: str) -> None:
    """The median over the seeds and their range, until half have stopped. A run that has stopped keeps its last score."""
    curves = [_points(run) for run in runs]
    first, last = (np.median([curve[end, column] for curve in curves]) for end in (0, -1))
    grid = np.unique(np.concatenate([curve[:, column] for curve in curves]).clip(first, last))
    scores = np.array([np.interp(grid, curve[:, column], curve[:, 2]) for curve in curves])
    colour = _COLOURS.get(name.split()[0], "tab:blue" if "tuned" in name else "navy")
    style = {"linewidth": 2 if is_ours(name) else 1.2, "linestyle": "--" if ":" in name else "-"}
    axes.plot(grid, np.median(scores, axis=0), color=colour, label=name, **style)
    axes.fill_between(grid, scores.min(axis=0), scores.max(axis=0), color=colour, alpha=0.1, linewidth=0)


def _finish(axes: Axes, goal: float | None, runs: Runs) -> None:
    if goal is not None:
        axes.axhline(goal, color="black", linestyle=":", linewidth=1)
    scores = [point[2] for run in runs for point in _points(run)]
    low, high = np.quantile(scores, 0.03), max(*scores, -math.inf if goal is None else goal)
    axes.set(ylabel="score", ylim=(low - 0.05 * (high - low), high + 0.05 * (high - low)))
    axes.legend(fontsize=7, loc="best")


def over_time(heats: list[Heat], path: Path, scale: str = "log") -> None:
    by_title = {heat.title: heat for heat in heats}
    for title, axes in _panels(list(by_title), 3, path):
        task, _, agents = by_title[title]
        for name, runs in agents.items():
            _band(axes, runs, 1, name)
        axes.set(xscale=scale, xlabel="training seconds")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        _finish(axes, TASKS[task].threshold, [run for runs in agents.values() for run in runs])


def over_steps(groups: Groups, goals: dict[str, float | None], path: Path) -> None:
    for task, axes in _panels(list(groups), 3, path):
        for name, runs in groups[task].items():
            _band(axes, runs, 0, name)
        axes.set(xlabel="thousand steps")
        axes.xaxis.set_major_formatter(lambda value, _: f"{value / 1000:g}")
        _finish(axes, goals.get(task), [run for runs in groups[task].values() for run in runs])


def policies(agents: dict[str, Runs], path: Path) -> None:
    """Each seed's deterministic action across the trap road."""
    positions = np.array(TASKS["TrapRoad-v0"].probes)
    for name, axes in _panels(list(agents), 3, path):
        axes.axhspan(-0.9, 0.9, color="tab:red", alpha=0.1, label="the trap")
        for side in (-1, 1):
            axes.fill([side * 0.55, side, side, side * 0.5], [side * 0.9, side * 0.9, side, side], color="grey", alpha=0.5)
        for run in agents[name]:
            axes.plot(positions, run["actions"], ".-", linewidth=0.5, markersize=4, label=f"seed {run['spec']['seed']}")
        axes.set(xlabel="position on the road", ylabel="action", ylim=(-1.08, 1.08))
        axes.legend(fontsize=7, loc="center left")
