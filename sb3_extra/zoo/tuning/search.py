"""``tune``: search for hyperparameters, then check the best on seeds that the search never saw."""

import contextlib
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_zoo3.utils import ALGOS

from sb3_extra.common.checks import check_int
from sb3_extra.evaluation.live import LiveLine
from sb3_extra.saving.secrets import redact
from sb3_extra.zoo.config.configs import gather_overrides
from sb3_extra.zoo.registry import find_algorithm
from sb3_extra.zoo.tuning.objectives import choose_objective
from sb3_extra.zoo.tuning.plan import MOST_BY_DEFAULT, identify, make_plan
from sb3_extra.zoo.tuning.results import TuningResult, write_result
from sb3_extra.zoo.tuning.runner import Runner
from sb3_extra.zoo.tuning.stages import Recheck, Search
from sb3_extra.zoo.tuning.storage import open_storage
from sb3_extra.zoo.tuning.strategy import Budget, Strategy
from sb3_extra.zoo.tuning.study import join_study, mark_reported, open_study
from sb3_extra.zoo.tuning.trial import Task


def tune(
    algo: str | type,
    env: str | Callable[..., Any],
    n_trials: int = 50,
    *,
    n_jobs: int = 1,
    n_timesteps: int | None = None,
    minutes: float | None = None,
    conf_file: str | os.PathLike | None = None,
    hyperparams: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    space: Mapping[str, Any] | None = None,
    narrow: Mapping[str, Any] | None = None,
    objective: str = "final",
    threshold: float | None = None,
    baseline: Any = None,
    info_keywords: Sequence[str] = (),
    n_evaluations: int | None = None,
    eval_episodes: int | None = None,
    n_eval_envs: int | None = None,
    n_top: int | None = None,
    n_seeds: int | None = None,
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
    :param minutes: The time of each trial, in place of ``n_timesteps``.
    :param hyperparams: Changes to the starting config, which comes from ``conf_file`` or the packaged configs.
    :param space: Replaces the algorithm's search space: ``{"gamma": [0.9, 0.99], "tau": dict(low=0.01, high=0.1)}``.
    :param narrow: Changes some settings of the space. None takes one out.
    :param objective: ``"final"`` return, ``"auc"``, or ``"time"`` or ``"steps"`` to the ``threshold``.
    :param baseline: A function of the observation, or a model, with which the winner is compared.
    :param n_evaluations: For each trial, of ``eval_episodes`` each. By default both follow from the trial's steps.
    :param n_top: How many of the best trials run again, with the starting config, on ``n_seeds`` fresh seeds. By
        default both grow with ``n_trials``, up to 3 and 5.
    :param storage: A ``.log`` file or a database's URL. By default a file in the study's folder under ``log_folder``.
    """
    check_int("seed", seed, 0)
    budget = Budget(n_trials, n_top, n_seeds, n_jobs, trial_timeout)
    strategy = Strategy(sampler, pruner, n_startup_trials)
    if minutes is not None and n_timesteps is not None:
        raise ValueError("Give `minutes` or `n_timesteps`, and not both.")
    algo = find_algorithm(algo)
    overrides = gather_overrides(hyperparams, n_timesteps=n_timesteps, env_kwargs=dict(env_kwargs) if env_kwargs else None)
    spec, env_name, env_description = identify(env, overrides.get("env_kwargs") or {})
    goal = choose_objective(objective, threshold, spec.reward_threshold)
    counts = {"n_evaluations": n_evaluations, "eval_episodes": eval_episodes}
    task = Task(
        algo=algo,
        cls=ALGOS[algo],
        spec=spec,
        env_name=env_name,
        env_description=env_description,
        n_evaluations=MOST_BY_DEFAULT if n_evaluations is None else n_evaluations,
        eval_episodes=eval_episodes,
        n_eval_envs=n_eval_envs,
        eval_env_kwargs=None if eval_env_kwargs is None else dict(eval_env_kwargs),
        threshold=goal.threshold,
        minutes=minutes,
        baseline=baseline,
        info_keywords=info_keywords,
        vec_env=vec_env,
        device=device,
    )
    plan = make_plan(task, goal, conf_file, overrides, space, narrow, seed, [name for name in counts if counts[name]])

    study_name = str(study_name or f"{algo}-{env_name}")
    folder = Path(log_folder) / "tuning" / re.sub(r'^\.|[/\\:*?"<>|\x00-\x1f]', "-", study_name)
    location = os.fspath(storage or folder / "study.log")
    with open_storage(location) as opened, contextlib.nullcontext() if verbose else contextlib.redirect_stdout(io.StringIO()):
        plan = join_study(study := open_study(opened, study_name), plan)
        search = Search(plan, study, budget, strategy, optimization_log_path)
        folder.mkdir(parents=True, exist_ok=True)
        print(f"Study {study_name!r} in {redact(location)} has {len(study.trials)} trials so far.")
        print(search.introduction(), flush=True)
        with contextlib.closing(LiveLine("tune")) as line:
            Runner(search, search, line).run()
            recheck = Recheck(search, open_study(opened, f"{study_name} (fresh seeds)"))
            line.say(recheck.introduction())
            Runner(search, recheck, line).run()
        result = write_result(recheck, folder, plots)
        mark_reported(study)
        print(f"\n{result}")
    return result
