"""Read the result files, and sum them up over seeds."""

import contextlib
import json
import math
import platform
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

RESULTS = Path(__file__).parent / "results"

Runs = list[dict]
#: The runs of each task, by the agent's name and then by seed.
Groups = dict[str, dict[str, Runs]]

#: The tasks on which we race the peers, with those of our agents that do.
RACES = {
    **dict.fromkeys(("Pendulum-v1", "MountainCarContinuous-v0", "LunarLanderContinuous-v3", "BipedalWalker-v3"), "SDAC"),
    **dict.fromkeys(("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3"), "Rainbow"),
    "HalfCheetah-v5": "SDAC",
    **dict.fromkeys(("MinAtar/Breakout-v1", "MinAtar/SpaceInvaders-v1"), "Rainbow"),
}
_PROCESSORS = {"AMD EPYC, family 25": "Zen 3", "AMD EPYC, family 26": "Zen 5"}
_NAMES = {
    "zoo.sdac": "SDAC, tuned",
    "zoo.rainbow": "Rainbow, tuned",
    "zoo.a3c": "A3C, tuned",
    "zoo.sac": "SB3 SAC",
    "zoo.dqn": "SB3 DQN",
    "zoo.a2c": "SB3 A2C",
    "zoo.tqc": "sb3-contrib TQC",
    "zoo.qrdqn": "sb3-contrib QR-DQN",
    "sbx.sac": "SBX SAC",
    "sbx.dqn": "SBX DQN",
    "tianshou.sac": "Tianshou SAC",
    "tianshou.rainbow": "Tianshou Rainbow",
}


def is_ours(name: str) -> bool:
    return not name.startswith(("SB", "sb3-contrib", "Tianshou"))


def read_runs() -> Groups:
    """Ours come first. A run's label follows its name, after a colon."""
    groups: Groups = defaultdict(lambda: defaultdict(list))
    for run in sorted((json.loads(path.read_text()) for path in RESULTS.glob("*/*-seed*.json")), key=_order):
        groups[run["spec"]["task"]][_name(run)].append(run)
    return {task: dict(agents) for task, agents in groups.items()}


def _name(run: dict) -> str:
    agent, label = run["spec"]["agent"], run["spec"]["label"]
    name = _NAMES.get(agent, agent.removeprefix("sb3_extra.").replace("stable_baselines3.", "SB3 "))
    return f"{name}: {label}" if label else name


def _order(run: dict) -> tuple:
    return not is_ours(_name(run)), _name(run), run["spec"]["seed"]


def select(groups: Groups, task: str, pattern: str) -> dict[str, Runs]:
    return {name: runs for name, runs in groups.get(task, {}).items() if re.fullmatch(pattern, name)}


class Heat(NamedTuple):
    """The racers on a task that one kind of processor timed. Times are compared within a heat, and never across two."""

    task: str
    processor: str
    agents: dict[str, Runs]

    @property
    def title(self) -> str:
        return f"{self.task} ({self.processor})"


def heats(groups: Groups, task: str) -> list[Heat]:
    """Those that a peer has run in."""
    peers = {"SDAC": ".* (SAC|TQC)(: small)?", "Rainbow": "(SB|sb3|Tianshou).* (DQN|QR-DQN|Rainbow)"}
    found: Groups = defaultdict(lambda: defaultdict(list))
    for name, runs in select(groups, task, f"{RACES[task]}(, tuned)?|{peers[RACES[task]]}").items():
        for run in runs:
            found[_PROCESSORS.get(run["processor"], run["processor"])][name].append(run)
    for kind, agents in found.items():
        if not any(map(is_ours, agents)):
            raise ValueError(f"Only peers have run {task} on the {kind}. Run our {RACES[task]} there too, on new seeds.")
    return [Heat(task, kind, dict(agents)) for kind, agents in found.items() if not all(map(is_ours, agents))]


def processor() -> str:
    """Times from different processors can't be compared, so each record names its own."""
    with contextlib.suppress(OSError, KeyError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        return f"{facts['model name']}, family {facts['cpu family']}"
    return platform.processor()


def check_one_processor(task: str, agents: dict[str, Runs]) -> None:
    found = {run.get("processor") for runs in agents.values() for run in runs}
    if len(found) > 1:
        raise ValueError(f"The times on {task} come from {found}. Delete its results, and run them all on one machine.")


class Cost(NamedTuple):
    """Steps or seconds. For a run that stopped short of the score, they are a lower bound."""

    value: float
    missed: bool

    def __format__(self, _: str) -> str:
        digits = 1 if self.value < 10 else 0
        return f"{'>' * self.missed}{self.value:,.{digits}f}"


def cost(run: dict, measure: str, score: float) -> Cost:
    """:param measure: "steps" or "seconds", until the first evaluation of at least ``score``."""
    point = next((point for point in run["curve"] if point[2] >= score), None)
    return Cost(run["total"][measure], True) if point is None else Cost(point[("steps", "seconds").index(measure)], False)


def summary(costs: list[Cost]) -> tuple[Cost, Cost, Cost]:
    """The median, the least and the most. Each is a bound if longer runs of the misses could change it."""
    least, most = [cost.value for cost in costs], [math.inf if cost.missed else cost.value for cost in costs]
    median, low, high = (Cost(pick(least), pick(least) != pick(most)) for pick in (statistics.median, min, max))
    return median, low, high


def steps_per_second(runs: Runs) -> float:
    return statistics.median(run["total"]["steps"] / run["total"]["seconds"] for run in runs)
