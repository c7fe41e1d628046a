"""Time this tree and an earlier commit by turns, each timing in a fresh process, and print the table of docs/results.md.

python -m benchmarks.speed [--against 1b5628e] [--rounds 3] [--only WORD ...]

The rows for two cores and for A3C go by the clock, so they need a quiet machine.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.records import processor

ROOT = Path(__file__).parents[2]


class Row(NamedTuple):
    label: str
    #: A function of ``probes.py`` and its arguments.
    probe: tuple
    aim: str
    #: 1 where more is better, -1 where less is, and 0 for a figure that only this tree has.
    sign: int = 1
    threads: int = 1


def _as_in_1b5628e(batch_size: int, actor: int, critic: int, n_critics: int) -> dict:
    """That commit's sizes for SDAC, and its one update for two steps, so that both trees have the same arithmetic to do."""
    networks = {"net_arch": {"pi": [actor] * 2, "qf": [critic] * 2}, "n_critics": n_critics}
    return {"n_bins": 31, "batch_size": batch_size, "train_freq": 8, "gradient_steps": 4, "policy_kwargs": networks}


PENDULUM, CHEETAH = ("pace", "SDAC", "Pendulum-v1", 1500, 4000), ("pace", "SDAC", "HalfCheetah-v5", 1500, 1500)
ROWS = [
    Row("SDAC on Pendulum at like sizes, steps per second", (*PENDULUM, _as_in_1b5628e(64, 64, 96, 1)), "5 times"),
    Row("SDAC on Pendulum with each tree's defaults", PENDULUM, ""),
    Row("Rainbow on LunarLander", ("pace", "Rainbow", "LunarLander-v3", 2000, 5000), "3.5 times"),
    Row("SDAC on HalfCheetah at like sizes", (*CHEETAH, _as_in_1b5628e(128, 128, 256, 2)), "1.9 times"),
    Row("The same on two cores", (*CHEETAH, _as_in_1b5628e(128, 128, 256, 2)), "1.5 times one core's", threads=2),
    Row("SDAC on HalfCheetah with each tree's defaults", CHEETAH, ""),
    Row("Its update over its multiplies at the core's peak", ("over_multiplies",), "1.3", 0),
    Row("A3C on Acrobot, steps per second", ("pace", "A3C", "Acrobot-v1", 5000, 30_000), "2 times"),
    Row("REINFORCE on Acrobot", ("pace", "REINFORCE", "Acrobot-v1", 5000, 30_000), "2 times"),
    Row("`DQN.predict`, times quicker than SB3's", ("predict", "DQN", "DQN", "CartPole-v1"), "5"),
    Row("`Rainbow.predict`, against SB3's DQN", ("predict", "Rainbow", "DQN", "CartPole-v1"), "5"),
    Row("`SDAC.predict`, against SB3's SAC", ("predict", "SDAC", "SAC", "Pendulum-v1"), "5"),
    Row("`learn()` on Pendulum, seconds in all", ("whole_run",), "5 times", -1),
    Row("Its evaluating and scoring, over training", ("besides_training", None), "0.25", 0),
    Row("The same in `train -n 20000` on Acrobot", ("besides_training", "train -n 20000"), "0.25", 0),
]


def measure(row: Row, tree: Path) -> float:
    command = [sys.executable, str(Path(__file__).with_name("probes.py")), json.dumps(row.probe)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tree), *sys.path]), "OMP_NUM_THREADS": str(row.threads)}
    return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def _text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", default="1b5628e", help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of so many")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the rows whose label has one of these")
    args = parser.parse_args()
    print(f"{processor()}\n\n| | {args.against} | Now | Times better | Aim |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as earlier:
        archive = Path(earlier, "tree.zip")
        subprocess.run(["git", "archive", "-o", archive, args.against, "sb3_extra"], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, earlier)
        for row in (row for row in ROWS if any(word in row.label for word in args.only)):
            trees = [ROOT, Path(earlier)][: 1 + abs(row.sign)]
            rounds = [[measure(row, tree) for tree in trees] for _ in range(args.rounds)]
            now, *before = map(statistics.median, zip(*rounds, strict=True))
            old, ratio = (_text(before[0]), _text((now / before[0]) ** row.sign)) if before else ("", "")
            print(f"| {row.label} | {old} | {_text(now)} | {ratio} | {row.aim} |", flush=True)


if __name__ == "__main__":
    main()
