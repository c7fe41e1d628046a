"""Find the fields of a log among the named columns of a table, or of a dictionary of arrays."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_extra.envs.translation import Path, describe, pick
from sb3_extra.logged.checking import Locate, WrongStep, in_space

Words = tuple[str, ...]

_OTHER_NAMES = {
    "observation": ["obs"],
    "next_observation": ["next_obs"],
    "action": [],
    "reward": [],
    "terminal": ["terminated", "termination"],
    "timeout": ["truncated", "truncation"],
    "done": [],
    "episode": ["episode_id"],
    "action_mask": [],
    "next_action_mask": ["info_action_mask"],
    "cost": ["info_cost"],
}
#: These take one column each, so that `reward_total` or `episode_return` is not mistaken for one of them.
_SINGLE = ("reward", "terminal", "timeout", "done", "episode", "cost")


def _words(name: Any) -> Words:
    """`Observations[2]`, `observations.2` and `observation_2` all give ("observation", "2")."""
    return tuple(word.removesuffix("s") or word for word in re.findall(r"\d+|[^\W\d_]+", str(name).lower()))


#: The longest come first, so that `action_mask` is no part of `action`.
_FIELDS = sorted(
    ((_words(name), field) for field, names in _OTHER_NAMES.items() for name in (field, *names)),
    key=lambda pair: -len(pair[0]),
)


class Table:
    """Steps in their order. A field is one column, one for each number (`actions_0`), or one for each part (`actions/arm`).

    :param columns: Each has a value for every step. A column of a Dict or Tuple space may be a dictionary of columns.
    """

    def __init__(self, columns: Mapping[Any, Any], locate: Locate) -> None:
        self.locate, self.names = locate, list(columns)
        #: The columns of each field, by the words that follow the field's name.
        self.fields: dict[str, dict[Words, Any]] = {}
        for name, values in columns.items():
            if _words(name) == ("info",) and values is not None:
                for key in ("action_mask", "cost"):
                    if key in (values if isinstance(values, Mapping) else values[0]):
                        self._take(f"info_{key}", _part(values, (key,)))
            else:
                self._take(name, values)

    def _take(self, name: Any, values: Any) -> None:
        words = _words(name)
        for start, field in _FIELDS:
            if words[: len(start)] == start and (words == start or field not in _SINGLE):
                columns = self.fields.setdefault(field, {})
                if words[len(start) :] in columns:
                    raise ValueError(f"The log has `{name}` and another column that means the same. Keep one of them.")
                columns[words[len(start) :]] = values
                return

    def __contains__(self, field: str) -> bool:
        return field in self.fields

    @property
    def n_steps(self) -> int:
        return len(self.values("reward"))

    def read(self, field: str, space: Any, path: Path = (), spare: int = 0) -> np.ndarray:
        """One part of a field, as a checked array.

        :param spare: How many values it may have beyond one for each step.
        """
        name, values, size = describe(field, path), self.values(field, path), self.n_steps
        if not size <= len(values) <= size + spare:
            raise WrongStep(min(len(values), size - 1), f"`{name}` has {len(values)} values for {size} rewards")
        return in_space(name, values, space, clip=field == "action")

    def whole(self, field: str) -> Any:
        """The field's one column, or None if it has none or several."""
        return self.fields.get(field, {}).get(())

    def values(self, field: str, path: Path = ()) -> Any:
        """For each step, the value of one part of a field."""
        if (whole := self.whole(field)) is not None:
            try:
                return _part(whole, path)
            except KeyError:
                raise self._lacks(field, path) from None
        columns = self._columns_under(field, path)
        if () in columns:
            return columns[()]
        if numbered := [words for words in columns if words and all(map(str.isdecimal, words))]:
            order = sorted(numbered, key=lambda words: [*map(int, words)])
        else:  # Named ones count in the table's order, which for the next observation is that of the observation.
            order = list(self._columns_under(field.removeprefix("next_"), path) or columns)
        if not order or not all(words in columns for words in order):
            raise self._lacks(field, path)
        parts = [np.asarray(columns[words]) for words in order]
        if all(part.dtype.kind in "biuf" for part in parts):
            return np.column_stack(parts)
        return list(map(list, zip(*(part.tolist() for part in parts), strict=True)))

    def _columns_under(self, field: str, path: Path) -> dict[Words, Any]:
        start, columns = _words(" ".join(map(str, path))), self.fields.get(field, {})
        return {words[len(start) :]: part for words, part in columns.items() if words[: len(start)] == start}

    def _lacks(self, field: str, path: Path) -> ValueError:
        return ValueError(
            f"The log lacks `{describe(field + 's', path)}`, or some of its columns. It has {self.names}, and needs D4RL's "
            "names: observations, actions, rewards, terminals, and if it has them timeouts and next_observations. A vector "
            "may take several columns, such as observations_0 and observations_1."
        )


def _part(values: Any, path: Path) -> Any:
    """One part of a column that is nested either way: a dictionary of columns, or a nested value for each step."""
    if not path:
        return values
    if isinstance(values, Mapping):
        return _part(values[path[0]], path[1:])
    return [_part_or_none(item, path) for item in values]


def _part_or_none(item: Any, path: Path) -> Any:
    try:
        return pick(item, path)
    except (LookupError, TypeError):
        return None
