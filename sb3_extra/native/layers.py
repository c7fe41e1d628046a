"""The native forms of softmax, of the normalising layers, and of Adam's step."""

import math
from functools import partial
from typing import Any

from sb3_extra.native.code import FORMS, Code, axes, count, form
from sb3_extra.native.pointwise import lerp
from sb3_extra.native.values import Value, View, as_value, require


@form("_softmax")
def _softmax(code: Code, out: View, x: View, dim: int, _: bool) -> None:
    dims = axes(x, dim)
    powers = code.keep((x - code.reduce("max", x, dims)).apply("exp"))
    code.store(out, powers * code.keep(1 / code.sum(powers, dims)))


@form("_log_softmax")
def _log_softmax(code: Code, out: View, x: View, dim: int, _: bool) -> None:
    dims = axes(x, dim)
    shifted = x - code.reduce("max", x, dims)
    code.store(out, shifted - code.keep(code.sum(shifted.apply("exp"), dims).apply("log")))


@form("logsumexp.default")
def _logsumexp(code: Code, out: View, x: View, dims: list[int], keeps_dims: bool) -> None:
    dims, value = axes(x, dims), x.to(out.kind)
    top = code.reduce("max", value, dims)
    shift = code.keep(top.unless(abs(top).eq(math.inf), 0))
    code.store(out if keeps_dims else out.unsqueeze(*dims), code.sum((value - shift).apply("exp"), dims).apply("log") + shift)


@form("_softmax_backward_data")
def _softmax_backward(code: Code, out: View, grad: View, y: View, dim: int, _: Any) -> None:
    code.store(out, y * (grad - code.sum(grad * y, axes(y, dim))))


@form("_log_softmax_backward_data")
def _log_softmax_backward(code: Code, out: View, grad: View, y: View, dim: int, _: Any) -> None:
    code.store(out, grad - y.apply("exp") * code.sum(grad, axes(y, dim)))


def _moments(code: Code, x: View, dims: list[int]) -> tuple[View, View]:
    mean = code.mean(x, dims)
    centred = x - mean
    return mean, code.mean(centred * centred, dims)


def _affine(x: Value, weight: Value | None, bias: Value | None = None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@form("native_layer_norm")
def _layer_norm(code: Code, outs: Any, x: View, shape: list[int], weight: View | None, bias: View | None, eps: float) -> None:
    mean, variance = _moments(code, x, axes(x, range(-len(shape), 0)))
    scale = code.keep(1 / (variance + eps).apply("sqrt"))
    code.store(outs[1], mean)
    code.store(outs[2], scale)
    code.store(outs[0], _affine((x - mean) * scale, weight, bias))


@form("native_layer_norm_backward")
def _layer_norm_backward(
    code: Code, outs: Any, grad: View, x: View, shape: list[int], mean: View, scale: View, weight: View | None, *_: Any
) -> None:
    dims, rows = axes(x, range(-len(shape), 0)), list(range(len(x.shape) - len(shape)))
    normed, pulled = code.keep((x - mean) * scale), _affine(grad, weight)
    sums = code.sum(pulled * normed, dims), code.sum(_affine(grad, weight), dims)
    for out, value in zip(outs[1:], (grad * normed, grad), strict=True):
        if out is not None:
            code.store(out, code.sum(value, rows))
    along, level = (code.keep(total / count(x, dims)) for total in sums)
    code.store(outs[0], (pulled - level - (x - mean) * scale * along) * scale)


def _by_channel(x: View, vector: View | None) -> Any:
    return None if vector is None or not all(vector.shape) else vector.pick(0, *[None] * (len(x.shape) - 2))


@form("native_batch_norm.default")
def _batch_norm(code: Code, outs: Any, x: View, *rest: Any) -> None:
    weight, bias, running_mean, running_variance = (_by_channel(x, each) for each in rest[:4])
    (by_batch, momentum, eps), dims = rest[4:], [0, *range(2, len(x.shape))]
    mean, variance = _moments(code, x, dims) if by_batch else (running_mean, running_variance)
    scale = code.keep(1 / (variance + eps).apply("sqrt"))
    if by_batch:
        require((n := count(x, dims)) > 1)
        code.store(_by_channel(x, outs[1]), mean)
        code.store(_by_channel(x, outs[2]), scale)
        for running, new in ((running_mean, mean), (running_variance, variance * (n / (n - 1)))):
            if running is not None:
                code.store(running, new * momentum + running * (1 - momentum))
    code.store(outs[0], _affine(x - mean, code.keep(_affine(scale, weight)), bias))


@form("native_batch_norm_backward")
def _batch_norm_backward(code: Code, outs: Any, grad: View, x: View, *rest: Any) -> None:
    weight, running_mean, running_variance, mean, scale = (_by_channel(x, each) for each in rest[:5])
    (by_batch, eps, _), dims = rest[5:], [0, *range(2, len(x.shape))]
    if not by_batch:
        mean, scale = running_mean, code.keep(1 / (running_variance + eps).apply("sqrt"))
    n, level, along = count(x, dims), code.sum(grad, dims), code.sum(grad * (x - mean), dims)
    code.store(_by_channel(x, outs[1]), along * scale)
    code.store(_by_channel(x, outs[2]), level)
    pulled = grad - code.keep(level / n) - (x - mean) * code.keep(along * scale * scale / n) if by_batch else grad
    code.store(outs[0], pulled * code.keep(_affine(scale, weight)))


def _adam(is_decoupled: bool, code: Code, _: None, *arguments: Any) -> None:
    """Torch's fused step, which is skipped where ``found_inf`` is 1. The step counts have been raised already."""
    *tensors, _, steps, rate, beta1, beta2, decay, eps, amsgrad, maximize, grad_scale, found_inf = arguments
    require(not amsgrad and not maximize and grad_scale is None and beta1 > 0 and beta2 > 0)
    rate, is_skipped = as_value(rate, "float"), as_value(found_inf or 0, "float").eq(1)
    for weight, grad, mean, square, step in zip(*tensors, steps, strict=True):
        require(weight.kind == "float")
        # These are 1 - beta^step, without the cancellation.
        first, second = (-(step.to("float") * math.log(beta)).apply("expm1") for beta in (beta1, beta2))
        size, correction = code.keep(rate / first), code.keep(1 / second.apply("sqrt"))
        start = weight * (1 - rate * decay) if decay and is_decoupled else weight
        slope = grad + weight * decay if decay and not is_decoupled else grad
        code.store(mean, mean.where(is_skipped, lerp(mean, slope, 1 - beta1)))
        code.store(square, square.where(is_skipped, square * beta2 + slope * slope * (1 - beta2)))
        code.store(weight, weight.where(is_skipped, start - size * mean / (square.apply("sqrt") * correction + eps)))


FORMS.update(_fused_adam_=partial(_adam, False), _fused_adamw_=partial(_adam, True))
