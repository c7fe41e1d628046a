"""A comparison as a table and in words."""

import itertools
from collections.abc import Sequence

import numpy as np

from sb3_extra.common.evaluation.report import number
from sb3_extra.zoo.compare.statistics import Scores, bootstrap, improvement, iqm, least_p_value
from sb3_extra.zoo.compare.traces import Traces

_LEVEL = 0.05


def markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table that reads well in a terminal too."""
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _finals(traces: Traces, name: str, tasks: Sequence[str]) -> Scores:
    return [[trace.final for trace in traces[task][name]] for task in tasks]


def _normalized(traces: Traces, name: str) -> Scores:
    """On each task, 0 is the lowest score that any run had at any time, and 1 is the best final score."""
    scaled = []
    for agents in traces.values():
        runs = list(itertools.chain(*agents.values()))
        low, high = min(min(run.final, *run.scores) for run in runs), max(run.final for run in runs)
        scaled.append([(run.final - low) / (high - low or 1) for run in agents[name]])
    return scaled


def _estimate(scores: Scores) -> list[str]:
    interval = " to ".join(map(number, bootstrap(scores))) if min(map(len, scores)) > 1 else "-"
    return [number(iqm(np.concatenate(scores))), interval]


def table(traces: Traces) -> str:
    rows = [
        [
            task,
            name,
            len(runs),
            f"{np.median([run.steps[-1] for run in runs]):,.0f}",
            *_estimate(_finals(traces, name, [task])),
            f"{np.median([run.seconds[-1] for run in runs]):.1f}",
        ]
        for task, agents in traces.items()
        for name, runs in agents.items()
    ]
    everywhere = [name for name in next(iter(traces.values())) if all(name in agents for agents in traces.values())]
    for name in everywhere if len(traces) > 1 else []:
        scores = _normalized(traces, name)
        rows.append(["All, from 0 to 1", name, sum(map(len, scores)), "", *_estimate(scores), ""])
    return markdown(["Task", "Algorithm", "Runs", "Steps", "Final score (IQM)", "95% interval", "Seconds"], rows)


def verdicts(traces: Traces) -> list[str]:
    """A sentence for each pair of algorithms, about the final scores on the tasks that both have run."""
    lines = []
    for pair in itertools.combinations(dict.fromkeys(itertools.chain(*traces.values())), 2):
        tasks = [task for task, agents in traces.items() if set(pair) <= agents.keys()]
        if not tasks:
            continue
        first, second = (_finals(traces, name, tasks) for name in pair)
        chance, p_value = improvement(first, second)
        leader, other = pair if chance >= 0.5 else pair[::-1]
        wins = f"{leader} wins {max(chance, 1 - chance):.0%} of the pairs of runs"
        if p_value < _LEVEL:
            lines.append(f"{leader} is better than {other}: {wins} (p = {p_value:.2g}).")
        elif (least := least_p_value(first, second)) >= _LEVEL:
            lines.append(
                f"Too few seeds to tell {leader} from {other}: {wins}, but even a clean sweep comes by chance "
                f"{least:.0%} of the time, and the intervals are too narrow. Run 5 seeds or more."
            )
        else:
            lines.append(f"These seeds can't tell {leader} from {other}: {wins} (p = {p_value:.2g}). More seeds might.")
    return lines
