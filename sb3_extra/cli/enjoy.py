"""Watch a trained agent, or record a video where there is no display.

examples:
  sb3-extra enjoy logs/sdac/Pendulum-v1_1
  sb3-extra enjoy --algo sdac --env Pendulum-v1 --load-best --video pendulum.mp4
"""

import argparse
import contextlib
from pathlib import Path

from sb3_extra.cli.options import at_least
from sb3_extra.cli.saved import add_model_arguments, find_model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    group = parser.add_argument_group("what to show")
    group.add_argument("-n", "--n-timesteps", type=at_least(1), default=1000, metavar="N", help="steps (default: 1000)")
    output = group.add_mutually_exclusive_group()
    output.add_argument("--video", metavar="MP4", help="record to this file (without a display: video.mp4 in the run)")
    output.add_argument("--no-render", action="store_true", help="only print the returns")
    group.add_argument("--reward-log", metavar="FOLDER", help="write the episodes there as monitor.csv files")
    group.add_argument("-P", "--progress", action="store_true", help="show a progress bar")
    # rl-zoo's, which change nothing here: returns are always the task's own, and no objects need replacing.
    for flag in ("--norm-reward", "--custom-objects"):
        group.add_argument(flag, action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    if args.video and not args.video.lower().endswith(".mp4"):
        raise ValueError(f"--video takes a name that ends in .mp4, not {args.video}.")
    found, path = find_model(args)
    from tqdm import tqdm

    from sb3_extra.zoo.run.playback import play
    from sb3_extra.zoo.run.video import filming, has_display, render_off_screen

    video = Path(args.video) if args.video else None
    if not args.no_render and not has_display():
        render_off_screen()
        if video is None:
            video = found.folder / "video.mp4"
            print("There is no display, so this records a video.")
    mode = {} if args.no_render else {"render_mode": "rgb_array" if video else "human"}
    print(f"Playing {path}")
    agent = load_model(args, found, path, args.reward_log, **mode)
    returns = []
    with contextlib.closing(agent.env), filming(agent.env, video) if video else contextlib.nullcontext() as add_frame:
        for ended in tqdm(play(agent, args.n_timesteps), total=args.n_timesteps, disable=not args.progress):
            if add_frame:
                add_frame()
            for episode in (info["episode"] for info in ended):
                returns.append(episode["r"])
                if args.verbose:
                    tqdm.write(f"Episode {len(returns)}: return {episode['r']:.2f} in {episode['l']} steps")
    print(f"Mean return of {len(returns)} episodes: {sum(returns) / len(returns):.2f}" if returns else "No episode ended.")
    if video:
        print(f"Wrote {video}")
