"""A comparison as a table and in words."""

import itertools
from collections.abc import Sequence

import numpy as np

from sb3_extra.evaluation.history import number
from sb3_extra.zoo.compare.statistics import Scores, bootstrap, holm, improvement, iqm, least_p_value
from sb3_extra.zoo.compare.traces import Trace, Traces

_LEVEL = 0.05


def markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table that reads well in a terminal too."""
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _standings(runs: list[Trace]) -> list[float]:
    """A run that broke its cost limit ranks behind every run that didn't."""
    return [-np.inf if run.is_over_limit else run.final for run in runs]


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


def _measure(runs: list[Trace], name: str) -> str:
    values = [run.measures[name] for run in runs if name in run.measures]
    return number(float(np.mean(values))) if values else ""


def table(traces: Traces) -> str:
    groups = [(task, name, runs) for task, agents in traces.items() for name, runs in agents.items()]
    measures = list(dict.fromkeys(name for *_, runs in groups for run in runs for name in run.measures))
    rows = [
        [
            task,
            name,
            f"{len(runs)} ({over} over the cost limit)" if (over := sum(run.is_over_limit for run in runs)) else len(runs),
            f"{np.median([run.steps[-1] for run in runs]):,.0f}",
            *_estimate([[run.final for run in runs]]),
            f"{np.median([run.seconds[-1] for run in runs]):.1f}",
            *(_measure(runs, measure) for measure in measures),
        ]
        for task, name, runs in groups
    ]
    everywhere = [name for name in next(iter(traces.values())) if all(name in agents for agents in traces.values())]
    for name in everywhere if len(traces) > 1 else []:
        scores = _normalized(traces, name)
        rows.append(["All, from 0 to 1", name, sum(map(len, scores)), "", *_estimate(scores), "", *[""] * len(measures)])
    return markdown(["Task", "Algorithm", "Runs", "Steps", "Score (IQM)", "95% interval", "Seconds", *measures], rows)


def verdicts(traces: Traces) -> list[str]:
    """A sentence for each pair of algorithms, about the scores on the tasks that both have run."""
    tests = {}
    for pair in itertools.combinations(dict.fromkeys(itertools.chain(*traces.values())), 2):
        if tasks := [agents for agents in traces.values() if set(pair) <= agents.keys()]:
            first, second = ([_standings(agents[name]) for agents in tasks] for name in pair)
            tests[pair] = (*improvement(first, second), least_p_value(first, second))
    lines = []
    for (pair, (chance, _, least)), p_value in zip(tests.items(), holm([test[1] for test in tests.values()]), strict=True):
        leader, other = pair if chance >= 0.5 else pair[::-1]
        wins = f"{leader} wins {max(chance, 1 - chance):.0%} of the pairs of runs"
        if p_value < _LEVEL:
            lines.append(f"{leader} is better than {other}: {wins} (p = {p_value:.2g}).")
        elif least * len(tests) >= _LEVEL:
            lines.append(f"Too few seeds to tell {leader} from {other}: {wins}, but even a clean sweep could be chance.")
        else:
            lines.append(f"These seeds can't tell {leader} from {other}: {wins} (p = {p_value:.2g}). More seeds might.")
    return lines
