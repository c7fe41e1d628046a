"""From the flags to an algorithm, an environment and a config."""

import argparse
import os
from typing import Any

import torch as th
from stable_baselines3.common.utils import get_device

from sb3_extra.cli.options import use_current_folder
from sb3_extra.cli.parsing import read_pairs
from sb3_extra.saving.secrets import find_secrets
from sb3_extra.zoo.config.configs import gather_overrides, load_settings, merge_settings
from sb3_extra.zoo.config.environments import choose_algorithm, find_env, import_packages, is_module_name
from sb3_extra.zoo.config.settings import EXPRESSIONS
from sb3_extra.zoo.registry import find_algorithm


def set_up_process(args: argparse.Namespace) -> None:
    import_packages(args.gym_packages)
    if args.num_threads > 0:
        th.set_num_threads(args.num_threads)
        os.environ["OMP_NUM_THREADS"] = str(args.num_threads)  # It tells ``learn`` that the number is the user's.
    if args.device != "auto" and get_device(args.device).type != th.device(args.device).type:
        raise ValueError(f"PyTorch finds no device {args.device}. Leave --device out, or install a build of torch for it.")


def overrides_of(args: argparse.Namespace) -> dict[str, Any]:
    """What the flags change in the config."""
    if args.minutes and "n_timesteps" in (args.hyperparams or ()):
        raise ValueError("Give --minutes or `n_timesteps`, and not both.")
    n_timesteps = None if args.n_timesteps == -1 else args.n_timesteps
    return gather_overrides(args.hyperparams, n_timesteps=n_timesteps, env_kwargs=args.env_kwargs, cost_limit=args.cost_limit)


def read_values(args: argparse.Namespace) -> None:
    """Turn the ``key:value`` texts into values."""
    args.env_kwargs, args.eval_env_kwargs = read_pairs(args.env_kwargs), read_pairs(args.eval_env_kwargs)
    args.hyperparams = read_pairs(args.hyperparams, EXPRESSIONS)
    args.secrets.update(find_secrets(vars(args)).values())


def resolve_task(args: argparse.Namespace) -> None:
    """Check ``args.env`` and ``args.algo``, and choose the algorithm if need be."""
    if args.env is None:
        raise ValueError("Name an environment, as in --env Pendulum-v1.")
    args.gym_packages = [*args.gym_packages, *args.env.split(":")[:-1]]
    paths = {"policy", "env_wrapper", "vec_env_wrapper", "callback"} & {*(args.hyperparams or ())}
    if args.gym_packages or args.conf_file or args.baseline or paths or "storage" in args.given or is_module_name(args.env):
        use_current_folder()
    set_up_process(args)
    read_values(args)
    args.env = find_env(args.env)
    if args.algo is None:
        args.algo, space = choose_algorithm(args.env, args.env_kwargs)
        print(f"Using {args.algo}, since the actions are {space}. --algo chooses another.")
    args.algo = find_algorithm(args.algo)


def task_settings(args: argparse.Namespace, tuned: dict[str, Any] | None = None) -> tuple[dict[str, Any], str]:
    """The config for ``args.algo`` and ``args.env``, and where it came from.

    :param tuned: A trial's settings, which lie between the file's and the flags'.
    """
    settings, origin = load_settings(args.algo, args.env, args.conf_file, merge_settings(tuned or {}, overrides_of(args)))
    args.secrets.update(find_secrets(settings).values())
    return settings, origin
