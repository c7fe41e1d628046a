"""Turn logged values into arrays, or say at which episode and step one is wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_extra.common.envs.translation import Path, describe, leaves, pick

#: From a position among the values, to the episode and the step.
Locate = Callable[[int], tuple[int, int]]
# A bound that was logged in another precision is still inside.
_ROUNDING = 1e-6


def fault(place: tuple[int, int], what: str) -> ValueError:
    return ValueError(f"In episode {place[0]}, step {place[1]} (counting from 0), {what}. Nothing was added.")


def _first(is_wrong: np.ndarray) -> int | None:
    return next(iter(np.flatnonzero(is_wrong.reshape(len(is_wrong), -1).any(1)).tolist()), None)


def check_finite(name: str, values: np.ndarray, locate: Locate) -> None:
    if values.dtype.kind == "f" and (index := _first(~np.isfinite(values))) is not None:
        raise fault(locate(index), f"`{name}` has a NaN or an infinity: {values[index]}")


def check_inside(name: str, values: np.ndarray, space: Any, locate: Locate) -> None:
    """:param values: A batch."""
    low: Any
    high: Any
    if isinstance(space, spaces.Box):
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    else:
        low = getattr(space, "start", 0)
        high = 1 if isinstance(space, spaces.MultiBinary) else low + getattr(space, "nvec", getattr(space, "n", 0)) - 1
    values = values.reshape(len(values), *space.shape)
    slack = _ROUNDING * np.maximum(np.abs(low), np.abs(high)) if space.dtype.kind == "f" else 0
    is_wrong = (values < low - slack) | (values > high + slack)
    if space.dtype.kind != "f" and values.dtype.kind == "f":
        is_wrong |= values != np.rint(values)
    if (index := _first(is_wrong)) is not None:
        raise fault(locate(index), f"`{name}` is {values[index]}, which is outside {space}")


def _array(name: str, item: Any, path: Path, shape: tuple[int, ...], place: tuple[int, int]) -> np.ndarray:
    try:
        array = np.asarray(pick(item, path))
    except (LookupError, TypeError, ValueError):
        raise fault(place, f"`{name}` is missing or ragged: {item!r}") from None
    if array.dtype.kind not in "biuf":
        raise fault(place, f"`{name}` isn't made of numbers: {array}")
    # One number may come with or without brackets.
    if array.shape != shape and not (array.size == np.prod(shape) == 1 and array.ndim <= 1):
        raise fault(place, f"`{name}` has shape {array.shape}, where the model takes {shape}")
    return array.reshape(shape)


def stacked(root: str, items: Sequence[Any], space: spaces.Space, locate: Locate) -> dict[Path, np.ndarray]:
    """A checked batch for each part of the space. A float observation may leave its bounds, as those of real plants do."""
    parts = {}
    for path, part in leaves(space):
        name = describe(root, path)
        values = np.stack([_array(name, item, path, part.shape, locate(index)) for index, item in enumerate(items)])
        check_finite(name, values, locate)
        if root == "action" or part.dtype.kind != "f":
            check_inside(name, values, part, locate)
        with np.errstate(over="ignore"):
            parts[path] = values.astype(part.dtype)
        check_finite(name, parts[path], locate)
    return parts
