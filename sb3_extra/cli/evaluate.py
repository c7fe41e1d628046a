"""Print a trained agent's mean return with its 95% interval, and what its episodes were like.

examples:
  sb3-extra eval logs/sdac/Pendulum-v1_1
  sb3-extra eval agent.zip
  sb3-extra eval --algo rainbow --env CartPole-v1 --episodes 100 --json
"""

import argparse
import contextlib
import json
import sys
from typing import Any

from sb3_extra.cli.options import add_measure_arguments, use_current_folder
from sb3_extra.cli.parsing import at_least
from sb3_extra.cli.saved import add_model_arguments, find_model, load_model

_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    group = parser.add_argument_group("the result")
    add_measure_arguments(group)
    add = group.add_argument
    add("--episodes", "--eval-episodes", type=at_least(2), default=20, metavar="N", help="default: 20")
    add("--json", action="store_true", help="print one JSON object and nothing else")


def _evaluate(args: argparse.Namespace) -> dict[str, Any]:
    found, path = find_model(args)
    import numpy as np

    from sb3_extra.evaluation.findings import ends_on_penalty
    from sb3_extra.evaluation.history import Evaluation
    from sb3_extra.evaluation.intervals import is_clearly_positive
    from sb3_extra.zoo.registry import find_algorithm
    from sb3_extra.zoo.run.experiment import evaluation_seed
    from sb3_extra.zoo.run.loading import load_baseline

    if args.baseline and not args.baseline.endswith(".zip"):
        use_current_folder()
    baseline, player = load_baseline(args.baseline, args.allow_pickle), load_model(args, found, path)
    player.info_keywords = tuple(args.info_keywords or found.args.get("info_keywords") or ())
    with contextlib.closing(player.envs[0]):
        episodes = player.play(args.episodes, evaluation_seed(args.seed))
        theirs = [] if baseline is None else player.play(args.episodes, evaluation_seed(args.seed), baseline)
    returns, result = [each.score for each in episodes], Evaluation.of(episodes)
    findings = [ends_on_penalty(episodes, limit=player.limit)]
    if n_cut := sum(each.cut for each in episodes):
        findings.append(
            f"{n_cut} of the episodes were cut, as the task has no time limit. --env-kwargs max_episode_steps:N sets one."
        )
    leads = [ours.score - other.score for ours, other in zip(episodes, theirs, strict=False)]
    if leads and not is_clearly_positive(leads):
        findings.append("The agent is not clearly better than the baseline.")
    return {
        "algo": found.algo or find_algorithm(type(player.model)),
        "env": found.env_id,
        "model": str(path),
        "seed": args.seed,
        "deterministic": player.deterministic,
        "mean": result.score,
        "interval": [result.score - result.margin, result.score + result.margin],
        "worst_tenth": Evaluation.of(episodes, cvar=0.1).tail,
        "quantiles": dict(zip(_QUANTILES, np.quantile(returns, _QUANTILES).tolist(), strict=True)),
        **result.behaviour(),
        "baseline": Evaluation.of(theirs).score if theirs else None,
        "description": result.describe(),
        "findings": [finding for finding in findings if finding],
        "returns": returns,
        "lengths": [each.length for each in episodes],
    }


def run(args: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        result = _evaluate(args)
    if args.json:
        return print(json.dumps(result))
    interval = "95% interval {:.2f} to {:.2f}".format(*result["interval"])
    print(f"{result['model']}: mean return {result['mean']:.2f} ({interval}) over {args.episodes} episodes")
    caveat = " (rough below --episodes 100)" if args.episodes < 100 else ""
    print(f"Mean of the worst tenth: {result['worst_tenth']:.2f}{caveat}")
    print(f"Quantiles: {', '.join(f'{share:.0%} {value:.2f}' for share, value in result['quantiles'].items())}")
    print(f"Episodes: {result['description']}")
    if result["baseline"] is not None:
        print(f"The baseline scores {result['baseline']:.2f} on the same episodes.")
    for finding in result["findings"]:
        print(f"! {finding}")
