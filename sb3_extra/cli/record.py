"""Write a trained agent's episodes to a local Minari dataset.

examples:
  sb3-extra record logs/sdac/Pendulum-v1_1 --dataset pendulum/sdac-v0 --episodes 20 --stochastic
  sb3-extra train --env Pendulum-v1 --demos pendulum/sdac-v0
"""

import argparse
import contextlib
import statistics

from sb3_extra.cli.parsing import at_least, name_unused
from sb3_extra.cli.saved import add_model_arguments, find_model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("the dataset").add_argument
    add("--dataset", required=True, metavar="ID", help="a new id, such as plant/agent-v0")
    add("--episodes", type=at_least(1), default=100, metavar="N", help="default: 100")


def run(args: argparse.Namespace) -> None:
    name_unused(args, ["verbose"], "here")
    found, path = find_model(args)
    from sb3_extra.common.logged.recording import record_episodes
    from sb3_extra.common.logged.sources import new_dataset_folder, write_dataset

    folder = new_dataset_folder(args.dataset)
    agent = load_model(args, found, path)
    with contextlib.closing(agent.env):
        episodes, *spaces = record_episodes(agent.model, agent.env, args.episodes, agent.deterministic)
    description = f"{'Deterministic' if agent.deterministic else 'Sampled'} actions in {found.env_id}, with seed {args.seed}."
    write_dataset(args.dataset, episodes, *spaces, algorithm_name=type(agent.model).__name__, description=description)
    mean = statistics.fmean(sum(step[2] for step in episode) for episode in episodes)
    print(f"Wrote {len(episodes)} episodes of {path} to {folder}: {sum(map(len, episodes)):,} steps, mean return {mean:.2f}")
    print(f"Learn from them with: sb3-extra train --env {found.env_id} --demos {args.dataset}")
