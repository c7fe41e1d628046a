"""Choose a saved model by the flags that ``enjoy``, ``eval`` and ``record`` share."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_extra.cli.options import add_environment_arguments, use_current_folder
from sb3_extra.cli.parsing import at_least, read_pairs, refuse_unused
from sb3_extra.saving.secrets import find_secrets
from sb3_extra.zoo.run.runs import Run, find_runs

if TYPE_CHECKING:
    from sb3_extra.evaluation.playing import Player


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which model")
    add = group.add_argument
    add("run", nargs="?", metavar="RUN", help="a run's folder, or a model's .zip (default: the latest that fits the flags)")
    add("-f", "--folder", "--log-folder", default="logs", help="the log folder (default: logs)")
    add("--algo", help="only runs of this algorithm")
    add("--env", help="only runs in this environment")
    add("--exp-id", type=int, default=0, metavar="N", help="the number that ends the run's name (default: the latest)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--load-best", action="store_true", help="the kept policy (the default, if the run ended with a report)")
    add("--load-final", action="store_true", help="the model as training left it")
    add("--load-checkpoint", type=at_least(0), metavar="STEPS", help="a model that --save-freq kept")
    add("--load-last-checkpoint", action="store_true", help="the last model that --save-freq kept")
    group = parser.add_argument_group("how it plays")
    actions = group.add_mutually_exclusive_group()
    actions.add_argument("--deterministic", action="store_true", help="the default, except on Atari and MiniGrid")
    actions.add_argument("--stochastic", action="store_true", help="sample the actions")
    group.add_argument("--seed", type=at_least(0), default=0, help="default: 0")
    group.add_argument("--n-envs", type=at_least(1), default=1, metavar="N", help="environments to play in at once")
    add_environment_arguments(group)


def find_model(args: argparse.Namespace) -> tuple[Run, Path]:
    *module, env_id = (args.env or "").split(":")
    args.gym_packages, args.env, given = [*args.gym_packages, *module], env_id or None, Path(args.run or args.folder)
    if args.gym_packages or args.allow_pickle:
        use_current_folder()
    if args.run:
        refuse_unused(args, ["folder"], f"beside {args.run}")
    if not given.exists() and Path(f"{given}.zip").is_file():  # As `save` names it.
        given = Path(f"{given}.zip")
    if given.is_file():
        refuse_unused(args, ["exp_id", "load_best", "load_final", "load_checkpoint", "load_last_checkpoint"], "with a zip")
        return _run_of(given, args), given
    if given.suffix == ".zip":
        raise ValueError(f"There is no file {given}.")
    runs = find_runs([given], args.algo and [args.algo], args.env and [args.env])
    chosen = [run for run in runs if args.exp_id <= 0 or run.number == args.exp_id]
    if not chosen:
        raise ValueError(f"There is no run number {args.exp_id}. There are: {sorted({run.number for run in runs})}.")
    # Copying a folder loses the files' times, so among the runs of one task go by the number.
    latest = chosen[-1]
    run = max((run for run in chosen if (run.algo, run.env_id) == (latest.algo, latest.env_id)), key=lambda run: run.number)
    return run, _model_in(run, args)


def _run_of(path: Path, args: argparse.Namespace) -> Run:
    if (run := Run.around(path)) is None:
        from sb3_extra.zoo.run.playback import lone_run

        return lone_run(path, args.algo, args.env)
    if (args.algo or run.algo).lower() != run.algo.lower():
        refuse_unused(args, ["algo"], f"with a model of {run.algo}")
    return Run(run.folder, run.params, run.args | {"env": args.env or run.env_id})


def _model_in(run: Run, args: argparse.Namespace) -> Path:
    if args.load_last_checkpoint or args.load_checkpoint is not None:
        snapshots = run.snapshots()
        step = max(snapshots, default=None) if args.load_checkpoint is None else args.load_checkpoint
        if step not in snapshots:
            raise ValueError(f"{run.folder} has no such model. The steps that --save-freq kept are: {sorted(snapshots)}.")
        return snapshots[step]
    # rl-zoo's best model has no report behind it, and may lack its own statistics.
    prefers_best = ("fingerprint" in run.args or not run.final_model.is_file()) and run.best_model.is_file()
    path = run.best_model if args.load_best or (prefers_best and not args.load_final) else run.final_model
    if not path.is_file():
        raise ValueError(f"{run.folder} has no {path.name}. It hasn't finished, or made no evaluation.")
    if state := run.unfinished():
        which = "best" if path == run.best_model else "last"
        print(f"{run.folder} {state}, so this is its {which} model so far.", file=sys.stderr)
    return path


def load_model(args: argparse.Namespace, run: Run, path: Path, reward_log: str | None = None, **env_kwargs: Any) -> "Player":
    from sb3_extra.cli.task import set_up_process
    from sb3_extra.zoo.run.playback import load_player

    set_up_process(args)
    env_kwargs |= read_pairs(args.env_kwargs) or {}
    args.secrets.update(find_secrets([env_kwargs, run.settings()]).values())
    player = load_player(run, path, args.n_envs, env_kwargs, args.seed, args.device, reward_log, args.allow_pickle)
    player.deterministic = args.deterministic or (player.deterministic and not args.stochastic)
    return player
