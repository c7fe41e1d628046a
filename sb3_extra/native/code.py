"""What the native form of an operator is written with, and the table of those forms."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch as th

from sb3_extra.native.loops import Loop, Statement
from sb3_extra.native.machine import Processor
from sb3_extra.native.matmul import Product
from sb3_extra.native.tasks import Node
from sb3_extra.native.values import Value, View, as_value, require

#: By "name.overload", or by the name for all of its overloads. An operator that works in place has the form of its twin.
#: Each takes a ``Code``, the result's views, and all the arguments of the operator's schema in order, with views for tensors.
FORMS: dict[str, Callable[..., None]] = {}

_DTYPES = {"float": th.float32, "double": th.float64, "i64": th.int64, "i1": th.bool}
# With fewer rows than this, packing the right matrix costs more than it saves.
_FEWEST_ROWS = 3
Form = TypeVar("Form", bound=Callable[..., None])


def form(*names: str) -> Callable[[Form], Form]:
    def register(function: Form) -> Form:
        FORMS.update(dict.fromkeys(names, function))
        return function

    return register


def axes(value: Value, dims: int | Iterable[int] | None) -> list[int]:
    """Torch's ``dim`` argument as a list of positions, where none means all."""
    rank = len(value.shape)
    return sorted({dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}) if rank else []


def count(value: Value, dims: Sequence[int]) -> int:
    return math.prod(value.shape[dim] for dim in dims)


class Code:
    """Collects the nodes of one operator."""

    def __init__(self, processor: Processor) -> None:
        self.processor, self.nodes = processor, list[Node]()

    def store(self, target: View | None, value: Any) -> None:
        """:param target: None, or an empty view, for a result that wasn't asked for."""
        if target is not None and all(target.shape):
            self.nodes.append(Loop(Statement(target, as_value(value, target.kind))))

    def keep(self, value: Value, dtype: th.dtype | None = None) -> View:
        """Compute a value once, where it would otherwise be computed again for each use and each broadcast element."""
        self.store(kept := View.new(value.shape, dtype or _DTYPES[value.kind]), value)
        return kept

    def reduce(self, how: str, value: Value, dims: Sequence[int]) -> View:
        """The sum ("add"), "max" or "min" over these dimensions, which stay with a size of 1."""
        target = View.new(tuple(1 if dim in dims else size for dim, size in enumerate(value.shape)), _DTYPES[value.kind])
        self.nodes.append(Loop(Statement(target, value, how)))
        return target

    def sum(self, value: Value, dims: Sequence[int]) -> View:
        return self.reduce("add", value, dims)

    def mean(self, value: Value, dims: Sequence[int]) -> View:
        return self.keep(self.sum(value, dims) / count(value, dims))

    def in_order(self, statement: Statement) -> None:
        self.nodes.append(Loop(statement, in_order=True))

    def matmul(self, out: View, left: View, right: View, bias: View | None = None) -> None:
        """``out = left @ right + bias`` for matrices. The result overlaps none of the others."""
        (m, k), n = left.shape, right.shape[1]
        require(left.kind == "float" and k)
        if k == 1 or (n == 1 and left.strides[1] == 1) or (m < _FEWEST_ROWS and right.strides[0] == 1):
            total = self.sum(left.pick(0, None, 1) * right.pick(None, 1, 0), [2]).pick(0, 1)
            self.store(out, total if bias is None else total + bias)
            return
        if left.dtype == right.dtype == th.bfloat16 and k % 2 == 0 and self.processor.has_bfloat16:
            left, right = self._in_pairs(left.pick(1, 0)).pick(1, 0), self._in_pairs(right)
        else:
            left, right = (each if each.dtype == th.float32 else self._copy(each) for each in (left, right))
        right = right if 1 in right.strides else self.keep(right, right.dtype)
        row = None if bias is None or bias.dtype != th.float32 else bias.strided(out.shape, bias.strides_in(out.shape))
        row = row.pick(1) if row is not None and row.strides == (0, 1) else None
        is_direct = out.dtype == th.float32 and (out.strides[1] == 1 or n == 1) and (bias is None or row is not None)
        result = out if is_direct else View.new(out.shape, th.float32)
        self.nodes.append(Product(result, left, right, row))
        if not is_direct:
            self.store(out, result if bias is None or row is not None else result + bias)

    def _copy(self, matrix: View) -> View:
        """In float32, and transposed in memory if it was."""
        return self.keep(matrix.pick(1, 0)).pick(1, 0) if matrix.strides[0] == 1 else self.keep(matrix)

    def _in_pairs(self, matrix: View) -> View:
        """A bfloat16 matrix (k, n) as one (k / 2, n) of int32, each of which holds a number and the one below it."""
        (k, n), (down, across) = matrix.shape, matrix.strides
        if down == 1 and across % 2 == 0 and matrix.offset % 2 == 0:
            return View(matrix.buffer, th.int32, matrix.offset // 2, (k // 2, n), (1, across // 2))
        first, second = (matrix.narrow(0, start, k // 2, 2).bits("i32") for start in (0, 1))
        return self.keep((second | ((first >> 16) & 0xFFFF)).to("i64"), th.int32)
