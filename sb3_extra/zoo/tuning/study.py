"""What a study remembers beside its trials, so that a later call, or another machine, goes on with the same search."""

import dataclasses
from typing import Any

import optuna
from optuna.samplers import RandomSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from sb3_extra.saving.migrations.chain import FORMAT_VERSION
from sb3_extra.saving.migrations.zoo import study_format, upgrade_config
from sb3_extra.saving.secrets import without_secrets
from sb3_extra.version import __version__
from sb3_extra.zoo.config.yaml_io import dump_yaml, parse_yaml
from sb3_extra.zoo.tuning.plan import Plan
from sb3_extra.zoo.tuning.spaces import Dimension


def open_study(storage: BaseStorage, name: str) -> optuna.Study:
    """Each trial of the search brings its own sampler."""
    return optuna.create_study(
        storage=storage, study_name=name, sampler=RandomSampler(), direction="maximize", load_if_exists=True
    )


def join_study(study: optuna.Study, plan: Plan) -> Plan:
    """The plan to follow. Trials of different tasks, budgets or spaces can't be ranked together, so those are refused."""
    attributes = study.user_attrs
    if "setup" not in attributes:
        if study.trials:
            raise ValueError(f"The study {study.study_name!r} was made by another program. Choose another study name.")
        study.set_user_attr("format", FORMAT_VERSION)
        study.set_user_attr("release", __version__)
        study.set_user_attr("setup", {line: dump_yaml([value]) for line, value in _setup(plan).items()})
        return plan
    stored = {line: parse_yaml(text, line)[0] for line, text in attributes["setup"].items()}
    start = upgrade_config(plan.task.algo, without_secrets(_section(stored, "starting")), study_format(attributes))
    stored = {line: value for line, value in stored.items() if not line.startswith("starting")}
    stored = without_secrets(stored | {f"starting `{key}`": value for key, value in start.items()})
    is_of_another_release = attributes.get("release") != __version__
    if is_of_another_release:
        plan = _with_stored_defaults(plan, study, stored, start)
    setup = _setup(plan)
    changed = [line for line in setup | stored if setup.get(line) != stored.get(line)]
    if is_of_another_release:  # Its built-in space was another, and stays.
        changed = [line for line in changed if not line.startswith("space") or line in plan.given]
    if changed:
        raise ValueError(
            f"The study {study.study_name!r} was started with another {', '.join(changed)}. "
            "Repeat its arguments to resume it, or start a new one with another study name (--study-name)."
        )
    _replace_failures(study)
    return plan


def _setup(plan: Plan) -> dict[str, Any]:
    task = plan.task
    setup = {
        "algorithm": task.algo,
        "environment": task.env_description,
        "objective": plan.objective.label,
        "n_evaluations": task.n_evaluations,
        "eval_episodes": task.eval_episodes,
        "eval_env_kwargs": task.eval_env_kwargs,
        "minutes": task.minutes,
        **{f"starting `{key}`": value for key, value in plan.start.items()},
        **{f"space of `{name}`": str(dimension.distribution) for name, dimension in plan.space.items()},
    }
    return without_secrets(setup)


def _section(setup: dict[str, Any], kind: str) -> dict[str, Any]:
    return {line.split("`")[1]: value for line, value in setup.items() if line.startswith(kind)}


def _with_stored_defaults(plan: Plan, study: optuna.Study, stored: dict[str, Any], start: dict[str, Any]) -> Plan:
    """What the caller left to this release's defaults stays as it was when another release began the study."""
    start = {key: value for key, value in start.items() if f"starting `{key}`" not in plan.given}
    start |= {key: value for key, value in plan.start.items() if f"starting `{key}`" in plan.given}
    used = {name: Dimension.stored(each) for trial in study.trials for name, each in trial.distributions.items()}
    space = {name: each for name, each in (plan.space | used).items() if name in _section(stored, "space")}
    space |= {name: each for name, each in plan.space.items() if f"space of `{name}`" in plan.given}
    counts = {name: stored[name] for name in ("n_evaluations", "eval_episodes") if name not in plan.given}
    return dataclasses.replace(plan, task=dataclasses.replace(plan.task, **counts), start=start, space=space)


def is_lost(trial: FrozenTrial) -> bool:
    """Whether the search itself was stopped under this trial, and so stored no outcome."""
    return trial.state == TrialState.FAIL and "curve" not in trial.user_attrs


def counted_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Those that say something about their config. New ones take the place of the others."""
    replaced = set(study.user_attrs.get("replaced", ()))
    return [trial for trial in study.get_trials(deepcopy=False) if not is_lost(trial) and trial.number not in replaced]


def _replace_failures(study: optuna.Study) -> None:
    """An outage fails good configs too. It shows as an ``OSError``, or as a call that never got to its report."""
    reported = study.user_attrs.get("reported", 0)
    failed = study.get_trials(deepcopy=False, states=[TrialState.FAIL])
    numbers = {trial.number for trial in failed if trial.number >= reported or trial.user_attrs.get("os_error")}
    study.set_user_attr("replaced", sorted(numbers | {*study.user_attrs.get("replaced", ())}))


def mark_reported(study: optuna.Study) -> None:
    study.set_user_attr("reported", len(study.get_trials(deepcopy=False)))
