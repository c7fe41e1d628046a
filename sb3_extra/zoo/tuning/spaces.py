"""Search spaces: how a user writes one, and how a point in it becomes a config."""

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import optuna
from gymnasium import spaces
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from rl_zoo3.utils import ALGOS
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_extra.common.checks import check_choice, check_flag, check_number
from sb3_extra.nets.activations import ACTIVATIONS
from sb3_extra.saving.migrations.zoo import upgrade_config
from sb3_extra.saving.secrets import find_secrets
from sb3_extra.zoo.config.settings import clean_settings, evaluate, parameters, schedule_ends
from sb3_extra.zoo.tuning.default_spaces import default_space


@dataclass
class Dimension:
    """One setting of a space.

    :param options: The value behind each label of a choice, since Optuna stores only numbers and text.
    :param default: The model's own choice. If that is a falling rate, the rate of every trial falls likewise.
    """

    distribution: BaseDistribution
    options: dict[Any, Any] = field(default_factory=dict)
    default: Any = None

    @classmethod
    def stored(cls, distribution: BaseDistribution) -> "Dimension":
        """As a study has it, which today's space may not."""
        return cls(distribution, {label: _read_label(label) for label in getattr(distribution, "choices", ())})

    def suggest(self, trial: optuna.Trial, name: str) -> Any:
        d = self.distribution
        if isinstance(d, IntDistribution):
            return trial.suggest_int(name, d.low, d.high, step=d.step, log=d.log)
        if isinstance(d, FloatDistribution):
            return trial.suggest_float(name, d.low, d.high, step=d.step, log=d.log)
        return trial.suggest_categorical(name, list(self.options))

    def holds(self, value: Any) -> bool:
        d = self.distribution
        if not isinstance(d, IntDistribution | FloatDistribution):
            return _label(value) in self.options
        is_in_range = isinstance(value, int | float) and d.low <= value <= d.high
        return is_in_range and (d.step is None or (value - d.low) % d.step == 0)

    def samples(self) -> list[Any]:
        """Every choice, or both ends of the range."""
        d = self.distribution
        return [d.low, d.high] if isinstance(d, IntDistribution | FloatDistribution) else list(self.options)


Space = dict[str, Dimension]


def _label(value: Any) -> Any:
    return value if isinstance(value, int | float | str | None) else repr(list(value) if isinstance(value, tuple) else value)


def _read_label(label: Any) -> Any:
    return ast.literal_eval(label) if str(label)[:1] in ("[", "{") else label


def _dimension(name: str, spec: Any, whole: bool) -> Dimension:
    """From a list of choices, a mapping with ``low`` and ``high``, one of Optuna's distributions or a fixed value."""
    if isinstance(spec, IntDistribution | FloatDistribution):
        return Dimension(spec)
    if isinstance(spec, tuple):
        raise ValueError(f"The space of `{name}` is a tuple. Write a list for choices, or dict(low=, high=) for a range.")
    if isinstance(spec, CategoricalDistribution):
        spec = list(spec.choices)
    if not isinstance(spec, Mapping):
        choices = spec if isinstance(spec, list) else [spec]
        if not choices:
            raise ValueError(f"The space of `{name}` has no choices.")
        options = {_label(choice): choice for choice in choices}
        return Dimension(CategoricalDistribution(list(options)), options)
    for key in spec:
        check_choice(f"a key in the range of {name}", key, ("low", "high", "log", "step"))
    check_flag(f"{name}.log", spec.get("log", False))
    check_number(f"{name}.low", spec.get("low"), 0 if spec.get("log") else -math.inf, above=True)
    check_number(f"{name}.high", spec.get("high"), spec["low"])
    try:
        return Dimension(IntDistribution(**spec) if whole else FloatDistribution(**spec))
    except ValueError as error:
        raise ValueError(f"The range of `{name}` can't be used: {error}") from None


def _falling(start: float, end: float) -> str:
    return f"lin_{start}_to_{end:g}" if end > 0 else f"lin_{start}"


def model_choices(model: BaseAlgorithm) -> dict[str, Any]:
    """What a model has chosen where its config may be silent, by the names that those settings have in a space."""
    arch = getattr(model.policy, "net_arch", None)
    if isinstance(arch, Mapping) and len(set(map(repr, arch.values()))) == 1:
        arch = next(iter(arch.values()))
    activation = next((name for name, cls in ACTIVATIONS.items() if cls is getattr(model.policy, "activation_fn", None)), None)
    choices = {name: getattr(model, name, None) for name in parameters(type(model))}
    choices |= {"policy_kwargs.net_arch": arch or None, "policy_kwargs.activation_fn": activation}
    if callable(rate := model.learning_rate):
        choices["learning_rate"] = _falling(rate(1.0), rate(0.0)) if rate(0.0) < rate(1.0) else rate(1.0)
    return {name: value for name, value in choices.items() if type(value) in (bool, int, float, str, list, tuple, dict)}


def current_values(algo: str, settings: Mapping[str, Any], chosen: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What each setting is in this config, by the name that it would have in a space.

    :param chosen: From ``model_choices``.
    """
    values = {name: p.default for name, p in parameters(ALGOS[algo]).items() if p.default not in (p.empty, None)}
    for key, text in [*(chosen or {}).items(), *(pair for pair in settings.items() if pair[1] is not None)]:
        values[key] = value = evaluate(key, text)
        if isinstance(value, Mapping):
            values |= {f"{key}.{inner}": item for inner, item in value.items()}
        elif ends := schedule_ends(value):
            values[key] = ends[0]
    return values


def _stretched(spec: Any, value: Any) -> Any:
    """A built-in dimension, widened to hold the starting value."""
    if isinstance(spec, list):
        return spec if _label(value) in map(_label, spec) else [*spec, value]
    if type(value) not in (int, float) or (spec.get("log") and value <= 0):
        return spec
    return spec | {"low": min(spec["low"], value), "high": max(spec["high"], value)}


def build_space(
    algo: str,
    settings: Mapping[str, Any],
    action_space: spaces.Space | None = None,
    replace: Mapping[str, Any] | None = None,
    narrow: Mapping[str, Any] | None = None,
    chosen: Mapping[str, Any] | None = None,
) -> Space:
    """The algorithm's own space or ``replace``, changed by ``narrow``, in which None takes a setting out."""
    for given in (replace, narrow):
        if not isinstance(given, Mapping | None):
            raise ValueError(f"A search space maps each setting's name to its choices or range, not {given!r}.")
    values, chosen, built_in = current_values(algo, settings, chosen), chosen or {}, {}
    if replace is None:
        built_in = default_space(algo, values, action_space)
        replace = {name: _stretched(spec, values[name]) if name in values else spec for name, spec in built_in.items()}
    space = {}
    for name, spec in {**replace, **(narrow or {})}.items():
        if spec is None:
            if name not in replace:
                check_choice("a setting to take out of the space", name, replace)
            continue
        if name == "n_timesteps":
            raise ValueError("`n_timesteps` can't be searched, because trials are compared on one budget.")
        space[name] = _dimension(name, spec, isinstance(spec, Mapping) and _is_whole(algo, name, spec))
        if find_secrets({name.rpartition(".")[2]: list(space[name].options.values())}):
            raise ValueError(f"`{name}` holds a secret, which a study would store if it was searched. Put it in the config.")
        if name in built_in.keys() - (narrow or {}).keys():  # The user's own numbers mean what they say.
            space[name].default = chosen.get(name)
        for sample in space[name].samples():
            apply_point(algo, settings, space, {name: sample})
    if not space:
        raise ValueError(f"There is nothing to search for {algo}. Give a `space` with at least one setting.")
    return space


def _is_whole(algo: str, name: str, spec: Mapping[str, Any]) -> bool:
    """Whether a range is one of integers: its ends are, and the setting isn't known to be a float."""
    ends_are_whole = all(type(spec.get(end)) is int for end in ("low", "high"))
    if "." in name or not ends_are_whole:
        return ends_are_whole
    return type(clean_settings(ALGOS[algo], {name: spec["high"]})[name]) is int


def point_of(algo: str, settings: Mapping[str, Any], space: Space, chosen: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A config as Optuna's parameters, without those that lie outside the space."""
    values = current_values(algo, settings, chosen)
    return {name: _label(value) for name, value in values.items() if name in space and space[name].holds(value)}


def apply_point(algo: str, settings: Mapping[str, Any], space: Space, point: Mapping[str, Any]) -> dict[str, Any]:
    """``settings`` with the values of Optuna's parameters, still in rl-zoo's format."""
    changed = dict(settings)
    for name, label in point.items():
        value = space[name].options.get(label, label) if name in space else _read_label(label)
        key, _, inner = name.partition(".")
        old = changed.get(key)
        if inner and isinstance(old, str):
            value = f"dict({old.strip()}, {inner}={value!r})"
        elif inner:
            value = {**(old if isinstance(old, Mapping) else {}), inner: value}
        elif (ends := schedule_ends(old or (name in space and space[name].default))) and not isinstance(value, str):
            value = _falling(value, value * sum(ends[1:]) / ends[0])
        changed[key] = value
    return clean_settings(ALGOS[algo], upgrade_config(algo, changed))


def sample_for_zoo(algo: str, trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict) -> dict[str, Any]:
    """An entry of rl-zoo's ``HYPERPARAMS_SAMPLER``. A study keeps the space that it began with, as Optuna demands."""
    settings = {"replay_buffer_class": HerReplayBuffer} if additional_args["using_her_replay_buffer"] else {}
    if earlier := trial.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED]):
        space = {name: Dimension.stored(distribution) for name, distribution in earlier[0].distributions.items()}
    else:
        space = build_space(algo, settings, spaces.Box(-1, 1, (n_actions,)) if n_actions else spaces.Discrete(2))
        # rl-zoo would replace a config's policy_kwargs whole, and lose its feature extractor.
        space = {name: dimension for name, dimension in space.items() if "." not in name}
    return apply_point(algo, {}, space, {name: dimension.suggest(trial, name) for name, dimension in space.items()})


def convert_for_zoo(algo: str, params: dict[str, Any]) -> dict[str, Any]:
    """An entry of rl-zoo's ``HYPERPARAMS_CONVERTER``."""
    return apply_point(algo, {}, {}, params)
