"""Redraw the tables and the figure of the README and the results page from the result files.

python -m benchmarks.report
"""

import math
import re
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.plan import RACES
from benchmarks.records import DOCS, OURS, RESULTS, Races, median_cost, read_races
from benchmarks.suite.table import read_results, shares_by_task, table
from benchmarks.suite.tasks import GROUPS
from benchmarks.tasks import TASKS
from sb3_extra.zoo.compare.figure import add_legend
from sb3_extra.zoo.compare.summary import markdown

#: The suite's results for each algorithm.
Scores = dict[str, list[dict[str, Any]]]

#: The race that stands beside a group of the suite's tasks.
_RACE_OF = {
    ("SDAC", "small tasks"): "Pendulum-v1",
    ("SDAC", "MuJoCo and Box2D"): "HalfCheetah-v5",
    ("Rainbow", "vectors"): "LunarLander-v3",
}
_COLUMNS = 4


def interval(shares: list[list[float]]) -> tuple[float, float]:
    """The 95% interval of the mean share, from drawing the tasks anew, and a seed of each."""
    rng = np.random.default_rng(0)
    one_seed_each = np.array([rng.choice(task, (10_000, len(shares))) for task in shares])
    drawn = np.take_along_axis(one_seed_each, rng.integers(len(shares), size=(1, 10_000, len(shares))), 0)[0]
    return tuple(np.quantile(drawn.mean(1), [0.025, 0.975]))


def _race_cells(task: str | None, races: Races) -> list[str]:
    if task is None:
        return [""] * 4
    costs = {name: median_cost(runs) for name, runs in races[task].items()}

    def quickest(prefix: str) -> str:
        names = [name for name in costs if name != OURS and name.startswith(prefix)]
        best = min(names, key=lambda name: costs[name].value, default=None)
        return "not run" if best is None else f"{costs[best]} s, {best.removeprefix(prefix)}"

    return [f"{task.rpartition('-')[0]} to {TASKS[task].threshold:,}", f"{costs[OURS]} s", quickest(""), quickest("SB3's ")]


def headline_table(scores: Scores, races: Races) -> str:
    rows = []
    for algorithm in ("SDAC", "Rainbow"):
        measured = shares_by_task(algorithm, scores[algorithm])
        for group, tasks in GROUPS[algorithm].items():
            shares = [measured[name] for name in tasks if name in measured]
            mean, (low, high) = statistics.mean(map(statistics.mean, shares)), interval(shares)
            figures = f"{mean:.2f} ({low:.2f} to {high:.2f})", f"{min(map(min, shares)):.2f}"
            race = _race_cells(_RACE_OF.get((algorithm, group)), races)
            rows.append([f"{algorithm}: {group} ({len(shares)})", *figures, *race])
    return markdown(["Tasks", "Share of the aim", "Worst run", "Race", "Ours", "Quickest peer", "SB3"], rows)


def race_table(races: Races) -> str:
    def cell(task: str, name: str) -> str:
        runs = races[task][name]
        return f"{median_cost(runs)} ({median_cost(runs, 'steps')})"

    rows = []
    for task in RACES:
        peers = sorted(races[task].keys() - {OURS}, key=lambda name: median_cost(races[task][name]).value)
        own = ", ".join(f"{median_cost([run])}" for run in races[task][OURS])
        others = ", ".join(f"{name} {cell(task, name)}" for name in peers)
        rows.append([task, f"{TASKS[task].threshold:,}", cell(task, OURS), own, others])
    return markdown(["Task", "Score", "Ours", "Each of our seeds", "Peers, the quickest first"], rows)


def draw(races: Races) -> Figure:
    """Each race's seconds, with a dot for each seed."""
    figure = Figure(figsize=(3.2 * _COLUMNS, 0.5 + 1.9 * math.ceil(len(RACES) / _COLUMNS)), layout="constrained")
    for index, task in enumerate(RACES):
        title = f"{task} to {TASKS[task].threshold:,}"
        axes = figure.add_subplot(math.ceil(len(RACES) / _COLUMNS), _COLUMNS, index + 1, xscale="log", xlim=(0.2, 2000))
        names = sorted(races[task], key=lambda name: -median_cost(races[task][name]).value)
        for row, name in enumerate(names):
            color = "C1" if name == OURS else "C0"
            axes.barh(row, median_cost(races[task][name]).value, color=color, alpha=0.5)
            for cost in (median_cost([run]) for run in races[task][name]):
                label = "a seed that was stopped short" if cost.missed else "a seed"
                axes.plot(cost.value, row, ">" if cost.missed else ".", color="black", label=label)
        axes.set_title(title, fontsize=10)
        axes.set_yticks(range(len(names)), names)
        axes.xaxis.set_major_formatter("{x:g} s")
    add_legend(figure, "CPU seconds of training until the score is reached. A bar is the median.")
    return figure


def redrawn(page: Path, scores: Scores, races: Races) -> str:
    tables = {"headline": headline_table(scores, races), "races": race_table(races)}
    tables |= {algorithm: table(algorithm, results) for algorithm, results in scores.items()}
    marked = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: f"{match[1]}\n{tables[match[2]]}\n\n{match[3]}", page.read_text(encoding="utf-8"))


def read_scores() -> Scores:
    return {algorithm: read_results(RESULTS / "suite" / algorithm) for algorithm in GROUPS}


if __name__ == "__main__":
    scores, races = read_scores(), read_races()
    for path in (DOCS.parent / "README.md", DOCS / "results.md"):
        path.write_text(redrawn(path, scores, races), encoding="utf-8")
    draw(races).savefig(DOCS / "results.png", dpi=80)
