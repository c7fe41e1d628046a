"""Formulas over strided memory. Building one computes nothing."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import torch as th

Shape = tuple[int, ...]

#: The LLVM type in which each dtype is computed. A narrower dtype is rounded or wrapped when it is stored.
KINDS = {
    th.float32: "float",
    th.bfloat16: "float",
    th.float64: "double",
    th.bool: "i1",
    **dict.fromkeys((th.int64, th.int32, th.int16, th.int8, th.uint8), "i64"),
}
REAL = ("float", "double")


class Unsupported(Exception):
    """This use of an operator has no native form, so torch runs it."""


def require(condition: Any) -> None:
    if not condition:
        raise Unsupported


def _broadcast(left: Shape, right: Shape) -> Shape:
    if left == right or not right:
        return left
    return tuple(map(max, zip_longest(reversed(left), reversed(right), fillvalue=1)))[::-1]


def _operator(name: str, is_swapped: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        other = as_value(other, self.kind)
        kind = "i1" if name in ("eq", "ne", "lt", "le", "gt", "ge") else self.kind
        return Value(name, kind, (other, self) if is_swapped else (self, other))

    return method


class Value:
    """An elementwise formula, which broadcasts as in torch. The right operand is converted to the left one's kind."""

    __slots__ = "data", "kind", "op", "operands", "shape"
    shape: Shape

    def __init__(self, op: str, kind: str, operands: tuple["Value", ...] = (), data: Any = None) -> None:
        shape: Shape = ()
        for operand in operands:
            shape = _broadcast(operand.shape, shape)
        self.op, self.kind, self.operands, self.data, self.shape = op, kind, operands, data, shape

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    eq, ne = _operator("eq"), _operator("ne")
    #: As in torch, a NaN on either side gives a NaN.
    maximum, minimum = _operator("max"), _operator("min")

    def __neg__(self) -> "Value":
        return self.apply("fneg") if self.kind in REAL else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.apply("fabs") if self.kind in REAL else self.maximum(-self)

    def to(self, kind: str) -> "Value":
        return self if kind == self.kind else Value("cast", kind, (self,))

    def bits(self, kind: str) -> "Value":
        return Value("bitcast", kind, (self,))

    def apply(self, function: str, *others: Any) -> "Value":
        """One of LLVM's functions of reals, or of those in ``elementary``, which are for float32 alone."""
        require(self.kind == "float" if function in ("exp", "expm1", "log", "sin", "cos") else self.kind in REAL)
        return Value(function, self.kind, (self, *(as_value(other, self.kind) for other in others)))

    def where(self, condition: "Value", otherwise: Any) -> "Value":
        return Value("select", self.kind, (condition.to("i1"), self, as_value(otherwise, self.kind)))

    def unless(self, condition: "Value", instead: Any) -> "Value":
        return as_value(instead, self.kind).where(condition, self)

    def checked(self, size: int) -> "Value":
        """This index. One that is not from 0 to ``size`` - 1 is replaced by 0, and ends the program with an error."""
        return Value("checked", "i64", (self.to("i64"), as_value(size, "i64")))


def as_value(value: Any, kind: str) -> Value:
    if isinstance(value, Value):
        return value.to(kind)
    require(isinstance(value, (int, float)))
    return Value("number", kind, (), float(value) if kind in REAL else int(bool(value) if kind == "i1" else value))


class Buffer:
    """A block of memory. One without a ``storage`` holds an intermediate result, and is given its place last."""

    __slots__ = "address", "n_bytes", "storage"

    def __init__(self, n_bytes: int, storage: th.UntypedStorage | None = None) -> None:
        self.n_bytes, self.storage = n_bytes, storage
        self.address = 0 if storage is None else storage.data_ptr()


class View(Value):
    """What a tensor is to its storage. The offset and the strides count elements."""

    __slots__ = "buffer", "dtype", "offset", "strides"

    def __init__(self, buffer: Buffer, dtype: th.dtype, offset: int, shape: Iterable[int], strides: Iterable[int]) -> None:
        require(dtype in KINDS)
        self.op, self.kind, self.operands, self.data, self.shape = "load", KINDS[dtype], (), None, tuple(shape)
        self.buffer, self.dtype, self.offset, self.strides = buffer, dtype, offset, tuple(strides)

    @classmethod
    def new(cls, shape: Shape, dtype: th.dtype) -> "View":
        strides = [1]
        for size in reversed(shape):
            strides.insert(0, strides[0] * size)
        return cls(Buffer(strides[0] * dtype.itemsize), dtype, 0, shape, strides[1:])

    @classmethod
    def of(cls, tensor: th.Tensor, buffer: Buffer | None = None) -> "View":
        buffer = buffer or Buffer(0, tensor.untyped_storage())
        return cls(buffer, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset * self.dtype.itemsize

    def strided(self, shape: Iterable[int], strides: Iterable[int], skipped: int = 0) -> "View":
        return View(self.buffer, self.dtype, self.offset + skipped, shape, strides)

    def strides_in(self, shape: Shape) -> Shape:
        """Its strides once it is broadcast to that shape."""
        own = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return ((0,) * len(shape) + own)[len(own) :]

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.strided(shape, strides, start * self.strides[dim])

    def pick(self, *dims: int | None) -> "View":
        """These dimensions in this order. None adds one of size 1, and one that is left out stays at its first index."""
        shape = [1 if dim is None else self.shape[dim] for dim in dims]
        return self.strided(shape, [0 if dim is None else self.strides[dim] for dim in dims])

    def unsqueeze(self, *dims: int) -> "View":
        """:param dims: Where the new dimensions are in the result."""
        rank, own = len(self.shape) + len(dims), iter(range(len(self.shape)))
        added = {dim % rank for dim in dims}
        return self.pick(*(None if dim in added else next(own) for dim in range(rank)))

    def take(self, offsets: Value) -> Value:
        """For each element, the one that lies so many elements further on in memory."""
        value = Value("take", self.kind, (offsets,), self)
        value.shape = _broadcast(self.shape, offsets.shape)
        return value
