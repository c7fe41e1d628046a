"""Redraw the tables and the plot of docs/results.md from the result files.

python -m benchmarks.report
"""

import json
import math
import re
import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.run import RESULTS

DOCS = Path(__file__).parent.parent / "docs"
NAMES = {"zoo.sac": "SB3 SAC", "zoo.tqc": "sb3-contrib TQC", "zoo.dqn": "SB3 DQN", "stable_baselines3.DQN": "SB3 DQN"}
SDAC_TASKS = ("TrapCheese-v0", "Pendulum-v1", "CartPole-v1", "LunarLanderContinuous-v3")
DQN_TASKS = ("CartPole-v1", "Acrobot-v1", "LunarLander-v3", "MinAtar/Breakout-v1")

Runs = list[dict]


def read_runs() -> dict[tuple[str, str, str], Runs]:
    """The runs of each (task, agent, label), by seed."""
    groups = defaultdict(list)
    for path in RESULTS.glob("*/*-seed*.json"):
        run = json.loads(path.read_text())
        spec = run["spec"]
        groups[spec["task"], NAMES.get(spec["agent"], spec["agent"].removeprefix("sb3_extra.")), spec["label"]].append(run)
    return {key: sorted(runs, key=lambda run: run["spec"]["seed"]) for key, runs in sorted(groups.items())}


def table(header: str, rows: list[list]) -> str:
    lines = [header.split(" | "), ["---"] * len(header.split(" | ")), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def to_threshold(runs: Runs, measure: str) -> str:
    """The median and each seed's value. A run that stopped short gives a lower bound, and so may the median."""

    def show(value: float, missed: bool) -> str:
        return f"{'>' if missed else ''}{value:,.{1 if measure == 'seconds' and value < 100 else 0}f}"

    bounds = [(run["reached"] or run["total"])[measure] for run in runs]
    known = statistics.median(run["reached"][measure] if run["reached"] else math.inf for run in runs)
    each = " / ".join(show(bound, not run["reached"]) for bound, run in zip(bounds, runs, strict=True))
    return f"**{show(statistics.median(bounds), known != statistics.median(bounds))}** ({each})"


def learning_table(groups: dict, tasks: tuple[str, ...], agents: tuple[str, ...], labels: str = "") -> str:
    rows = []
    for task in tasks:
        for (run_task, agent, label), runs in sorted(groups.items(), key=lambda item: item[0][1].startswith(("SB3", "sb3"))):
            if run_task == task and agent.endswith(agents) and re.fullmatch(labels, label):
                finals = " / ".join(f"{run['final_score']:.3g}" for run in runs)
                goal = f"{task} to {runs[0]['spec']['threshold']:g}"
                peak = max(run["peak_mb"] for run in runs)
                rows.append(
                    [
                        goal,
                        f"{agent} {label}".strip(),
                        to_threshold(runs, "steps"),
                        to_threshold(runs, "seconds"),
                        finals,
                        peak,
                    ]
                )
    return table("Task | Agent | Steps | Seconds | Final score | Peak MB", rows)


def speed_table(groups: dict) -> str:
    def rates(runs: Runs) -> list[float]:
        return [run["total"]["steps"] / run["total"]["seconds"] for run in runs]

    rows = []
    for (task, agent, label), runs in groups.items():
        if agent == "DQN" and label.startswith("speed"):
            ours, theirs = rates(runs), rates(groups[task, "SB3 DQN", label.removesuffix("-priorities")])
            listed = (" / ".join(f"{rate:,.0f}" for rate in side) for side in (ours, theirs))
            rows.append(
                [task, label.removeprefix("speed-"), *listed, f"**{statistics.median(ours) / statistics.median(theirs):.2f}**"]
            )
    return table("Task | Settings | Our steps per second | SB3's | Ratio of medians", rows)


def update_table() -> str:
    rows = []
    for row in json.loads((RESULTS / "update_cost.json").read_text()):
        costs = (f"{row[name]} ms (**{row[name] / row['multiplies_ms']:.2f}**)" for name in ("eager_ms", "compiled_ms"))
        rows.append([row["net_arch"], row["batch_size"], f"{row['multiplies_ms']} ms", *costs, f"{row['compile_seconds']} s"])
    return table("Widths | Batch | Multiplies alone | Update | With `compile=True` | Time to compile", rows)


def memory_tables() -> tuple[str, str]:
    results = json.loads((RESULTS / "memory.json").read_text())
    frames = [
        [name.split()[1], f"{row['bytes_per_transition']:,}"] for name, row in results.items() if name.startswith("frames")
    ]
    runs = [
        [
            name,
            f"{row['steps']:,}",
            *(f"{row[key][1]:,.0f} → {row[key][-1]:,.0f}" for key in ("megabytes", "microseconds_per_step")),
        ]
        for name, row in results.items()
        if "megabytes" in row
    ]
    return table("Buffer | Bytes per transition", frames), table("Algorithm | Steps | MB | µs per step", runs)


def curve_table(runs: Runs) -> str:
    steps, seconds, scores = zip(*runs[0]["curve"], strict=True)
    header = " | ".join(["Thousand steps", *(f"{step / 1000:.0f}" for step in steps)])
    return table(
        header, [["Minutes", *(f"{value / 60:.0f}" for value in seconds)], ["Score", *(f"{value:.1f}" for value in scores)]]
    )


def plot(groups: dict, path: Path) -> None:
    panels = dict.fromkeys(("Pendulum-v1", "LunarLanderContinuous-v3"), ("SDAC", "SB3 SAC", "sb3-contrib TQC"))
    panels |= dict.fromkeys(("Acrobot-v1", "LunarLander-v3"), ("Rainbow", "SB3 DQN"))
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    for axes, (task, agents) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for agent, colour in zip(agents, ("tab:blue", "tab:orange", "tab:gray"), strict=False):
            for index, run in enumerate(groups[task, agent, ""]):
                _, seconds, scores = zip(*run["curve"], strict=True)
                marks = {"marker": "o", "markevery": [-1]} if run["reached"] else {}
                axes.plot(seconds, scores, color=colour, linewidth=1, label=None if index else agent, **marks)
        axes.axhline(run["spec"]["threshold"], color="black", linestyle=":", linewidth=1)
        axes.set(title=task, xlabel="training seconds")
        axes.legend(loc="lower right")
    figure.axes[0].set_ylabel("mean return")
    figure.savefig(path, dpi=80)


def main() -> None:
    groups = read_runs()
    frames, long_runs = memory_tables()
    tables = {
        "sdac": learning_table(groups, SDAC_TASKS, ("SDAC", "SAC", "TQC")),
        "scale": learning_table(groups, SDAC_TASKS, ("SDAC",), "rewards-.*"),
        "update": update_table(),
        "dqn": learning_table(groups, DQN_TASKS, ("Rainbow", "rainbow", "DQN")),
        "speed": speed_table(groups),
        "pong": curve_table(groups["PongNoFrameskip-v4", "zoo.rainbow", ""]),
        "frames": frames,
        "long runs": long_runs,
    }
    page = DOCS / "results.md"
    marked = re.compile(r"(<!-- table: ([a-z ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda match: f"{match[1]}\n{tables[match[2]]}\n\n{match[3]}", page.read_text()))
    plot(groups, DOCS / "results.png")


if __name__ == "__main__":
    main()
