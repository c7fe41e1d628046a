"""A recording as a program: fused, laid out in memory, compiled, and run with one call for each native part."""

import contextlib
import gc
import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_extra.native.loops import fuse
from sb3_extra.native.lowering import TorchCall, lower
from sb3_extra.native.machine import Machine, host_machine
from sb3_extra.native.recording import Recording
from sb3_extra.native.tasks import Node, Stage
from sb3_extra.native.team import MOST_THREADS, SLOT, Kernel, sequence_source, side_by_side_source, team
from sb3_extra.native.values import Buffer, View

_CACHE_LINE = 64


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Keep Python's garbage collector from running."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _place(stages: list[Stage]) -> list[Any]:
    """Give each intermediate result an address, and return what must stay alive for the addresses to hold.

    The memory of one that is no longer needed goes to the next of its size, and is then likely to be in the cache still.
    """
    uses = [
        list(dict.fromkeys(each.buffer for tasks in stage for task in tasks for each in task.arguments if type(each) is View))
        for stage in stages
    ]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    offsets, free, end = dict[Buffer, int](), defaultdict[int, list[int]](list), 0
    for index, buffers in enumerate(uses):
        # An odd number of cache lines keeps arrays of like sizes out of each other's cache sets.
        sizes = {buffer: (-(-buffer.n_bytes // _CACHE_LINE) | 1) * _CACHE_LINE for buffer in buffers if buffer.storage is None}
        for buffer, size in sizes.items():
            if buffer not in offsets:
                offsets[buffer], end = (free[size].pop(), end) if free[size] else (end, end + size)
        for buffer, size in sizes.items():
            if last_use[buffer] == index:
                free[size].append(offsets[buffer])
    arena = th.zeros(end, dtype=th.uint8)
    for buffer, offset in offsets.items():
        buffer.address = arena.data_ptr() + offset
    return [arena, *(buffer.storage for buffer in last_use)]


class Program:
    """Does what the recorded function did to tensors, on the tensors as they are by then, and gives the same result objects.

    The numbers that it computes don't depend on ``n_threads``.
    """

    # Its many short-lived objects would set off a full collection, which takes longer than all the rest.
    @collector_paused()
    def __init__(self, recording: Recording, n_threads: int = 1, machine: Machine | None = None) -> None:
        self._machine, self._result = machine or host_machine(), recording.result
        #: Whether an index was out of range, and the address of the slots in which to offer work.
        self._state = np.zeros(2, np.int64)
        self._flags = memoryview(self._state)  # type: ignore[arg-type]
        self._error, self._slots_at = (View.of(word) for word in th.from_numpy(self._state))
        nodes = fuse(lower(recording, self._machine.processor))
        #: The operators that run in torch.
        self.in_torch = [node.name for node in nodes if isinstance(node, TorchCall)]
        # Torch's threads go on spinning after their work, and would keep ours from the cores.
        is_crowded = any(isinstance(node, TorchCall) and node.takes_threads for node in nodes)
        n_threads = 1 if is_crowded else min(n_threads, MOST_THREADS)
        stages_of: dict[Node, list[Stage]] = {}
        needed: set[Buffer] = set()
        for node in reversed(nodes):
            stages_of[node] = node.finish(needed, self._error, self._machine.processor, n_threads)
            needed |= node.reads
        stages = [stage for node in nodes for stage in stages_of[node]]
        self._n_threads = max(map(len, stages), default=1)
        self._own_slots = np.zeros((self._n_threads, SLOT), np.int64)
        self._alive = _place(stages)
        self._steps = self._link(nodes, stages_of)

    def _link(self, nodes: list[Node], stages_of: dict[Node, list[Stage]]) -> list[Callable[[], Any]]:
        """Torch's calls, and one native call for each run of nodes between them."""
        steps: list[Any] = []
        for is_torch, run in itertools.groupby(nodes, lambda node: isinstance(node, TorchCall)):
            if is_torch:
                steps += run
            elif calls := [word for node in run for stage in stages_of[node] for word in self._stage(stage)]:
                kernel, arguments = self._sequence(calls)
                steps.append(partial(Kernel(kernel), arguments))
        return steps

    def _call(self, write: Callable[..., str], variant: tuple, arguments: list[Any]) -> list[int]:
        layout = "".join(["d" if type(each) is float else "q" for each in arguments])
        packed = struct.pack(layout, *[each.address if type(each) is View else each for each in arguments])
        self._alive.append(words := np.frombuffer(packed, np.int64))
        return [self._machine.kernel(write, *variant), words.__array_interface__["data"][0]]

    def _sequence(self, calls: list[int]) -> list[int]:
        return self._call(sequence_source, (), [self._error, *calls, 0])

    def _stage(self, stage: Stage) -> list[int]:
        threads = [[word for task in tasks for word in self._call(*task)] for tasks in stage]
        if len(threads) == 1:
            return threads[0]
        calls = [word for calls in threads for word in self._sequence(calls)]
        return self._call(side_by_side_source, (), [self._slots_at, len(threads), *calls])

    def _run(self, slots: int | None = None) -> None:
        flags = self._flags
        if self._n_threads > 1:
            flags[1] = slots or self._own_slots.ctypes.data
        for step in self._steps:
            step()
            if flags[0]:
                flags[0] = 0
                raise IndexError(
                    "An index is out of range. Check that observations and actions lie in their spaces, or pass "
                    "`shortcuts=False` to see at which operator it happens."
                )

    def __call__(self) -> Any:
        if self._n_threads > 1:
            team.run(self._machine, self._n_threads, self._run)
        else:
            self._run()
        return self._result
