"""Check one config entry against an algorithm's constructor, and give each value its proper type."""

import contextlib
import inspect
import re
import typing
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any

import numpy as np
import rl_zoo3.utils
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_extra.common.checks import check_choice, check_int, nearest
from sb3_extra.nets.activations import get_activation
from sb3_extra.zoo.config.yaml_io import parse_yaml

# Their contents go to the user's own code, where text that looks like a number may be meant as text.
_USERS_OWN = ("env_wrapper", "vec_env_wrapper", "callback", "env_kwargs", "monitor_kwargs")
#: The keys that rl-zoo takes out before it calls the constructor, with their types.
ZOO_KEYS: dict[str, Any] = {
    "n_timesteps": int,
    "n_envs": int,
    "frame_stack": int | None,
    "noise_type": str | None,
    "noise_std": float,
    "normalize": bool | str | dict | None,
    **dict.fromkeys(_USERS_OWN, str | list | dict | None),
}
_FLAGS = {"env": "--env", "seed": "--seed", "device": "--device", "verbose": "--verbose", "tensorboard_log": "-tb"}
SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}
#: The keys whose text rl-zoo evaluates as Python.
EXPRESSIONS = ("policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "monitor_kwargs", "normalize")


def parameters(cls: type) -> dict[str, inspect.Parameter]:
    """A constructor's named parameters, with those that it hands on through ``**kwargs``."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        own = inspect.signature(base).parameters.values()
        found = {p.name: p for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | found
        if not any(p.kind == p.VAR_KEYWORD for p in own):
            break
    return found


def setting_types(cls: type) -> dict[str, Any]:
    """The annotation of each key that a config of this algorithm may have."""
    return {name: p.annotation for name, p in parameters(cls).items() if not name.startswith("_")} | ZOO_KEYS


def evaluate_text(key: str, text: str) -> Any:
    """A Python expression's value, with the names that rl-zoo has in scope."""
    from rl_zoo3 import exp_manager  # It imports Optuna and Matplotlib, which most runs don't need.

    try:
        return eval(text, vars(rl_zoo3.utils) | vars(exp_manager))
    except Exception as error:
        raise ValueError(f"`{key}` is evaluated as Python, and {text!r} fails: {type(error).__name__}: {error}") from None


def evaluate(key: str, value: Any) -> Any:
    """The value of a line of a config, whose text may be an expression."""
    return evaluate_text(key, value) if key in EXPRESSIONS and isinstance(value, str) else value


def clean_settings(cls: Any, entry: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of ``entry`` that rl-zoo can run, or an error that names the key and the fix. Expressions stay text."""
    types = setting_types(cls)
    settings = {}
    for key, value in entry.items():
        if key in _FLAGS:
            raise ValueError(f"`{key}` can't be set in a config. Pass {_FLAGS[key]} instead.")
        if key not in types:
            in_policy = key in ("activation_fn", "net_arch", "features_extractor_class", "optimizer_class")
            hint = " Put it under `policy_kwargs`." if in_policy else nearest(key, types)
            raise ValueError(f"{cls.__name__} has no setting `{key}`.{hint}")
        settings[key] = _coerce(key, value, types[key])
    for key in ("n_timesteps", "n_envs"):
        check_int(key, settings.get(key, 1), 1)
    if settings.get("noise_type") and "noise_std" not in settings:
        raise ValueError("`noise_type` needs a `noise_std`.")
    if "noise_std" in settings and not settings.get("noise_type"):
        raise ValueError("`noise_std` has no effect without a `noise_type`. Add that, or remove the line.")
    check_choice("noise_type", settings.get("noise_type"), (None, *NOISES))
    _check_nested(cls, settings)
    return settings


def schedule_ends(value: Any) -> list[float]:
    """``[0.1]`` for ``lin_0.1``, ``[0.1, 0.01]`` for ``lin_0.1_to_0.01``, and nothing for what is no schedule."""
    return [*map(float, value[4:].split("_to_"))] if isinstance(value, str) and value.startswith("lin_") else []


def wrappers_in(settings: Mapping[str, Any], key: str) -> list[tuple[Any, Any]]:
    """Each import path or class under ``env_wrapper``, ``vec_env_wrapper`` or ``callback``, with its arguments."""
    entries = settings.get(key) or []
    entries = entries if isinstance(entries, list) else [entries]
    return [pair for entry in entries for pair in (entry if isinstance(entry, dict) else {entry: None}).items()]


def without_unset(settings: Mapping[str, Any]) -> dict[str, Any]:
    """rl-zoo can't take None for its own keys, where it means the same as no line."""
    return {key: value for key, value in settings.items() if value is not None or key not in (*ZOO_KEYS, "policy")}


def _kinds(annotation: Any) -> set[Any]:
    if typing.get_origin(annotation) in (typing.Union, UnionType):
        return set().union(*map(_kinds, typing.get_args(annotation)))
    if typing.get_origin(annotation) is typing.Literal:
        return set(map(type, typing.get_args(annotation)))
    return {typing.get_origin(annotation) or annotation}


def _unquoted(key: str, value: Any) -> Any:
    """The inside of a list or a mapping, where a number or a flag may stand in quotes."""
    if key in (*_USERS_OWN, "features_extractor_kwargs"):
        return value
    if type(value) is dict:
        return {name: _unquoted(name, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_unquoted(key, item) for item in value)
    if isinstance(value, str) and re.fullmatch(r"[-+]?\.?\d[\d._]*(e[-+]?\d+)?|true|false", value.strip().lower()):
        return parse_yaml(value.strip().capitalize(), key)
    return value


def _coerce(key: str, value: Any, annotation: Any) -> Any:
    kinds = _kinds(annotation)
    numeric = bool(kinds & {int, float})
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, str):
        value = _unquoted(key, value)
    if isinstance(value, str):
        value = value.replace("\N{NO-BREAK SPACE}", " ") if key in EXPRESSIONS else value
        word = value.strip().lower()
        if word == "none" and NoneType in kinds:
            return None
        if word in ("true", "false") and bool in kinds:
            return word == "true"
        if key in SCHEDULES and (schedule := re.fullmatch(r"lin(?:ear)?_(.+?)(?:_to_(.+))?", word)):
            return "lin_" + "_to_".join(str(_coerce(key, end, float)) for end in schedule.groups() if end)
        if numeric:
            with contextlib.suppress(ValueError):
                value = float(word.replace("\N{MINUS SIGN}", "-"))
    if isinstance(value, str) and (key in SCHEDULES or (numeric and str not in kinds)):
        example = "0.001, 1e-3 or lin_0.001" if key in SCHEDULES else "0.5, 1e5 or 100_000"
        raise ValueError(f"`{key}` must be a number such as {example}, not {value!r}.")
    if kinds - {NoneType} == {bool} and type(value) not in kinds and value not in (0, 1):
        raise ValueError(f"`{key}` must be true or false, not {value!r}.")
    if value is None and numeric and NoneType not in kinds:
        raise ValueError(f"`{key}` has no value. Give it a number, or remove it.")
    if isinstance(value, float) and int in kinds and float not in kinds:
        if not value.is_integer():
            raise ValueError(f"`{key}` must be a whole number, not {value!r}.")
        return int(value)
    if type(value) is int and float in kinds and int not in kinds:
        return float(value)
    return tuple(value) if isinstance(value, list) and tuple in kinds and list not in kinds else value


def _check_nested(cls: Any, settings: dict[str, Any]) -> None:
    policies = cls.policy_aliases
    policy = settings.get("policy") or next(iter(policies))
    if isinstance(policy, str) and not re.fullmatch(r"\w+(\.\w+)+", policy) and policy not in policies:
        choices = ", ".join(policies)
        raise ValueError(f"`policy` must be one of {choices} or an import path, not {policy!r}.{nearest(policy, policies)}")
    takers = {"policy_kwargs": policies.get(policy) if isinstance(policy, str) else None, "normalize": VecNormalize}
    for key in ("policy_kwargs", "normalize", "replay_buffer_kwargs", "monitor_kwargs", "env_kwargs"):
        nested = evaluate(key, settings.get(key))
        if nested is None or (key == "normalize" and isinstance(nested, bool)):
            continue
        if not isinstance(nested, Mapping):
            raise ValueError(f"`{key}` must be a mapping of names to values, not {nested!r}.")
        if key == "policy_kwargs" and "activation_fn" in nested:
            get_activation(nested["activation_fn"] or "")
        if (taker := takers.get(key)) is not None:
            accepted = parameters(taker)
            for name in nested.keys() - accepted.keys():
                raise ValueError(f"`{key}` has no setting `{name}`.{nearest(name, accepted)}")
