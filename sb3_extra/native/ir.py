"""Write the text of one LLVM function."""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sb3_extra.native.machine import ENTRY

_MANGLED = {"float": "f32", "double": "f64", "ptr": "p0"}


class Register(NamedTuple):
    kind: str
    name: str
    #: 0 for a scalar.
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the names of LLVM's functions spell it."""
        return (f"v{self.lanes}" if self.lanes else "") + _MANGLED.get(self.kind, self.kind)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_of(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


def literal(value: float, kind: str = "i64", lanes: int = 0) -> Register:
    if kind in ("float", "double"):
        text = "0x" + struct.pack(">d", np.float32(value) if kind == "float" else value).hex()
    else:
        text = str(int(value))
    return Register(kind, f"splat ({kind} {text})" if lanes else text, lanes)


def integers(values: Iterable[int], kind: str = "i64") -> Register:
    items = [f"{kind} {value}" for value in values]
    return Register(kind, f"<{', '.join(items)}>", len(items))


class Function:
    """A kernel. Its arguments are read in order by :meth:`argument`, and its vectors have ``lanes`` elements."""

    def __init__(self, lanes: int) -> None:
        self.lanes, self._lines, self._declared = lanes, ["entry:"], dict[str, None]()
        self._block, self._n_names, self._n_arguments = "entry", 0, 0

    def __str__(self) -> str:
        header = f'define void {ENTRY}(ptr %arguments) nounwind "min-legal-vector-width"="512" {{'
        return "\n".join([header, *self._lines, "ret void", "}", *self._declared])

    def _name(self) -> str:
        self._n_names += 1
        return f"n{self._n_names}"

    def do(self, kind: str, lanes: int, instruction: str) -> Register:
        result = Register(kind, "%" + self._name(), lanes)
        self._lines.append(f"{result.name} = {instruction}")
        return result

    def call(self, like: Register | None, name: str, *operands: Register) -> Register:
        """:param like: Has the type of the result, if there is one."""
        returned = "void" if like is None else like.type
        self._declared[f"declare {returned} @llvm.{name}({', '.join(operand.type for operand in operands)})"] = None
        text = f"call {returned} @llvm.{name}({', '.join(map(str, operands))})"
        if like is None:
            self._lines.append(text)
            return operands[0]
        return self.do(like.kind, like.lanes, text)

    def argument(self, kind: str = "i64") -> Register:
        self._n_arguments += 1
        return self.load(self.at(Register("ptr", "%arguments"), literal(8 * (self._n_arguments - 1))), kind, 0)

    def binary(self, op: str, left: Register, right: Register | int) -> Register:
        right = literal(right, left.kind, left.lanes) if isinstance(right, int) else right
        return self.do("i1" if "cmp" in op else left.kind, left.lanes, f"{op} {left}, {right.name}")

    def smaller(self, left: Register, right: Register) -> Register:
        return self.call(left, "smin.i64", left, right)

    def convert(self, op: str, value: Register, kind: str) -> Register:
        return self.do(kind, value.lanes, f"{op} {value} to {type_of(kind, value.lanes)}")

    def select(self, condition: Register, chosen: Register, otherwise: Register) -> Register:
        return self.do(chosen.kind, chosen.lanes, f"select {condition}, {chosen}, {otherwise}")

    def shuffle(self, left: Register, right: Register, order: Iterable[int]) -> Register:
        indices = integers(order, "i32")
        return self.do(left.kind, indices.lanes, f"shufflevector {left}, {right}, {indices}")

    def splat(self, scalar: Register) -> Register:
        one = self.do(scalar.kind, 1, f"insertelement <1 x {scalar.kind}> poison, {scalar}, i32 0")
        return self.shuffle(one, one, [0] * self.lanes)

    def at(self, pointer: Register, offset: Register, unit: str = "i8") -> Register:
        return self.do("ptr", offset.lanes, f"getelementptr {unit}, {pointer}, {offset}")

    def load(self, pointer: Register, kind: str, lanes: int, mask: Register | None = None) -> Register:
        """From one address on, or from a vector of addresses. What the mask leaves out is not read, and is 0."""
        if mask is None and not pointer.lanes:
            return self.do(kind, lanes, f"load {type_of(kind, lanes)}, {pointer}, align 1")
        zeros, name = literal(0, kind, lanes), "gather" if pointer.lanes else "load"
        operands = pointer, literal(1, "i32"), mask or literal(1, "i1", lanes), zeros
        return self.call(zeros, f"masked.{name}.{zeros.suffix}.{pointer.suffix}", *operands)

    def store(self, pointer: Register, value: Register, mask: Register | None = None) -> None:
        if mask is None and not pointer.lanes:
            self._lines.append(f"store {value}, {pointer}, align 1")
            return
        operands = value, pointer, literal(1, "i32"), mask or literal(1, "i1", value.lanes)
        self.call(None, f"masked.{'scatter' if pointer.lanes else 'store'}.{value.suffix}.{pointer.suffix}", *operands)

    def first_lanes(self, count: Register) -> Register:
        """The mask of so many lanes."""
        count = self.convert("trunc", self.smaller(count, literal(self.lanes)), "i32")
        return self.binary("icmp slt", integers(range(self.lanes), "i32"), self.splat(count))

    def loop(
        self, end: Register, step: int, body: Callable[..., Sequence[Register]], *carried: Register
    ) -> Sequence[Register]:
        """``for index in range(0, end, step): carried = body(index, *carried)``, for an ``end`` above 0."""
        before, head, after = self._block, self._name(), self._name()
        self._lines += [f"br label %{head}", f"{head}:"]
        self._block, top, first = head, len(self._lines), [literal(0), *carried]
        current = [value._replace(name="%" + self._name()) for value in first]
        results = body(*current)
        index = self.binary("add", current[0], step)
        goes_on = self.binary("icmp slt", index, end)
        self._lines += [f"br {goes_on}, label %{head}, label %{after}", f"{after}:"]
        self._lines[top:top] = [
            f"{now.name} = phi {now.type} [{start.name}, %{before}], [{then.name}, %{self._block}]"
            for now, start, then in zip(current, first, [index, *results], strict=True)
        ]
        self._block = after
        return results

    def strips(
        self, size: Register, parts: tuple[bool, bool], body: Callable[..., Sequence[Register]], *carried: Register
    ) -> Sequence[Register]:
        """Call ``body(mask, index, *carried)`` for each vector along ``size`` elements. Whole vectors have no mask.

        :param parts: What :func:`strip_parts` says of the size.
        """
        end, results = self.binary("and", size, -self.lanes), carried
        if parts[0]:
            results = tuple(self.loop(end, self.lanes, lambda *state: body(None, *state), *results))
        return body(self.first_lanes(self.binary("sub", size, end)), end, *results) if parts[1] else results


def strip_parts(size: int, lanes: int) -> tuple[bool, bool]:
    """Whether so many elements fill any whole vector, and whether some are left over."""
    return size >= lanes, size % lanes > 0
