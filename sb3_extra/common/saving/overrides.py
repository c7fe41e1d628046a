"""Make each setting that ``load`` is given take effect, or say that it doesn't."""

import contextlib
import inspect
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_extra.common.checks import nearest
from sb3_extra.common.saving.known import setting_names
from sb3_extra.common.saving.read import DERIVED

# rl-zoo passes these for every algorithm.
_FROM_RL_ZOO = {"lr_schedule", "clip_range"}


def collect(cls: Any, data: dict[str, Any], kwargs: dict[str, Any], custom_objects: dict[str, Any]) -> dict[str, Any]:
    """The changes to the saved attributes, by the settings' names."""
    settings = {*data, *setting_names(cls)} - {"policy", "_init_setup_model"}
    for name in kwargs.keys() - settings:
        options = [*settings, *inspect.signature(cls.load).parameters]
        raise TypeError(f"{cls.__name__} has no setting `{name}` for `load` to change.{nearest(name, options)}")
    for name in custom_objects.keys() - settings - _FROM_RL_ZOO - DERIVED:
        warnings.warn(f"`custom_objects` has `{name}`, which the zip doesn't.{nearest(name, settings)}", stacklevel=2)
    if "policy_kwargs" in data and kwargs.get("policy_kwargs", data["policy_kwargs"]) != data["policy_kwargs"]:
        raise ValueError(f"`policy_kwargs` must match the saved weights, which were made with {data['policy_kwargs']}.")
    for name in kwargs.keys() & DERIVED:
        warnings.warn(f"`{name}` has no effect, since it is made from the other settings.", stacklevel=2)
    return {name: value for name, value in custom_objects.items() if name in settings - data.keys()} | kwargs


def apply(model: Any, changes: dict[str, Any]) -> None:
    """Before the model is set up."""
    for name, value in changes.items():
        stored = next((stored for stored in (name, f"_{name}") if stored in vars(model)), None)
        if stored is None:
            warnings.warn(f"`{name}` may have no effect, since the model keeps no attribute of that name.", stacklevel=2)
        vars(model)[stored or name] = value
    if "stats_window_size" in changes and model.ep_info_buffer is not None:
        for name in ("ep_info_buffer", "ep_success_buffer"):
            setattr(model, name, deque(getattr(model, name), changes["stats_window_size"]))


def warn_of_overruled(model: Any, changes: dict[str, Any]) -> None:
    """After the model is set up."""
    for name, value in changes.items():
        now = vars(model).get(name, value)
        if type(now) is type(value) and isinstance(value, int | float | str) and now != value:
            warnings.warn(
                f"`{name}` is {now!r}, not {value!r}, since the environment or another setting decides it.", stacklevel=2
            )


def _is_same(first: Any, second: Any) -> bool:
    return th.equal(first, second) if isinstance(first, th.Tensor) and isinstance(second, th.Tensor) else first == second


def keep_in_tensors(tensors: dict[str, Any], changes: dict[str, Any], build: Callable[[dict[str, Any]], Any]) -> None:
    """Some settings live on in a ``state_dict``, where the saved value would overrule them.

    They are found by building the model with and without the changes. An optimizer's options, and tensors that training
    has left alone, then get the new values.
    """
    built = []
    # Where a build fails, the real one will say why.
    with contextlib.suppress(Exception), warnings.catch_warnings(), th.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        for each in ({}, changes):
            th.default_generator.manual_seed(0)
            built.append(build(each | {"seed": None}).get_parameters())
    if len(built) < 2:
        return
    moved = []
    for name in built[0].keys() & built[1].keys() & tensors.keys():
        sides = [side[name].get("param_groups", [side[name]]) for side in (*built, tensors)]
        for old, new, saved in zip(*sides, strict=False):
            if "param_groups" in tensors[name] and old.keys() != new.keys():  # Another kind of optimizer, which starts anew.
                tensors[name] = built[1][name]
            for key in (old.keys() & new.keys() & saved.keys()) - {"params"}:
                if not _is_same(old[key], new[key]) and np.shape(new[key]) == np.shape(saved[key]):
                    moved.append((key, old[key], new[key], saved))
    trained = [key for key, old, _, saved in moved if isinstance(old, th.Tensor) and not _is_same(saved[key], old)]
    for key, old, new, saved in moved:
        if not (trained and isinstance(old, th.Tensor)):
            saved[key] = new
    if trained:
        names = " or ".join(f"`{name}`" for name in changes)
        warnings.warn(
            f"{names} sets where `{min(trained)}` starts, which keeps the value that training gave it.", stacklevel=2
        )
