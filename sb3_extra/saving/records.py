"""Mark what a file may name without being trusted, and the parts whose state a zip holds."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

Marked = TypeVar("Marked", bound=Callable[..., Any])

RECORDS: set[Callable[..., Any]] = set()


class NeedsTrust(ValueError):
    """A value has a part that only a trusted pickle can bring back. The message names that part."""


def record(marked: Marked) -> Marked:
    """Declare that the instances of a class are nothing but their attributes, or that any pickle may call a function."""
    RECORDS.add(marked)
    return marked


class Part(Protocol):
    """A part of a model whose state is plain data: numbers, text, arrays, and lists, tuples and dictionaries of those."""

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: dict[str, Any]) -> None: ...
