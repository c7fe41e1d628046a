"""Turn logged values into arrays, or say at which step one is wrong."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

#: From a position among the values to the words that name it, such as "episode 3, step 5".
Locate = Callable[[int], str]
# Actions that typically lie this many widths outside their bounds are in other units, and were not merely clipped.
_WIDTHS_OUTSIDE = 3


class WrongStep(ValueError):
    """Its arguments are the step's position among the values, and what is wrong with it."""


@contextlib.contextmanager
def naming_steps(locate: Locate) -> Iterator[None]:
    """Turn a :class:`WrongStep` into an error that names the step as the user's log counts it."""
    try:
        yield
    except WrongStep as error:
        index, what = error.args
        raise ValueError(f"In {locate(index)} (counting from 0), {what}. Nothing was added.") from None


def first(is_wrong: np.ndarray) -> int | None:
    """The first row that has a True."""
    rows = np.flatnonzero(is_wrong.any(tuple(range(1, is_wrong.ndim))))
    return int(rows[0]) if len(rows) else None


def check_finite(name: str, values: np.ndarray) -> None:
    if values.dtype.kind == "f" and (index := first(~np.isfinite(values))) is not None:
        raise WrongStep(index, f"`{name}` is empty, or has a NaN or an infinity: {values[index]}")


def check_inside(name: str, values: np.ndarray, space: Any) -> None:
    """Check a batch from a space of whole numbers."""
    low: Any
    high: Any
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        low, high = 0, 1
    else:
        low = np.asarray(space.start, np.int64)
        high = low + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    values = values.reshape(len(values), *space.shape)
    is_wrong = (values < low) | (values > high)
    if values.dtype.kind == "f":
        is_wrong |= values != np.rint(values)
    if (index := first(is_wrong)) is not None:
        raise WrongStep(index, f"`{name}` is {values[index]}, which is outside {space}")


def clipped(name: str, actions: np.ndarray, space: spaces.Box) -> np.ndarray:
    """A batch of actions as an environment takes them, which is within its bounds."""
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    inside = actions.clip(low, high)
    if np.any((np.median(np.abs(actions - inside), axis=0) > _WIDTHS_OUTSIDE * (high - low)) & (high > low)):
        raise ValueError(
            f"Most values of `{name}` lie far outside {space}: they go from {actions.min():g} to {actions.max():g}. Convert "
            "them to the environment's units. Nothing was added."
        )
    return inside


def _from_text(item: Any) -> Any:
    """Read a cell that holds a number, or a list, a tuple or an array as pandas writes one. "(1.5)" is none of these."""
    if isinstance(item, list):
        return list(map(_from_text, item))
    if not isinstance(item, str):
        return item
    if re.match(r"\s*(\[|\(.*,[ )])", item):
        return _from_text(re.sub(r"np\.\w+|[][(),]", " ", item).split())
    return float({"true": "1", "false": "0"}.get(item.strip().lower(), item))


def _number_array(name: str, item: Any, shape: tuple[int, ...] | None, index: int) -> np.ndarray:
    try:
        array = np.asarray(_from_text(item))
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        advice = "" if item is None else ". Mend it, or pass what pandas.read_csv reads with options such as decimal=','"
        raise WrongStep(index, f"`{name}` is missing or isn't made of numbers: {item!r}{advice}")
    if shape is not None and not _fits(array.shape, shape):
        raise WrongStep(index, f"`{name}` has shape {array.shape}, where the model takes {shape}")
    return array.reshape(-1 if shape is None else shape)


def _fits(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """A value may be laid out flat, and a lone number may come with or without brackets."""
    return given == shape or (len(given) <= 1 and np.prod(given) == np.prod(shape))


def numbers(name: str, values: Any, shape: tuple[int, ...] | None) -> np.ndarray:
    """One finite array of shape (steps, *shape) from a value for each step. With no ``shape``, each value is laid out flat."""
    try:
        array = np.asarray(values)
    except ValueError:  # They are ragged.
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or not (shape is None or _fits(array.shape[1:], shape)):
        items = []
        for index, item in enumerate(values):
            items.append(_number_array(name, item, shape, index))
            shape = items[0].shape
        array = np.stack(items)
    check_finite(name, array)
    return array.reshape(len(array), *((-1,) if shape is None else shape))


def in_space(name: str, values: Any, space: Any, clip: bool = False) -> np.ndarray:
    """A checked batch in the space's dtype. A float observation may leave its bounds, as those of real plants do.

    :param clip: Bring the values of a Box within its bounds.
    """
    array = numbers(name, values, space.shape)
    if clip and isinstance(space, spaces.Box):
        array = clipped(name, array, space)
    if space.dtype.kind != "f":
        check_inside(name, array, space)
    with np.errstate(over="ignore"):
        array = array.astype(space.dtype, copy=False)
    check_finite(name, array)
    return array
