"""Flags that several commands share. Their names and meanings are rl-zoo's."""

import argparse
import ast
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from sb3_extra.common.checks import nearest
from sb3_extra.registry import ALGORITHMS
from sb3_extra.zoo.secrets import redact


class Parser(argparse.ArgumentParser):
    """Its errors are one line, and name the nearest flag or choice.

    A command's ``args.given`` has the spelling of each flag that was typed, by its attribute's name.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **kwargs)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
            self.error(f"unknown argument {word}.{nearest(word, self._option_string_actions)}")
        if self._subparsers is None:
            blank = argparse.Namespace(**dict.fromkeys(action.dest for action in self._actions))
            typed = vars(super().parse_known_args(args, blank)[0])
            flags = {action.dest: "/".join(action.option_strings) for action in self._actions if action.option_strings}
            namespace.given = {name: flag for name, flag in flags.items() if typed[name] is not None}
        return namespace, unknown

    def error(self, message: str) -> NoReturn:
        if wrong := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            message += "." + nearest(wrong[1], re.findall(r"\w+", wrong[2]))
        self.exit(2, redact(f"{self.prog}: error: {message} See {self.prog} --help.\n"))


def defaults_of(add_arguments: Callable[[Any], None]) -> dict[str, Any]:
    """The flags that a function adds, by their attributes' names."""
    add_arguments(parser := argparse.ArgumentParser())
    return vars(parser.parse_args([]))


def name_unused(args: argparse.Namespace, names: Iterable[str], when: str) -> None:
    """Warn of those of these flags that were typed."""
    if flags := [args.given[name] for name in names if name in args.given]:
        warnings.warn(f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {when}.", stacklevel=2)


def true_or_false(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0", ""):
        raise argparse.ArgumentTypeError(f"it must be true or false, not {text!r}.")
    return text.lower() in ("true", "yes", "on", "1")


def at_least(low: int) -> Callable[[str], int]:
    """Reads an integer, also from ``1e5`` or ``100_000``."""

    def whole_number(text: str) -> int:
        try:
            value = float(text)
        except ValueError:
            value = float("nan")
        if not value.is_integer() or value < low:
            raise argparse.ArgumentTypeError(f"it must be a whole number of at least {low}, not {text!r}.")
        return int(value)

    return whole_number


class Pairs(argparse.Action):
    """Collects ``key:value`` words as text, for ``read_pairs``."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: Any = None) -> None:
        pairs = dict(getattr(namespace, self.dest) or {})
        for word in values:
            if not (match := re.fullmatch(r"(\w+)[:=](.+)", word, re.DOTALL)):
                parser.error(f"{flag} takes words of the form key:value, with no space, not {word!r}.")
            pairs[match[1]] = match[2]
        setattr(namespace, self.dest, pairs)


def read_pairs(pairs: dict[str, str] | None, unevaluated: Sequence[str] = ()) -> dict[str, Any] | None:
    """Each value is a Python expression, as in rl-zoo. One that isn't, such as a name or a path, stays text.

    :param unevaluated: Keys whose expressions rl-zoo evaluates later. As text they can be saved in a config.
    """
    import rl_zoo3.utils

    def read(key: str, text: str) -> Any:
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            if key in unevaluated or ("(" not in text and re.search(r"[^\d\s.eE_+*/-]|^\d{4}-\d\d-\d\d$", text)):
                return text
        try:
            return eval(text, dict(vars(rl_zoo3.utils)))
        except Exception as error:
            if re.match(r"[\w.]+\(|[\[{(]", text):
                raise ValueError(f"`{key}` is evaluated as Python, and {text!r} fails: {error}") from None
            return text

    return {key: read(key, text) for key, text in pairs.items()} if pairs else None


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
