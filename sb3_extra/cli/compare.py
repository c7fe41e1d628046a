"""Train algorithms on several seeds, and say which is better. Finished runs are reused, and stopped ones go on.

examples:
  sb3-extra compare --algo sdac sac --env Pendulum-v1 -n 5000 -f pendulum
  sb3-extra compare --algo rainbow dqn --env CartPole-v1 Acrobot-v1 --seed 1 2 3 -n 2e4 --n-jobs 4
"""

import argparse
from pathlib import Path

from sb3_extra.cli.options import add_run_arguments, add_task_arguments
from sb3_extra.cli.parsing import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_arguments(parser, several=("algo", "env", "seed"))
    parser.add_argument("--n-jobs", type=at_least(1), metavar="N", help="runs at once (default: one for each core)")
    add_run_arguments(parser)
    parser.set_defaults(seed=[1, 2, 3, 4, 5])


def run(args: argparse.Namespace) -> None:
    if args.eval_freq is not None and args.eval_freq <= 0:
        raise ValueError("A comparison needs evaluations. Give a positive --eval-freq, or none.")
    if min(args.seed) < 0:
        raise ValueError("A comparison needs seeds of 0 or more, since it couldn't find a random seed's run again.")
    from sb3_extra.cli.batch import jobs_of, run_jobs
    from sb3_extra.zoo.compare import figure, summary
    from sb3_extra.zoo.compare.traces import read_traces
    from sb3_extra.zoo.run.writing import write_or_warn

    if runs := run_jobs(jobs := jobs_of(args), args.n_jobs, quiet=args.verbose == 0):
        traces, path = read_traces(runs), Path(args.log_folder, "compare.png")
        print("", summary.table(traces), "", *summary.verdicts(traces), sep="\n")
        if write_or_warn(path, figure.draw(traces).savefig):
            print(f"Wrote {path}")
    if len(runs) < len(jobs):
        raise RuntimeError(
            f"{len(jobs) - len(runs)} of the {len(jobs)} runs failed and are left out, which flatters their algorithms. "
            "The same command tries them again."
        )
