"""Learning curves from runs' logs, with bands across seeds."""

import math
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_extra.evaluation.intervals import margin
from sb3_extra.saving.files import atomic_write
from sb3_extra.saving.secrets import without_secrets
from sb3_extra.zoo.run.monitors import read_episodes
from sb3_extra.zoo.run.runs import Run

Curve = tuple[np.ndarray, np.ndarray]
_GRID_POINTS, _COLUMNS = 200, 3
_SB3_NAMES = {"results": "eval", "ep_lengths": "episode_length", "successes": "success_rate"}


def _means(column: np.ndarray) -> np.ndarray:
    """One number for each evaluation, without the NaN that fill its row."""
    return np.ma.masked_invalid(np.reshape(column, (len(column), -1)).astype(float)).mean(axis=1).filled(np.nan)


def read_curve(run: Run, x_axis: str, y_axis: str, window: int) -> Curve:
    """The curve, or a ``ValueError`` that says why there is none.

    :param y_axis: ``train`` or ``eval`` for the returns of those episodes, or another measure of the evaluations.
    """
    if y_axis == "train":
        episodes = read_episodes(run)
        return episodes["t" if x_axis == "seconds" else x_axis].to_numpy(), episodes["r"].rolling(window, 1).mean().to_numpy()
    if not run.evaluations.is_file():
        raise ValueError("it has no evaluations. --y-axis train draws its training episodes.")
    try:
        with np.load(run.evaluations) as file:
            log = {name: _means(column) for name, column in file.items()}
        steps = log.pop("timesteps")
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(f"{run.evaluations} can't be read ({error}).") from None
    log = {_SB3_NAMES.get(name, name): column for name, column in log.items()}
    if y_axis not in log:
        raise ValueError(f"its evaluations have no `{y_axis}`. They have {', '.join(sorted(log.keys() - {'seconds'}))}.")
    if x_axis == "steps" or "seconds" in log:
        known = ~np.isnan(log[y_axis])
        return log.get(x_axis, steps)[known], log[y_axis][known]
    episodes = read_episodes(run)
    # rl-zoo's evaluations record no time, so take it from the training episodes, going on at their pace after the last.
    last = episodes.iloc[-1]
    beyond = np.maximum(steps - last["steps"], 0) * last["t"] / last["steps"]
    return np.interp(steps, [0, *episodes["steps"]], [0, *episodes["t"]]) + beyond, log[y_axis]


def aligned(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Places where something was measured, and each curve's latest value there, over the stretch that all cover.

    Interpolation would average away a part of the noise, and so show the seeds as closer than they are.
    """
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.concatenate([x for x, _ in curves]).clip(first, max(first, last)))
    grid = grid[np.unique(np.linspace(0, len(grid) - 1, _GRID_POINTS).round().astype(int))]
    return grid, np.array([y[np.searchsorted(x, grid, side="right") - 1] for x, y in curves])


def _label(run: Run, variant: dict[str, Any], others: list[dict[str, Any]]) -> str:
    """The algorithm, with the settings in which this run differs from others of it."""
    names = {name for other in others for name in other | variant if other.get(name) != variant.get(name)}
    settings = ", ".join(f"{name}={variant.get(name, 'default')}" for name in sorted(names))
    return f"{run.algo} with {settings}" if names else run.algo


def _panels(runs: list[Run], x_axis: str, y_axis: str, window: int) -> tuple[dict[str, dict[str, list[Curve]]], list[str]]:
    """By environment and by label, the curves of the seeds of one config. The lines say which runs are left out."""
    found, lines = [], []
    for run in reversed(runs):
        try:
            place = run.env_id, run.algo, run.folder.resolve().parents[1]
            found.append((run, place, without_secrets(run.variant()), read_curve(run, x_axis, y_axis, window)))
        except ValueError as error:
            lines.append(f"{run.folder} is left out: {error}")
    panels: dict[str, dict[str, list[Curve]]] = defaultdict(lambda: defaultdict(list))
    folders, seen = {place[2] for _, place, _, _ in found}, dict[Any, Run]()
    for run, place, variant, curve in found:
        label = _label(run, variant, [other for _, where, other, _ in found if where == place])
        if len(folders) > 1:
            label += f" in {place[2].name if len({each.name for each in folders}) == len(folders) else place[2]}"
        # A seed that was run twice is still one sample.
        if (twin := seen.setdefault((place, label, run.folder if run.seed is None else run.seed), run)) is not run:
            lines.append(f"{run.folder} is left out: {twin.folder} has the same config and seed.")
        else:
            panels[run.env_id][label].append(curve)
    return panels, lines


def _draw_seeds(axes: Axes, curves: list[Curve], label: str, color: str) -> str:
    """Draw their mean with a band for its 95% interval, and say where it ends."""
    x, values = aligned(curves)
    mean, doubt = values.mean(axis=0), margin(values)
    count = "1 run" if len(curves) == 1 else f"{len(curves)} runs"
    axes.plot(x, mean, "-" if np.ptp(x) else "o", color=color, label=textwrap.fill(f"{label} ({count})", 70))
    spread = ""
    if len(curves) > 1:
        axes.fill_between(x, mean - doubt, mean + doubt, color=color, alpha=0.2, linewidth=0)
        spread = f" +/- {doubt[-1]:.4g}"
    return f"{label}, {count}: {mean[-1]:.4g}{spread} after {x[-1]:,.0f}"


def plot_runs(runs: list[Run], x_axis: str, y_axis: str, window: int, path: Path) -> list[str]:
    """Draw a panel for each environment, with a curve for each config, and describe each curve in a line."""
    panels, lines = _panels(runs, x_axis, y_axis, window)
    if not panels:
        raise ValueError(" ".join(["There is nothing to draw.", *lines]))
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(6.5 * columns, 4.5 * rows), layout="constrained")
    labels = sorted({label for panel in panels.values() for label in panel})
    for index, (env_id, panel) in enumerate(sorted(panels.items())):
        axes = figure.add_subplot(rows, columns, index + 1)
        for label, curves in sorted(panel.items()):
            ending = _draw_seeds(axes, curves, label, f"C{labels.index(label)}")
            lines.append(f"{env_id}, {ending} {x_axis}")
        # With few seeds the band can dwarf everything that any run scored.
        seen = np.concatenate([y for curves in panel.values() for _, y in curves])
        room = 0.1 * np.ptp(seen) or 1
        name = {"eval": "evaluation return", "train": f"training return, mean of {window} episodes"}.get(y_axis, y_axis)
        axes.set(title=env_id, xlabel=x_axis, ylabel=name, ylim=(seen.min() - room, seen.max() + room))
        axes.grid(alpha=0.3)
        axes.legend(title="mean and 95% interval")
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:])
    return lines
