"""The flags of a training run: check them, tell whether two runs have the same, and read them back to resume."""

import argparse
import hashlib
import random
from pathlib import Path
from typing import Any

from rl_zoo3.utils import ALGOS
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_extra.base.algorithm import ExtraAlgorithm
from sb3_extra.base.off_policy import ExtraOffPolicyAlgorithm
from sb3_extra.cli.options import add_run_arguments, add_task_arguments
from sb3_extra.cli.parsing import defaults_of, refuse_unused
from sb3_extra.cli.task import read_values, set_up_process, task_settings
from sb3_extra.saving.secrets import find_secrets, without_secrets
from sb3_extra.version import __version__
from sb3_extra.zoo.config.configs import check_secrets, merge_settings
from sb3_extra.zoo.config.environments import find_env
from sb3_extra.zoo.config.settings import ZOO_KEYS, wrappers_in
from sb3_extra.zoo.config.yaml_io import dump_yaml, holds_objects
from sb3_extra.zoo.registry import find_algorithm
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.runs import Run

#: The flags that change nothing in what a run learns or keeps.
OF_THE_MOMENT = ("device", "num_threads", "progress", "verbose", "allow_pickle")


def check_run_flags(args: argparse.Namespace, algos: list[str]) -> None:
    """Refuse a missing ``-i``, and the flags that would have no effect on any of these algorithms."""

    def any_is(kind: type) -> bool:
        return any(issubclass(ALGOS[algo], kind) for algo in algos)

    if args.trained_agent and not (args.trained_agent.endswith(".zip") and Path(args.trained_agent).is_file()):
        raise ValueError(f"--trained-agent takes a model's .zip file, and {args.trained_agent} is not one.")
    for algo in algos:
        if args.demos and not issubclass(ALGOS[algo], ExtraOffPolicyAlgorithm):
            raise ValueError(f"--demos is for sdac and this package's DQN family, and {algo} can't learn from logged data.")
    evaluation = ["eval_episodes", "n_eval_envs", "eval_env_kwargs", "baseline", "info_keywords", "minutes"]
    checkpoints = [name for name in ("checkpoint_minutes", "checkpoint_freq") if getattr(args, name)]
    for has_effect, names, when in [
        (args.trained_agent, ["truncate_last_trajectory"], "without -i"),
        (args.track, ["wandb_project_name", "wandb_entity", "wandb_group", "wandb_tags"], "without --track"),
        (args.track or args.tensorboard_log or args.verbose or args.log_interval < 0, ["log_interval"], "without a log"),
        (args.eval_freq is None or args.eval_freq > 0, evaluation, "in a run without evaluations"),
        (not args.minutes, ["progress"], "with --minutes, since its bar counts steps"),
        (any_is(ExtraAlgorithm), checkpoints, "with an algorithm that can't resume"),
        (any_is(OffPolicyAlgorithm), ["save_replay_buffer"], "without a replay buffer"),
    ]:
        if not has_effect:
            refuse_unused(args, names, when)


def run_settings(args: argparse.Namespace, tuned: dict[str, Any] | None = None) -> tuple[dict[str, Any], str]:
    """``task_settings``, without what the flags take the place of."""
    settings, origin = task_settings(args, tuned)
    # The model of -i keeps its network, whatever a packaged config says.
    replaced = {"policy", "policy_kwargs"} if args.trained_agent and not args.conf_file else set()
    replaced -= {*(args.hyperparams or ())}
    if args.minutes:
        Experiment(args.algo, args.env, settings).check_timed()
        replaced.add("n_timesteps")
    return {key: value for key, value in settings.items() if key not in replaced}, origin


def choose_seed(seed: int) -> int:
    return seed if seed >= 0 else random.SystemRandom().randrange(2**31)


def fingerprint(args: argparse.Namespace, settings: dict[str, Any]) -> str:
    """The same for two runs of which one can stand for the other."""
    names = ["algo", "env", "seed", "minutes", "eval_episodes", "eval_env_kwargs", "baseline", "info_keywords"]
    names += [name for name in defaults_of(add_run_arguments) if name not in OF_THE_MOMENT and "checkpoint" not in name]
    parts = [__version__, {name: getattr(args, name) for name in names}, dict(sorted(settings.items()))]
    return hashlib.sha256(dump_yaml(without_secrets(parts)).encode()).hexdigest()[:16]


def flags_of(args: argparse.Namespace) -> dict[str, Any]:
    """The flags alone, without what the command line keeps beside them."""
    return {name: value for name, value in vars(args).items() if name not in ("given", "words", "secrets")}


def stored_flags(run: Run, given: argparse.Namespace) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The flags and the config of a run that is to go on. The flags that were typed may only give its secrets again."""
    read_values(given)
    run = run.trusted() if given.allow_pickle else run
    flags = defaults_of(add_task_arguments) | defaults_of(add_run_arguments) | run.args
    flags |= {name: getattr(given, name) for name in OF_THE_MOMENT if name in given.given or name == "allow_pickle"}
    stored = {key: value for key, value in run.settings().items() if key in (*ZOO_KEYS, "image_size")}
    stored["eval_env_kwargs"] = flags["eval_env_kwargs"]
    typed = {"env_kwargs": given.env_kwargs, "eval_env_kwargs": given.eval_env_kwargs}
    settings = merge_settings(stored, (given.hyperparams or {}) | {key: value for key, value in typed.items() if value})
    if without_secrets(settings) != without_secrets(stored):
        raise ValueError("--resume keeps the run's own settings. -params and --env-kwargs may only give a secret again.")
    check_secrets(settings)
    wrappers = [pair for key in ("env_wrapper", "vec_env_wrapper", "callback") for pair in wrappers_in(settings, key)]
    values = [settings.get("env_kwargs"), settings["eval_env_kwargs"], *(arguments for _, arguments in wrappers)]
    if holds_objects(values) or any("!!" in str(path) for path, _ in wrappers):
        raise ValueError(f"The config in {run.params} holds Python objects. Pass --allow-pickle if you trust it.")
    given.secrets.update(find_secrets(settings).values())
    args = argparse.Namespace(**flags | {"eval_env_kwargs": settings.pop("eval_env_kwargs")})
    set_up_process(args)
    args.algo, args.env, args.words, args.secrets = find_algorithm(args.algo), find_env(args.env), given.words, given.secrets
    return args, settings
