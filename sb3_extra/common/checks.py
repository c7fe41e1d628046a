"""Argument checks whose errors name the argument and the fix."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any


def nearest(word: object, options: Iterable[object]) -> str:
    """`` Did you mean 'x'?`` for the option closest to a misspelt word, or nothing."""
    by_lower = {str(option).lower(): option for option in options}
    matches = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    return f" Did you mean {by_lower[matches[0]]!r}?" if matches else ""


def check_choice(name: str, value: Any, options: Collection[Any]) -> None:
    if value not in tuple(options):
        listed = ", ".join(map(repr, options))
        raise ValueError(f"`{name}` must be one of {listed}, not {value!r}.{nearest(value, options)}")


def check_flag(name: str, value: Any) -> None:
    if value not in (True, False):
        raise ValueError(f"`{name}` must be True or False, not {value!r}.")


def check_int(name: str, value: Any, low: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < low:
        raise ValueError(f"`{name}` must be an integer of at least {low}, not {value!r}.")


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> None:
    """Check that ``value`` is finite and in [low, high], or in (low, high] with ``above``."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not low <= value <= high or (above and value == low):
        limits = [f"{'above' if above else 'at least'} {low:g}"] if low > -math.inf else []
        limits += [f"at most {high:g}"] if high < math.inf else []
        wanted = f"a finite number that is {' and '.join(limits)}" if limits else "a finite number"
        raise ValueError(f"`{name}` must be {wanted}, not {value!r}.")


def check_schedule(name: str, value: Any) -> None:
    """Check a learning rate. Zero passes, because rl-zoo loads models with it."""
    if not callable(value):
        check_number(name, value, 0)
