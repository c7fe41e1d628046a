"""Build a model from its zip."""

import inspect
from typing import Any

import torch as th
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info

from sb3_extra.common.checks import nearest
from sb3_extra.common.saving.files import Target
from sb3_extra.common.saving.known import algorithm_class, algorithm_name, setting_names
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
    :param max_size: The most bytes to which the zip may unpack.
    :param kwargs: Settings to change, by their names in the constructor.
    """
    return load_as(None, path, env, device, custom_objects, print_system_info, force_reset, allow_pickle, max_size, kwargs)


def _class_for(cls: Any, file: ModelFile) -> Any:
    subclass = file.manifest["subclass"] if file.manifest else None
    if cls is None:
        if subclass or file.algorithm is None:
            raise ValueError(
                f"{file.name} was saved by {subclass}, a custom subclass, which is never imported on a file's word. Call "
                f"that class's `load`{f', or `{file.algorithm}.load` to do without it' if file.algorithm else ''}."
            )
        return algorithm_class(file.algorithm)
    saved, asked = file.algorithm, algorithm_name(cls)
    if not (issubclass(algorithm_class(saved), algorithm_class(asked)) if saved and asked else saved == asked):
        fix = "Call that class's `load`" if subclass else "Use `sb3_extra.load`, which finds the class"
        raise ValueError(f"{file.name} holds a {subclass or saved}, not a {cls.__name__}. {fix}.")
    return cls


def _check_names(cls: Any, data: dict[str, Any], kwargs: dict[str, Any]) -> None:
    for name in data:
        if name in ("policy", "device") or inspect.isroutine(getattr(cls, name, None)) or name.startswith("__"):
            raise ValueError(f"The zip tries to replace `{name}`, which no saved model does.")
    settings = {*data, *setting_names(cls)} - {"policy", "_init_setup_model"}
    for name in kwargs.keys() - settings:
        options = [*settings, *inspect.signature(load).parameters]
        raise TypeError(f"{cls.__name__} has no setting `{name}` for `load` to change.{nearest(name, options)}")
    if kwargs.get("policy_kwargs", data["policy_kwargs"]) != data["policy_kwargs"]:
        raise ValueError(f"`policy_kwargs` must match the saved weights, which were made with {data['policy_kwargs']}.")


def _upgrade_sb3_dqn(data: dict[str, Any], tensors: dict[str, Any]) -> None:
    data["policy_kwargs"].pop("device", None)
    if data.get("replay_buffer_class") is NStepReplayBuffer:
        data["replay_buffer_class"] = None
        if data["replay_buffer_kwargs"].get("gamma") == data["gamma"]:
            del data["replay_buffer_kwargs"]["gamma"]
    data["_annealing_remaining"] = max(data["_current_progress_remaining"], 0.0)
    # Before SB3 2.4, the optimizer listed the target network's parameters too.
    optimizer = tensors["policy.optimizer"]
    listed = optimizer["param_groups"][0]["params"]
    if data.get("n_steps") is None and 2 * len(optimizer["state"]) == len(listed):
        del listed[len(listed) // 2 :]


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
            print("== SAVED MODEL SYSTEM INFO ==", file.archive.read("system_info.txt").decode(), sep="\n")
        data = file.attributes(allow_pickle, custom_objects or {})
        tensors = file.tensors()
        if file.manifest is None:
            _upgrade_sb3_dqn(data, tensors)
        if file.manifest is None or file.manifest["format_version"] < 2:
            cls._upgrade(data, tensors)
        _check_names(cls, data, kwargs)

    saved_env = data.pop("env", None)
    model = cls(policy=data["policy_class"], env=None, device=device, _init_setup_model=False)
    vars(model).update(data | kwargs)
    if env is not None:
        try:
            model._take_env(env, force_reset)
        except ValueError as error:
            raise ValueError(f"`env` doesn't fit the model in {file.name}. {error}. Wrap it as it was in training.") from None
    elif saved_env is not None and allow_pickle:
        model._take_env(saved_env, False)
    model._setup_model()
    variables = tensors.pop("pytorch_variables", None) or {}
    state_names, variable_names = model._get_torch_save_params()
    if tensors.keys() != set(state_names) or variables.keys() - set(variable_names):
        raise ValueError(f"{file.name} holds {sorted([*tensors, *variables])}, but a {cls.__name__} saves {state_names}.")
    try:
        model.set_parameters(tensors, exact_match=True)
    except RuntimeError as error:
        raise ValueError(
            f"The weights in {file.name} don't fit. A setting that shapes the network can't change. {error}"
        ) from error
    for name, variable in variables.items():
        if variable is not None:
            own = recursive_getattr(model, name)
            own.data = variable.data.to(own.device)
    if model.use_sde:
        model.policy.reset_noise()
    return model
