"""Read the result files, and sum them up over seeds."""

import contextlib
import json
import math
import platform
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

RESULTS = Path(__file__).parent / "results"
RACE_RESULTS = RESULTS / "races"
DOCS = Path(__file__).parent.parent / "docs"

OURS = "sb3-extra"

Runs = list[dict]
#: The runs of each task, by the agent's name and then by seed.
Races = dict[str, dict[str, Runs]]

_NAMES = {
    "sb3_extra.SDAC": OURS,
    "sb3_extra.Rainbow": OURS,
    "zoo.sac": "SB3's SAC",
    "zoo.dqn": "SB3's DQN",
    "zoo.ppo": "SB3's PPO",
    "zoo.tqc": "TQC",
    "sbx.sac": "SBX",
    "sbx.dqn": "SBX",
    "tianshou.sac": "Tianshou",
    "rltools.SAC": "RLtools",
}


def read_races(folder: Path = RACE_RESULTS) -> Races:
    """The runs of the agents that have a name above. Those with a label are variants, and are left out."""
    races: Races = defaultdict(lambda: defaultdict(list))
    runs = [json.loads(path.read_text()) for path in sorted(folder.glob("*/*-seed*.json"))]
    for run in runs:
        if run["spec"]["agent"] in _NAMES and not run["spec"]["label"]:
            races[run["spec"]["task"]][_NAMES[run["spec"]["agent"]]].append(run)
    for task, agents in races.items():
        if len({(run["processor"], run.get("gpu")) for own in agents.values() for run in own}) > 1:
            raise ValueError(f"The runs on {task} are from several processors. Delete their files, and run them on one.")
    return {task: dict(agents) for task, agents in races.items()}


def processor() -> str:
    """Times from different processors can't be compared, so each record names its own."""
    with contextlib.suppress(OSError, KeyError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        return f"{facts['model name']}, family {facts['cpu family']}"
    return platform.processor()


class Cost(NamedTuple):
    """Steps or seconds. For a run that stopped short of the score, they are a lower bound."""

    value: float
    missed: bool

    def __format__(self, _: str) -> str:
        return f"{'>' * self.missed}{self.value:,.{int(self.value < 10)}f}"


def median_cost(runs: Runs, measure: str = "cpu_seconds") -> Cost:
    """Until the first evaluation that reached the threshold. It is a bound if longer runs of the misses could change it.

    :param measure: "steps" or "cpu_seconds".
    """
    costs = [Cost((run["reached"] or run["total"])[measure], run["reached"] is None) for run in runs]
    least = statistics.median(each.value for each in costs)
    return Cost(least, least != statistics.median(math.inf if each.missed else each.value for each in costs))
