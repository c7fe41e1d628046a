"""Redraw the tables and the plots of the README and the results page from the result files.

python -m benchmarks.report
"""

import json
import re
from pathlib import Path

import numpy as np

from benchmarks import plots
from benchmarks.records import (
    RACES,
    Cost,
    Groups,
    Heat,
    Runs,
    check_one_processor,
    cost,
    heats,
    read_runs,
    select,
    steps_per_second,
    summary,
)
from benchmarks.run import RESULTS
from benchmarks.tasks import TASKS
from sb3_extra.common.evaluation.intervals import margin

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
CHEETAH, HARDCORE = "HalfCheetah-v5", "BipedalWalkerHardcore-v3"
MINATAR = "MinAtar/Breakout-v1", "MinAtar/SpaceInvaders-v1"

#: The task, our agent, the score that it aims at, and rl-zoo's published result.
TARGETS = (
    ("BipedalWalker-v3", "SDAC, tuned", 300, "SAC 298 at 500,000"),
    ("LunarLanderContinuous-v3", "SDAC, tuned", 260, "SAC 260 at 500,000"),
    ("LunarLanderContinuous-v3", "SDAC, tuned: low-floor", 260, ""),
    ("MountainCarContinuous-v0", "SDAC, tuned", 90, "SAC 95 at 50,000"),
    ("FetchReach-v4", "SDAC, tuned", 0.9, ""),
    ("LunarLander-v3", "Rainbow, tuned", 250, "DQN 154 at 100,000"),
    ("MountainCar-v0", "Rainbow", -110, "DQN -101 at 120,000"),
    ("LunarLander-v3", "A3C, tuned", 150, "A2C 156 at 200,000"),
)


def table(header: str, rows: list[list]) -> str:
    lines = [header.split(" | "), ["---"] * len(header.split(" | ")), *rows]
    return "\n".join(f"| {' | '.join(map(format, line))} |" for line in lines)


def races(groups: Groups) -> list[Heat]:
    """The heats that are run to a threshold."""
    return [heat for task in RACES if TASKS[task].threshold is not None for heat in heats(groups, task)]


def to_score(runs: Runs, measure: str, score: float) -> str:
    return "**{}** ({} to {})".format(*summary([cost(run, measure, score) for run in runs]))


def missed(runs: Runs, score: float) -> str:
    return f"{sum(cost(run, 'steps', score).missed for run in runs)} of {len(runs)}"


def finals(runs: Runs) -> str:
    return " / ".join(f"{(score := run['final_score']):,.{0 if abs(score) >= 20 else 2}f}" for run in runs)


def mean_and_interval(values: list[float]) -> str:
    digits = int(abs(np.mean(values)) < 20 and np.std(values) < 5)
    return f"**{np.mean(values):,.{digits}f}**" + (f" ± {margin(values):,.{digits}f}" if len(values) > 1 else "")


def mean_final(runs: Runs) -> str:
    return mean_and_interval([run["final_score"] for run in runs])


def median_seconds(runs: Runs, task: str) -> Cost:
    return summary([cost(run, "seconds", TASKS[task].threshold) for run in runs])[0]


def race_table(task: str, agents: dict[str, Runs], score: float | None = None, title: str | None = None) -> str:
    check_one_processor(task, agents)
    score = TASKS[task].threshold if score is None else score
    rows = [
        [
            name,
            missed(runs, score),
            to_score(runs, "seconds", score),
            " / ".join(format(cost(run, "seconds", score)) for run in runs),
            to_score(runs, "steps", score),
            f"{steps_per_second(runs):,.0f}",
            finals(runs),
        ]
        for name, runs in agents.items()
    ]
    return table(f"{title or task} to {score:g} | Missed | Seconds | By seed | Steps | Steps per second | Final scores", rows)


def headline_table(groups: Groups) -> str:
    def seconds(heat: Heat, pattern: str) -> str:
        found = select({heat.task: heat.agents}, heat.task, pattern)
        return " / ".join(format(median_seconds(runs, heat.task)) for runs in found.values()) or "-"

    columns = {
        "Our defaults": "SDAC|Rainbow",
        "Ours, tuned": ".*, tuned",
        "SB3": r"SB3 \w+",
        "sb3-contrib": "sb3-contrib.*",
        "SBX": "SBX.*",
        "Tianshou": "Tianshou.*",
    }
    rows = [
        [f"{heat.task} to {TASKS[heat.task].threshold:g}", heat.processor, RACES[heat.task]]
        + [seconds(heat, pattern) for pattern in columns.values()]
        for heat in races(groups)
    ]
    return table(" | ".join(["Task", "CPU", "Ours", *columns]), rows)


def target_table(groups: Groups) -> str:
    rows = []
    for task, name, score, published in TARGETS:
        if runs := groups.get(task, {}).get(name):
            aim = f"{score:g} in {runs[0]['spec']['steps']:,}"
            outcome = missed(runs, score), to_score(runs, "steps", score), mean_final(runs)
            rows.append([task, name, aim, *outcome, finals(runs), published])
    return table("Task | Agent | Aim | Missed | Steps to it | Final score | By seed | rl-zoo publishes", rows)


def equal_time_table(heat: Heat) -> str:
    """It also compares the runs at equal steps: those of the last evaluation that all came to."""
    agents = heat.agents
    shared = min(len(run["curve"]) for runs in agents.values() for run in runs) - 1
    rows = [
        [
            name,
            mean_final(runs),
            finals(runs),
            " / ".join(f"{run['total']['steps']:,}" for run in runs),
            f"{steps_per_second(runs):,.0f}",
            mean_and_interval([run["curve"][shared][2] for run in runs]),
        ]
        for name, runs in agents.items()
    ]
    steps = next(iter(agents.values()))[0]["curve"][shared][0]
    return table(f"{heat.title} | Final score | By seed | Steps | Steps per second | Score at {steps:,} steps", rows)


def equal_steps_table(heat: Heat) -> str:
    """Each final score is also set against that of SB3's DQN."""
    means = {name: np.mean([run["final_score"] for run in runs]) for name, runs in heat.agents.items()}
    rows = [
        [name, mean_final(runs), finals(runs), f"**{means[name] / means['SB3 DQN']:.2f}**", f"{steps_per_second(runs):,.0f}"]
        for name, runs in heat.agents.items()
    ]
    return table(f"{heat.title} | Final score | By seed | Times SB3's | Steps per second", rows)


def switch_table(groups: Groups) -> str:
    agents = select(groups, "MountainCar-v0", "Rainbow: .*")
    areas = {name: [np.mean([point[2] for point in run["curve"]]) for run in runs] for name, runs in agents.items()}
    rows = [
        [
            name.partition(": ")[2].replace("-", " "),
            mean_and_interval(areas[name]),
            " / ".join(f"{area:.0f}" for area in areas[name]),
            mean_final(agents[name]),
            f"{steps_per_second(agents[name]):,.0f}",
        ]
        for name in sorted(agents, key=lambda name: -np.mean(areas[name]))
    ]
    return table("Switches | Mean over the curve | By seed | Final score | Steps per second", rows)


def speed_table(groups: Groups) -> str:
    rows = []
    for task in groups:
        for name, ours in select(groups, task, "DQN: speed-.*").items():
            theirs = groups[task][f"SB3 {name.removesuffix('-priorities')}"]
            check_one_processor(task, {"ours": ours, "theirs": theirs})
            listed = (" / ".join(f"{steps_per_second([run]):,.0f}" for run in side) for side in (ours, theirs))
            rows.append(
                [task, name.split("speed-")[1], *listed, f"**{steps_per_second(ours) / steps_per_second(theirs):.2f}**"]
            )
    return table("Task | Settings | Our steps per second | SB3's | Ratio of medians", rows)


def update_table() -> str:
    rows = []
    for row in json.loads((RESULTS / "update_cost.json").read_text()):
        costs = (
            f"{row[f'{way}_ms']} ms (**{row[f'{way}_ms'] / row['multiplies_ms']:.2f}**)"
            for way in ("numpy", "eager", "compiled")
        )
        rows.append([row["net_arch"], row["batch_size"], f"{row['multiplies_ms']} ms", *costs, f"{row['compile_seconds']} s"])
    return table("Widths | Batch | Multiplies alone | In NumPy | With autograd | With `compile=True` | Time to compile", rows)


def memory_tables() -> dict[str, str]:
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
    return {
        "frames": table("Buffer | Bytes per transition", frames),
        "long runs": table("Algorithm | Steps | MB | µs per step", runs),
    }


def curve_table(runs: Runs) -> str:
    steps, seconds, scores = zip(*runs[0]["curve"], strict=True)
    header = " | ".join(["Thousand steps", *(f"{step / 1000:,.0f}" for step in steps)])
    return table(
        header, [["Minutes", *(f"{value / 60:.0f}" for value in seconds)], ["Score", *(f"{value:.1f}" for value in scores)]]
    )


def tables(groups: Groups) -> dict[str, str]:
    return memory_tables() | {
        "headline": headline_table(groups),
        "races": "\n\n".join(race_table(heat.task, heat.agents, title=heat.title) for heat in races(groups)),
        "targets": target_table(groups),
        "cheetah": "\n\n".join(map(equal_time_table, heats(groups, CHEETAH))),
        "minatar": "\n\n".join(equal_steps_table(heat) for task in MINATAR for heat in heats(groups, task)),
        "hardcore": curve_table(groups[HARDCORE]["SDAC, tuned"]),
        "hazard": "\n\n".join(race_table(task, groups[task]) for task in ("TrapCheese-v0", "TrapRoad-v0") if task in groups),
        "on policy": race_table("LunarLander-v3", select(groups, "LunarLander-v3", ".*A[23]C.*"), 150),
        "presets": race_table("CartPole-v1", select(groups, "CartPole-v1", "D(ouble|ueling).*")),
        "switches": switch_table(groups),
        "scale": race_table("Pendulum-v1", select(groups, "Pendulum-v1", "SDAC(: rewards.*)?")),
        "update": update_table(),
        "speed": speed_table(groups),
        "pong": curve_table(groups["PongNoFrameskip-v4"]["Rainbow, tuned"]),
    }


def redrawn(page: Path, drawn: dict[str, str]) -> str:
    marked = re.compile(r"(<!-- table: ([a-z ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: f"{match[1]}\n{drawn[match[2]]}\n\n{match[3]}", page.read_text(encoding="utf-8"))


def main() -> None:
    groups = read_runs()
    drawn = tables(groups)
    for page in (ROOT / "README.md", DOCS / "results.md"):
        page.write_text(redrawn(page, drawn), encoding="utf-8")
    plots.over_time(races(groups), DOCS / "results.png")
    plots.over_time(heats(groups, CHEETAH), DOCS / "cheetah.png", scale="linear")
    plots.over_steps({task: groups[task] for task in MINATAR}, {}, DOCS / "minatar.png")
    plots.over_steps({HARDCORE: groups[HARDCORE]}, {}, DOCS / "hardcore.png")
    plots.policies(groups["TrapRoad-v0"], DOCS / "road.png")
    curves = {task: select(groups, task, "|".join(name for same, name, *_ in TARGETS if same == task)) for task, *_ in TARGETS}
    goals = {task: score for task, _, score, _ in reversed(TARGETS)}
    plots.over_steps({task: agents for task, agents in curves.items() if agents}, goals, DOCS / "curves.png")


if __name__ == "__main__":
    main()
