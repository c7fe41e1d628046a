"""Build a model from its zip."""

import contextlib
import copy
import inspect
from typing import Any

import torch as th
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from sb3_extra.common.saving import limits, overrides
from sb3_extra.common.saving.files import Target
from sb3_extra.common.saving.known import algorithm_class, algorithm_name
from sb3_extra.common.saving.read import MAX_SIZE, ModelFile, open_model


def load(
    path: Target,
    env: GymEnv | str | None = None,
    device: th.device | str = "auto",
    custom_objects: dict[str, Any] | None = None,
    print_system_info: bool = False,
    force_reset: bool = True,
    *,
    allow_pickle: bool = True,
    max_size: float = MAX_SIZE,
    **kwargs: Any,
) -> Any:
    """Open the zip of any of this package's algorithms, or of SB3's DQN. The arguments are those of SB3's ``load``, and:

    :param allow_pickle: With False, nothing in the file is run or imported, so it need not be trusted. A model with a
        custom part is then refused, unless ``custom_objects`` supplies that part.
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


def _check_names(cls: Any, data: dict[str, Any]) -> None:
    for name in data:
        if name in ("policy", "device") or inspect.isroutine(getattr(cls, name, None)) or name.startswith("__"):
            raise ValueError(f"The zip tries to replace `{name}`, which needs trust.")


def _upgrade_sb3_dqn(data: dict[str, Any], tensors: dict[str, Any]) -> None:
    if data.get("replay_buffer_class") is NStepReplayBuffer:
        data["replay_buffer_class"] = None
        if data["replay_buffer_kwargs"].get("gamma") == data["gamma"]:
            del data["replay_buffer_kwargs"]["gamma"]
    data["_annealing_remaining"] = max(data["_current_progress_remaining"], 0.0)
    # Before SB3 2.4, the optimizer listed the target network's parameters too.
    listed = tensors["policy.optimizer"]["param_groups"][0]["params"]
    if data.get("n_steps") is None and len(listed) > sum(name.startswith("q_net.") for name in tensors["policy"]):
        del listed[len(listed) // 2 :]


def _upgrade(cls: Any, file: ModelFile, data: dict[str, Any], tensors: dict[str, Any]) -> None:
    """Bring what an earlier release or SB3 wrote up to today's format."""
    if (file.manifest["format_version"] if file.manifest else data.get("_format_version", 1)) >= 2:
        return
    data.setdefault("policy_kwargs", {}).pop("device", None)
    if file.manifest is None:
        data |= {name: _convert_space(data[name]) for name in ("observation_space", "action_space")}
        if "tensors" in tensors:
            tensors["pytorch_variables"] = tensors.pop("tensors")
        if algorithm_name(cls) and file.algorithm == "DQN" and "double_q" not in data:
            _upgrade_sb3_dqn(data, tensors)
    if run_id := data.pop("_run_id", None):
        data["_checkpoint_ids"] = (run_id,)
    cls._upgrade(data, tensors)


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
        data, tensors = file.attributes(allow_pickle, custom_objects or {}), file.tensors()
        _upgrade(cls, file, data, tensors)
        if not allow_pickle:
            _check_names(cls, data)
    data.pop("device", None)
    saved_env = data.pop("env", None)
    changes = overrides.collect(cls, data, kwargs, custom_objects or {})

    is_wary = not allow_pickle or max_size < MAX_SIZE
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
    model._on_load(changes)
    return model
