"""Print a trained agent's mean return with its 95% interval, its worst tenth and its quantiles.

examples:
  sb3-extra eval logs/sdac/Pendulum-v1_1
  sb3-extra eval agent.zip
  sb3-extra eval --algo rainbow --env CartPole-v1 --load-best --episodes 100 --json
"""

import argparse
import contextlib
import json
import statistics
import sys

from sb3_extra.cli.parsing import at_least, name_unused
from sb3_extra.cli.saved import add_model_arguments, find_model, load_model

_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("the result").add_argument
    add("--episodes", "--eval-episodes", type=at_least(2), default=20, metavar="N", help="default: 20")
    add("--json", action="store_true", help="print one JSON object and nothing else")


def worst_tenth(returns: list[float]) -> float:
    """The mean of the lowest tenth. An episode that the border runs through counts in part."""
    count = len(returns) / 10
    return sum(value * min(max(count - rank, 0), 1) for rank, value in enumerate(sorted(returns))) / count


def run(args: argparse.Namespace) -> None:
    name_unused(args, ["verbose"], "here")
    with contextlib.redirect_stdout(sys.stderr):
        found, path = find_model(args)
        import numpy as np

        from sb3_extra.common.evaluation.intervals import margin
        from sb3_extra.common.evaluation.playing import MAX_EPISODE_STEPS, play
        from sb3_extra.zoo.registry import find_algorithm

        agent = load_model(args, found, path)
        with contextlib.closing(agent.env):
            returns, lengths = play(agent.model, agent.env, args.episodes, agent.deterministic, max_steps=MAX_EPISODE_STEPS)
    mean, half = statistics.fmean(returns), float(margin(returns))
    worst, quantiles = worst_tenth(returns), dict(zip(_QUANTILES, np.quantile(returns, _QUANTILES).tolist(), strict=True))
    if not args.json:
        interval = f"95% interval {mean - half:.2f} to {mean + half:.2f}"
        print(f"{path}: mean return {mean:.2f} ({interval}) over {len(returns)} episodes")
        print(f"Mean of the worst tenth: {worst:.2f}{'' if len(returns) >= 100 else ' (rough below --episodes 100)'}")
        print(f"Quantiles: {', '.join(f'{share:.0%} {value:.2f}' for share, value in quantiles.items())}")
        return
    result = {
        "algo": found.algo or find_algorithm(type(agent.model)),
        "env": found.env_id,
        "model": str(path),
        "seed": args.seed,
        "deterministic": agent.deterministic,
        "mean": mean,
        "interval": [mean - half, mean + half],
        "worst_tenth": worst,
        "quantiles": quantiles,
        "returns": returns,
        "lengths": lengths,
    }
    print(json.dumps(result))
