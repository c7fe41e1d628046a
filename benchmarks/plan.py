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

MINATAR = "MinAtar/Breakout-v1", "MinAtar/SpaceInvaders-v1"
MINATAR_CONFIG = """--set 'config="benchmarks/peers.yml"'"""
WALKERS = "Walker2d-v5", "Hopper-v5", "Ant-v5", "Humanoid-v5"
#: rl-zoo has this warm-up in its entries for v4, and no entry for v5.
MUJOCO_CONFIG = "--set learning_starts=10000"
#: What makes runs on these tasks cheaper.
ECONOMIES = {
    **dict.fromkeys(("MountainCarContinuous-v0", "HalfCheetah-v5", "BipedalWalker-v3"), "--eval-episodes 3"),
    **dict.fromkeys(WALKERS, "--eval-every 10000 --eval-episodes 3"),
    "LunarLanderContinuous-v3": "--eval-episodes 5",
    "TrapCheese-v0": "--eval-every 500",
    "PendulumNoVelocity-v0": "--steps 9000",
}


def _runs(task: str, agents: Sequence[str], seeds: int, options: str = "", first_seed: int = 0) -> Iterator[str]:
    for seed in range(first_seed, first_seed + seeds):
        for agent in agents:
            yield f"--task {task} --seed {seed} --agent {agent} {options}".strip()


def _ours() -> Iterator[str]:
    for task, facts in TASKS.items():
        if (aim := facts.aim) is not None:
            policy = f""" --set 'policy="{aim.policy}"'""" * bool(aim.policy)
            yield from _runs(task, [f"sb3_extra.{aim.algorithm}"], aim.seeds, f"--aim{policy} {ECONOMIES.get(task, '')}")


def _peers() -> Iterator[str]:
    """A run that its limit of steps or seconds stops gives only a bound."""
    yield from _runs("Pendulum-v1", ["zoo.sac", "zoo.tqc", "sbx.sac", "tianshou.sac", "rltools.SAC"], 3, "--steps 20000")
    for task in ("FrozenLake-v1", "Taxi-v4"):
        yield from _runs(task, ["stable_baselines3.DQN"], 3, "--steps 200000")
    yield from _runs("CartPole-v1", ["zoo.dqn"], 3, "--steps 50000")
    yield from _runs("CartPole-v1", ["zoo.dqn"], 2, "--steps 100000 --seconds 40", first_seed=3)
    others = "zoo.qrdqn", "sbx.dqn", "tianshou.rainbow --set ends=0,100"
    yield from _runs("CartPole-v1", others, 5, "--steps 100000 --seconds 40")
    yield from _runs("Acrobot-v1", ["zoo.dqn", "sbx.dqn"], 3, "--seconds 100")
    yield from _runs("MountainCar-v0", ["zoo.dqn", "sbx.dqn"], 3)
    yield from _runs("MountainCarContinuous-v0", ["zoo.sac"], 3)
    yield from _runs("MountainCarContinuous-v0", ["sbx.sac"], 3, "--seconds 30")
    yield from _runs("LunarLander-v3", ["zoo.dqn"], 3)
    yield from _runs("LunarLander-v3", ["sbx.dqn"], 3, "--seconds 150")
    for task in ("LunarLanderContinuous-v3", "BipedalWalker-v3"):
        yield from _runs(task, ["zoo.sac"], 1, ECONOMIES[task])
    stock = ["stable_baselines3.SAC", "stable_baselines3.TD3 --set 'action_noise=NormalActionNoise([0],[0.3])'"]
    yield from _runs("TrapCheese-v0", stock, 3, "--steps 1500")
    yield from _runs("TrapRoad-v0", stock, 3, "--steps 5000")
    yield from _runs("HalfCheetah-v5", ["zoo.sac", "zoo.tqc"], 3, f"{MUJOCO_CONFIG} --seconds 1200")
    for task in WALKERS:
        agents = ["zoo.sac"] if task == "Humanoid-v5" else ["zoo.sac", "sbx.sac"]
        yield from _runs(task, agents, 1, f"{MUJOCO_CONFIG} {ECONOMIES[task]}")
    yield from _runs("HalfCheetah-v5", ["rltools.SAC"], 1, "--steps 100000")
    for task in MINATAR:
        yield from _runs(task, ["zoo.dqn"], 3, MINATAR_CONFIG)
    for task, entry in (("CartPoleNoVelocity-v0", "CartPoleNoVel-v1"), ("PendulumNoVelocity-v0", "PendulumNoVel-v1")):
        yield from _runs(task, ["zoo.ppo_lstm"], 1, f"""--set 'entry="{entry}"' --seconds 180""")


def _paces() -> Iterator[str]:
    """Short runs on the processor that timed ours, for the peers whose whole runs were made on another."""
    for task, agent, steps in [
        ("HalfCheetah-v5", "stable_baselines3.SAC", 1100),
        ("HalfCheetah-v5", "zoo.sac --set learning_starts=100", 600),
        ("HalfCheetah-v5", "sbx.sac --set learning_starts=100", 600),
        ("HalfCheetah-v5", "zoo.tqc --set learning_starts=100", 240),
        ("HalfCheetah-v5", "sb3_contrib.CrossQ --set learning_starts=50", 120),
        ("MountainCarContinuous-v0", "sbx.sac", 640),
        ("Acrobot-v1", "sbx.dqn", 1000),
        *((task, f"zoo.dqn {MINATAR_CONFIG} learning_starts=1000", 4000) for task in MINATAR),
    ]:
        yield from _runs(task, [agent], 1, f"--label speed --steps {steps} --eval-episodes 0")


def commands() -> Iterator[str]:
    """The arguments of ``benchmarks.run`` for each run."""
    for part in (_ours, _paces, _peers):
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
