"""Every run behind the results page. Those that have a result file are skipped, so the plan can be stopped and go on.

python -m benchmarks.plan            # all that are missing
python -m benchmarks.plan Pendulum   # the runs whose command holds this text
"""

import argparse
import shlex
import sys
from collections.abc import Iterator, Sequence

from benchmarks import run
from benchmarks.tasks import TASKS

SAC_PEERS = ("zoo.sac", "zoo.tqc", "sbx.sac", "tianshou.sac")


def _runs(task: str, agents: Sequence[str], seeds: int, options: str = "") -> Iterator[str]:
    for seed in range(seeds):
        for agent in agents:
            yield f"--task {task} --seed {seed} --agent {agent} {options}".strip()


def _dqn_peers(ends: str) -> tuple[str, ...]:
    return "zoo.dqn", "zoo.qrdqn", "sbx.dqn", f"tianshou.rainbow --set ends={ends}"


def _ours() -> Iterator[str]:
    for task, facts in TASKS.items():
        if facts.aim is not None:
            yield from _runs(task, [f"sb3_extra.{facts.aim.algorithm}"], facts.aim.seeds, "--aim")


def _peers() -> Iterator[str]:
    """For their scores over the steps. A run that a time limit stops gives only a bound."""
    yield from _runs("Pendulum-v1", SAC_PEERS, 3, "--steps 20000")
    yield from _runs("CartPole-v1", _dqn_peers("0,100"), 5, "--steps 100000 --seconds 40")
    yield from _runs("Acrobot-v1", _dqn_peers("-100,0"), 3, "--seconds 100")
    yield from _runs("MountainCar-v0", _dqn_peers("-50,0"), 3, "--seconds 45")
    yield from _runs("MountainCarContinuous-v0", SAC_PEERS, 3, "--seconds 30")
    yield from _runs("LunarLander-v3", _dqn_peers("-300,300"), 3, "--seconds 150")
    yield from _runs("LunarLanderContinuous-v3", ["zoo.sac", "sbx.sac"], 3, "--seconds 155")
    yield from _runs("LunarLanderContinuous-v3", ["zoo.tqc", "tianshou.sac"], 1, "--seconds 155")
    yield from _runs("BipedalWalker-v3", ["zoo.tqc", "sbx.sac", "tianshou.sac"], 1, "--seconds 300")
    yield from _runs("BipedalWalker-v3", ["zoo.sac"], 1, "--seconds 640")
    stock = ["stable_baselines3.SAC", "stable_baselines3.TD3 --set 'action_noise=NormalActionNoise([0],[0.3])'"]
    yield from _runs("TrapCheese-v0", stock, 3, "--steps 1500")
    yield from _runs("TrapRoad-v0", stock, 3, "--steps 5000")
    # rl-zoo has this warm-up in its entries for HalfCheetah-v4, and no entry for v5.
    yield from _runs("HalfCheetah-v5", ["zoo.sac", "zoo.tqc"], 3, "--set learning_starts=10000 --seconds 1200")
    for task in ("MinAtar/Breakout-v1", "MinAtar/SpaceInvaders-v1"):
        yield from _runs(task, ["zoo.dqn --set 'config=\"benchmarks/peers.yml\"'"], 3)


def _timings() -> Iterator[str]:
    """SB3 on the processor that timed ours: whole runs where they are cheap, and otherwise its pace."""
    yield from _runs("Pendulum-v1", ["zoo.sac"], 3, "--label xeon --steps 20000")
    yield from _runs("CartPole-v1", ["zoo.dqn"], 3, "--label xeon --steps 50000")
    yield from _runs("Acrobot-v1", ["zoo.dqn"], 1, "--label speed --steps 3000 --eval-episodes 0")
    yield from _runs("HalfCheetah-v5", ["stable_baselines3.SAC"], 1, "--label speed --steps 1100 --eval-episodes 0")


def commands() -> Iterator[str]:
    """The arguments of ``benchmarks.run`` for each run."""
    for part in (_ours, _timings, _peers):
        yield from part()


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
    return run.result_path(run.RESULTS, spec_of(line)).exists()


if __name__ == "__main__":
    sys.exit(main())
