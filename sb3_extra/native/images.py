"""The native forms of convolution and pooling in two dimensions. Their work is laid out with the channels innermost."""

import itertools
import math
from typing import Any, NamedTuple

import torch as th

from sb3_extra.native.code import Code, form
from sb3_extra.native.loops import Statement
from sb3_extra.native.matmul import Product
from sb3_extra.native.values import Shape, View, require

# The gradient of the weights is summed over about so many positions at a time, whose inputs then fit in the cache.
_POSITIONS_AT_ONCE = 1024


class _Window(NamedTuple):
    """Each of these is a pair, for the height and the width."""

    size: Any
    stride: Any
    padding: Any
    dilation: Any

    def padded(self, code: Code, shape: Shape, fill: float) -> tuple[View, View]:
        """New images (B, C, H, W) with a border of this value, and the part inside the border, which is not filled."""
        (b, c, h, w), (top, left) = shape, self.padding
        whole = View.new((b, h + 2 * top, w + 2 * left, c), th.float32).pick(0, 3, 1, 2)
        for dim, border, size in ((2, top, h), (3, left, w)):
            for start in (0, border + size):
                code.store(whole.narrow(dim, start, border), fill)
        return whole, whole.narrow(2, top, h).narrow(3, left, w)

    def with_border(self, code: Code, images: View, fill: float) -> View:
        if not any(self.padding):
            return images
        whole, inside = self.padded(code, images.shape, fill)
        code.store(inside, images)
        return whole

    def patches(self, images: View, positions: Shape) -> View:
        """(B, C, H, W) -> (B, rows, columns, height, width, C), where the window stands at rows by columns positions."""
        batch, channel, down, across = images.strides
        steps = down * self.stride[0], across * self.stride[1], down * self.dilation[0], across * self.dilation[1]
        return images.strided((images.shape[0], *positions, *self.size, images.shape[1]), (batch, *steps, channel))


def _window(*pairs: Any) -> _Window:
    return _Window(*((*pair, *pair)[:2] for pair in pairs))


def _offsets(view: View, *dims: int) -> View:
    """The offset in bytes of each index along these dimensions, as one list."""
    steps = [th.arange(view.shape[dim]) * view.strides[dim] * view.dtype.itemsize for dim in dims]
    return View.of(th.cartesian_prod(*steps).sum(1))


def _is_dense(view: View) -> bool:
    return view.strides_in(view.shape) == View.new(view.shape, view.dtype).strides_in(view.shape)


def _matrix(code: Code, view: View, n_row_dims: int) -> View:
    n_rows, n_columns = math.prod(view.shape[:n_row_dims]), math.prod(view.shape[n_row_dims:])
    return (view if _is_dense(view) else code.keep(view)).strided((n_rows, n_columns), (n_columns, 1))


def _filters(code: Code, weight: View) -> tuple[View, tuple[int, ...]]:
    """The weights as a matrix with a row for each filter, and the dimensions of the patches that its columns run over."""
    return (
        (_matrix(code, weight, 1), (5, 3, 4)) if _is_dense(weight) else (_matrix(code, weight.pick(0, 2, 3, 1), 1), (3, 4, 5))
    )


def _plain_window(x: View, weight: View, options: tuple) -> _Window:
    stride, padding, dilation, transposed, _, groups = options[:6]
    require(len(x.shape) == 4 and x.dtype == th.float32 and all(x.shape) and not transposed and groups == 1)
    return _window(weight.shape[2:], stride, padding, dilation)


@form("convolution")
def _convolution(code: Code, out: View, x: View, weight: View, bias: View | None, *options: Any) -> None:
    """The product of the patches and the filters. The patches are read where they lie, through lists of offsets."""
    window = _plain_window(x, weight, options)
    patches, (filters, dims) = window.patches(window.with_border(code, x, 0), out.shape[2:]), _filters(code, weight)
    out = out.pick(0, 2, 3, 1)
    result = out if _is_dense(out) else View.new(out.shape, th.float32)
    offsets = _offsets(patches, 0, 1, 2), _offsets(patches, *dims)
    bias = bias if bias is None or _is_dense(bias) else code.keep(bias)
    code.nodes.append(Product(_matrix(code, result, 3), patches, filters.pick(1, 0), bias, offsets))
    if result is not out:
        code.store(out, result)


@form("convolution_backward")
def _convolution_backward(code: Code, outs: Any, grad: View, x: View, weight: View, _: Any, *options: Any) -> None:
    window = _plain_window(x, weight, options)
    positions, pulls = grad.shape[2:], _matrix(code, grad.pick(0, 2, 3, 1), 3)
    n_positions, n_filters = pulls.shape
    if outs[2] is not None:
        code.store(outs[2], code.sum(pulls, [0]))
    if outs[1] is not None:
        patches = window.patches(window.with_border(code, x, 0), positions)
        within, at, starts = _offsets(patches, 3, 4, 5), _offsets(patches, 0, 1, 2), range(0, n_positions, _POSITIONS_AT_ONCE)
        parts = View.new((len(starts), within.shape[0], n_filters), th.float32)
        for index, start in enumerate(starts):
            some = 0, start, min(_POSITIONS_AT_ONCE, n_positions - start)
            part = parts.narrow(0, index, 1).pick(1, 2)
            code.nodes.append(Product(part, patches, pulls.narrow(*some), None, (within, at.narrow(*some))))
        target = outs[1].pick(2, 3, 1, 0)
        code.store(target, code.sum(parts, [0]).strided(target.shape, View.new(target.shape, th.float32).strides))
    if outs[0] is not None:
        whole, inside = window.padded(code, x.shape, 0)
        code.store(inside, 0)
        patches = window.patches(whole, positions)
        shares = View.new(patches.shape, th.float32)
        code.matmul(_matrix(code, shares, 3), pulls, _matrix(code, weight.pick(0, 2, 3, 1), 1))
        for row, column in itertools.product(*map(range, window.size)):  # Patches overlap, so one cell of them at a time.
            cells, share = (each.narrow(3, row, 1).narrow(4, column, 1) for each in (patches, shares))
            code.store(cells, cells + share)
        code.store(outs[0], inside)


@form("max_pool2d_with_indices")
def _max_pool(code: Code, outs: Any, x: View, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> None:
    require(len(x.shape) == 4 and x.dtype == th.float32 and not ceil_mode)
    window, (height, width), positions = _window(size, stride or size, padding, dilation), x.shape[2:], outs[0].shape[2:]
    patches = window.patches(window.with_border(code, x, -math.inf), positions)
    border = (window.padding[1],) * 2 + (window.padding[0],) * 2
    numbered = th.constant_pad_nd(th.arange(height * width, dtype=th.float32).view(1, 1, height, width), border, math.inf)
    best = code.reduce("max", patches, [3, 4])
    is_best = patches.eq(best) | patches.ne(patches)
    first = code.reduce("min", window.patches(View.of(numbered), positions).where(is_best, math.inf), [3, 4])
    for out, result in zip(outs, (best, first), strict=True):
        code.store(out, result.pick(0, 5, 1, 2))


@form("max_pool2d_with_indices_backward")
def _max_pool_backward(code: Code, out: View, grad: View, *arguments: Any) -> None:
    require(len(out.shape) == 4 and out.strides[2] == out.shape[3] * out.strides[3])
    offsets = arguments[-1].pick(0, 2, 3, 1).checked(out.shape[2] * out.shape[3]) * out.strides[3]
    code.store(out, 0)
    code.in_order(Statement(out.pick(0, None, None, 1), grad.pick(0, 2, 3, 1), "add", offsets))
