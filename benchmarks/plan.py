"""Every run behind the results page. Those that have a result file are skipped, so the plan can be stopped and go on.

python -m benchmarks.plan            # all of it, which takes about thirteen hours of one core
python -m benchmarks.plan Pendulum   # the runs whose command holds this text
"""

import argparse
import shlex
import sys
from collections.abc import Iterator, Sequence

from benchmarks import run

SAC_PEERS = ("zoo.sac", "zoo.tqc", "sbx.sac", "tianshou.sac")
#: What each row of the table of switches changes in Rainbow.
SWITCHES = {
    "defaults": "",
    "no-double_q": "double_q=False",
    "no-dueling": "dueling=False",
    "one-step": "n_steps=1",
    "no-priorities": "prioritized_replay=False",
    "no-distribution": "distribution=None",
    "no-bursts": "burst_rate=0",
    "noisy": "noisy=True",
    "quantile": "'distribution=\"quantile\"'",
    "munchausen": "munchausen=True double_q=False",
}
_WIDE = "batch_size=128 'policy_kwargs=dict(net_arch=[256,256])'"


def _runs(task: str, agents: Sequence[str], seeds: int | range, options: str = "") -> Iterator[str]:
    for seed in range(seeds) if isinstance(seeds, int) else seeds:
        for agent in agents:
            yield f"--task {task} --seed {seed} --agent {agent} {options}".strip()


def _sac_peers(sde: str = "") -> tuple[str, ...]:
    """The last is SAC with SDAC's default network, batch, warm-up and update ratio."""
    small = f"batch_size=64 train_freq=8 gradient_steps=4 learning_starts=500 'policy_kwargs=dict(net_arch=[128,128]{sde})'"
    return (*SAC_PEERS, f"zoo.sac --label small --set {small}")


def _dqn_peers(ends: str) -> tuple[str, ...]:
    return "zoo.dqn", "zoo.qrdqn", "sbx.dqn", f"tianshou.rainbow --set ends={ends}"


def _ours() -> Iterator[str]:
    for task in ("TrapCheese-v0", "TrapRoad-v0"):
        yield from _runs(task, ["sb3_extra.SDAC"], 3, "--keep-going")
    yield from _runs("Pendulum-v1", ["sb3_extra.SDAC"], 5, "--steps 20000")
    yield from _runs("LunarLanderContinuous-v3", ["zoo.sdac"], range(5, 10), "--steps 150000 --threshold 260")
    low_floor = "--label low-floor --set entropy_floor=0.7,0.2 --steps 150000 --threshold 260"
    yield from _runs("LunarLanderContinuous-v3", ["zoo.sdac"], 5, low_floor)
    yield from _runs("LunarLanderContinuous-v3", ["sb3_extra.SDAC"], 3)
    for task in ("BipedalWalker-v3", "MountainCarContinuous-v0", "FetchReach-v4"):
        yield from _runs(task, ["zoo.sdac"], 5)
    yield from _runs("MountainCarContinuous-v0", ["sb3_extra.SDAC"], 3)
    yield from _runs("LunarLander-v3", ["zoo.rainbow"], 5, "--threshold 250")
    yield from _runs("LunarLander-v3", ["sb3_extra.Rainbow"], 5, "--steps 200000")
    for task in ("CartPole-v1", "Acrobot-v1"):
        yield from _runs(task, ["sb3_extra.Rainbow"], 5, "--steps 100000")
    yield from _runs("Acrobot-v1", ["zoo.rainbow"], 5)
    yield from _runs("MountainCar-v0", ["sb3_extra.Rainbow"], 5)
    presets = [f"sb3_extra.{name}" for name in ("DoubleDQN", "DuelingDQN", "DuelingDoubleDQN")]
    yield from _runs("CartPole-v1", presets, 3, "--steps 100000")
    yield from _runs("LunarLander-v3", ["zoo.a3c", "zoo.a2c"], 3, "--steps 400000 --threshold 150 --eval-every 20000")


def _our_heats() -> Iterator[str]:
    """Further seeds, for the races whose peers ran on another processor than the seeds above."""
    yield from _runs("MountainCar-v0", ["sb3_extra.Rainbow"], range(5, 10))
    yield from _runs("LunarLander-v3", ["sb3_extra.Rainbow"], range(5, 8), "--steps 200000")
    yield from _runs("MountainCarContinuous-v0", ["zoo.sdac"], range(5, 10))
    yield from _runs("MountainCarContinuous-v0", ["sb3_extra.SDAC"], range(5, 8), "--seconds 30")
    yield from _runs("LunarLanderContinuous-v3", ["sb3_extra.SDAC"], range(5, 8))
    yield from _runs("BipedalWalker-v3", ["zoo.sdac"], range(5, 8))


def _peers() -> Iterator[str]:
    """SB3 is stopped at three times our median time, or later. The others get at least the time of our slowest seed."""
    yield from _runs("Pendulum-v1", _sac_peers(), 3, "--steps 20000")
    yield from _runs("CartPole-v1", _dqn_peers("0,100"), 5, "--steps 100000 --seconds 40")
    yield from _runs("Acrobot-v1", _dqn_peers("-100,0"), 3, "--seconds 100")
    yield from _runs("MountainCar-v0", _dqn_peers("-50,0"), 3, "--seconds 45")
    yield from _runs("MountainCarContinuous-v0", _sac_peers(",log_std_init=-3.67,use_expln=True"), 3, "--seconds 30")
    yield from _runs("LunarLander-v3", _dqn_peers("-300,300"), 3, "--seconds 150")
    yield from _runs("LunarLanderContinuous-v3", ["zoo.sac", "sbx.sac"], 3, "--seconds 155")
    # These take too few steps in that time to come near, which one seed shows.
    yield from _runs("LunarLanderContinuous-v3", ["zoo.tqc", "tianshou.sac"], 1, "--seconds 155")
    yield from _runs("BipedalWalker-v3", ["zoo.tqc", "sbx.sac", "tianshou.sac"], 1, "--seconds 300")
    yield from _runs("BipedalWalker-v3", ["zoo.sac"], 1, "--seconds 640")
    stock = ["stable_baselines3.SAC", "stable_baselines3.TD3 --set 'action_noise=NormalActionNoise([0],[0.3])'"]
    yield from _runs("TrapCheese-v0", stock, 3, "--steps 1500")
    yield from _runs("TrapRoad-v0", stock, 3, "--steps 5000")


def _long_runs() -> Iterator[str]:
    two_hours = "--steps 2500000 --seconds 7200 --checkpoints logs/checkpoints"
    yield from _runs("BipedalWalkerHardcore-v3", ["zoo.sdac"], 1, two_hours)
    # rl-zoo has this warm-up in its entries for HalfCheetah-v4, and no entry for v5.
    cheetahs = ["zoo.sdac", *(f"zoo.{name} --set learning_starts=10000" for name in ("sac", "tqc"))]
    yield from _runs("HalfCheetah-v5", cheetahs, 3, "--seconds 1200")
    for task in ("MinAtar/Breakout-v1", "MinAtar/SpaceInvaders-v1"):
        yield from _runs(task, ["zoo.rainbow", "zoo.dqn --set 'config=\"benchmarks/peers.yml\"'"], 3)


def _studies() -> Iterator[str]:
    # These chose the defaults, so they use the seeds of tuning.
    variants = [f"sb3_extra.Rainbow --label {label} {f'--set {change}' * bool(change)}" for label, change in SWITCHES.items()]
    yield from _runs("MountainCar-v0", variants, range(100, 105), "--steps 30000 --keep-going --eval-episodes 10")
    scaled = [f"sb3_extra.SDAC --label rewards-x{factor} --set reward_factor={factor}" for factor in (0.01, 1000)]
    yield from _runs("Pendulum-v1", scaled, 3, "--steps 20000")
    for label, settings in (("default", ""), ("256", f"--set {_WIDE}")):
        pair = [f"{package}.DQN --label speed-{label} {settings}" for package in ("sb3_extra", "stable_baselines3")]
        pair += [f"sb3_extra.DQN --label speed-256-priorities {settings} prioritized_replay=True"] * bool(settings)
        yield from _runs("CartPole-v1", pair, 3, f"--eval-episodes 0 --steps {6000 if settings else 15000}")


def commands() -> Iterator[str]:
    """The arguments of ``benchmarks.run`` for each run."""
    for part in (_ours, _our_heats, _studies, _peers, _long_runs):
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
