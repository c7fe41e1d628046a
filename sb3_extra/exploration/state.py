"""The state of an explorer that is a dataclass of plain values."""

from typing import Any


class FieldState:
    def get_state(self) -> dict[str, Any]:
        return dict(vars(self))

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in vars(self).keys() & state.keys()})
