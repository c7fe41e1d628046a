"""What a study remembers beside its trials, so that a later call, or another machine, goes on with the same search."""

import ast
import dataclasses
import warnings

import optuna
from optuna.pruners import BasePruner
from optuna.samplers import RandomSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from sb3_extra import __version__
from sb3_extra.zoo.config.yaml_io import dump_yaml, parse_yaml
from sb3_extra.zoo.tuning.plan import Plan
from sb3_extra.zoo.tuning.spaces import Dimension


def open_study(storage: BaseStorage, name: str, pruner: BasePruner | None = None) -> optuna.Study:
    """Each trial of the search brings its own sampler."""
    settings = {"sampler": RandomSampler(), "pruner": pruner, "direction": "maximize", "load_if_exists": True}
    return optuna.create_study(storage=storage, study_name=name, **settings)  # type: ignore[arg-type]


def join_study(study: optuna.Study, plan: Plan) -> Plan:
    """The plan to follow. Trials of different tasks, budgets or spaces can't be ranked together, so those are refused."""
    attributes = study.user_attrs
    if "setup" not in attributes:
        if study.trials:
            raise ValueError(f"The study {study.study_name!r} was made by another program. Choose another study name.")
        study.set_user_attr("release", __version__)
        study.set_user_attr("setup", _setup(plan))
        return plan
    stored, is_older = attributes["setup"], attributes.get("release") != __version__
    if is_older:
        plan = _with_stored_defaults(plan, stored)
    setup = _setup(plan)
    if changed := [line for line in setup | stored if setup.get(line) != stored.get(line)]:
        raise ValueError(
            f"The study {study.study_name!r} was started with another {', '.join(changed)}. "
            "Repeat its arguments to resume it, or start a new one with another study name (--study-name)."
        )
    if is_older:
        warnings.warn(
            f"Another release started the study {study.study_name!r}. It keeps its starting config and its space, but a "
            "setting that they leave out may have another default now. For scores that all compare, choose a new study name.",
            stacklevel=3,
        )
    _replace_failures(study)
    return plan


def _setup(plan: Plan) -> dict[str, str]:
    task = plan.task
    setup = {
        "algorithm": task.algo,
        "environment": task.environment.description,
        "objective": plan.objective.label,
        "n_evaluations": task.n_evaluations,
        "eval_episodes": task.eval_episodes,
        "eval_env_kwargs": task.options["eval_env_kwargs"],
        **{f"starting `{key}`": value for key, value in plan.start.items()},
        **{f"space of `{name}`": str(dimension.distribution) for name, dimension in plan.space.items()},
    }
    return {line: dump_yaml([value]) for line, value in setup.items()}


def _with_stored_defaults(plan: Plan, stored: dict[str, str]) -> Plan:
    """What the caller left to the packaged configs and the built-in spaces stays as it was when the study began."""
    start = {key: value for key, value in plan.start.items() if key in plan.given_settings}
    space = {name: dimension for name, dimension in plan.space.items() if name in plan.given_dimensions}
    for line, text in stored.items():
        kind, _, name = line.removesuffix("`").partition(" `")
        if kind == "starting" and name not in plan.given_settings:
            (start[name],) = parse_yaml(text, line)
        elif kind == "space of" and name not in plan.given_dimensions:
            space[name] = _read_dimension(*parse_yaml(text, line))
    return dataclasses.replace(plan, start=start, space=space)


def _read_dimension(text: str) -> Dimension:
    """From the text of one of Optuna's distributions."""
    call = ast.parse(text, mode="eval").body
    assert isinstance(call, ast.Call)
    arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    return Dimension.stored(getattr(optuna.distributions, ast.unparse(call.func))(**arguments))


def is_lost(trial: FrozenTrial) -> bool:
    """Whether the search itself was stopped under this trial."""
    return trial.state == TrialState.FAIL and trial.user_attrs.get("lost", False)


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
