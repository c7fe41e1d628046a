"""Flags that several commands share. Their names and meanings are rl-zoo's."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from sb3_extra.cli.parsing import Pairs, at_least, positive, read_pairs
from sb3_extra.common.saving.secrets import find_secrets
from sb3_extra.registry import ALGORITHMS


def add_environment_arguments(group: Any) -> None:
    add = group.add_argument
    add("--env-kwargs", nargs="+", action=Pairs, metavar="KEY:VALUE", help="arguments of the environment")
    add("--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules to import, which register environments")
    add("--device", default="auto", help="cpu, cuda or auto")
    add("--num-threads", type=int, default=-1, metavar="N", help="PyTorch's threads (default: chosen for you)")
    add("--allow-pickle", action="store_true", help="trust the files that are read, and run any code that they hold or name")


def add_measure_arguments(group: Any) -> None:
    add = group.add_argument
    add(
        "--baseline", metavar="RULE", help="a function such as my_module.rule, or a model's .zip, that plays the same episodes"
    )
    add("--info-keywords", nargs="+", default=[], metavar="KEY", help="numbers of an episode's last `info` to report")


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
    budget = group.add_mutually_exclusive_group().add_argument
    budget("-n", "--n-timesteps", type=at_least(-1), default=-1, metavar="N", help="steps to train (default: the config's)")
    budget("--minutes", type=positive, help="train for this long instead, scoring included")
    add("--cost-limit", type=float, metavar="COST", help="the most that an episode's info['cost'] may add up to, on average")
    add("-conf", "--conf-file", metavar="FILE", help="a YAML file, Python file or module (default: the packaged config)")
    add("-params", "--hyperparams", nargs="+", action=Pairs, metavar="KEY:VALUE", help="changes to the config")
    add("-f", "--log-folder", default="logs", metavar="FOLDER", help="where results go (default: logs)")
    seeds = "one run for each (default: a random one)" if lists["seed"] else "default: 0"
    add("--seed", type=at_least(-1), nargs=lists["seed"], default=[-1] if lists["seed"] else -1, help=seeds)
    add("--vec-env", choices=["dummy", "subproc"], default="dummy", help="subproc gives each environment a process")
    add("--eval-episodes", type=at_least(1), metavar="N", help="episodes per evaluation (default: 5, and up to 10 to tune)")
    add("--n-eval-envs", type=at_least(1), default=1, metavar="N", help="environments to evaluate in")
    add("--eval-env-kwargs", nargs="+", action=Pairs, metavar="KEY:VALUE", help="replaces --env-kwargs in evaluations")
    add("--verbose", type=int, nargs="?", const=1, metavar="N", help="show SB3's tables in training, or with 0 show less")
    add_measure_arguments(group)
    add_environment_arguments(group)


def use_current_folder() -> None:
    """As with ``python -m``, flags and configs may name a module in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def set_up_process(args: argparse.Namespace) -> None:
    import torch as th
    from stable_baselines3.common.utils import get_device

    from sb3_extra.zoo.config.environments import import_packages

    import_packages(args.gym_packages)
    if args.num_threads > 0:
        th.set_num_threads(args.num_threads)
        os.environ["OMP_NUM_THREADS"] = str(args.num_threads)  # It tells ``learn`` that the number is the user's.
    if args.device != "auto" and get_device(args.device).type != th.device(args.device).type:
        raise ValueError(f"PyTorch finds no device {args.device}. Leave --device out, or install a build of torch for it.")


def overrides_of(args: argparse.Namespace) -> dict[str, Any]:
    """What the flags change in the config."""
    from sb3_extra.zoo.config.configs import gather_overrides

    if args.minutes and "n_timesteps" in (args.hyperparams or ()):
        raise ValueError("Give --minutes or `n_timesteps`, and not both.")
    n_timesteps = None if args.n_timesteps == -1 else args.n_timesteps
    return gather_overrides(args.hyperparams, n_timesteps=n_timesteps, env_kwargs=args.env_kwargs, cost_limit=args.cost_limit)


def read_values(args: argparse.Namespace) -> None:
    """Turn the ``key:value`` texts into values."""
    from sb3_extra.zoo.config.settings import EXPRESSIONS

    args.env_kwargs, args.eval_env_kwargs = read_pairs(args.env_kwargs), read_pairs(args.eval_env_kwargs)
    args.hyperparams = read_pairs(args.hyperparams, EXPRESSIONS)
    args.secrets.update(find_secrets(vars(args)).values())


def resolve_task(args: argparse.Namespace) -> None:
    """Check ``args.env`` and ``args.algo``, and choose the algorithm if need be."""
    if args.env is None:
        raise ValueError("Name an environment, as in --env Pendulum-v1.")
    from sb3_extra.zoo.config.environments import choose_algorithm, find_env
    from sb3_extra.zoo.registry import find_algorithm

    use_current_folder()
    args.gym_packages = [*args.gym_packages, *args.env.split(":")[:-1]]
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
    from sb3_extra.zoo.config.configs import load_settings, merge_settings

    settings, origin = load_settings(args.algo, args.env, args.conf_file, merge_settings(tuned or {}, overrides_of(args)))
    args.secrets.update(find_secrets(settings).values())
    return settings, origin
