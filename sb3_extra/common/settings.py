"""One typed, frozen set of settings for each algorithm, and the model's attributes that read and write it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin, get_type_hints

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import Schedule

from sb3_extra.common.checks import check_choice, check_flag, check_int, check_number, check_schedule, nearest

#: Takes a setting's name and value. It raises a ``ValueError``, or returns the value in the form that is kept.
Rule = Callable[[str, Any], Any]
#: Marks a setting that shapes the networks or the buffer, and so can't change on a model that is built.
FIXED = "fixed"


def rule(check: Callable[..., None], *limits: Any, **options: Any) -> Rule:
    """The rule that keeps each value that passes ``check(name, value, *limits, **options)``."""

    def apply(name: str, value: Any) -> Any:
        check(name, value, *limits, **options)
        return value

    return apply


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Rule:
    return rule(check_number, low, high, above=above)


def integer(low: int) -> Rule:
    return rule(check_int, low)


def copy_nested(arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """Copy nested keyword arguments, which SB3's constructors would change in place."""
    return {key: copy_nested(value) if type(value) is dict else value for key, value in (arguments or {}).items()}


SCHEDULE = rule(check_schedule)
Share = Annotated[float, number(0, 1)]
Keywords = Annotated[dict[str, Any], lambda _, value: copy_nested(value), FIXED]


def _choices(hint: Any) -> tuple[Any, ...] | None:
    """Every value of a type that is made of ``bool``, ``Literal`` and None. Any other type gives None."""
    if get_origin(hint) in (Union, UnionType):
        parts = [_choices(part) for part in get_args(hint)]
        return None if None in parts else tuple(value for part in parts for value in part or ())
    return get_args(hint) if get_origin(hint) is Literal else {bool: (False, True), NoneType: (None,)}.get(hint)


@dataclass(frozen=True)
class _Field:
    rules: list[Rule]
    takes_none: bool
    is_fixed: bool


def _read_fields(cls: type) -> dict[str, _Field]:
    fields, hints = {}, get_type_hints(cls, include_extras=True)
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        hint, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        rules = [mark for mark in marks if callable(mark)]
        if choices := _choices(hint):
            rules.insert(0, rule(check_flag) if hint is bool else rule(check_choice, choices))
        fields[field.name] = _Field(rules, NoneType in get_args(hint), FIXED in marks)
    return fields


_fields: Callable[[type], dict[str, _Field]] = functools.cache(_read_fields)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What every algorithm has. A subclass adds a field for each further argument that bears on learning.

    A field's type checks it if it is made of ``bool``, ``Literal`` and None. Any other has its rules in ``Annotated``, and
    None passes them where the type allows it. Checks that span several fields go in ``__post_init__``.
    """

    learning_rate: Annotated[float | Schedule, SCHEDULE]
    gamma: Share
    policy_kwargs: Keywords
    shortcuts: bool

    def __post_init__(self) -> None:
        for name, field in _fields(type(self)).items():
            value = vars(self)[name]
            for check in () if value is None and field.takes_none else field.rules:
                value = check(name, value)
            object.__setattr__(self, name, value)

    def refuse_unused(self, is_on: bool, switch: str, *names: str) -> None:
        """Raise if any of the named settings has a value although the switch that it needs is off."""
        for name in names:
            if not is_on and vars(self)[name] is not None:
                raise ValueError(f"`{name}` has no effect without {switch}. Set that too, or pass `{name}=None`.")


def own_arguments(constructor_locals: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments by name, from the ``locals()`` of its first line."""
    return {name: value for name, value in constructor_locals.items() if name not in ("self", "__class__")}


class _Attribute:
    """Sends a write through ``change_settings``. It has no ``__get__``, so a read finds the value as in any attribute."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, model: "Configurable", value: Any) -> None:
        if "settings" not in vars(model):
            vars(model)[self.name] = value
        else:
            model.change_settings(**vars(value) if self.name == "settings" else {self.name: value})


class Configurable(BaseAlgorithm):
    """The part of every algorithm that holds its settings.

    The constructor hands its arguments to ``_give``, or ``load`` fills them in from a zip. ``_setup_model`` then begins with
    ``_resolve_settings``. Each setting is also an attribute of its own name, which is where SB3 reads it and a zip stores it.
    """

    settings_class: ClassVar[type[Settings]] = Settings
    settings: Settings

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("settings", *_fields(cls.settings_class)):
            setattr(cls, name, _Attribute(name))

    def _give(self, arguments: Mapping[str, Any]) -> None:
        """Keep those of the constructor's arguments that are settings."""
        vars(self).update({name: arguments[name] for name in _fields(self.settings_class) if name in arguments})

    def _defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The values, for this task, of the settings that are left at None. One whose None means "off" has no entry.

        A default may follow the value that another setting ends up with, and never whether that one was given.

        :param given: The settings that are not None.
        """
        return {}

    def _check_settings(self) -> None:
        """Raise an error that names the argument and the fix for a setting that doesn't fit the spaces or the policy."""

    def _on_settings_changed(self, names: set[str]) -> None:
        """Hand the new values to each part that keeps one of them."""
        if "learning_rate" in names:
            self._setup_lr_schedule()

    def _resolved(self, values: Mapping[str, Any]) -> Settings:
        names = _fields(self.settings_class)
        given = {name: values[name] for name in names if values.get(name) is not None}
        resolved: dict[str, Any] = dict.fromkeys(names) | self._defaults(given) | given
        return self.settings_class(**resolved)

    def _adopt(self, settings: Settings) -> None:
        vars(self).update(vars(settings), settings=settings)

    def _resolve_settings(self) -> None:
        """Overlay the task's defaults with what was given, and check the result."""
        self._adopt(self._resolved(vars(self)))
        self._check_settings()

    def change_settings(self, **changes: Any) -> None:
        """Change settings that only make sense together, as ``model.gamma = 0.9`` changes one. An error changes nothing."""
        old, fields = self.settings, _fields(self.settings_class)
        for name in changes.keys() - fields.keys():
            raise TypeError(f"{type(self).__name__} has no setting `{name}`.{nearest(name, fields)}")
        if not (changes := {name: value for name, value in changes.items() if value is not vars(old)[name]}):
            return
        for name in changes:
            if fields[name].is_fixed and changes[name] != vars(old)[name]:
                raise ValueError(
                    f"`{name}` shapes the networks, their optimizer or the buffer, so it can't change on a model that is "
                    "built. Pass it to the constructor of a new one."
                )
        new = self._resolved(vars(old) | changes)
        self._adopt(new)
        try:
            self._check_settings()
        except BaseException:
            self._adopt(old)
            raise
        self._on_settings_changed({name for name in fields if vars(new)[name] != vars(old)[name]})

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "settings"]
