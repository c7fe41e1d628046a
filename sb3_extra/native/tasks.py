"""What a program is made of before it is linked."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from sb3_extra.native.values import Buffer, View


class Task(NamedTuple):
    """One call of a kernel, whose source is ``write(processor, *variant)``."""

    write: Callable[..., str]
    variant: tuple[Hashable, ...]
    #: A view stands for its address.
    arguments: list[int | float | View]


class Node:
    """A piece of work, and the memory that it depends on."""

    reads: set[Buffer]
    writes: set[Buffer]


def shares(size: int, unit: int, count: int) -> list[tuple[int, int]]:
    """The starts and lengths of at most ``count`` like parts of ``size``, which begin at multiples of ``unit``."""
    length = -(-size // (unit * count)) * unit
    return [(start, min(length, size - start)) for start in range(0, size, length)]
