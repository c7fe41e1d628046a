"""Watch a trained agent, or record a video where there is no display.

examples:
  sb3-extra enjoy logs/sdac/Pendulum-v1_1
  sb3-extra enjoy --algo sdac --env Pendulum-v1 --video pendulum.mp4
"""

import argparse
import contextlib
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_extra.cli.parsing import at_least
from sb3_extra.cli.saved import add_model_arguments, find_model, load_model
from sb3_extra.zoo.run.runs import Run

if TYPE_CHECKING:
    from sb3_extra.evaluation.playing import Player


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    group = parser.add_argument_group("what to show")
    group.add_argument("-n", "--n-timesteps", type=at_least(1), default=1000, metavar="N", help="steps (default: 1000)")
    output = group.add_mutually_exclusive_group()
    output.add_argument("--video", metavar="MP4", help="record to this file (without a display: video.mp4 in the run)")
    output.add_argument("--no-render", action="store_true", help="only print the returns")
    group.add_argument("--reward-log", metavar="FOLDER", help="write the episodes there as monitor.csv files")
    group.add_argument("-P", "--progress", action="store_true", help="show a progress bar")
    group.add_argument("--verbose", type=int, nargs="?", const=1, metavar="N", help="with 0, print only the mean return")


def _load(args: argparse.Namespace, run: Run, path: Path, render_mode: str | None) -> "Player":
    from gymnasium.error import Error

    if render_mode is not None:
        try:
            return load_model(args, run, path, args.reward_log, render_mode=render_mode)
        except (TypeError, Error) as error:
            if "render_mode" not in str(error):
                raise
    return load_model(args, run, path, args.reward_log)


def run(args: argparse.Namespace) -> None:
    if args.video and not args.video.lower().endswith(".mp4"):
        raise ValueError(f"--video takes a name that ends in .mp4, not {args.video}.")
    found, path = find_model(args)
    from tqdm import tqdm

    from sb3_extra.zoo.run.experiment import evaluation_seed
    from sb3_extra.zoo.run.video import filming, has_display, render_off_screen

    if not args.no_render and not has_display():
        render_off_screen()
    print(f"Playing {path}")
    render_mode = "human" if has_display() and not args.video else "rgb_array"
    player = _load(args, found, path, None if args.no_render else render_mode)
    env, video = player.envs[0], Path(args.video) if args.video else None
    if not (video or args.no_render):
        if not env.render_mode:
            print("The environment has no `render_mode`, so there is nothing to show but its returns.")
        elif not has_display():
            video = found.folder / "video.mp4"
            print("There is no display, so this records a video.")
    returns, steps = [], player.steps(evaluation_seed(args.seed))
    with contextlib.closing(env), filming(env, video) if video else contextlib.nullcontext() as add_frame:
        for ended in tqdm(itertools.islice(steps, args.n_timesteps), total=args.n_timesteps, disable=not args.progress):
            if add_frame:
                add_frame()
            for episode in ended:
                returns.append(episode.score)
                if args.verbose != 0:
                    tqdm.write(f"Episode {len(returns)}: return {episode.score:.2f} in {episode.length} steps")
    print(f"Mean return of {len(returns)} episodes: {sum(returns) / len(returns):.2f}" if returns else "No episode ended.")
    if video:
        print(f"Wrote {video}")
