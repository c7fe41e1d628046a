"""The machine code of a loop nest. Sizes, strides and numbers are its arguments, so that one kernel serves every shape."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch as th

from sb3_extra.native.elementary import FUNCTIONS
from sb3_extra.native.ir import Function, Register, integers, literal
from sb3_extra.native.machine import Processor
from sb3_extra.native.values import KINDS, REAL, Value

#: How an operand moves along the innermost dimension.
FIXED, DENSE, STRIDED = range(3)
_COMPARISONS = {"eq": ("oeq", "eq"), "ne": ("une", "ne")} | {op: ("o" + op, "s" + op) for op in ("lt", "le", "gt", "ge")}


class Step(NamedTuple):
    """One instruction of a loop's body."""

    op: str
    kind: str
    #: Earlier steps, by position.
    operands: tuple[int, ...]
    #: The position of a number or of a memory operand, and for a store also how it combines with what is there.
    data: Any


def neutral(how: str, kind: str) -> float:
    """What a reduction starts from."""
    low, high = (-math.inf, math.inf) if kind in REAL else (0, 1) if kind == "i1" else (-(2**63), 2**63 - 1)
    return {"add": 0, "max": low, "min": high}[how]


def _in_memory(dtype: th.dtype) -> str:
    return KINDS[dtype] if dtype in (th.float32, th.float64) else f"i{8 * dtype.itemsize}"


class _Arithmetic(Function):
    processor: Processor

    def compute(self, op: str, kind: str, operands: Sequence[Register], data: Any = None) -> Register:
        first, last = operands[0], operands[-1]
        is_real = first.kind in REAL
        if op in FUNCTIONS:
            return self._formula(FUNCTIONS[op](Value("register", kind, (), first)), {})
        if op in ("add", "sub", "mul", "div"):
            return self.binary("f" + op if is_real else op, first, last)
        if op in ("and", "or", "xor", "shl", "ashr"):
            return self.binary(op, first, last)
        if op in _COMPARISONS:
            return self.binary(f"fcmp {_COMPARISONS[op][0]}" if is_real else f"icmp {_COMPARISONS[op][1]}", first, last)
        if op in ("max", "min"):
            return self._extreme(op, first, last)
        if op == "select":
            return self.select(*operands)
        if op == "cast":
            return self._cast(first, kind)
        if op == "bitcast":
            return self.convert(op, first, kind)
        if op == "round":
            return self.widen(self.narrow(first, data), data)
        if op == "fneg":
            return self.do(kind, first.lanes, f"fneg {first}")
        return self.call(first, f"{op}.{first.suffix}", *operands)

    def _formula(self, value: Value, known: dict[Value, Register]) -> Register:
        if value.op == "register":
            return value.data
        if value.op == "number":
            return literal(value.data, value.kind, self.lanes)
        if value not in known:
            known[value] = self.compute(value.op, value.kind, [self._formula(operand, known) for operand in value.operands])
        return known[value]

    def _extreme(self, op: str, left: Register, right: Register) -> Register:
        if left.kind == "i1":
            return self.binary("or" if op == "max" else "and", left, right)
        best = self.select(self.compute("gt" if op == "max" else "lt", "i1", (left, right)), left, right)
        return self.select(self.binary("fcmp uno", left, left), left, best) if left.kind in REAL else best

    def _cast(self, value: Register, kind: str) -> Register:
        if kind == "i1":
            return self.compute("ne", kind, (value, literal(0, value.kind, value.lanes)))
        if value.kind == "i1":
            return self.select(value, literal(1, kind, value.lanes), literal(0, kind, value.lanes))
        if value.kind not in REAL:
            return self.convert("sitofp" if kind in REAL else "sext" if kind == "i64" else "trunc", value, kind)
        if kind in REAL:
            return self.convert("fpext" if kind == "double" else "fptrunc", value, kind)
        # To LLVM the integer of a NaN is poison, which would let it drop the check of an index.
        return self.do(kind, value.lanes, f"freeze {self.convert('fptosi', value, kind)}")

    def widen(self, stored: Register, dtype: th.dtype) -> Register:
        if stored.kind == KINDS[dtype]:
            return stored
        if dtype == th.bool:
            return self.binary("icmp ne", stored, 0)
        if dtype == th.bfloat16:
            return self.convert("bitcast", self.binary("shl", self.convert("zext", stored, "i32"), 16), "float")
        return self.convert("sext" if dtype.is_signed else "zext", stored, "i64")

    def narrow(self, value: Register, dtype: th.dtype) -> Register:
        if value.kind == _in_memory(dtype):
            return value
        if dtype == th.bfloat16 and value.lanes == 16 and self.processor.has_bfloat16:
            rounded = self.call(Register("bfloat", "", 16), "x86.avx512bf16.cvtneps2bf16.512", value)
            return self.convert("bitcast", rounded, "i16")
        if dtype == th.bfloat16:  # To the nearest, and ties to even.
            bits = self.convert("bitcast", value, "i32")
            bits = self.binary("add", self.binary("add", bits, 0x7FFF), self.binary("and", self.binary("lshr", bits, 16), 1))
            value = self.select(self.binary("fcmp uno", value, value), literal(0x7FC00000, "i32", value.lanes), bits)
            value = self.binary("lshr", value, 16)
        return self.convert("zext" if dtype == th.bool else "trunc", value, _in_memory(dtype))

    def across_lanes(self, how: str, vector: Register) -> Register:
        while half := vector.lanes // 2:
            halves = [self.shuffle(vector, vector, range(start, start + half)) for start in (0, half)]
            vector = self.compute(how, vector.kind, halves)
        return vector

    def running_sums(self, vector: Register) -> Register:
        lanes, reach = self.lanes, 1
        while reach < lanes:
            earlier = self.shuffle(literal(0, vector.kind, lanes), vector, range(lanes - reach, 2 * lanes - reach))
            vector, reach = self.compute("add", vector.kind, (vector, earlier)), 2 * reach
        return vector


class _Nest(_Arithmetic):
    def __init__(
        self, processor: Processor, lanes: int, rank: int, parts: tuple[bool, bool], memory: tuple, steps: tuple[Step, ...]
    ) -> None:
        super().__init__(lanes)
        self.processor, self.parts, self.memory, self.steps = processor, parts, memory, steps
        self.error, self.sizes = self.argument("ptr"), [self.argument() for _ in range(rank)]
        starts = [self.argument("ptr") for _ in memory]
        self.strides = [[self.argument() for _ in range(rank)] for _ in memory]
        self.numbers = {index: self._number(step.kind) for index, step in enumerate(steps) if step.op == "number"}
        #: The steps that carry a vector along a row, and how they combine it.
        self.carried = {index: how for index, step in enumerate(steps) if (how := self._carries(step))}
        self._dimension(0, starts)

    def _number(self, kind: str) -> Register:
        word = self.splat(self.argument("double" if kind in REAL else "i64"))
        return word if word.kind == kind else self.compute("cast", kind, [word])

    def _carries(self, step: Step) -> str | None:
        if step.op == "store" and len(step.operands) == 1 and self.memory[step.data[0]][1] == FIXED:
            return step.data[1]
        return {"cumsum": "add", "checked": "max"}.get(step.op)

    def _start(self, index: int) -> Register:
        kind = "i1" if self.steps[index].op == "checked" else self.steps[index].kind
        return literal(neutral(self.carried[index], kind), kind, self.lanes)

    def _dimension(self, dim: int, pointers: Sequence[Register]) -> None:
        def body(_: Register, *current: Register) -> list[Register]:
            self._dimension(dim + 1, current)
            return [self.at(pointer, strides[dim]) for pointer, strides in zip(current, self.strides, strict=True)]

        if dim < len(self.sizes) - 1:
            self.loop(self.sizes[dim], 1, body, *pointers)
            return
        totals = self.strips(self.sizes[dim], self.parts, partial(self._vector, pointers), *map(self._start, self.carried))
        for (index, how), total in zip(self.carried.items(), totals, strict=True):
            step = self.steps[index]
            if step.op == "checked":
                self.store(self.error, literal(1, "i8", 1), self.across_lanes(how, total))
            elif step.op == "store":
                operand, _, adds_on = step.data
                self._write(pointers[operand], operand, self.across_lanes(how, total), None, how if adds_on else None)

    def _write(self, pointer: Register, operand: int, value: Register, mask: Register | None, how: str | None) -> None:
        dtype = self.memory[operand][0]
        if how is not None:
            old = self.widen(self.load(pointer, _in_memory(dtype), value.lanes, mask), dtype)
            value = self.compute(how, value.kind, (old, value))
        self.store(pointer, self.narrow(value, dtype), mask)

    def _address(self, start: Register, operand: int, index: Register, offsets: Register | None) -> Register:
        dtype, motion = self.memory[operand]
        if motion == DENSE and offsets is None:
            return self.at(start, index, _in_memory(dtype))
        stride = self.strides[operand][-1]
        first = start if motion == FIXED else self.at(start, self.binary("mul", index, stride))
        if motion != FIXED and self.lanes > 1:
            first = self.at(first, self.binary("mul", integers(range(self.lanes)), self.splat(stride)))
        if offsets is not None and self.lanes == 1:
            offsets = self.do("i64", 0, f"extractelement {offsets}, i32 0")
        return first if offsets is None else self.at(first, offsets, _in_memory(dtype))

    def _vector(self, starts: Sequence[Register], mask: Register | None, index: Register, *state: Register) -> list[Register]:
        carried, results = dict(zip(self.carried, state, strict=True)), dict(self.numbers)

        def carry(position: int, value: Register) -> None:
            value = value if mask is None else self.select(mask, value, self._start(position))
            carried[position] = self.compute(self.carried[position], value.kind, (carried[position], value))

        for position, (op, kind, earlier, data) in enumerate(self.steps):
            operands = [results[each] for each in earlier]
            if op in ("load", "take"):
                dtype, motion = self.memory[data]
                if op == "load" and motion == FIXED:
                    stored = self.splat(self.load(starts[data], _in_memory(dtype), 0))
                else:
                    address = self._address(starts[data], data, index, operands[0] if operands else None)
                    stored = self.load(address, _in_memory(dtype), self.lanes, mask)
                results[position] = self.widen(stored, dtype)
            elif op == "checked":
                is_wrong = self.binary("icmp uge", *operands)
                carry(position, is_wrong)
                results[position] = self.select(is_wrong, literal(0, kind, self.lanes), operands[0])
            elif op == "cumsum":
                sums = results[position] = self.compute("add", kind, (self.running_sums(operands[0]), carried[position]))
                carried[position] = self.shuffle(sums, sums, [self.lanes - 1] * self.lanes)
            elif position in carried:
                carry(position, operands[0])
            elif op == "store":
                address = self._address(starts[data[0]], data[0], index, operands[1] if len(operands) > 1 else None)
                self._write(address, data[0], operands[0], mask, data[1] if data[2] else None)
            elif op != "number":
                results[position] = self.compute(op, kind, operands, data)
        return list(carried.values())


def loop_source(processor: Processor, lanes: int, rank: int, parts: tuple[bool, bool], memory: tuple, steps: tuple) -> str:
    """The arguments are the error flag's address, the sizes, each operand's address, its strides in bytes, and the numbers.

    :param memory: For each operand in memory, its dtype and how it moves along the innermost dimension.
    """
    return str(_Nest(processor, lanes, rank, parts, memory, tuple(map(Step._make, steps))))
