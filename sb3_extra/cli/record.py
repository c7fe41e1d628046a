"""Write a trained agent's episodes to a local Minari dataset.

examples:
  sb3-extra record logs/sdac/Pendulum-v1_1 --dataset pendulum/sdac-v0 --episodes 20 --stochastic
  sb3-extra train --env Pendulum-v1 --demos pendulum/sdac-v0
"""

import argparse
import contextlib
import statistics
import sys

from sb3_extra.cli.parsing import at_least
from sb3_extra.cli.saved import add_model_arguments, find_model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("the dataset").add_argument
    add("--dataset", required=True, metavar="ID", help="a new id, such as plant/agent-v0")
    add("--episodes", type=at_least(1), default=100, metavar="N", help="default: 100")


def run(args: argparse.Namespace) -> None:
    found, path = find_model(args)
    from sb3_extra.logged.recording import attach_logs, first_episodes, spec_of
    from sb3_extra.logged.sources import new_dataset_folder, write_dataset

    folder = new_dataset_folder(args.dataset)
    player = load_model(args, found, path)
    with contextlib.closing(player.envs[0]):
        logs = attach_logs(player.envs[0])
        player.play(args.episodes, args.seed)
    recorded, env = first_episodes(logs, args.episodes), logs[0].env
    if not recorded:
        raise ValueError("No episode came to an end. Give the task a time limit, as with --env-kwargs max_episode_steps:1000.")
    try:
        spec = spec_of(env)
    except ValueError as reason:
        spec = None
        print(f"The dataset's recover_environment() can't make this environment, since {reason}.", file=sys.stderr)
    episodes, infos = [episode.steps for episode in recorded], [episode.infos() for episode in recorded]
    kind = "Deterministic" if player.deterministic else "Sampled"
    description = f"{kind} actions in {found.env_id}, with seed {args.seed}."
    details = {"algorithm_name": type(player.model).__name__, "description": description}
    write_dataset(args.dataset, episodes, env.observation_space, env.action_space, infos, spec, **details)
    mean = statistics.fmean(sum(step[2] for step in episode) for episode in episodes)
    print(f"Wrote {len(episodes)} episodes of {path} to {folder}: {sum(map(len, episodes)):,} steps, mean return {mean:.2f}")
    print(f"Learn from them with: sb3-extra train --env {found.env_id} --demos {args.dataset}")
