"""One training run from its flags: start it or go on with it, and say how it went."""

import argparse
import contextlib
import hashlib
import random
import shlex
import sys
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from sb3_extra.cli.options import overrides_of, set_up_process
from sb3_extra.cli.parsing import at_least, defaults_of, name_unused, true_or_false
from sb3_extra.registry import ALGORITHMS
from sb3_extra.zoo.config.yaml_io import dump_yaml
from sb3_extra.zoo.run.runs import Run

if TYPE_CHECKING:
    from sb3_extra.zoo.run.callbacks import StatusReport
    from sb3_extra.zoo.run.training import Training

#: The flags that change nothing in what a run learns or keeps.
OF_THE_MOMENT = ("device", "num_threads", "progress", "verbose")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the run").add_argument
    steps: dict[str, Any] = {"type": at_least(-1), "metavar": "STEPS"}
    add("--eval-freq", **steps, help="-1 for never (default: 20 times, and at least every 25,000 steps)")
    add("--save-freq", default=-1, **steps, help="keep a model this often (default: never)")
    add("--save-replay-buffer", action="store_true", help="keep the replay buffer at the end")
    add("-i", "--trained-agent", default="", metavar="ZIP", help="start a new run from this model")
    add("--demos", metavar="SOURCE", help="also learn from a local Minari dataset, by its id, or from a saved replay buffer")
    add("--truncate-last-trajectory", default=True, type=true_or_false, metavar="BOOL",
        help="end the last episode of a hindsight buffer that -i loads (default: true)")  # fmt: skip
    add("-uuid", "--uuid", action="store_true", help="add a unique id to the folder's name")
    add = parser.add_argument_group("checkpoints, for this package's algorithms").add_argument
    add("--checkpoint-minutes", type=float, default=10.0, metavar="MINUTES", help="0 for no checkpoints (default: 10)")
    add("--checkpoint-freq", type=at_least(1), metavar="STEPS", help="also write one this often")
    add = parser.add_argument_group("logging").add_argument
    add("-tb", "--tensorboard-log", default="", metavar="FOLDER", help="log to TensorBoard")
    add("--log-interval", type=int, default=-1, metavar="N", help="-1 for the algorithm's own, -2 for no logging")
    add("-P", "--progress", action="store_true", help="show SB3's progress bar in place of the live line")
    add("--track", action="store_true", help="log to Weights & Biases")
    add("--wandb-project-name", default="sb3", metavar="NAME")
    add("--wandb-entity", metavar="NAME")
    add("--wandb-group", metavar="NAME")
    add("-tags", "--wandb-tags", nargs="+", default=[], metavar="TAG")


def check_run_flags(args: argparse.Namespace) -> None:
    """Refuse a missing ``-i``, and name the flags that the others leave without effect."""
    if args.trained_agent and not (args.trained_agent.endswith(".zip") and Path(args.trained_agent).is_file()):
        raise ValueError(f"--trained-agent takes a model's .zip file, and {args.trained_agent} is not one.")
    if not args.trained_agent:
        name_unused(args, ["truncate_last_trajectory"], "without -i")
    if not args.track:
        name_unused(args, ["wandb_project_name", "wandb_entity", "wandb_group", "wandb_tags"], "without --track")
    if not (args.track or args.tensorboard_log or args.verbose):
        name_unused(args, ["log_interval"], "without --verbose, -tb or --track")
    if args.eval_freq is not None and args.eval_freq <= 0:
        name_unused(args, ["eval_episodes", "n_eval_envs", "eval_env_kwargs"], "in a run without evaluations")


def run_settings(args: argparse.Namespace, tuned: dict[str, Any] | None = None) -> tuple[dict[str, Any], str]:
    """The config for ``args.algo`` and ``args.env``, and where it came from.

    :param tuned: A trial's settings, which lie between the file's and the flags'.
    """
    from rl_zoo3.utils import ALGOS

    from sb3_extra.zoo.config.configs import load_settings, replace_settings

    if args.algo not in ALGORITHMS:
        name_unused(args, ["checkpoint_minutes", "checkpoint_freq"], f"with {args.algo}, which can't resume")
    if not hasattr(ALGOS[args.algo], "save_replay_buffer"):
        name_unused(args, ["save_replay_buffer"], f"with {args.algo}, which has no replay buffer")
    if args.demos and not hasattr(ALGOS[args.algo], "add_demonstrations"):
        raise ValueError(f"--demos is for sdac and this package's DQN family, and {args.algo} can't learn from logged data.")
    return load_settings(args.algo, args.env, args.conf_file, replace_settings(tuned or {}, overrides_of(args)))


def choose_seed(seed: int) -> int:
    return seed if seed >= 0 else random.SystemRandom().randrange(2**31)


def fingerprint(args: argparse.Namespace, settings: dict[str, Any]) -> str:
    """The same for two runs of which one can stand for the other."""
    names = ["algo", "env", "seed", "eval_episodes", "n_eval_envs", "eval_env_kwargs", *defaults_of(add_run_arguments)]
    flags = {name: getattr(args, name) for name in names if name not in OF_THE_MOMENT and "checkpoint" not in name}
    return hashlib.sha256(dump_yaml([sorted(flags.items()), sorted(settings.items())]).encode()).hexdigest()[:16]


def train_run(args: argparse.Namespace, settings: dict[str, Any], report: "StatusReport | None" = None) -> None:
    from stable_baselines3.common.utils import set_random_seed

    set_random_seed(args.seed)
    flags = {name: value for name, value in vars(args).items() if name != "given"}
    with _training(argparse.Namespace(**flags | {"fingerprint": fingerprint(args, settings)}), settings, report) as training:
        training.train(training.start(args.demos))


def resume_run(run: Run, changes: dict[str, Any], report: "StatusReport | None" = None) -> None:
    """:param changes: Flags of ``OF_THE_MOMENT``."""
    from sb3_extra.zoo.config.environments import find_env
    from sb3_extra.zoo.registry import find_algorithm

    args = argparse.Namespace(**defaults_of(add_run_arguments) | run.args | changes)
    set_up_process(args)
    args.algo, args.env = find_algorithm(args.algo), find_env(args.env)
    args.trained_agent = ""  # The checkpoint holds all that came of it.
    # The config may hold Python objects, and the checkpoint beside it is a pickle in any case.
    settings = dict(yaml.unsafe_load((run.params / "config.yml").read_text()))
    print(f"Resuming {run.folder}", flush=True)
    with _training(args, settings, report) as training:
        training.resume(run.folder)


@contextlib.contextmanager
def _training(args: argparse.Namespace, settings: dict[str, Any], report: "StatusReport | None") -> Iterator["Training"]:
    """However the block ends, say what to do next."""
    from sb3_extra.zoo.run.playback import saved_normalizer
    from sb3_extra.zoo.run.training import Training

    start = Path(args.trained_agent)
    normalizer = saved_normalizer(Run.around(start), start) if args.trained_agent else None
    if args.trained_agent and (normalizer is None) != (settings.get("normalize") in (None, False)):
        outcome = (
            "without VecNormalize, which this run adds" if normalizer is None else "with VecNormalize, which this run keeps"
        )
        warnings.warn(f"The config's `normalize` doesn't fit {start}. It was trained {outcome}.", stacklevel=2)
        settings = settings if normalizer is None else settings | {"normalize": True}
    with _tracking(args, settings):
        training = Training(args.algo, args.env, settings, normalizer, report=report, **_manager_options(args))
        try:
            yield training
        except BaseException:
            if training.run.checkpoints.is_dir():
                print(f"Go on with: sb3-extra train --resume {shlex.quote(training.save_path)}")
            elif training.run.final_model.is_file():
                print(f"The model as it stood is {training.run.final_model}. A new run can start from it with -i.")
            raise
    print(training.summary())


def _manager_options(args: argparse.Namespace) -> dict[str, Any]:
    same = ["log_folder", "tensorboard_log", "eval_freq", "save_freq", "eval_env_kwargs", "trained_agent", "seed", "device"]
    same += ["truncate_last_trajectory", "log_interval", "save_replay_buffer", "n_eval_envs"]
    same += ["checkpoint_freq", "checkpoint_minutes"]
    return {name: getattr(args, name) for name in same} | {
        "args": args,
        "n_eval_episodes": args.eval_episodes or 5,
        "uuid_str": f"_{uuid.uuid4()}" if args.uuid else "",
        "vec_env_type": args.vec_env,
        "show_progress": args.progress,
        "verbose": args.verbose or 0,
        "quiet": args.verbose == 0,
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
