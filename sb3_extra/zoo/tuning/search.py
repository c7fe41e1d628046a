"""``tune``: search for hyperparameters, then check the best on seeds that the search never saw."""

import contextlib
import io
import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import optuna
from gymnasium.envs.registration import EnvSpec
from optuna.pruners import BasePruner, MedianPruner, NopPruner, SuccessiveHalvingPruner
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from rl_zoo3.utils import ALGOS

from sb3_extra.common.checks import check_choice, check_int, check_number
from sb3_extra.common.envs.layers import gym_layers
from sb3_extra.zoo.config.configs import load_settings
from sb3_extra.zoo.config.environments import find_env
from sb3_extra.zoo.config.yaml_io import dump_yaml, parse_yaml
from sb3_extra.zoo.registry import find_algorithm
from sb3_extra.zoo.tuning.objectives import OBJECTIVES, Objective
from sb3_extra.zoo.tuning.results import Comparison, TuningResult, best_candidates, write_result
from sb3_extra.zoo.tuning.runner import Runner
from sb3_extra.zoo.tuning.secrets import redact_argument
from sb3_extra.zoo.tuning.spaces import build_space
from sb3_extra.zoo.tuning.stages import Plan, Recheck, Search
from sb3_extra.zoo.tuning.storage import open_storage
from sb3_extra.zoo.tuning.study_plots import plot_history, plot_importance
from sb3_extra.zoo.tuning.trial import FACTORY_ID, Task

_TRIALS_BEFORE_PRUNING = 5


def tune(
    algo: str | type,
    env: str | Callable[..., gym.Env],
    n_trials: int = 50,
    *,
    n_jobs: int = 1,
    n_timesteps: int | None = None,
    conf_file: str | os.PathLike | None = None,
    hyperparams: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    space: Mapping[str, Any] | None = None,
    narrow: Mapping[str, Any] | None = None,
    objective: str = "final",
    threshold: float | None = None,
    n_evaluations: int = 10,
    eval_episodes: int = 10,
    n_eval_envs: int = 1,
    n_top: int = 3,
    n_seeds: int = 5,
    sampler: str = "tpe",
    pruner: str = "median",
    n_startup_trials: int = 10,
    trial_timeout: float | None = None,
    storage: str | os.PathLike | None = None,
    study_name: str | None = None,
    log_folder: str | os.PathLike = "logs",
    optimization_log_path: str | os.PathLike | None = None,
    plots: bool = True,
    seed: int = 0,
    vec_env: str = "dummy",
    device: str = "auto",
    verbose: int = 1,
) -> TuningResult:
    """Search for better hyperparameters. The same call resumes the study. The tuning page describes every argument.

    :param algo: A class, or its name in rl-zoo.
    :param env: An id, or a function that returns a new environment.
    :param n_trials: The study's total, over all calls and machines.
    :param hyperparams: Changes to the starting config, which comes from ``conf_file`` or the packaged configs.
    :param space: Replaces the algorithm's search space: ``{"gamma": [0.9, 0.99], "tau": dict(low=0.01, high=0.1)}``.
    :param narrow: Changes some settings of the space. None takes one out.
    :param objective: ``"final"`` return, ``"auc"``, or ``"time"`` or ``"steps"`` to the ``threshold``.
    :param n_top: How many of the best trials run again, with the starting config, on ``n_seeds`` fresh seeds.
    :param storage: A ``.log`` file or a database's URL. By default a file in the study's folder under ``log_folder``.
    """
    positive = {"n_trials": n_trials, "n_jobs": n_jobs, "n_evaluations": n_evaluations, "eval_episodes": eval_episodes}
    for name, value in (positive | {"n_eval_envs": n_eval_envs, "n_top": n_top}).items():
        check_int(name, value, 1)
    for name, value, least in (("n_seeds", n_seeds, 2), ("n_startup_trials", n_startup_trials, 0), ("seed", seed, 0)):
        check_int(name, value, least)
    if trial_timeout is not None:
        check_number("trial_timeout", trial_timeout, 0, above=True)
    check_choice("sampler", sampler, ("tpe", "random"))
    check_choice("vec_env", vec_env, ("dummy", "subproc"))
    pruning = _pruner(pruner, n_startup_trials, n_evaluations)
    algo = find_algorithm(algo)
    spec, env_name, env_description = _identify(env, env_kwargs or (hyperparams or {}).get("env_kwargs") or {})
    goal = _objective(objective, threshold, spec)

    overrides = {"n_timesteps": n_timesteps, "env_kwargs": dict(env_kwargs) if env_kwargs else None}
    overrides = {**(hyperparams or {}), **{key: value for key, value in overrides.items() if value is not None}}
    start, origin = load_settings(algo, spec.id, conf_file, overrides)
    options = {"eval_env_kwargs": eval_env_kwargs, "n_eval_envs": n_eval_envs, "vec_env_type": vec_env, "device": device}
    task = Task(algo, ALGOS[algo], spec, n_evaluations, eval_episodes, goal.threshold, options)
    start, action_space = _try_out(task, start)

    def say(line: str) -> None:
        if verbose:
            print(line, flush=True)

    def make_sampler(sampler_seed: int) -> BaseSampler:
        if sampler == "random":
            return RandomSampler(sampler_seed)
        return TPESampler(n_startup_trials=n_startup_trials, seed=sampler_seed, multivariate=True, constant_liar=True)

    plan = Plan(task, goal, start, build_space(algo, start, action_space, space, narrow), seed, say)
    study_name = str(study_name or f"{algo}-{env_name}")
    folder = Path(log_folder) / "tuning" / re.sub(r'^\.|[/\\:*?"<>|\x00-\x1f]', "-", study_name)
    location = os.fspath(storage or folder / "study.log")
    with open_storage(location) as opened, warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        shared: dict[str, Any] = {"storage": opened, "direction": "maximize", "load_if_exists": True}
        study = optuna.create_study(study_name=study_name, pruner=pruning, sampler=RandomSampler(), **shared)
        _check_same_study(study, plan, env_description)
        folder.mkdir(parents=True, exist_ok=True)
        say(f"Tuning {algo} on {env_name} for the {goal.label}, {start['n_timesteps']:,} steps a trial, from {origin}.")
        say(f"Searching {', '.join(plan.space)}.")
        say(f"Study {study_name!r} in {redact_argument(location)} has {len(study.trials)} trials so far.")
        search = Search(plan, study, n_trials, make_sampler, Path(optimization_log_path) if optimization_log_path else None)
        Runner(search, n_jobs, trial_timeout, say).run()

        seeds = [plan.derive_seed("recheck", index) for index in range(n_seeds)]
        candidates, in_search = best_candidates(search, n_top)
        say(f"Running {', '.join(candidates)} again on {n_seeds} fresh seeds.")
        second = optuna.create_study(study_name=f"{study_name} (fresh seeds)", sampler=RandomSampler(), **shared)
        recheck = Recheck(plan, second, candidates, seeds)
        Runner(recheck, n_jobs, trial_timeout, say).run()

        comparison = Comparison(goal, {name: [recheck.curve(name, each) for each in seeds] for name in candidates})
        result = write_result(search, recheck, comparison, in_search, folder)
        if plots:
            plot_history(study, goal, folder / "history.png")
            plot_importance(study, folder / "importance.png")
    say(f"\n{result}")
    return result


def _identify(env: Any, env_kwargs: Mapping[str, Any]) -> tuple[EnvSpec, str, str]:
    """The registered spec, a name for the study, and a text that tells this environment from others."""
    if isinstance(env, str):
        spec = gym.spec(find_env(env))
        return spec, spec.id, spec.id
    if not callable(env):
        raise ValueError(f"Each trial needs its own environment, so pass an id or a function that makes one, not {env!r}.")
    made = env(**env_kwargs)
    if not isinstance(made, gym.Env):
        raise ValueError(f"`env` must return one gymnasium.Env, not {made!r}. The config's `n_envs` makes several.")
    made.close()
    own = made.unwrapped.spec or EnvSpec(re.sub(r"\W", "", type(made.unwrapped).__name__))
    spec = EnvSpec(FACTORY_ID, env, own.reward_threshold, order_enforce=False, disable_env_checker=True)
    gym.registry[spec.id] = spec
    layers = [type(layer).__name__ for layer in gym_layers(made)]
    return spec, own.id, f"{own.id} as {layers}, from {made.observation_space} to {made.action_space}"


def _objective(name: str, threshold: float | None, spec: EnvSpec) -> Objective:
    check_choice("objective", name, OBJECTIVES)
    if name in ("final", "auc"):
        if threshold is not None:
            raise ValueError(f"A `threshold` needs the objective 'time' or 'steps', not {name!r}.")
        return Objective(name)
    threshold = spec.reward_threshold if threshold is None else threshold
    if threshold is None:
        raise ValueError(f"The objective {name!r} needs a `threshold`, since the environment states no reward_threshold.")
    check_number("threshold", threshold)
    return Objective(name, float(threshold))


def _pruner(name: str, n_startup_trials: int, n_evaluations: int) -> BasePruner:
    warm_up = max(n_evaluations // 3, 1)
    pruners = {
        "median": MedianPruner(min(n_startup_trials, _TRIALS_BEFORE_PRUNING), n_warmup_steps=warm_up),
        "halving": SuccessiveHalvingPruner(min_resource=warm_up, reduction_factor=2),
        "none": NopPruner(),
    }
    check_choice("pruner", name, pruners)
    return pruners[name]


def _try_out(task: Task, start: dict[str, Any]) -> tuple[dict[str, Any], gym.Space]:
    """Build the starting config here, so that a mistake is one error now and not a failure in every trial."""
    try:
        parse_yaml(dump_yaml(start), "The starting config")
    except Exception as error:
        raise ValueError(
            f"The starting config must be one that YAML can hold: plain values, or classes that can be imported. {error}"
        ) from None
    experiment = task.experiment(start, 0, device="cpu", vec_env_type="dummy")
    with contextlib.closing(experiment.training_env(no_log=True)) as env, contextlib.redirect_stdout(io.StringIO()):
        experiment.new_model(env)
    return {"policy": experiment.chosen_policy} | start, env.action_space


def _check_same_study(study: optuna.Study, plan: Plan, env_description: str) -> None:
    """Trials of different tasks, budgets or spaces can't be ranked together."""
    task = plan.task
    setup = {
        "algorithm": task.algo,
        "environment": env_description,
        "objective": plan.objective.label,
        "n_evaluations": task.n_evaluations,
        "eval_episodes": task.eval_episodes,
        "eval_env_kwargs": task.options["eval_env_kwargs"],
        **{f"starting `{key}`": value for key, value in plan.start.items()},
        **{f"space of `{name}`": str(dimension.distribution) for name, dimension in plan.space.items()},
    }
    setup = {key: dump_yaml([value]) for key, value in setup.items()}
    stored = study.user_attrs.get("setup")
    if stored is None and study.trials:
        raise ValueError(f"The study {study.study_name!r} was made by another program. Choose another study name.")
    if stored is None:
        study.set_user_attr("setup", setup)
    elif changed := [key for key in setup | stored if setup.get(key) != stored.get(key)]:
        raise ValueError(
            f"The study {study.study_name!r} was started with another {', '.join(changed)}. "
            "Repeat its arguments to resume it, or start a new one with another study name (--study-name)."
        )
