"""Learning curves from runs' logs, with bands across seeds."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sb3_extra.common.evaluation.intervals import margin
from sb3_extra.zoo.run.monitors import read_episodes
from sb3_extra.zoo.run.runs import Run

Curve = tuple[np.ndarray, np.ndarray]
_GRID_POINTS, _COLUMNS = 200, 3


def _episodes(run: Run) -> pd.DataFrame:
    if (episodes := read_episodes(run.folder)).empty:
        raise ValueError("it has no episodes yet.")
    return episodes


def read_curve(run: Run, x_axis: str, y_axis: str, window: int) -> Curve:
    """Returns of evaluations (``eval``) or of training episodes (``train``), or a ``ValueError`` that says why not."""
    if y_axis == "train":
        episodes = _episodes(run)
        return episodes[x_axis].to_numpy(), episodes["r"].rolling(window, min_periods=1).mean().to_numpy()
    if not run.evaluations.is_file():
        raise ValueError("it has no evaluations. --y-axis train draws its training episodes.")
    try:
        with np.load(run.evaluations) as log:
            steps, returns, seconds = log["timesteps"], log["results"].mean(axis=1), log.get("seconds")
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(f"{run.evaluations} can't be read ({error}).") from None
    if x_axis == "steps":
        return steps, returns
    if seconds is not None:
        return seconds, returns
    episodes = _episodes(run)
    # rl-zoo's evaluations record no time, so take it from the training episodes, going on at their pace after the last.
    last = episodes.iloc[-1]
    beyond = np.maximum(steps - last["steps"], 0) * last["seconds"] / last["steps"]
    return np.interp(steps, [0, *episodes["steps"]], [0, *episodes["seconds"]]) + beyond, returns


@dataclass
class Band:
    """:param margin: Half the width of the mean's 95% interval. Infinite for one run."""

    x: np.ndarray
    mean: np.ndarray
    margin: np.ndarray


def aligned(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Places where something was measured, and each curve's latest value there, over the stretch that all cover.

    Interpolation would average away a part of the noise, and so show the seeds as closer than they are.
    """
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.concatenate([x for x, _ in curves]).clip(first, max(first, last)))
    grid = grid[np.unique(np.linspace(0, len(grid) - 1, _GRID_POINTS).round().astype(int))]
    return grid, np.array([y[np.searchsorted(x, grid, side="right") - 1] for x, y in curves])


def across_seeds(curves: list[Curve]) -> Band:
    grid, values = aligned(curves)
    return Band(grid, values.mean(axis=0), margin(values))


def plot_runs(runs: list[Run], x_axis: str, y_axis: str, window: int, path: Path) -> list[str]:
    """Draw a panel for each environment, with a curve for each algorithm, and describe each curve in a line."""
    panels: dict[str, dict[str, list[Curve]]] = defaultdict(lambda: defaultdict(list))
    several_folders = len({run.folder.resolve().parents[1] for run in runs}) > 1
    lines = []
    for run in runs:
        try:
            curve = read_curve(run, x_axis, y_axis, window)
        except ValueError as error:
            lines.append(f"{run.folder} is left out: {error}")
            continue
        label = f"{run.algo} in {run.folder.resolve().parents[1].name}" if several_folders else run.algo
        panels[run.env_id][label].append(curve)
    if not panels:
        raise ValueError(" ".join(["There is nothing to draw.", *lines]))
    columns = min(len(panels), _COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(6.5 * columns, 4.5 * rows), layout="constrained")
    labels = sorted({label for panel in panels.values() for label in panel})
    for index, (env_id, panel) in enumerate(sorted(panels.items())):
        axes = figure.add_subplot(rows, columns, index + 1)
        for label, curves in sorted(panel.items()):
            band, color = across_seeds(curves), f"C{labels.index(label)}"
            count = f"{len(curves)} run{'s' * (len(curves) > 1)}"
            axes.plot(band.x, band.mean, "-" if np.ptp(band.x) else "o", color=color, label=f"{label} ({count})")
            spread = ""
            if len(curves) > 1:
                axes.fill_between(
                    band.x, band.mean - band.margin, band.mean + band.margin, color=color, alpha=0.2, linewidth=0
                )
                spread = f" +/- {band.margin[-1]:.4g}"
            lines.append(f"{env_id}, {label}, {count}: {band.mean[-1]:.4g}{spread} after {band.x[-1]:,.0f} {x_axis}")
        # With few seeds the band can dwarf everything that any run scored.
        seen = np.concatenate([y for curves in panel.values() for _, y in curves])
        room = 0.1 * np.ptp(seen) or 1
        name = "evaluation return" if y_axis == "eval" else f"training return, mean of {window} episodes"
        axes.set(title=env_id, xlabel=x_axis, ylabel=name, ylim=(seen.min() - room, seen.max() + room))
        axes.grid(alpha=0.3)
        axes.legend(title="mean and 95% interval")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    return lines
