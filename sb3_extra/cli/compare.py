"""Train algorithms on several seeds, and say which is better. Finished runs are reused, and stopped ones go on.

examples:
  sb3-extra compare --algo sdac sac --env Pendulum-v1 -n 5000 -f pendulum
  sb3-extra compare --algo rainbow dqn --env CartPole-v1 Acrobot-v1 --seed 1 2 3 -n 2e4 --n-jobs 4
"""

import argparse
from pathlib import Path

from sb3_extra.cli.batch import Job, add_batch_arguments, jobs_of, run_jobs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_batch_arguments(parser)
    parser.set_defaults(seed=[1, 2, 3, 4, 5])


def _level(jobs: list[Job]) -> None:
    """Give the algorithms on one environment the same task and the same budget, which their own configs may not."""
    from rl_zoo3.utils import ALGOS

    from sb3_extra.zoo.config.environments import default_timesteps

    # Whether the game or a wrapper skips an Atari game's frames makes no other task.
    tasks = [{"cost_limit": job.settings.get("cost_limit"), **(job.settings.get("env_kwargs") or {})} for job in jobs]
    for job, task in zip(jobs, tasks, strict=True):
        if names := [name for name in task | tasks[0] if task.get(name) != tasks[0].get(name) and name != "frameskip"]:
            raise ValueError(
                f"The configs of {jobs[0].args.algo} and {job.args.algo} differ in `{names[0]}`, so their scores on "
                f"{job.args.env} would be of different tasks. Give both the same, as with --env-kwargs or --cost-limit."
            )
    budgets = {job.settings.get("n_timesteps") or default_timesteps(ALGOS[job.args.algo]) for job in jobs}
    for job in jobs if not jobs[0].args.minutes else ():
        job.settings["n_timesteps"] = min(budgets)
    if len(budgets) > 1 and not jobs[0].args.minutes:
        print(
            f"Each run on {jobs[0].args.env} takes {min(budgets):,} steps, the least of the configs. -n sets another number."
        )


def run(args: argparse.Namespace) -> None:
    if args.eval_freq is not None and args.eval_freq <= 0:
        raise ValueError("A comparison needs evaluations. Give a positive --eval-freq, or none.")
    if min(args.seed) < 0:
        raise ValueError("A comparison needs seeds of 0 or more, since it couldn't find a random seed's run again.")
    jobs = jobs_of(args)
    for env in dict.fromkeys(job.args.env for job in jobs):
        _level([job for job in jobs if job.args.env == env])
    runs = run_jobs(jobs, args.n_jobs, quiet=args.verbose == 0)
    if runs:
        from sb3_extra.zoo.compare import figure, summary
        from sb3_extra.zoo.compare.traces import read_traces
        from sb3_extra.zoo.run.writing import write_or_warn

        traces, path = read_traces(runs), Path(args.log_folder, "compare.png")
        print("", summary.table(traces), "", *summary.verdicts(traces), sep="\n")
        if write_or_warn(path, figure.draw(traces).savefig):
            print(f"Wrote {path}")
    if len(runs) < len(jobs):
        raise RuntimeError(
            f"{len(jobs) - len(runs)} of the {len(jobs)} runs failed and are left out, which flatters their algorithms. "
            "The same command tries them again."
        )
