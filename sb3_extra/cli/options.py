"""Flags that several commands share. Their names and meanings are rl-zoo's."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from sb3_extra.cli.parsing import Pairs, at_least, positive, true_or_false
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
    add("--baseline", metavar="RULE", help="a function such as my_module.rule, or a model's .zip, to compare with")
    add("--info-keywords", nargs="+", default=[], metavar="KEY", help="numbers of an episode's last `info` to report")


def add_task_arguments(parser: argparse.ArgumentParser, several: Sequence[str] = ()) -> None:
    """What to train.

    :param several: Which of ``env``, ``algo`` and ``seed`` take a list.
    """
    lists: dict[str, Any] = {name: "+" if name in several else None for name in ("env", "algo", "seed")}
    group = parser.add_argument_group("the task")
    add = group.add_argument
    add("--env", nargs=lists["env"], help="a Gymnasium id, such as Pendulum-v1 or ALE/Pong-v5, or a PettingZoo module")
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
    add("--eval-episodes", type=at_least(1), metavar="N", help="episodes per evaluation (default: by the budget)")
    add("--n-eval-envs", type=at_least(1), metavar="N", help="environments to evaluate in (default: several if training has)")
    add("--eval-env-kwargs", nargs="+", action=Pairs, metavar="KEY:VALUE", help="replaces --env-kwargs in evaluations")
    add("--verbose", type=int, nargs="?", const=1, metavar="N", help="show SB3's tables in training, or with 0 show less")
    add_measure_arguments(group)
    add_environment_arguments(group)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the run").add_argument
    steps: dict[str, Any] = {"type": at_least(-1), "metavar": "STEPS"}
    add("--eval-freq", **steps, help="-1 for never (default: as often as its share of the steps allows)")
    add("--save-freq", default=-1, **steps, help="keep a model this often (default: never)")
    add("--save-replay-buffer", action="store_true", help="keep the replay buffer at the end")
    add("-i", "--trained-agent", default="", metavar="ZIP", help="start a new run from this model")
    add("--demos", metavar="SOURCE", help="also learn from a local Minari dataset, by its id, or from a file of logged steps")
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


def use_current_folder() -> None:
    """As with ``python -m``, let flags and configs name a module in the current folder.

    Call it only if one may, since a stranger's file there could stand in for any optional package.
    """
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
