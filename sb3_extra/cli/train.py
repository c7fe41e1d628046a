"""Train an agent, evaluate it as it goes, and keep the best model.

examples:
  sb3-extra train --env LunarLander-v3
  sb3-extra train --algo sdac --env Pendulum-v1 -n 2e4 --seed 0 1 2 -params gamma:0.98
  sb3-extra train --env Hopper-v5 --minutes 10 --baseline my_module.rule
  sb3-extra train --algo ppo --env CartPole-v1 --conf-file my.yml --track
  sb3-extra train --resume logs/sdac/Pendulum-v1_1
"""

import argparse
from pathlib import Path

from sb3_extra.cli import tune
from sb3_extra.cli.options import add_run_arguments, add_task_arguments, use_current_folder
from sb3_extra.cli.parsing import at_least, defaults_of, refuse_unused
from sb3_extra.registry import ALGORITHMS
from sb3_extra.saving.secrets import without_secrets
from sb3_extra.zoo.run.runs import Run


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
        refuse_unused(args, [*defaults_of(add_run_arguments), "trial_id"], "with -optimize")
        if len(args.seed) > 1:
            raise ValueError("A search takes one --seed, from which it derives those of its trials.")
        args.seed = args.seed[0]
        tune.run(args)
    else:
        _train(args)


def _train(args: argparse.Namespace) -> None:
    seeds = list(dict.fromkeys(args.seed))
    used = ("storage", "study_name", "n_jobs")
    refuse_unused(args, [name for name in defaults_of(tune.add_search_arguments) if name not in used], "without -optimize")
    if args.storage is None and (args.trial_id is not None or args.study_name):
        raise ValueError("--trial-id and --study-name need the study's --storage.")
    from sb3_extra.cli.batch import jobs_for, run_jobs
    from sb3_extra.cli.run_flags import check_run_flags, choose_seed, run_settings
    from sb3_extra.cli.task import resolve_task
    from sb3_extra.cli.training import Training

    resolve_task(args)
    check_run_flags(args, [args.algo])
    tuned = None
    if args.storage:
        from sb3_extra.zoo.tuning.storage import trial_settings

        tuned = trial_settings(args.algo, args.storage, args.study_name, args.trial_id)
    settings, origin = run_settings(args, tuned)
    args.seed = choose_seed(seeds[0])
    which = f"seed {args.seed}" if len(seeds) == 1 else f"{len(seeds)} seeds"
    print(f"Training {args.algo} on {args.env} with {which}, from {origin}.", flush=True)
    if settings:
        print(without_secrets(settings), flush=True)
    if len(seeds) == 1:
        return Training(args, settings).start()
    jobs = jobs_for(args, settings, seeds)
    runs = run_jobs(jobs, args.n_jobs, quiet=args.verbose == 0)
    print("\nThe runs:", *(f"  seed {run.seed}: {run.folder}" for run in runs), sep="\n")
    if len(runs) < len(jobs):
        raise RuntimeError(f"{len(jobs) - len(runs)} of the {len(jobs)} runs failed. The same command tries them again.")


def _resume(args: argparse.Namespace) -> None:
    from sb3_extra.checkpoint.folder import checkpoints
    from sb3_extra.cli.run_flags import OF_THE_MOMENT, stored_flags
    from sb3_extra.cli.training import Training

    takes = ("resume", "traceback", "env_kwargs", "eval_env_kwargs", "hyperparams", *OF_THE_MOMENT)
    refuse_unused(args, [name for name in args.given if name not in takes], "with --resume, which keeps the run's own flags")
    found = Run.at(Path(args.resume))
    if checkpoints(found.checkpoints):
        print(f"Resuming {found.folder}. That runs its own program again: its modules and its checkpoint's code.", flush=True)
        use_current_folder()
        Training(*stored_flags(found, args)).resume(found)
    elif (state := found.unfinished()) is None:
        print(f"{found.folder} has no checkpoint, because it has ended. Its model is {found.final_model}.")
    else:
        reason = "" if found.algo in ALGORITHMS else f" Only {', '.join(ALGORITHMS)} write them."
        model = next((path for path in (found.final_model, found.best_model) if path.is_file()), None)
        advice = f" Start a new run with -i {model}." if model else ""
        raise ValueError(f"{found.folder} {state}, and has no checkpoint.{reason}{advice}")
