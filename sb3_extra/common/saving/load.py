"""Build a model from its zip."""

import contextlib
import copy
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info

from sb3_extra.common.saving import limits, overrides
from sb3_extra.common.saving.codec import revived
from sb3_extra.common.saving.files import Target
from sb3_extra.common.saving.known import algorithm_class, algorithm_name, check_attributes
from sb3_extra.common.saving.migrations import FORMAT_VERSION, SavedModel, upgrade
from sb3_extra.common.saving.read import DERIVED, MAX_SIZE, ModelFile, open_model
from sb3_extra.common.saving.schedules import UnreadSchedule


def load(
    path: Target,
    env: GymEnv | str | None = None,
    device: th.device | str = "auto",
    custom_objects: dict[str, Any] | None = None,
    print_system_info: bool = False,
    force_reset: bool = True,
    *,
    allow_pickle: bool = False,
    max_size: float = MAX_SIZE,
    **kwargs: Any,
) -> Any:
    """Open the zip of any of this package's algorithms, or of SB3's DQN. The arguments are those of SB3's ``load``, and:

    :param allow_pickle: Trust the file, and run the code that it holds. Otherwise a class of your own is found among those
        that are already imported, and any other custom part must come in ``custom_objects``.
    :param max_size: The most bytes to which the zip may unpack, and that the arrays or the network that it describes may take.
    :param kwargs: Settings to change, by their names in the constructor.
    """
    return load_as(None, path, env, device, custom_objects, print_system_info, force_reset, allow_pickle, max_size, kwargs)


def _class_for(cls: Any, file: ModelFile) -> Any:
    subclass, saved = file.manifest["subclass"] if file.manifest else None, file.algorithm
    asked = cls and algorithm_name(cls)
    if not file.manifest and saved is None and (cls is None or asked):
        raise ValueError(
            f"{file.name} was saved by another library's algorithm (its policy is from {file.policy_module}). Open it with "
            "that class."
        )
    if cls is None:
        if subclass or saved is None:
            raise ValueError(
                f"{file.name} was saved by {subclass}, a custom subclass, which is never imported on a file's word. Call "
                f"that class's `load`{f', or `{saved}.load` to do without it' if saved else ''}."
            )
        return algorithm_class(saved)
    if saved and asked:
        held, wanted = algorithm_class(saved), algorithm_class(asked)
        # Without a manifest, a preset can't be told from its base.
        fits = issubclass(held, wanted) or (not file.manifest and issubclass(wanted, held))
    else:
        fits = saved == asked or not file.manifest
    if not fits:
        fix = "Call that class's `load`" if subclass else "Use `sb3_extra.load`, which finds the class"
        raise ValueError(f"{file.name} holds a {subclass or saved}, not a {cls.__name__}. {fix}.")
    return cls


def _read(cls: Any, file: ModelFile, allow_pickle: bool, given: dict[str, Any]) -> SavedModel:
    """The zip's content in today's format."""
    family = next((base.__name__ for base in reversed(cls.__mro__) if algorithm_name(base)), None)
    saved = SavedModel(family, file.attributes(allow_pickle, given), file.tensors())
    upgrade(saved, file.version)
    saved.data = revived(saved.data)
    saved.data.pop("device", None)
    saved.data["_format_version"] = FORMAT_VERSION
    if not allow_pickle:
        check_attributes(cls, saved.data.keys() - given.keys())
    return saved


def _set_tensors(model: Any, tensors: dict[str, Any], name: str) -> None:
    variables = tensors.pop("pytorch_variables", None) or {}
    state_names, variable_names = model._get_torch_save_params()
    if tensors.keys() != set(state_names) or variables.keys() - set(variable_names):
        raise ValueError(f"{name} holds {sorted([*tensors, *variables])}, but a {type(model).__name__} saves {state_names}.")
    try:
        model.set_parameters(tensors, exact_match=True)
    except RuntimeError as error:
        raise ValueError(
            f"The weights in {name} don't fit. A setting that shapes the network can't change. {error}"
        ) from error
    for variable_name, variable in variables.items():
        if variable is not None:
            own = recursive_getattr(model, variable_name)
            own.data = variable.data.to(own.device)


def load_as(
    cls: Any,
    path: Target,
    env: Any,
    device: th.device | str,
    custom_objects: dict[str, Any] | None,
    print_system_info: bool,
    force_reset: bool,
    allow_pickle: bool,
    max_size: float,
    kwargs: dict[str, Any],
) -> Any:
    """:func:`load`, for a class that the caller names, or with None for the one that the zip names."""
    with open_model(path, max_size) as file:
        cls = _class_for(cls, file)
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
            if "system_info.txt" in file.archive.namelist():
                print("== SAVED MODEL SYSTEM INFO ==", file.archive.read("system_info.txt").decode(), sep="\n")
        custom_objects = custom_objects or {}
        saved = _read(cls, file, allow_pickle, custom_objects | kwargs)
    data, tensors = saved.data, saved.tensors
    data |= {name: value for name, value in custom_objects.items() if name in data}
    part_states = data.pop("_part_states", {})
    saved_env = data.pop("env", None)
    changes = overrides.collect(cls, data, kwargs, custom_objects)

    is_wary = max_size < MAX_SIZE
    if is_wary:
        limits.check_sizes(file.allowance, data, tensors)

    def build(attributes: dict[str, Any], settings: dict[str, Any], env: Any, device: th.device | str) -> Any:
        model = cls(policy=data["policy_class"], env=None, device=device, _init_setup_model=False)
        vars(model).update(attributes)
        overrides.apply(model, settings)
        try:
            if env is not None:
                model._take_env(env, force_reset and env is not saved_env)
        except ValueError as error:
            raise ValueError(f"`env` doesn't fit the model in {file.name}. {error}. Wrap it as it was in training.") from None
        with limits.metered(file.allowance, tensors) if is_wary else contextlib.nullcontext():
            model._setup_model()
        return model

    if changes:
        overrides.keep_in_tensors(
            tensors,
            changes,
            lambda settings: build({name: copy.copy(value) for name, value in data.items()}, settings, None, "cpu"),
        )
    model = build(data, changes, saved_env if env is None and allow_pickle else env, device)
    overrides.warn_of_overruled(model, changes)
    _set_tensors(model, tensors, file.name)
    if model.use_sde:
        model.policy.reset_noise()
    for name, part in model._parts().items():
        if name in part_states:
            part.set_state(part_states[name])
    model._on_load(changes)
    return model


def safe_objects(cls: type[BaseAlgorithm], path: Target, given: dict[str, Any] | None = None) -> dict[str, Any]:
    """The ``custom_objects`` with which SB3's own ``load`` unpickles nothing, for an algorithm of another library.

    :param given: The settings that replace the saved ones, which are then not read.
    """
    with open_model(path, MAX_SIZE) as file:
        given = {name: value for name, value in (given or {}).items() if name in file.names()}
        data = file.attributes(False, given) | dict.fromkeys(file.names() & DERIVED, UnreadSchedule("learning_rate"))
        file.tensors()
        check_attributes(cls, file.names())
        return dict.fromkeys(file.names()) | data | given
