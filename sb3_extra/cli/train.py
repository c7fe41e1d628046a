"""Train an agent, evaluate it as it goes, and keep the best model.

examples:
  sb3-extra train --env LunarLander-v3
  sb3-extra train --algo sdac --env Pendulum-v1 -n 2e4 --seed 0 1 2 -params gamma:0.98
  sb3-extra train --algo ppo --env CartPole-v1 --conf-file my.yml --track
  sb3-extra train --resume logs/sdac/Pendulum-v1_1
"""

import argparse
from pathlib import Path

from sb3_extra.cli import tune
from sb3_extra.cli.batch import jobs_for, run_jobs
from sb3_extra.cli.options import add_task_arguments, resolve_task
from sb3_extra.cli.parsing import at_least, defaults_of, name_unused
from sb3_extra.cli.single import (
    OF_THE_MOMENT,
    add_run_arguments,
    check_run_flags,
    choose_seed,
    resume_run,
    run_settings,
    train_run,
)
from sb3_extra.registry import ALGORITHMS
from sb3_extra.zoo.run.runs import Run
from sb3_extra.zoo.secrets import redact_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_arguments(parser, several=("seed",))
    parser.add_argument("--resume", metavar="RUN_FOLDER", help="go on with a run that was stopped, with the flags that it had")
    add_run_arguments(parser)
    group = parser.add_argument_group("searching, as `sb3-extra tune` does")
    group.add_argument("-optimize", "--optimize-hyperparameters", action="store_true", help="search instead of training")
    group.add_argument("--trial-id", type=at_least(0), metavar="N", help="train this trial of --storage (default: the best)")
    tune.add_search_arguments(group)


def run(args: argparse.Namespace) -> None:
    if args.resume:
        _resume(args)
    elif args.optimize_hyperparameters:
        name_unused(args, [*defaults_of(add_run_arguments), "trial_id"], "with -optimize")
        if len(args.seed) > 1:
            raise ValueError("A search takes one --seed, from which it derives those of its trials.")
        args.seed = args.seed[0]
        tune.run(args)
    else:
        _train(args)


def _train(args: argparse.Namespace) -> None:
    seeds = list(dict.fromkeys(args.seed))
    check_run_flags(args)
    used = {"storage", "study_name", *["n_jobs"] * (len(seeds) > 1)}
    name_unused(args, [name for name in defaults_of(tune.add_search_arguments) if name not in used], "without -optimize")
    if args.storage is None and (args.trial_id is not None or args.study_name):
        raise ValueError("--trial-id and --study-name need the study's --storage.")
    resolve_task(args)
    from sb3_extra.zoo.tuning.storage import trial_settings

    tuned = trial_settings(args.algo, args.storage, args.study_name, args.trial_id) if args.storage else {}
    args.storage = args.storage and redact_argument(args.storage)
    settings, origin = run_settings(args, tuned)
    args.seed = choose_seed(seeds[0])
    which = f"seed {args.seed}" if len(seeds) == 1 else f"{len(seeds)} seeds"
    print(f"Training {args.algo} on {args.env} with {which}, from {origin}:\n{settings}", flush=True)
    if len(seeds) == 1:
        return train_run(args, settings)
    jobs = jobs_for(args, settings, seeds)
    runs = run_jobs(jobs, args.n_jobs, quiet=args.verbose == 0)
    print("\nThe runs:", *(f"  seed {run.seed}: {run.folder}" for run in runs), sep="\n")
    if len(runs) < len(jobs):
        raise RuntimeError(f"{len(jobs) - len(runs)} of the {len(jobs)} runs failed. The same command tries them again.")


def _resume(args: argparse.Namespace) -> None:
    defaults = defaults_of(add_arguments)
    others = [name for name in args.given if name not in ("resume", "traceback", *OF_THE_MOMENT)]
    for name in others:
        if getattr(args, name) != defaults[name]:
            raise ValueError(f"--resume keeps the run's own settings, so it takes no --{name.replace('_', '-')}.")
    name_unused(args, others, "with --resume")
    found = Run.at(Path(args.resume))
    if found.checkpoints.is_dir():
        resume_run(found, {name: getattr(args, name) for name in OF_THE_MOMENT if name in args.given})
    elif (state := found.unfinished()) is None:
        print(f"{found.folder} has no checkpoint, because it has ended. Its model is {found.final_model}.")
    else:
        reason = "" if found.algo in ALGORITHMS else f" Only {', '.join(ALGORITHMS)} write them."
        model = next((path for path in (found.final_model, found.best_model) if path.is_file()), None)
        raise ValueError(
            f"{found.folder} {state}, and has no checkpoint.{reason}{f' Start a new run with -i {model}.' * bool(model)}"
        )
