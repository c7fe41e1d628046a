"""Write a model's zip."""

import contextlib
import io
import json
import platform
import zipfile
from collections.abc import Iterable
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import stable_baselines3
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

import sb3_extra
from sb3_extra.common.saving.codec import encode
from sb3_extra.common.saving.environment import SavedEnvironment
from sb3_extra.common.saving.files import Target, atomic_write
from sb3_extra.common.saving.known import algorithm_name, class_name, setting_names
from sb3_extra.common.saving.migrations import FORMAT_VERSION
from sb3_extra.common.saving.records import NeedsTrust
from sb3_extra.common.saving.schedules import TabulatedSchedule

MANIFEST, STATE = "manifest.json", "state.json"
_VERSIONS = {package.__name__.replace("_", "-"): package.__version__ for package in (stable_baselines3, th, gymnasium, np)}


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _readable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_readable(item) for item in value]
    if value is None or isinstance(value, str | int) or isinstance(encode(value) if type(value) is float else None, float):
        return value
    return class_name(value) if isinstance(value, type) else str(value)


def _describe(model: Any, names: Iterable[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest, and the encoded value of each saved attribute that is made of standard parts."""
    state, needs_trust = {}, {}
    for name in names:
        try:
            state[name] = encode(vars(model)[name])
        except (NeedsTrust, RecursionError) as part:
            needs_trust[name] = str(part)
            if name.endswith("learning_rate") and callable(vars(model)[name]):
                with contextlib.suppress(Exception):  # The user's function may not be defined for the whole run.
                    state[name] = encode(TabulatedSchedule.of(vars(model)[name]))
    algorithm = algorithm_name(type(model))
    arguments = setting_names(type(model))
    manifest = {
        "format_version": FORMAT_VERSION,
        "algorithm": algorithm,
        "subclass": None if algorithm and type(model) is getattr(sb3_extra, algorithm) else class_name(type(model)),
        "policy": class_name(model.policy_class),
        "versions": {"sb3-extra": sb3_extra.__version__, **_VERSIONS, "python": platform.python_version()},
        "observation_space": str(model.observation_space),
        "action_space": str(model.action_space),
        "environment": _readable({name: getattr(model._environment, name) for name in ("id", "kwargs", "left_out")}),
        "steps": int(model.num_timesteps),
        "settings": {name: _readable(vars(model)[name]) for name in arguments if name in state or name in needs_trust},
        "needs_trust": needs_trust,
    }
    return manifest, state


def _name_unpicklable(model: BaseAlgorithm, skipped: set[str], error: Exception) -> None:
    for name, value in vars(model).items():
        try:
            if name not in skipped:
                cloudpickle.dumps(value)
        except Exception:
            raise TypeError(
                f"The model's attribute `{name}` can't be pickled ({error}). Nothing was written. "
                f"Delete the attribute, or pass `exclude=[{name!r}]`."
            ) from error


def save_model(model: Any, path: Target, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
    """SB3 writes its zip to memory, two members are added, and only then is the target touched."""
    exclude, include = list(exclude or ()), list(include or ())
    if model.env is not None:
        model._environment = SavedEnvironment.of(model.env)
    content = io.BytesIO()
    try:
        BaseAlgorithm.save(model, content, exclude, include)
    except Exception as error:
        _name_unpicklable(model, {*exclude, *model._excluded_save_params()} - {*include}, error)
        raise
    with zipfile.ZipFile(content, "a") as archive:
        manifest, state = _describe(model, json.loads(archive.read("data")))
        archive.writestr(MANIFEST, json.dumps(manifest, indent=2, ensure_ascii=False))
        archive.writestr(STATE, json.dumps(state))
    with atomic_write(path, ".zip") as file:
        file.write(content.getbuffer())
