"""What a program is made of before it is linked."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from sb3_extra.native.machine import Processor
from sb3_extra.native.values import Buffer, View


class Task(NamedTuple):
    """One call of a kernel, whose source is ``write(processor, *variant)``."""

    write: Callable[..., str]
    variant: tuple[Hashable, ...]
    #: A view stands for its address.
    arguments: list[int | float | View]


#: For each thread, its tasks.
Stage = list[list[Task]]


class Node:
    """A piece of work, and the memory that it depends on."""

    reads: set[Buffer]
    writes: set[Buffer]

    def finish(self, needed: set[Buffer], error: View, processor: Processor, n_threads: int) -> list[Stage]:
        """The native stages that do the work, in order. Afterwards, ``reads`` and ``writes`` are what goes through memory.

        :param needed: What later nodes read.
        :param error: The flag that an index out of range sets.
        """
        return []


def shares(size: int, unit: int, count: int) -> list[tuple[int, int]]:
    """The starts and lengths of at most ``count`` like parts of ``size``, which begin at multiples of ``unit``."""
    length = -(-size // (unit * count)) * unit
    return [(start, min(length, size - start)) for start in range(0, size, length)]
