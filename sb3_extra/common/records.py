"""Mark what a file may name without being trusted."""

from collections.abc import Callable
from typing import Any, TypeVar

Marked = TypeVar("Marked", bound=Callable[..., Any])

RECORDS: set[Callable[..., Any]] = set()


class NeedsTrust(ValueError):
    """A value has a part that only a trusted pickle can bring back. The message names that part."""


def record(marked: Marked) -> Marked:
    """Declare that the instances of a class are nothing but their attributes, or that any pickle may call a function."""
    RECORDS.add(marked)
    return marked
