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
DOCS = Path(__file__).parent.parent / "docs"

Runs = list[dict]
#: The runs of each task, by the agent's name and then by seed.
Groups = dict[str, dict[str, Runs]]

_NAMES = {
    "zoo.sac": "SB3",
    "zoo.dqn": "SB3",
    "zoo.ppo_lstm": "SB3",
    "stable_baselines3.SAC": "SB3",
    "stable_baselines3.DQN": "SB3",
    "stable_baselines3.TD3": "TD3",
    "zoo.tqc": "TQC",
    "zoo.qrdqn": "QR-DQN",
    "sb3_contrib.CrossQ": "CrossQ",
    "sbx.sac": "SBX",
    "sbx.dqn": "SBX",
    "tianshou.sac": "Tianshou",
    "tianshou.rainbow": "Tianshou",
    "rltools.SAC": "RLtools",
}
PEERS = tuple(dict.fromkeys(_NAMES.values()))


def read_runs(folder: Path = RESULTS) -> Groups:
    """A peer goes by its name in ``PEERS``, and ours by its class's. A run's label follows, after a colon."""
    groups: Groups = defaultdict(lambda: defaultdict(list))
    for run in sorted(
        (json.loads(path.read_text()) for path in folder.glob("*/*-seed*.json")), key=lambda run: run["spec"]["seed"]
    ):
        agent, label = run["spec"]["agent"], run["spec"]["label"]
        name = _NAMES.get(agent, agent.removeprefix("sb3_extra."))
        groups[run["spec"]["task"]][f"{name}: {label}" if label else name].append(run)
    return {task: dict(agents) for task, agents in groups.items()}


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
    estimated: bool = False

    def __format__(self, _: str) -> str:
        return f"{'>' * self.missed}{'≈' * self.estimated}{self.value:,.{int(self.value < 10)}f}"


def cost(run: dict, measure: str, score: float) -> Cost:
    """Until the first evaluation of at least ``score``. The final one counts, unless ``score`` is the run's own threshold.

    :param measure: "steps" or "cpu_seconds".
    """
    if score == run["spec"]["threshold"]:
        return Cost((run["reached"] or run["total"])[measure], run["reached"] is None)
    for index, (steps, _, reached) in enumerate(run["curve"]):
        if reached >= score:
            return Cost(steps if measure == "steps" else run["curve_details"][index][0], False)
    return Cost(run["total"][measure], run["final_score"] < score)


def median_cost(runs: Runs, measure: str, score: float) -> Cost:
    """It is a bound if longer runs of the misses could change it."""
    costs = [cost(run, measure, score) for run in runs]
    least = statistics.median(each.value for each in costs)
    return Cost(least, least != statistics.median(math.inf if each.missed else each.value for each in costs))
