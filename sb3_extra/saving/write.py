"""Write a model's zip."""

import contextlib
import io
import json
import platform
import zipfile
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import stable_baselines3
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_extra.common.records import NeedsTrust
from sb3_extra.saving.codec import encode
from sb3_extra.saving.environment import SavedEnvironment
from sb3_extra.saving.files import Target, atomic_write
from sb3_extra.saving.known import algorithm_class, algorithm_name, class_name, setting_names
from sb3_extra.saving.migrations import FORMAT_VERSION
from sb3_extra.saving.schedules import TabulatedSchedule
from sb3_extra.version import __version__

MANIFEST, STATE = "manifest.json", "state.json"
VERSIONS = {
    "sb3-extra": __version__,
    **{package.__name__.replace("_", "-"): package.__version__ for package in (stable_baselines3, th, gymnasium, np)},
    "python": platform.python_version(),
}


def _as_text(value: Any) -> str:
    return class_name(value) if isinstance(value, type) else str(value)


def _readable(manifest: dict[str, Any]) -> str:
    """Strict JSON, with text in place of whatever that can't hold, such as a class or an infinity."""
    plain = json.loads(json.dumps(manifest, skipkeys=True, default=_as_text), parse_constant=str)
    return json.dumps(plain, indent=2, ensure_ascii=False)


def _encoded(attributes: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The attributes that can be read without trust, and for each of the others the part that can't."""
    state, needs_trust = {}, {}
    for name, value in attributes.items():
        try:
            state[name] = encode(value)
        except (NeedsTrust, RecursionError) as part:
            needs_trust[name] = str(part)
            if name.endswith("learning_rate") and callable(value):
                with contextlib.suppress(Exception):  # The user's function may not be defined for the whole run.
                    state[name] = encode(TabulatedSchedule.of(value))
    return state, needs_trust


def _manifest(model: BaseAlgorithm, attributes: dict[str, Any], environment: SavedEnvironment) -> dict[str, Any]:
    algorithm = algorithm_name(cls := type(model))
    return {
        "format_version": FORMAT_VERSION,
        "algorithm": algorithm,
        "subclass": None if algorithm and cls is algorithm_class(algorithm) else f"{cls.__module__}.{cls.__name__}",
        "policy": class_name(model.policy_class),
        "versions": VERSIONS,
        "observation_space": str(model.observation_space),
        "action_space": str(model.action_space),
        "environment": {"id": environment.id, "kwargs": environment.kwargs, "left_out": environment.left_out},
        "steps": int(model.num_timesteps),
        "settings": {name: attributes[name] for name in setting_names(cls) if name in attributes},
    }


def _name_unpicklable(attributes: dict[str, Any], error: Exception) -> None:
    for name, value in attributes.items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            raise TypeError(
                f"The model's attribute `{name}` can't be pickled ({error}). Nothing was written. "
                f"Delete the attribute, or pass `exclude=[{name!r}]`."
            ) from error


def save_model(
    model: BaseAlgorithm, path: Target, skipped: set[str], environment: SavedEnvironment, part_states: dict[str, Any]
) -> None:
    """SB3 writes its zip to memory, two members are added, and only then is the target touched.

    :param skipped: The attributes that are left out.
    :param part_states: The plain state of each part, by its name.
    """
    attributes, content = {name: value for name, value in vars(model).items() if name not in skipped}, io.BytesIO()
    try:
        BaseAlgorithm.save(model, content, skipped, attributes)
    except Exception as error:
        _name_unpicklable(attributes, error)
        raise
    with zipfile.ZipFile(content, "a") as archive:
        attributes = {name: attributes[name] for name in json.loads(archive.read("data"))}
        state, needs_trust = _encoded(attributes)
        manifest = _manifest(model, attributes, environment) | {"needs_trust": needs_trust}
        archive.writestr(MANIFEST, _readable(manifest))
        archive.writestr(STATE, json.dumps(state | {"_part_states": encode(part_states)}))
    with atomic_write(path, ".zip") as file:
        file.write(content.getbuffer())
