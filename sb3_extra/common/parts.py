"""The parts of a model whose state a zip holds."""

from typing import Any, Protocol


class Part(Protocol):
    """A part of a model whose state is plain data: numbers, text, arrays, and lists, tuples and dictionaries of those."""

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: dict[str, Any]) -> None: ...


class FieldState:
    """Makes a :class:`Part` of a dataclass whose fields are all plain data."""

    def get_state(self) -> dict[str, Any]:
        return dict(vars(self))

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in vars(self).keys() & state.keys()})
