"""Make each setting that ``load`` is given take effect, or refuse it."""

from difflib import get_close_matches
from typing import Any

from sb3_extra.common.checks import nearest
from sb3_extra.saving.known import setting_names

_OPTIONS_OF_LOAD = ("custom_objects", "print_system_info", "force_reset", "allow_pickle", "max_size")


def collect(cls: type, data: dict[str, Any], kwargs: dict[str, Any], custom_objects: dict[str, Any]) -> dict[str, Any]:
    """The changes to the saved attributes, by the names under which the model keeps them."""
    names = {*data, *setting_names(cls)} - {"policy", "env", "device", "_init_setup_model"}
    # As in SB3, one ``custom_objects`` may serve several algorithms, so only a name that looks misspelt is refused there.
    changes = {name: value for name, value in custom_objects.items() if get_close_matches(name, names, cutoff=0.9)} | kwargs
    for name in changes.keys() - names:
        raise TypeError(
            f"{cls.__name__} has no setting `{name}` for `load` to change.{nearest(name, [*names, *_OPTIONS_OF_LOAD])}"
        )
    if "policy_kwargs" in data and kwargs.get("policy_kwargs", data["policy_kwargs"]) != data["policy_kwargs"]:
        raise ValueError(f"`policy_kwargs` must match the saved weights, which were made with {data['policy_kwargs']}.")
    return {f"_{name}" if name not in data and f"_{name}" in data else name: value for name, value in changes.items()}


def check_kept(changes: dict[str, Any], attributes: dict[str, Any]) -> None:
    """Refuse a change that setting the model up has undone."""
    for name, value in changes.items():
        if type(now := attributes.get(name, value)) is type(value) and isinstance(value, int | float) and now != value:
            raise ValueError(f"`{name}` can't be {value!r}, since the environment or another setting makes it {now!r}.")


def with_new_options(saved: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
    """The saved ``state_dict``s, in which each optimizer has the options that the model has just been built with.

    An optimizer of another kind starts anew.
    """
    merged = dict(saved)
    for name in [name for name in built if "param_groups" in built[name] and name in saved]:
        pairs = list(zip(saved[name]["param_groups"], built[name]["param_groups"], strict=False))
        is_other = any(old.keys() - new.keys() and new.keys() - old.keys() for old, new in pairs)
        groups = [old | new | {"params": old["params"]} for old, new in pairs]
        merged[name] = built[name] if is_other else saved[name] | {"param_groups": groups}
    return merged
