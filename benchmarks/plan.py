"""Every race behind the results page. Runs that have a result file are skipped, so the plan can be stopped and go on.

python -m benchmarks.plan            # all that are missing
python -m benchmarks.plan Pendulum   # the runs whose command holds this text
"""

import argparse
import shlex
import sys
from collections.abc import Iterator

from benchmarks import run

_MINATAR = 3, """sb3_extra.Rainbow --set 'policy="CnnPolicy"'""", """zoo.dqn --set 'config="benchmarks/minatar_dqn.yml"'"""
#: For each task, its seeds and each agent with its options. Ours comes first.
RACES = {
    "Pendulum-v1": (
        3,
        "sb3_extra.SDAC",
        *(f"{peer} --steps 20000" for peer in ("zoo.sac", "zoo.tqc", "sbx.sac", "tianshou.sac", "rltools.SAC")),
        "zoo.ppo --steps 100000 --eval-every 4096",
    ),
    "MountainCarContinuous-v0": (3, "sb3_extra.SDAC", "zoo.sac"),
    "HalfCheetah-v5": (3, "sb3_extra.SDAC", "rltools.SAC", "zoo.sac --set learning_starts=10000"),  # rl-zoo's for v4
    "CartPole-v1": (5, "sb3_extra.Rainbow", *(f"{peer} --steps 100000" for peer in ("zoo.dqn", "zoo.ppo"))),
    "Acrobot-v1": (3, "sb3_extra.Rainbow", "zoo.ppo --steps 300000 --eval-every 4096"),
    "LunarLander-v3": (3, "sb3_extra.Rainbow", "sbx.dqn", "zoo.ppo --steps 1000000 --eval-every 16384"),
    "MinAtar/Breakout-v1": _MINATAR,
    "MinAtar/Asterix-v1": _MINATAR,
}


def commands() -> Iterator[str]:
    """The arguments of ``benchmarks.run`` for each run."""
    for task, (n_seeds, *agents) in RACES.items():
        for agent in agents:
            yield from (f"--task {task} --seed {seed} --agent {agent}" for seed in range(n_seeds))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", default="")
    parser.add_argument("--list", action="store_true", help="print the arguments of the runs that are missing")
    args = parser.parse_args(argv)
    missing = [line for line in commands() if args.text in line and not is_done(line)]
    if args.list:
        print(*missing, sep="\n")
        return 0
    return max((run.main(shlex.split(line)) for line in missing), default=0)


def spec_of(line: str) -> dict:
    args = run.parse(shlex.split(line))
    return run.make_spec(args, args.task[0], args.seed[0], args.agent[0])


def is_done(line: str) -> bool:
    return run.result_path(run.RACE_RESULTS, spec_of(line)).exists()


if __name__ == "__main__":
    sys.exit(main())
