"""The native forms of operators that move elements about. Every index from a tensor is checked before it is used."""

from collections.abc import Sequence
from typing import Any

from sb3_extra.native.code import Code, axes, form
from sb3_extra.native.loops import Statement
from sb3_extra.native.values import Value, View, as_value, require


@form("cat.default")
def _cat(code: Code, out: View, parts: list[View], dim: int) -> None:
    start = 0
    for part in parts:
        if all(part.shape):
            code.store(out.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]


@form("stack")
def _stack(code: Code, out: View, parts: list[View], dim: int) -> None:
    _cat(code, out, [part.unsqueeze(dim) for part in parts], dim)


@form("flip")
def _flip(code: Code, out: View, x: View, dims: list[int]) -> None:
    for dim in axes(x, dims) if dims else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    code.store(out, x)


@form("select_backward")
def _select_backward(code: Code, out: View, grad: View, _: Any, dim: int, index: int) -> None:
    code.store(out, 0)
    code.store(out.narrow(dim, index % out.shape[dim], 1), grad.unsqueeze(dim))


@form("slice_backward")
def _slice_backward(code: Code, out: View, grad: View, _: Any, dim: int, start: int, end: int, step: int) -> None:
    positions = range(out.shape[dim])[start:end:step]
    if len(positions) < out.shape[dim]:
        code.store(out, 0)
    code.store(out.narrow(dim, positions.start, len(positions), step), grad)


@form("constant_pad_nd")
def _pad(code: Code, out: View, x: View, widths: list[int], value: float) -> None:
    require(min(widths, default=0) >= 0)
    code.store(out, value)
    for back, before in enumerate(widths[::2], 1):
        out = out.narrow(-back, before, x.shape[-back])
    code.store(out, x)


def _along(x: View, dim: int, index: View) -> tuple[View, Value]:
    """Where the indices along a dimension count from, and how many elements on each of them points."""
    require(x.shape and len(x.shape) == len(index.shape) and all(x.shape))
    strides = list(x.strides)
    strides[dim] = 0
    return x.strided(index.shape, strides), index.checked(x.shape[dim]) * x.strides[dim]


@form("gather.default")
def _gather(code: Code, out: View, x: View, dim: int, index: View, _: bool) -> None:
    starts, offsets = _along(x, dim, index)
    code.store(out, starts.take(offsets))


@form("scatter.src", "scatter.value", "scatter_.src", "scatter_.value")
def _scatter(code: Code, out: View, x: View, dim: int, index: View, source: Any, how: str | None = None) -> None:
    require(how is None or out.kind != "i1")
    starts, offsets = _along(out, dim, index)
    if x.buffer is not out.buffer:
        code.store(out, x)
    source = source.strided(index.shape, source.strides) if isinstance(source, View) else source
    code.in_order(Statement(starts, as_value(source, out.kind), how, offsets))


@form("scatter_add")
def _scatter_add(code: Code, out: View, x: View, dim: int, index: View, source: View) -> None:
    _scatter(code, out, x, dim, index, source, "add")


@form("index_add")
def _index_add(code: Code, out: View, x: View, dim: int, index: View, source: View, alpha: float) -> None:
    require(alpha == 1 and x.shape and len(index.shape) == 1 and len(source.shape) == len(x.shape))
    strides = [index.strides[0] * (each == dim % len(x.shape)) for each in range(len(x.shape))]
    _scatter_add(code, out, x, dim, index.strided(source.shape, strides), source)


def _pick(code: Code, out: View, x: View, first: int, indices: Sequence[View], wraps: bool) -> None:
    """``x[:, ..., *indices]``, with the first of the indices at dimension ``first``."""
    require(x.shape and all(x.shape))
    end, offsets = first + len(indices), as_value(0, "i64")
    n_after = len(x.shape) - end
    for dim, index in enumerate(indices, first):
        position = index.pick(*range(len(index.shape)), *[None] * n_after).to("i64")
        position = (position + x.shape[dim]).where(position < 0, position) if wraps else position
        offsets = offsets + position.checked(x.shape[dim]) * x.strides[dim]
    n_picked = len(out.shape) - first - n_after
    code.store(out, x.pick(*range(first), *[None] * n_picked, *range(end, len(x.shape))).take(code.keep(offsets)))


@form("index.Tensor")
def _index(code: Code, out: View, x: View, indices: list[View | None]) -> None:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    require(dims[-1] - dims[0] == len(dims) - 1)
    _pick(code, out, x, dims[0], [index for index in indices if index is not None], wraps=True)


@form("index_select.default")
def _index_select(code: Code, out: View, x: View, dim: int, index: View) -> None:
    require(x.shape)
    _pick(code, out, x, dim % len(x.shape), [index], wraps=False)


@form("embedding")
def _embedding(code: Code, out: View, weight: View, index: View, *_: Any) -> None:
    _pick(code, out, weight, 0, [index], wraps=False)
