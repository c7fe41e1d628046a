"""Train an agent, evaluate it as it goes, and keep the best model.

examples:
  sb3-extra train --env LunarLander-v3
  sb3-extra train --algo sdac --env Pendulum-v1 -n 2e4 --seed 0 -params gamma:0.98
  sb3-extra train --algo ppo --env CartPole-v1 --conf-file my.yml --track
  sb3-extra train --resume logs/sdac/Pendulum-v1_1
"""

import argparse
import contextlib
import random
import shlex
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from sb3_extra.cli import tune
from sb3_extra.cli.options import add_task_arguments, at_least, resolve_task, set_up_process
from sb3_extra.registry import ALGORITHMS
from sb3_extra.zoo.run.runs import CHECKPOINTS, Run
from sb3_extra.zoo.tuning.secrets import redact_argument

if TYPE_CHECKING:
    from sb3_extra.zoo.run.training import Training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_arguments(parser)
    add = parser.add_argument_group("the run").add_argument
    steps: dict[str, Any] = {"type": at_least(-1), "metavar": "STEPS"}
    add("--eval-freq", **steps, help="-1 for never (default: 20 times, and at least every 25,000 steps)")
    add("--save-freq", default=-1, **steps, help="keep a model this often (default: never)")
    add("--save-replay-buffer", action="store_true", help="keep the replay buffer at the end")
    add("-i", "--trained-agent", default="", metavar="ZIP", help="start a new run from this model")
    add("--truncate-last-trajectory", default=True, type=lambda text: text.lower() not in ("", "0", "false"), metavar="BOOL",
        help="end the last episode of a hindsight buffer that -i loads (default: true)")  # fmt: skip
    add("--trial-id", type=at_least(0), metavar="N", help="use this trial of --storage (default: the best, if one is given)")
    add("-uuid", "--uuid", action="store_true", help="add a unique id to the folder's name")
    add = parser.add_argument_group("checkpoints, for this package's algorithms").add_argument
    add("--resume", metavar="RUN_FOLDER", help="go on with a run that was stopped, with the flags that it had")
    add("--checkpoint-minutes", type=float, default=10.0, metavar="MINUTES", help="0 for no checkpoints (default: 10)")
    add("--checkpoint-freq", type=at_least(1), metavar="STEPS", help="also write one this often")
    add = parser.add_argument_group("logging").add_argument
    add("-tb", "--tensorboard-log", default="", metavar="FOLDER", help="log to TensorBoard")
    add("--log-interval", type=int, default=-1, metavar="N", help="-1 for the algorithm's own, -2 for no logging")
    add("-P", "--progress", action="store_true", help="show a progress bar")
    add("--track", action="store_true", help="log to Weights & Biases")
    add("--wandb-project-name", default="sb3", metavar="NAME")
    add("--wandb-entity", metavar="NAME")
    add("--wandb-group", metavar="NAME")
    add("-tags", "--wandb-tags", nargs="+", default=[], metavar="TAG")
    group = parser.add_argument_group("searching, as `sb3-extra tune` does")
    group.add_argument("-optimize", "--optimize-hyperparameters", action="store_true", help="search instead of training")
    tune.add_search_arguments(group)


def run(args: argparse.Namespace) -> None:
    if args.resume:
        return _resume(args)
    if args.optimize_hyperparameters:
        return tune.run(args)
    if args.trained_agent and not (args.trained_agent.endswith(".zip") and Path(args.trained_agent).is_file()):
        raise ValueError(f"--trained-agent takes a model's .zip file, and {args.trained_agent} is not one.")
    if args.storage is None and (args.trial_id is not None or args.study_name):
        raise ValueError("--trial-id and --study-name need the study's --storage.")
    resolve_task(args)
    from stable_baselines3.common.utils import set_random_seed

    from sb3_extra.zoo.config.configs import load_settings
    from sb3_extra.zoo.tuning.storage import trial_settings

    overrides = trial_settings(args.algo, args.storage, args.study_name, args.trial_id) if args.storage else {}
    args.storage = args.storage and redact_argument(args.storage)
    overrides |= args.hyperparams or {}
    overrides |= {"n_timesteps": args.n_timesteps} if args.n_timesteps > 0 else {}
    overrides |= {"env_kwargs": args.env_kwargs} if args.env_kwargs else {}
    settings, origin = load_settings(args.algo, args.env, args.conf_file, overrides)
    if args.seed < 0:
        args.seed = random.SystemRandom().randrange(2**31)
    set_random_seed(args.seed)
    print(f"Training {args.algo} on {args.env} with seed {args.seed}, from {origin}:\n{settings}", flush=True)
    with _training(args, settings) as training:
        training.train()


def _resume(given: argparse.Namespace) -> None:
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = vars(parser.parse_args([]))
    changed = {name: getattr(given, name) for name, default in defaults.items() if getattr(given, name) != default}
    for name in changed.keys() - {"resume", "device", "num_threads", "progress"}:
        raise ValueError(f"--resume keeps the run's own settings, so it takes no --{name.replace('_', '-')}.")
    found = Run.at(Path(given.resume))
    if not (found.folder / CHECKPOINTS).is_dir():
        if found.algo in ALGORITHMS and "resume" in found.args and found.final_model.is_file():
            print(f"{found.folder} has no checkpoint, because it has ended. Its model is {found.final_model}.")
            return
        raise ValueError(f"{found.folder} has no checkpoint. Only {', '.join(ALGORITHMS)} write them. Try -i with a zip.")
    args = argparse.Namespace(**defaults | found.args | changed)
    set_up_process(args)
    from sb3_extra.zoo.config.environments import find_env
    from sb3_extra.zoo.registry import find_algorithm

    args.algo, args.env = find_algorithm(args.algo), find_env(args.env)
    # The config may hold Python objects, and the checkpoint beside it is a pickle in any case.
    settings = dict(yaml.unsafe_load((found.params / "config.yml").read_text()))
    print(f"Resuming {found.folder}", flush=True)
    with _training(args, settings) as training:
        training.resume(found.folder)


@contextlib.contextmanager
def _training(args: argparse.Namespace, settings: dict[str, Any]) -> Iterator["Training"]:
    """However the block ends, say what to do next."""
    from sb3_extra.zoo.run.training import Training

    with _tracking(args, settings):
        training = Training(args.algo, args.env, settings, **_manager_options(args))
        try:
            yield training
        except (KeyboardInterrupt, SystemExit):
            if training.checkpoints.is_dir():
                print(f"Go on with: sb3-extra train --resume {shlex.quote(training.save_path)}")
            raise
    print(f"Watch it with: sb3-extra enjoy {shlex.quote(training.save_path)}")
    print(training.summary())


def _manager_options(args: argparse.Namespace) -> dict[str, Any]:
    same = ["log_folder", "tensorboard_log", "eval_freq", "save_freq", "eval_env_kwargs", "trained_agent", "seed", "device"]
    same += ["truncate_last_trajectory", "log_interval", "save_replay_buffer", "verbose", "n_eval_envs"]
    same += ["checkpoint_freq", "checkpoint_minutes"]
    return {name: getattr(args, name) for name in same} | {
        "args": args,
        "n_eval_episodes": args.eval_episodes or 5,
        "uuid_str": f"_{uuid.uuid4()}" if args.uuid else "",
        "vec_env_type": args.vec_env,
        "show_progress": args.progress,
    }


@contextlib.contextmanager
def _tracking(args: argparse.Namespace, settings: dict[str, Any]) -> Iterator[None]:
    """With ``--track``, a Weights & Biases run that follows the TensorBoard log, named and tagged as rl-zoo does."""
    if not args.track:
        yield
        return
    try:
        import wandb
    except ImportError:
        raise ValueError("--track needs Weights & Biases: pip install wandb") from None
    from stable_baselines3 import __version__

    name = f"{args.env.replace('/', '-')}__{args.algo}__{args.seed}__{int(time.time())}"
    args.tensorboard_log = args.tensorboard_log or f"runs/{name}"
    tracked = wandb.init(
        name=name,
        project=args.wandb_project_name,
        entity=args.wandb_entity,
        group=args.wandb_group,
        tags=[*args.wandb_tags, f"v{__version__}"],
        config=vars(args) | {"command": shlex.join(sys.orig_argv), "saved_hyperparams": settings},
        sync_tensorboard=True,
    )
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        tracked.finish(exit_code)
