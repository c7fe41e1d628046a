"""Redraw the tables and the figure of the README and the results page from the result files.

python -m benchmarks.report
"""

import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.records import DOCS, PEERS, Cost, Groups, Runs, median_cost, read_runs
from benchmarks.tasks import TASKS, Aim
from sb3_extra.zoo.compare.figure import add_legend, draw_runs
from sb3_extra.zoo.compare.summary import markdown
from sb3_extra.zoo.compare.traces import Trace

_COLUMNS = 4


def measured(groups: Groups) -> Iterator[tuple[str, Aim, dict[str, Runs]]]:
    """Each task with an aim on which our defaults have run."""
    for task, facts in TASKS.items():
        if facts.aim is not None and facts.aim.algorithm in groups.get(task, {}):
            yield task, facts.aim, groups[task]


def shown(score: float) -> str:
    return f"{score:,.0f}" if abs(score) >= 20 else f"{score:.3g}"


def median_final(runs: Runs) -> float:
    return statistics.median(run["final_score"] for run in runs)


def goal(task: str, agents: dict[str, Runs]) -> float:
    """The score of a race: the task's threshold, or else what SB3 ended at."""
    threshold = TASKS[task].threshold
    return median_final(agents["SB3"]) if threshold is None else threshold


def seconds_on(processor: str, agents: dict[str, Runs], name: str, score: float) -> tuple[Cost, bool] | None:
    """An agent's CPU seconds to a score on one processor, and whether they are an estimate.

    That is its steps, from runs on any device, at the pace of a short run here which has the label ``speed``.
    """

    def here(key: str) -> Runs:
        return [run for run in agents.get(key, []) if run["processor"] == processor and not run.get("gpu")]

    if runs := here(name) or here(f"{name}: xeon"):
        return median_cost(runs, "cpu_seconds", score), False
    if runs := here(f"{name}: speed"):
        steps, missed = median_cost(agents[name], "steps", score)
        warm_up = int(agents[name][0]["spec"]["settings"].get("learning_starts", 0))
        pace = statistics.median(run["total"]["cpu_seconds"] / run["total"]["steps"] for run in runs)
        return Cost((steps - warm_up) * pace, missed), True
    return None


def race(task: str, agents: dict[str, Runs], ours: str) -> list[tuple[Cost, bool]] | None:
    """Our seconds and SB3's, if one processor has timed both."""
    for processor in sorted({run["processor"] for runs in agents.values() for run in runs}) if "SB3" in agents else []:
        times = [seconds_on(processor, agents, name, goal(task, agents)) for name in (ours, "SB3")]
        if all(times):
            return times
    return None


def ratio(ours: Cost, theirs: Cost) -> str:
    """How many times ours goes into theirs."""
    if ours.missed and theirs.missed:
        return "-"
    times = theirs.value / ours.value
    return f"{'<' * ours.missed}{'>' * theirs.missed}{times:.{int(times < 10)}f}"


def headline_table(groups: Groups) -> str:
    rows = []
    for task, aim, agents in measured(groups):
        runs, fewer, sooner = agents[aim.algorithm], "-", "-"
        if "SB3" in agents:
            fewer = ratio(*(median_cost(side, "steps", goal(task, agents)) for side in (runs, agents["SB3"])))
        if times := race(task, agents, aim.algorithm):
            sooner = "≈" * any(is_estimate for _, is_estimate in times) + ratio(times[0][0], times[1][0])
        rows.append([task, aim.algorithm, f"{runs[0]['spec']['steps']:,}", shown(median_final(runs)), fewer, sooner])
    return markdown(["Task", "Defaults of", "Steps", "Final score", "Times fewer steps", "Times sooner"], rows)


def aim_table(groups: Groups) -> str:
    rows = []
    for task, aim, agents in measured(groups):
        runs = agents[aim.algorithm]
        median = shown(median_final(runs))
        scores = ", ".join(shown(run["final_score"]) + "†" * bool(run.get("gpu")) for run in runs)
        cell = f"**{median}**" if median_final(runs) >= aim.score else median
        rows.append([task, f"{runs[0]['spec']['steps']:,}", shown(aim.score), cell, scores])
    return markdown(["Task", "Steps", "Aim", "Median", "Each seed"], rows)


def steps_table(groups: Groups) -> str:
    rows = []
    for task, aim, agents in measured(groups):
        if "SB3" in agents:
            score = goal(task, agents)
            costs = (
                format(median_cost(agents[name], "steps", score)) if name in agents else "-"
                for name in (aim.algorithm, *PEERS)
            )
            rows.append([task, shown(score), *costs])
    return markdown(["Task", "To", "Ours", *PEERS], rows)


def seconds_table(groups: Groups) -> str:
    rows = [
        [task, *("≈" * is_estimate + format(seconds) for seconds, is_estimate in times)]
        for task, aim, agents in measured(groups)
        if (times := race(task, agents, aim.algorithm))
    ]
    return markdown(["Task", "Ours", "SB3"], rows)


def draw(groups: Groups) -> Figure:
    panels = list(measured(groups))
    rows = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(3.4 * _COLUMNS, 0.7 + 2.4 * rows), layout="constrained")
    for index, (task, aim, agents) in enumerate(panels):
        axes = figure.add_subplot(rows, _COLUMNS, index + 1, title=task)
        for number, name in reversed(list(enumerate((aim.algorithm, *PEERS)))):
            traces = [Trace(*np.array(run["curve"]).T, run["final_score"]) for run in agents.get(name, [])]
            if traces:
                draw_runs(axes, traces, "steps", name if number else "sb3-extra's defaults", f"C{number}")
        axes.axhline(aim.score, color="black", linestyle=":", linewidth=1, label="our aim")
        # An untrained policy can score so far below the rest that it would flatten them.
        low, high = np.quantile([y for line in axes.lines for y in line.get_ydata()], [0.03, 1])
        low, high = min(low, aim.score), max(high, aim.score)
        axes.set(xlim=(0, agents[aim.algorithm][0]["spec"]["steps"]), ylim=(low - (high - low) / 20, high + (high - low) / 20))
    add_legend(figure, "interquartile mean of the score, and each seed faintly")
    return figure


def redrawn(page: Path, groups: Groups) -> str:
    tables = {"headline": headline_table, "aims": aim_table, "steps": steps_table, "seconds": seconds_table}
    marked = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: f"{match[1]}\n{tables[match[2]](groups)}\n\n{match[3]}", page.read_text(encoding="utf-8"))


PAGES = DOCS.parent / "README.md", DOCS / "results.md"

if __name__ == "__main__":
    results = read_runs()
    for path in PAGES:
        path.write_text(redrawn(path, results), encoding="utf-8")
    draw(results).savefig(DOCS / "results.png", dpi=80)
