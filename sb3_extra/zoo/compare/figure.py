"""A comparison's curves."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_extra.zoo.compare.statistics import iqm
from sb3_extra.zoo.compare.traces import Trace, Traces
from sb3_extra.zoo.run.curves import aligned


def draw_runs(axes: Axes, runs: list[Trace], x_axis: str, label: str, color: str) -> None:
    """Each seed faintly, and their IQM for as long as all of them last."""
    curves = [(getattr(run, x_axis), run.scores) for run in runs]
    for curve in curves:
        axes.plot(*curve, color=color, alpha=0.25, linewidth=0.8)
    grid, scores = aligned(curves)
    axes.plot(grid, iqm(scores, axis=0), "-" if len(grid) > 1 else "o", color=color, linewidth=2, label=label)
    axes.set_xlabel("steps" if x_axis == "steps" else "seconds of training")
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if x_axis == "steps" else "{x:,g}")
    axes.grid(True, alpha=0.3)


def add_legend(figure: Figure, title: str) -> None:
    """One for all the panels, below them, where it covers no curve."""
    lines = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(lines.values()), title=title, loc="outside lower center", ncols=5, frameon=False)


def draw(traces: Traces) -> Figure:
    """A row for each task, over steps and over time."""
    names = list(dict.fromkeys(itertools.chain(*traces.values())))
    figure = Figure(figsize=(11, 0.8 + 3.6 * len(traces)), layout="constrained")
    panels = np.reshape(figure.subplots(len(traces), 2, sharey="row"), (-1, 2))
    for row, (task, agents) in zip(panels, traces.items(), strict=True):
        row[0].set_ylabel("score")
        for axes, x_axis in zip(row, ("steps", "seconds"), strict=True):
            axes.set_title(task)
            for name, runs in agents.items():
                draw_runs(axes, runs, x_axis, name, f"C{names.index(name)}")
    add_legend(figure, "interquartile mean, and each seed faintly")
    return figure
