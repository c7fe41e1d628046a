"""Draw learning curves, with a band across the seeds of each config.

examples:
  sb3-extra plot
  sb3-extra plot --algo sdac sac tqc --env Pendulum-v1 --x-axis seconds -o pendulum.png
  sb3-extra plot logs_before logs_after --y-axis train
"""

import argparse
from pathlib import Path

from sb3_extra.cli.parsing import at_least, refuse_unused
from sb3_extra.zoo.run.runs import find_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="*", metavar="FOLDER", help="log folders, or the folders of single runs (default: logs)")
    add("-f", "--exp-folders", "--log-folder", nargs="+", default=[], metavar="FOLDER", help="the same, as rl-zoo's flag")
    add("-a", "--algo", "--algos", nargs="+", help="only these algorithms")
    add("-e", "--env", nargs="+", help="only these environments; each gets a panel")
    add("-x", "--x-axis", choices=["steps", "seconds", "time"], default="steps", help="time is seconds (default: steps)")
    add("-y", "--y-axis", default="eval", help="eval (default), train, or a measure such as success_rate or cost")
    add("-w", "--episode-window", type=at_least(1), default=20, metavar="N", help="training episodes to average (default: 20)")
    add("-o", "--output", default="curves.png", metavar="FILE", help="a .png, .svg or .pdf (default: curves.png)")


def run(args: argparse.Namespace) -> None:
    if args.y_axis != "train":
        refuse_unused(args, ["episode_window"], "without --y-axis train")
    output = Path(args.output)
    if not output.suffix:
        raise ValueError(f"--output needs an ending that names its format, as in {output}.png.")
    runs = find_runs([Path(folder) for folder in args.folders + args.exp_folders or ["logs"]], args.algo, args.env)
    from sb3_extra.zoo.run.curves import plot_runs

    x_axis = "steps" if args.x_axis == "steps" else "seconds"
    print(*plot_runs(runs, x_axis, args.y_axis, args.episode_window, output), f"Wrote {output}", sep="\n")
