"""Redraw the tables and the figure of the results page from the result files.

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

#: The one processor whose times are reported. A run on any other counts for its steps and its score.
TIMED_ON = "AMD EPYC, family 26"
_COLUMNS = 4
#: As far as every run of a peer got.
_CHEETAH_STEPS = 40_000


def measured(groups: Groups) -> Iterator[tuple[str, Aim, dict[str, Runs]]]:
    """Each task with an aim on which our defaults have run."""
    for task, facts in TASKS.items():
        if facts.aim is not None and facts.aim.algorithm in groups.get(task, {}):
            yield task, facts.aim, groups[task]


def shown(score: float) -> str:
    return f"{score:,.0f}" if abs(score) >= 20 else f"{score:.3g}"


def median_final(runs: Runs) -> float:
    return statistics.median(run["final_score"] for run in runs)


def budget(runs: Runs) -> int:
    return max(run["spec"]["steps"] for run in runs)


def goal(task: str, agents: dict[str, Runs]) -> float | None:
    """The score of a race: the task's threshold, or else what SB3 ended at, if that is more than it began with."""
    if "SB3" not in agents:
        return None
    if (threshold := TASKS[task].threshold) is not None:
        return threshold
    first, final = statistics.median(run["curve"][0][2] for run in agents["SB3"]), median_final(agents["SB3"])
    return final if final > first else None


def races(groups: Groups) -> Iterator[tuple[str, Aim, dict[str, Runs], float]]:
    for task, aim, agents in measured(groups):
        if (score := goal(task, agents)) is not None:
            yield task, aim, agents, score


def _timed(runs: Runs) -> Runs:
    return [run for run in runs if run["processor"] == TIMED_ON and not run.get("gpu")]


def pace(agents: dict[str, Runs], name: str) -> float | None:
    """CPU seconds for a step, from short runs with the label ``speed``, or else from whole runs."""

    def since_halfway(run: dict) -> float:
        start, end = run.get("halfway") or {"cpu_seconds": 0, "steps": 0}, run["total"]
        return (end["cpu_seconds"] - start["cpu_seconds"]) / (end["steps"] - start["steps"])

    runs = _timed(agents.get(f"{name}: speed", [])) or _timed(agents.get(name, []))
    return statistics.median(map(since_halfway, runs)) if runs else None


def seconds(agents: dict[str, Runs], name: str, score: float) -> Cost | None:
    """An agent's CPU seconds to a score. Unless all its runs were timed, that is their steps at its pace."""
    runs = agents[name]
    if _timed(runs) == runs:
        return median_cost(runs, "cpu_seconds", score)
    if (step := pace(agents, name)) is None:
        return None
    steps = median_cost(runs, "steps", score)
    warm_up = int(runs[0]["spec"]["settings"].get("learning_starts", 0))
    return Cost((steps.value - warm_up) * step, steps.missed, estimated=True)


def ratio(ours: Cost | None, theirs: Cost | None) -> str:
    """How many times ours goes into theirs, unless that is a bound which doesn't say who leads."""
    if ours is None or theirs is None or (ours.missed and theirs.missed):
        return "-"
    times = theirs.value / ours.value
    if (theirs.missed and times < 1) or (ours.missed and times > 1):
        return "-"
    mark = "<" * ours.missed + ">" * theirs.missed + "≈" * (ours.estimated or theirs.estimated)
    return f"{mark}{times:,.{int(times < 10)}f}"


def _rival(runs: Runs) -> str:
    name = runs[0]["spec"]["agent"].rpartition(".")[2]
    return "RecurrentPPO" if name == "ppo_lstm" else name.upper()


def headline_table(groups: Groups) -> str:
    rows = []
    for task, aim, agents in measured(groups):
        runs, race = agents[aim.algorithm], ["-"] * 3
        if (score := goal(task, agents)) is not None:
            sides = aim.algorithm, "SB3"
            race = [
                f"{_rival(agents['SB3'])} to {shown(score)}",
                ratio(*(median_cost(agents[side], "steps", score) for side in sides)),
                ratio(*(seconds(agents, side, score) for side in sides)),
            ]
        elif "SB3" in agents:
            race[0] = f"{_rival(agents['SB3'])} ends at {shown(median_final(agents['SB3']))}"
        ours = aim.algorithm + " with LSTM" * bool(aim.policy)
        rows.append([task, ours, f"{budget(runs):,}", f"{shown(median_final(runs))} ({len(runs)})", *race])
    return markdown(
        ["Task", "Defaults of", "Steps", "Final score (seeds)", "Against SB3's", "Times fewer steps", "Times sooner"], rows
    )


def score_table(groups: Groups) -> str:
    rows = []
    for task, aim, agents in measured(groups):
        runs = agents[aim.algorithm]
        finals = [run["final_score"] for run in runs]
        verdict = "met" if median_final(runs) >= aim.score and budget(runs) <= aim.steps else "**missed**"
        if verdict != "met" and budget(runs) < aim.steps:
            verdict = f"not run to {aim.steps:,}"
        spread = " to ".join(dict.fromkeys(map(shown, (min(finals), max(finals)))))
        rows.append([task, f"{shown(aim.score)}, {verdict}", f"{spread} ({len(runs)})"])
    return markdown(["Task", "Aim", "Final scores (seeds)"], rows)


def unraced(groups: Groups) -> str:
    alone = [task for task, _, agents in measured(groups) if "SB3" not in agents]
    return f"No peer was run on {', '.join(alone)}." if alone else ""


def peer_table(groups: Groups) -> str:
    def cell(agents: dict[str, Runs], name: str, score: float) -> str:
        steps, time = median_cost(agents[name], "steps", score), seconds(agents, name, score)
        return f"{steps}" if time is None else f"{steps} ({time})"

    rows = [
        [
            task,
            cell(agents, aim.algorithm, score),
            cell(agents, "SB3", score),
            ", ".join(f"{name} {cell(agents, name, score)}" for name in PEERS[1:] if name in agents),
        ]
        for task, aim, agents, score in races(groups)
    ]
    return markdown(["Task", "Ours", "SB3", "Others"], rows)


def cheetah_table(groups: Groups) -> str:
    agents, rows = groups["HalfCheetah-v5"], []
    for name in ("SDAC", *PEERS):
        if step := pace(agents, name):
            scores = [score for run in agents.get(name, []) for steps, _, score in run["curve"] if steps == _CHEETAH_STEPS]
            rows.append([name, f"{1 / step:,.0f}", shown(statistics.median(scores)) if scores else "-"])
    return markdown(["HalfCheetah-v5", "Steps per second", f"Score at {_CHEETAH_STEPS:,} steps"], rows)


def _beats(theirs: Cost | None, ours: Cost | None) -> bool:
    return theirs is not None and ours is not None and not theirs.missed and theirs.value < ours.value


def losses(groups: Groups) -> str:
    """Where a peer's median is ahead of ours."""
    lines = []
    for title, cost_of in {
        "Fewer steps": lambda agents, name, score: median_cost(agents[name], "steps", score),
        "Less time": seconds,
    }.items():
        lost = []
        for task, aim, agents, score in races(groups):
            costs = {name: cost_of(agents, name, score) for name in (aim.algorithm, *PEERS) if name in agents}
            if winners := [name for name, cost in costs.items() if _beats(cost, costs[aim.algorithm])]:
                lost.append(f"{', '.join(winners)} on {task}")
        lines += [f"- **{title}** than ours: {'; '.join(lost)}."] * bool(lost)
    return "\n".join(lines)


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
        axes.set(xlim=(0, budget(agents[aim.algorithm])), ylim=(low - (high - low) / 20, high + (high - low) / 20))
    add_legend(figure, "interquartile mean of the score, and each seed faintly")
    return figure


def redrawn(page: Path, groups: Groups) -> str:
    tables = {
        "headline": headline_table,
        "scores": score_table,
        "peers": peer_table,
        "cheetah": cheetah_table,
        "losses": losses,
        "unraced": unraced,
    }
    marked = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: f"{match[1]}\n{tables[match[2]](groups)}\n\n{match[3]}", page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    results, path = read_runs(), DOCS / "results.md"
    path.write_text(redrawn(path, results), encoding="utf-8")
    draw(results).savefig(DOCS / "results.png", dpi=80)
