"""Flags that several commands share. Their names and meanings are rl-zoo's."""

import argparse
import os
import warnings
from collections.abc import Sequence
from typing import Any

from sb3_extra.cli.parsing import Pairs, at_least, name_unused, read_pairs
from sb3_extra.registry import ALGORITHMS


def add_environment_arguments(group: Any) -> None:
    add = group.add_argument
    add("--env-kwargs", nargs="+", action=Pairs, metavar="KEY:VALUE", help="arguments of the environment")
    add("--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules to import, which register environments")
    add("--device", default="auto", help="cpu, cuda or auto")
    add("--num-threads", type=int, default=-1, metavar="N", help="PyTorch's threads (default: chosen for you)")
    add("--verbose", type=int, nargs="?", const=1, metavar="N", help="show SB3's tables in training, or with 0 show less")


def add_task_arguments(parser: argparse.ArgumentParser, several: Sequence[str] = ()) -> None:
    """What to train.

    :param several: Which of ``env``, ``algo`` and ``seed`` take a list.
    """
    lists: dict[str, Any] = {name: "+" if name in several else None for name in ("env", "algo", "seed")}
    group = parser.add_argument_group("the task")
    add = group.add_argument
    add("--env", nargs=lists["env"], help="a Gymnasium id, such as Pendulum-v1, MinAtar/Breakout-v1 or PongNoFrameskip-v4")
    algorithms = f"{', '.join(ALGORITHMS)}, or rl-zoo's own, such as ppo"
    add("--algo", nargs=lists["algo"], help=f"{algorithms} (default: by the action space)")
    add("-n", "--n-timesteps", type=at_least(-1), default=-1, metavar="N", help="steps to train (default: the config's)")
    add("-conf", "--conf-file", metavar="FILE", help="a YAML file, Python file or module (default: the packaged config)")
    add("-params", "--hyperparams", nargs="+", action=Pairs, metavar="KEY:VALUE", help="changes to the config")
    add("-f", "--log-folder", default="logs", metavar="FOLDER", help="where results go (default: logs)")
    seeds = "one run for each (default: a random one)" if lists["seed"] else "default: 0"
    add("--seed", type=at_least(-1), nargs=lists["seed"], default=[-1] if lists["seed"] else -1, help=seeds)
    add("--vec-env", choices=["dummy", "subproc"], default="dummy", help="subproc gives each environment a process")
    add("--eval-episodes", type=at_least(1), metavar="N", help="episodes per evaluation (default: 5 to train, 10 to tune)")
    add("--n-eval-envs", type=at_least(1), default=1, metavar="N", help="environments to evaluate in")
    add("--eval-env-kwargs", nargs="+", action=Pairs, metavar="KEY:VALUE", help="replaces --env-kwargs in evaluations")
    add_environment_arguments(group)


def set_up_process(args: argparse.Namespace) -> None:
    import torch as th
    from stable_baselines3.common.utils import get_device

    from sb3_extra.zoo.config.environments import import_packages

    import_packages(args.gym_packages)
    if args.num_threads > 0:
        th.set_num_threads(args.num_threads)
        os.environ["OMP_NUM_THREADS"] = str(args.num_threads)  # It tells ``learn`` that the number is the user's.
    if args.device != "auto" and get_device(args.device).type != th.device(args.device).type:
        warnings.warn(
            f"--device {args.device} has no effect, since PyTorch finds no such device. The CPU is used.", stacklevel=2
        )


def overrides_of(args: argparse.Namespace) -> dict[str, Any]:
    """What the flags change in the config."""
    from sb3_extra.zoo.config.configs import gather_overrides

    if args.n_timesteps == 0:
        name_unused(args, ["n_timesteps"], "at 0, so the config's budget holds")
    n_timesteps = args.n_timesteps if args.n_timesteps > 0 else None
    return gather_overrides(args.hyperparams, n_timesteps=n_timesteps, env_kwargs=args.env_kwargs)


def resolve_task(args: argparse.Namespace) -> None:
    """Check ``args.env`` and ``args.algo``, choose the algorithm if need be, and turn ``key:value`` texts into values."""
    if args.env is None:
        raise ValueError("Name an environment, as in --env Pendulum-v1.")
    from sb3_extra.zoo.config.environments import choose_algorithm, find_env
    from sb3_extra.zoo.config.settings import EXPRESSIONS
    from sb3_extra.zoo.registry import find_algorithm

    set_up_process(args)
    args.gym_packages = [*args.gym_packages, *args.env.split(":")[:-1]]
    args.env = find_env(args.env)
    args.env_kwargs, args.eval_env_kwargs = read_pairs(args.env_kwargs), read_pairs(args.eval_env_kwargs)
    args.hyperparams = read_pairs(args.hyperparams, EXPRESSIONS)
    if args.algo is None:
        args.algo, space = choose_algorithm(args.env, args.env_kwargs)
        print(f"Using {args.algo}, since the actions are {space}. --algo chooses another.")
    args.algo = find_algorithm(args.algo)
