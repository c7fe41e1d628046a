"""The native forms of sums, extremes, losses and matrix products."""

from functools import partial
from typing import Any

import torch as th

from sb3_extra.native.code import FORMS, Code, axes, count, form
from sb3_extra.native.loops import Statement
from sb3_extra.native.values import REAL, Value, View, as_value, require

# Each matrix of a batch is a node of its own, so a long batch goes to torch.
_LONGEST_BATCH = 16
_LONGEST_SEARCH = 256


def _kept(out: View, x: Value, dims: list[int]) -> View:
    """A reduction's result with the dimensions that were reduced, at a size of 1."""
    return out if len(out.shape) == len(x.shape) else out.unsqueeze(*dims)


def _reduce(how: str, code: Code, out: View, x: View, dims: Any = None, *_: Any) -> None:
    require(how != "add" or out.kind != "i1")
    dims = axes(x, dims)
    code.store(_kept(out, x, dims), code.reduce(how, x.to(out.kind), dims))


def _truth(how: str, code: Code, out: View, x: View, dims: Any = None, *_: Any) -> None:
    require(dims != [])
    dims = axes(x, dims)
    code.store(_kept(out, x, dims), code.reduce(how, x.to("i1"), dims))


@form("sum.default")
def _sum_all(code: Code, out: View, x: View, _: Any) -> None:
    _reduce("add", code, out, x)


@form("mean.dim")
def _mean(code: Code, out: View, x: View, dims: Any, *_: Any) -> None:
    dims = axes(x, dims)
    code.store(_kept(out, x, dims), code.mean(x.to(out.kind), dims))


@form("mean.default")
def _mean_all(code: Code, out: View, x: View, _: Any) -> None:
    _mean(code, out, x, None)


@form("var.correction")
def _variance(code: Code, out: View, x: View, dims: Any, correction: float | None, _: bool, root: bool = False) -> None:
    dims = axes(x, dims)
    centred = x - code.mean(x, dims)
    variance = code.sum(centred * centred, dims) / max(count(x, dims) - (1 if correction is None else correction), 0)
    code.store(_kept(out, x, dims), variance.apply("sqrt") if root else variance)


@form("linalg_vector_norm")
def _norm(code: Code, out: View, x: View, order: float, dims: Any = None, *_: Any) -> None:
    require(order == 2)
    dims, value = axes(x, dims), x.to(out.kind)
    code.store(_kept(out, x, dims), code.sum(value * value, dims).apply("sqrt"))


@form("_foreach_norm.Scalar")
def _norm_each(code: Code, outs: list[View], xs: list[View], order: float, _: Any) -> None:
    for out, x in zip(outs, xs, strict=True):
        _norm(code, out, x, order)


def _extreme(how: str, code: Code, outs: Any, x: View, dim: int | None, _: bool) -> None:
    """The value and the first position at which it stands. A NaN counts as the extreme."""
    require(dim is not None and x.shape and x.kind != "i1")
    dims = axes(x, dim)
    best, size = code.reduce(how, x, dims), count(x, dims)
    positions = View.of(th.arange(size)).pick(0, *[None] * (len(x.shape) - 1 - dims[0]))
    values, indices = outs if isinstance(outs, tuple) else (None, outs)
    code.store(values and _kept(values, x, dims), best)
    code.store(_kept(indices, x, dims), code.reduce("min", positions.where(x.eq(best) | x.ne(x), size), dims))


FORMS.update({"sum.dim_IntList": partial(_reduce, "add"), "std.correction": partial(_variance, root=True)})
FORMS.update(any=partial(_truth, "max"), all=partial(_truth, "min"))
for _how in ("max", "min"):
    FORMS.update(dict.fromkeys((f"a{_how}", f"{_how}.default"), partial(_reduce, _how)))
    FORMS.update(dict.fromkeys((f"arg{_how}", f"{_how}.dim"), partial(_extreme, _how)))


@form("cumsum.default")
def _cumsum(code: Code, out: View, x: View, dim: int, _: Any) -> None:
    require(x.shape and out.kind != "i1")
    (dim,) = axes(x, dim)
    order = [*(each for each in range(len(x.shape)) if each != dim), dim]
    code.in_order(Statement(out.pick(*order), Value("cumsum", out.kind, (x.pick(*order).to(out.kind),))))


@form("searchsorted.Tensor")
def _search(code: Code, out: View, ordered: View, x: View, _: bool, right: bool, side: str | None, sorter: Any) -> None:
    """Counts the smaller entries, which for a short list is quicker than halving it."""
    require(sorter is None and ordered.shape[-1] <= _LONGEST_SEARCH and ordered.dtype == x.dtype and x.shape)
    entries, values = ordered.unsqueeze(-2), x.unsqueeze(-1)
    is_before = ~(entries > values) if right or side == "right" else ~(entries >= values)
    code.store(out.unsqueeze(-1), code.sum(is_before.to("float"), [len(x.shape)]))


def _loss(code: Code, out: View, losses: Value, reduction: int) -> None:
    """:param reduction: 0 for none, 1 for the mean and 2 for the sum."""
    code.store(out, (code.mean if reduction == 1 else code.sum)(losses, axes(losses, None)) if reduction else losses)


def _loss_backward(code: Code, out: View, grad: View, slopes: Value, reduction: int) -> None:
    code.store(out, slopes * (1 / count(out, axes(out, None)) if reduction == 1 else 1) * grad)


@form("mse_loss")
def _squared_error(code: Code, out: View, x: View, target: View, reduction: int) -> None:
    error = x.to(out.kind) - target
    _loss(code, out, error * error, reduction)


@form("mse_loss_backward")
def _squared_error_backward(code: Code, out: View, grad: View, x: View, target: View, reduction: int) -> None:
    _loss_backward(code, out, grad, 2 * (x.to(out.kind) - target), reduction)


@form("smooth_l1_loss")
def _huber(code: Code, out: View, x: View, target: View, reduction: int, beta: float) -> None:
    size = abs(x.to(out.kind) - target)
    _loss(code, out, (0.5 * size * size / beta).where(size < beta, size - 0.5 * beta), reduction)


@form("smooth_l1_loss_backward")
def _huber_backward(code: Code, out: View, grad: View, x: View, target: View, reduction: int, beta: float) -> None:
    require(beta > 0)
    _loss_backward(code, out, grad, ((x.to(out.kind) - target) / beta).maximum(-1).minimum(1), reduction)


@form("dot", "mv")
def _dot(code: Code, out: View, left: View, vector: View) -> None:
    require(out.kind in REAL)
    code.store(out.unsqueeze(-1), code.sum(left * vector, [len(out.shape)]))


@form("mm.default", "bmm.default")
def _product(code: Code, out: View, left: View, right: View, bias: View | None = None) -> None:
    if len(out.shape) == 2:
        code.matmul(out, left, right, bias)
        return
    require(out.shape[0] <= _LONGEST_BATCH)
    biases = bias and bias.strided(out.shape, bias.strides_in(out.shape))
    for index in range(out.shape[0]):
        code.matmul(*(each.narrow(0, index, 1).pick(1, 2) for each in (out, left, right, biases) if each))


@form("addmm.default", "baddbmm.default")
def _product_with_bias(code: Code, out: View, bias: View, left: View, right: View, beta: float, alpha: float) -> None:
    if beta == alpha == 1:
        _product(code, out, left, right, bias)
        return
    _product(code, product := View.new(out.shape, th.float32), left, right)
    code.store(out, product * alpha + (bias * beta if beta else as_value(0, "float")))
