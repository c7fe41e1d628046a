"""Search for hyperparameters, check the best on fresh seeds, and write them as a config.

examples:
  sb3-extra tune --algo sdac --env Pendulum-v1 --n-trials 50 --n-jobs 2
  sb3-extra tune --algo rainbow --env CartPole-v1 --objective steps --narrow "gamma: [0.98, 0.99]"
  sb3-extra tune --algo sdac --env Pendulum-v1 --storage postgresql://me@db/optuna

The same command resumes the study.
"""

import argparse
import shlex
from pathlib import Path
from typing import Any

from sb3_extra.cli.options import add_task_arguments
from sb3_extra.cli.parsing import at_least, refuse_unused
from sb3_extra.zoo.config.yaml_io import parse_yaml, read_yaml

_PASSED_ON = (
    *("n_jobs", "conf_file", "eval_env_kwargs", "objective", "threshold", "n_evaluations", "minutes", "info_keywords"),
    *("eval_episodes", "n_eval_envs", "n_top", "n_seeds", "sampler", "pruner", "n_startup_trials", "trial_timeout"),
    *("storage", "study_name", "log_folder", "optimization_log_path", "vec_env", "device", "verbose"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_arguments(parser)
    add_search_arguments(parser.add_argument_group("the search"))


def add_search_arguments(group: Any) -> None:
    add, count = group.add_argument, {"type": at_least(1), "metavar": "N"}
    add("--n-trials", "--max-total-trials", default=50, **count, help="the study's total, on all machines (default: 50)")
    add("--n-jobs", **count, help="trials at once (default: 1), or seeds (default: one for each core)")
    add("--objective", choices=["final", "auc", "time", "steps"], help="the final return (default), its mean over training, "
        "or the seconds or steps to --threshold")  # fmt: skip
    add("--threshold", type=float, metavar="RETURN", help="default: the environment's reward_threshold")
    add("--space", metavar="YAML", help="a file or text that replaces the search space")
    add("--narrow", metavar="YAML", help="a file or text that changes some settings of the search space")
    add("--n-evaluations", **count, help="evaluations per trial (default: up to 10)")
    add("--n-top", **count, help="how many of the best trials run again (default: 1 to 3, by --n-trials)")
    add("--n-seeds", type=at_least(2), metavar="N", help="the fresh seeds that they run on (default: 2 to 5, by --n-trials)")
    add("--trial-timeout", type=float, metavar="SECONDS", help="kill a trial that runs longer (default: no limit)")
    add("--sampler", choices=["tpe", "random"], help="default: tpe")
    add("--pruner", choices=["median", "halving", "none"], help="default: median")
    add("--n-startup-trials", type=at_least(0), metavar="N", help="random trials before TPE begins (default: 10)")
    add("--storage", help="a .log file or a database's URL (default: a file in the study's folder)")
    add("--study-name", metavar="NAME", help="default: ALGO-ENV")
    add("--optimization-log-path", metavar="FOLDER", help="keep each trial's evaluations and best model here")
    add("--no-optim-plots", action="store_true", help="skip the plots")


def _read_space(text: str | None, flag: str) -> Any:
    if text is None:
        return None
    if ": " in text:
        return parse_yaml(text, flag)
    if not Path(text).is_file():
        raise ValueError(f"{flag} takes a YAML file, or text such as 'gamma: [0.9, 0.99]'. There is no file {text}.")
    return read_yaml(Path(text)) or {}


def run(args: argparse.Namespace) -> None:
    if args.num_threads > 1:
        refuse_unused(args, ["num_threads"], "in a search, where each trial has one thread and --n-jobs uses more cores")
    if args.verbose:
        refuse_unused(args, ["verbose"], "in a search, except that 0 silences it")
    if args.sampler == "random" and args.pruner in ("none", "halving"):
        refuse_unused(args, ["n_startup_trials"], "without TPE or the median pruner")
    from sb3_extra.cli.task import overrides_of, resolve_task, task_settings
    from sb3_extra.zoo.run.loading import load_baseline
    from sb3_extra.zoo.tuning.search import tune

    resolve_task(args)
    task_settings(args)  # For its secrets, which no error may show.
    result = tune(
        args.algo,
        args.env,
        args.n_trials,
        hyperparams=overrides_of(args),
        baseline=load_baseline(args.baseline, args.allow_pickle),
        seed=max(args.seed, 0),
        space=_read_space(args.space, "--space"),
        narrow=_read_space(args.narrow, "--narrow"),
        plots=not args.no_optim_plots,
        **{name: getattr(args, name) for name in _PASSED_ON if getattr(args, name) is not None},
    )
    print(f"Train it with: {_train_command(args, result.config_path)}")


def _train_command(args: argparse.Namespace, config: Path) -> str:
    more = ["--gym-packages", *args.gym_packages] if args.gym_packages else []
    more += ["--minutes", f"{args.minutes:g}"] if args.minutes else []
    return shlex.join(["sb3-extra", "train", "--algo", args.algo, "--env", args.env, "--conf-file", str(config), *more])
