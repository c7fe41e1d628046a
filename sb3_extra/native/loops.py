"""Loops over strided memory, and their fusion: a result that only its neighbours need stays in a register."""

import math
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple

import torch as th

from sb3_extra.native.ir import strip_parts
from sb3_extra.native.loop_kernel import DENSE, FIXED, STRIDED, loop_source, neutral
from sb3_extra.native.machine import Processor
from sb3_extra.native.tasks import Node, Stage, Task, shares
from sb3_extra.native.values import Buffer, Shape, Value, View, as_value, require

# A longer loop runs out of registers, and is less likely to have been compiled before.
_MOST_STATEMENTS = 14
# How many nodes back a loop looks for another to join.
_REACH = 150
# With fewer loads and stores than this, a part takes longer to hand to another core than to run.
_WORK_FOR_A_THREAD = 15_000
_EXACT = (th.float32, th.float64, th.int64, th.bool)


class Statement(NamedTuple):
    target: View
    value: Value
    #: "add", "max" or "min" combines all the values that fall on one element of the target.
    how: str | None = None
    #: Moves each write so many elements on. ``how`` then combines with what the target held.
    offsets: Value | None = None


def _views(value: Value, found: dict[Value, bool], seen: set[Value]) -> None:
    """Note each view that a formula reads, and whether it is read in order."""
    if value.op == "load":
        found.setdefault(value, True)
    elif value not in seen:
        seen.add(value)
        if value.op == "take":
            found[value.data] = False
        for operand in value.operands:
            _views(operand, found, seen)


def _merge_dimensions(shape: Shape, strides: list[Shape]) -> tuple[Shape, list[Shape]]:
    """The same elements in the fewest dimensions, with the one that is densest in memory innermost."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    if len(dims) > 1 and (whole := next((each for each in strides if all(each[dim] for dim in dims)), None)):
        dims.sort(key=lambda dim: -abs(whole[dim]))
    sizes: list[int] = []
    kept: list[int] = []
    for dim in dims:
        if kept and all(each[kept[-1]] == each[dim] * shape[dim] for each in strides):
            sizes[-1], kept[-1] = sizes[-1] * shape[dim], dim
        else:
            sizes.append(shape[dim])
            kept.append(dim)
    return tuple(sizes) or (1,), [tuple([each[dim] for dim in kept]) or (0,) for each in strides]


def _common_shape(left: Shape, right: Shape) -> Shape | None:
    """The shape from which both come by merging neighbouring dimensions."""
    if left == right or math.prod(left) != math.prod(right):
        return left if left == right else None
    ends = sorted({1, *accumulate(left, mul), *accumulate(right, mul)})
    return None if any(b % a for a, b in pairwise(ends)) else tuple(b // a for a, b in pairwise(ends))


def _split_strides(strides: Shape, shape: Shape, finer: Shape) -> Shape:
    result, sizes = [], iter(finer)
    for size, stride in zip(shape, strides, strict=True):
        while size > 1:
            size //= next(sizes)
            result.append(stride * size)
    return tuple(result)


class _Placed(NamedTuple):
    """A statement in a loop."""

    statement: Statement
    strides: dict[Any, Shape]
    #: The views at which an iteration may touch an element that belongs to another iteration.
    unordered: list[Any]

    def place(self, view: View) -> tuple:
        return view.buffer, view.dtype, view.offset, self.strides[view]


class Loop(Node):
    """Statements that run together for each index of a shape.

    :param in_order: Keep the dimensions as they are and fuse with nothing, for a loop whose iterations depend on each other.
    """

    def __init__(self, statement: Statement, in_order: bool = False) -> None:
        target, value, how, offsets = statement
        found: dict[Any, bool] = {}
        for formula in (value,) if offsets is None else (value, offsets):
            _views(formula, found, set())
        self.reads, self.writes = {view.buffer for view in found}, {target.buffer}
        if offsets is not None:
            self.reads.add(target.buffer)
        shape = Value("all", "", (target, value, offsets or value)).shape if how or offsets is not None else target.shape
        require(all(shape))
        views = [target, *found]
        self.in_order, self.shape, strides = in_order, shape or (1,), [view.strides_in(shape or (1,)) for view in views]
        if not in_order:
            self.shape, strides = _merge_dimensions(shape, strides)
        unordered = [view for view, is_ordered in found.items() if not is_ordered] + [target] * (how is not None)
        self.placed = [_Placed(statement, dict(zip(views, strides, strict=True)), unordered)]

    def _in_shape(self, shape: Shape) -> list[_Placed]:
        if shape == self.shape:
            return self.placed
        return [
            each._replace(strides={view: _split_strides(old, self.shape, shape) for view, old in each.strides.items()})
            for each in self.placed
        ]

    def absorb(self, later: "Loop") -> bool:
        """Take in a loop that follows this one, if running both in one pass gives the same."""
        if self.in_order or later.in_order or len(self.placed) + len(later.placed) > _MOST_STATEMENTS:
            return False
        if (shape := _common_shape(self.shape, later.shape)) is None:
            return False
        placed, written = self._in_shape(shape) + later._in_shape(shape), self.writes | later.writes
        shared, places = written & (self.reads | self.writes) & (later.reads | later.writes), dict[Buffer, tuple]()
        for each in placed:
            for view in each.strides:
                if view.buffer in shared:
                    place = each.place(view)
                    if view in each.unordered or places.setdefault(view.buffer, place) != place:
                        return False
        self.shape, self.placed, self.reads, self.writes = shape, placed, self.reads | later.reads, written
        return True

    def finish(self, needed: set[Buffer], error: View, processor: Processor, n_threads: int) -> list[Stage]:
        body = _Body(self.placed, needed)
        self.reads, self.writes = body.reads, {place[0] for place in body.written}
        if not body.written:
            return []
        is_scatter = self.placed[0].statement.offsets is not None
        lanes = 1 if is_scatter or self.shape[-1] == 1 else processor.lanes
        stages = []
        for target, how in body.starts:
            stages += Loop(Statement(target, as_value(neutral(how, target.kind), target.kind))).finish(
                {target.buffer}, error, processor, 1
            )
        dims = [dim for dim, size in enumerate(self.shape) if size > 1 and all(place[3][dim] for place in body.written)]
        dims = [dim for dim in dims if not self.in_order or dim < len(self.shape) - 1]
        dim, work = (dims[0], math.prod(self.shape) * len(body.memory)) if dims else (0, 0)
        count = min(work // _WORK_FOR_A_THREAD or 1, n_threads)
        parts = shares(self.shape[dim], lanes if dim == len(self.shape) - 1 else 1, count)
        return [*stages, [[self._task(body, lanes, error, dim, *part)] for part in parts]]

    def _task(self, body: "_Body", lanes: int, error: View, dim: int, start: int, length: int) -> Task:
        shape = [*self.shape[:dim], length, *self.shape[dim + 1 :]]
        memory = tuple([(place[1], {0: FIXED, 1: DENSE}.get(place[3][-1], STRIDED)) for place in body.memory])
        arguments: list[Any] = [error, *shape]
        arguments += [View(buffer, dtype, at + start * strides[dim], (), ()) for buffer, dtype, at, strides in body.memory]
        arguments += [stride * dtype.itemsize for _, dtype, _, strides in body.memory for stride in strides]
        variant = lanes, len(shape), strip_parts(shape[-1], lanes), memory, tuple(body.steps)
        return Task(loop_source, variant, arguments + body.numbers)


class _Body:
    """The instructions of a loop. They load no value that they have just stored, and store none that nothing needs."""

    def __init__(self, placed: list[_Placed], needed: set[Buffer]) -> None:
        self.steps: list[tuple] = []
        self.numbers: list[float] = []
        self.memory: dict[tuple, int] = {}
        self.reads: set[Buffer] = set()
        self.written: list[tuple] = []
        #: The reductions whose targets must be filled with a neutral value first.
        self.starts: list[tuple[View, str]] = []
        self._known: dict[Any, int] = {}
        self._placed = placed
        last = {each.place(each.statement.target): index for index, each in enumerate(placed)}
        kept = [index for place, index in last.items() if place[0].storage is not None or place[0] in needed]
        # All loads come before the first store, which may overwrite what they read.
        results = [(index, self._result(index)) for index in sorted(kept)]
        for index, result in results:
            target, value, how, offsets = placed[index].statement
            place, operands = placed[index].place(target), (result,)
            adds_on = how is not None and (offsets is not None or not all(place[3][:-1]))
            if offsets is not None:
                operands += (self._step(offsets, index),)  # type: ignore[assignment]
                self.reads.add(target.buffer)
            elif how is not None and adds_on:
                self.starts.append((target, how))
            self.written.append(place)
            self.steps.append(("store", value.kind, operands, (self._operand(place), how, adds_on)))

    def _operand(self, place: tuple) -> int:
        return self.memory.setdefault(place, len(self.memory))

    def _result(self, index: int) -> int:
        return self._step(self._placed[index].statement.value, index)

    def _add(self, step: tuple) -> int:
        if step not in self._known:
            self._known[step] = len(self.steps)
            self.steps.append(step)
        return self._known[step]

    def _step(self, value: Any, index: int) -> int:
        """The position of the step that computes a value of the statement with this index."""
        if (known := self._known.get((value, index))) is not None:
            return known
        operands, data = tuple([self._step(operand, index) for operand in value.operands]), value.data
        if value.op == "number":
            data = len(self.numbers)
            self.numbers.append(value.data)
        elif value.op in ("load", "take"):
            view = data or value
            place = self._placed[index].place(view)
            for earlier in range(index - 1, -1, -1):
                if (each := self._placed[earlier]).place(each.statement.target) == place:
                    result = self._result(earlier)
                    return result if view.dtype in _EXACT else self._add(("round", view.kind, (result,), view.dtype))
            self.reads.add(view.buffer)
            data = self._operand(place)
        step = self._known[value, index] = self._add((value.op, value.kind, operands, data))
        return step


class _Entry(NamedTuple):
    """A node with its buffers as sets of bits, which are quick to compare."""

    node: Node
    writes: int
    touches: int


def fuse(nodes: list[Node]) -> list[Node]:
    """Join each loop with the earlier ones that it depends on, where either can move next to the other."""
    fused: list[_Entry] = []
    bits: dict[Buffer, int] = {}
    for node in nodes:
        writes, reads = (sum([bits.setdefault(each, 1 << len(bits)) for each in some]) for some in (node.writes, node.reads))
        position, can_rise, touches = len(fused), True, writes | reads
        fused.append(_Entry(node, writes, touches))
        written_between = touched_between = 0
        for index in range(position - 1, max(position - _REACH, 0) - 1, -1) if isinstance(node, Loop) else ():
            earlier, its_writes, it_touches = fused[index]
            if its_writes & touches or it_touches & writes:
                can_meet = can_rise or not (its_writes & touched_between or it_touches & written_between)
                if can_meet and isinstance(earlier, Loop) and earlier.absorb(fused[position].node):  # type: ignore[arg-type]
                    writes, touches = writes | its_writes, touches | it_touches
                    fused[index if can_rise else position] = _Entry(earlier, writes, touches)
                    del fused[position if can_rise else index]
                    position = index if can_rise else position - 1
                    if can_rise:
                        written_between = touched_between = 0
                    continue
                can_rise = False
            written_between, touched_between = written_between | its_writes, touched_between | it_touches
    return [entry.node for entry in fused]
