"""The chain of steps from each file format to the next.

A step changes plain data in place. It imports none of today's classes or defaults, so that it means the same in every release.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

FORMAT_VERSION = 3

#: The old dotted path of a class, a module or a package, and its next one. The longest match applies, and then any further.
MOVED: dict[str, str] = {}
#: The classes, by their paths in format 2, whose stored instances are read as a :class:`Record`.
PLAIN: set[str] = set()

Step = Callable[[Any], None]
_STEPS: dict[int, list[tuple[type | str, Step]]] = defaultdict(list)


class Record(dict[Any, Any]):
    """The attributes of a stored object, without the need for its class.

    One that the steps leave among a model's attributes becomes an instance of today's class.
    """

    path: ClassVar[str]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


@functools.cache
def record_class(path: str) -> type[Record]:
    return type("Record", (Record,), {"path": path})


def record(path: str, /, **attributes: Any) -> Record:
    """Stand for an instance of the class with this dotted path."""
    return record_class(path)(attributes)


@dataclass
class SavedModel:
    """What a zip holds.

    :param algorithm: "SDAC", "DQN" for all of its family, "A3C" or "REINFORCE". It is None for an algorithm of the user's.
    :param data: The settings and other attributes. ``data["_part_states"]`` has the state of each part by its name.
    :param tensors: Each ``state_dict`` by its attribute's name, and lone tensors under "pytorch_variables".
    """

    algorithm: str | None
    data: dict[str, Any]
    tensors: dict[str, Any]


@dataclass
class SavedPolicy:
    """What ``policy.save`` wrote, or the weights that a checkpoint kept of a good policy, with today's arguments.

    :param bases: The names of the policy's class and of its bases, such as "SDACPolicy".
    """

    bases: list[str]
    arguments: dict[str, Any]
    weights: dict[str, Any]

    @classmethod
    def of(cls, policy_class: type, arguments: dict[str, Any], weights: dict[str, Any]) -> "SavedPolicy":
        return cls([base.__name__ for base in policy_class.__mro__], arguments, weights)


@dataclass
class SavedRun:
    """What a checkpoint's ``run.pkl`` and ``environment.pkl`` hold.

    :param unpickle: Reads a pickle that lies inside them.
    """

    run: dict[str, Any]
    environment: dict[str, Any]
    unpickle: Callable[[bytes], Any]


def step(version: int, kind: type | str) -> Callable[[Step], Step]:
    """Mark a function as a step from format ``version`` to the next. Steps run by their modules' names, ``base`` first.

    :param kind: The class of what the step gets, such as :class:`SavedModel`. With the dotted path of a stored class, it gets
        the attributes of each stored instance of that class or of a subclass. An instance tells no format and goes through
        every step, so such a step must leave newer attributes as they are.
    """

    def add(function: Step) -> Step:
        _STEPS[version].append((kind, function))
        return function

    return add


def _steps_from(version: int) -> list[tuple[type | str, Step]]:
    return [each for since in range(version, FORMAT_VERSION) for each in _STEPS[since]]


def upgrade(saved: Any, version: int) -> None:
    """Bring what was read from a file of this format up to today's."""
    for kind, function in _steps_from(version):
        if kind is type(saved):
            function(saved)


def upgrade_attributes(cls: type, attributes: dict[str, Any]) -> None:
    """Bring the attributes of a stored instance up to today's format."""
    bases = {f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__}
    for kind, function in _steps_from(1):
        if isinstance(kind, str) and current_name(kind) in bases:
            function(attributes)


def _names(name: str) -> list[str]:
    """A dotted path, and each later one."""
    names, moves = [name], dict(MOVED)
    while old := max((old for old in moves if f"{name}.".startswith(f"{old}.")), key=len, default=None):
        names.append(name := moves.pop(old) + name.removeprefix(old))
    return names


@functools.lru_cache(1024)
def current_name(name: str) -> str:
    """Today's dotted path of a class, from any that it has had."""
    return _names(name)[-1]


def plain_class(name: str) -> type[Record] | None:
    """What stands in for the class with this stored path, if it is read as plain data."""
    return next((record_class(path) for path in _names(name) if path in PLAIN), None)
