"""Print a trained agent's mean return with its 95% interval, or JSON.

examples:
  sb3-extra eval logs/sdac/Pendulum-v1_1
  sb3-extra eval --algo rainbow --env CartPole-v1 --load-best --episodes 100 --json
"""

import argparse
import contextlib
import json
import statistics
import sys

from sb3_extra.cli.options import at_least
from sb3_extra.cli.saved import add_model_arguments, find_model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("the result").add_argument
    add("--episodes", "--eval-episodes", type=at_least(2), default=20, metavar="N", help="default: 20")
    add("--json", action="store_true", help="print one JSON object and nothing else")


def run(args: argparse.Namespace) -> None:
    found, path = find_model(args)
    with contextlib.redirect_stdout(sys.stderr):
        from sb3_extra.common.evaluation.intervals import margin
        from sb3_extra.zoo.registry import find_algorithm
        from sb3_extra.zoo.run.scoring import play_episodes

        agent = load_model(args, found, path)
        with contextlib.closing(agent.env):
            returns, lengths = play_episodes(agent.model, agent.env, args.episodes, agent.deterministic)
    mean, half = statistics.fmean(returns), float(margin(returns))
    if not args.json:
        interval = f"95% interval {mean - half:.2f} to {mean + half:.2f}"
        print(f"{path}: mean return {mean:.2f} ({interval}) over {len(returns)} episodes")
        return
    result = {
        "algo": found.algo or find_algorithm(type(agent.model)),
        "env": found.env_id,
        "model": str(path),
        "seed": args.seed,
        "deterministic": agent.deterministic,
        "mean": mean,
        "interval": [mean - half, mean + half],
        "returns": returns,
        "lengths": lengths,
    }
    print(json.dumps(result))
