"""The native forms of elementwise operators, copies and fills. The parameters are named as in torch's schemas."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch as th

from sb3_extra.native.code import FORMS, Code, form
from sb3_extra.native.values import KINDS, REAL, Value, View, as_value, require


def _scaled(value: Value, factor: float) -> Value:
    return value if factor == 1 else value * factor


def _divide(x: Value, other: Value, rounding_mode: str | None = None) -> Value:
    require(rounding_mode is None and x.kind in REAL)
    return x / other


def _power(x: Value, exponent: float) -> Value:
    require(exponent in (1, 2, 3) or (exponent in (0.5, -0.5, -1, -2) and x.kind in REAL))
    size = x.apply("sqrt") if abs(exponent) == 0.5 else math.prod([x] * (int(abs(exponent)) - 1), start=x)
    return size if exponent > 0 else 1 / size


def _clamp(x: Value, low: Any, high: Any) -> Value:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


def lerp(start: Value, end: Value, weight: Any) -> Value:
    """From the nearer end, as in torch, so that a weight of 1 gives ``end`` exactly."""
    if isinstance(weight, Value):
        return (start + weight * (end - start)).where(abs(weight) < 0.5, end - (end - start) * (1 - weight))
    return start + (end - start) * weight if abs(weight) < 0.5 else end - (end - start) * (1 - weight)


def _log1p(x: Value) -> Value:
    """The second factor undoes the rounding of 1 + x."""
    u = x + 1
    return (u.apply("log") * (x / (u - 1))).unless(u.eq(1) | u.eq(math.inf), x)


def _tanh(x: Value) -> Value:
    t = (2 * abs(x).minimum(20)).apply("expm1")
    return (t / (t + 2)).apply("copysign", x)


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + (-x).apply("exp"))


def _sign(x: Value) -> Value:
    return (x > 0).to(x.kind) - (x < 0)


def _whole(function: str, x: Value) -> Value:
    return x.apply(function) if x.kind in REAL else x


def _softplus(x: Value, beta: float, threshold: float) -> Value:
    return x.where(x * beta > threshold, _log1p((x * beta).apply("exp")) / beta)


def _softplus_backward(grad: Value, x: Value, beta: float, threshold: float) -> Value:
    z = (x * beta).apply("exp")
    return grad.where(x * beta > threshold, grad * z / (z + 1))


def _elu_backward(grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value) -> Value:
    slope = x + alpha * scale if is_result else (x * input_scale).apply("exp") * (alpha * scale)
    return (grad * input_scale * slope).where(x <= 0, grad * scale)


#: Computed in the dtype of the result. The number says how many of the first arguments may be plain numbers.
_ARITHMETIC: dict[str, tuple[int, Callable[..., Value]]] = {
    "add": (2, lambda x, other, alpha: x + _scaled(other, alpha)),
    "sub": (2, lambda x, other, alpha: x - _scaled(other, alpha)),
    "rsub": (2, lambda x, other, alpha: other - _scaled(x, alpha)),
    "mul": (2, operator.mul),
    "div": (2, _divide),
    "neg": (0, operator.neg),
    "abs": (0, abs),
    "reciprocal": (0, lambda x: 1 / x),
    "pow.Tensor_Scalar": (0, _power),
    "pow_.Scalar": (0, _power),
    "addcmul": (0, lambda x, a, b, value: x + _scaled(a, value) * b),
    "addcdiv": (0, lambda x, a, b, value: x + _scaled(a, value) / b),
    "lerp": (0, lerp),
    "maximum": (0, lambda x, other: x.maximum(other)),
    "minimum": (0, lambda x, other: x.minimum(other)),
    "clamp": (0, _clamp),
    "clamp_min": (0, lambda x, low: x.maximum(low)),
    "clamp_max": (0, lambda x, high: x.minimum(high)),
    "sign": (0, _sign),
    "sgn": (0, _sign),
    "copysign": (0, lambda x, other: x.apply("copysign", other)),
    "floor": (0, partial(_whole, "floor")),
    "ceil": (0, partial(_whole, "ceil")),
    "trunc": (0, partial(_whole, "trunc")),
    "round.default": (0, partial(_whole, "rint")),
    "sqrt": (0, lambda x: x.apply("sqrt")),
    "rsqrt": (0, lambda x: 1 / x.apply("sqrt")),
    "exp": (0, lambda x: x.apply("exp")),
    "expm1": (0, lambda x: x.apply("expm1")),
    "log": (0, lambda x: x.apply("log")),
    "sin": (0, lambda x: x.apply("sin")),
    "cos": (0, lambda x: x.apply("cos")),
    "log1p": (0, _log1p),
    "special_entr": (0, lambda x: (-x * x.apply("log")).unless(x.eq(0), 0).unless(x < 0, -math.inf)),
    "relu": (0, lambda x: x.unless(x < 0, 0)),
    "threshold_backward": (0, lambda grad, x, threshold: grad.unless(x <= threshold, 0)),
    "leaky_relu": (0, lambda x, slope: x.where(x > 0, x * slope)),
    "leaky_relu_backward": (0, lambda grad, x, slope, _: grad.where(x > 0, grad * slope)),
    "elu": (0, lambda x, alpha, scale, inner: ((x * inner).apply("expm1") * (alpha * scale)).where(x <= 0, x * scale)),
    "elu_backward": (0, _elu_backward),
    "tanh": (0, _tanh),
    "tanh_backward": (0, lambda grad, y: grad * (1 - y * y)),
    "sigmoid": (0, _sigmoid),
    "sigmoid_backward": (0, lambda grad, y: grad * (1 - y) * y),
    "silu": (0, lambda x: x * _sigmoid(x)),
    "silu_backward": (0, lambda grad, x: grad * (s := _sigmoid(x)) * (1 + x * (1 - s))),
    "softplus": (0, _softplus),
    "softplus_backward": (0, _softplus_backward),
    "where": (3, lambda condition, x, other: x.where(condition, other)),
    "masked_fill": (0, lambda x, mask, value: x.unless(mask, value)),
    "bitwise_and": (2, operator.and_),
    "bitwise_or": (2, operator.or_),
    "bitwise_xor": (2, operator.xor),
}


def _arithmetic(n_operands: int, formula: Callable[..., Value], code: Code, out: View, *arguments: Any) -> None:
    kind = "i64" if out.kind == "i1" else out.kind

    def converted(position: int, argument: Any) -> Any:
        return as_value(argument, kind) if position < n_operands or isinstance(argument, Value) else argument

    code.store(out, formula(*(converted(*each) for each in enumerate(arguments))))


def _compare(compare: Callable[[Value, Value], Value], code: Code, out: View, x: View, other: Any) -> None:
    def stand_in(each: Any) -> Any:
        return th.empty((1,) * len(each.shape[:1]), dtype=each.dtype) if isinstance(each, View) else each

    dtype = th.result_type(stand_in(x), stand_in(other))
    kind = "i64" if dtype == th.bool else KINDS[dtype]
    left, right = as_value(x, kind), as_value(other, kind)
    if dtype == th.bfloat16:
        left, right = (Value("round", kind, (each,), dtype) for each in (left, right))
    code.store(out, compare(left, right))


def _logical(formula: Callable[..., Value], code: Code, out: View, *operands: View) -> None:
    code.store(out, formula(*(operand.to("i1") for operand in operands)))


FORMS.update({name: partial(_arithmetic, *entry) for name, entry in _ARITHMETIC.items()})
FORMS.update({name: partial(_compare, getattr(operator, name)) for name in ("lt", "le", "gt", "ge")})
FORMS.update(eq=partial(_compare, Value.eq), ne=partial(_compare, Value.ne))
FORMS.update({f"logical_{name}": partial(_logical, getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")})
FORMS.update(logical_not=partial(_logical, operator.invert))


@form("bitwise_not")
def _bitwise_not(code: Code, out: View, x: View) -> None:
    code.store(out, ~x)


@form("isnan")
def _isnan(code: Code, out: View, x: View) -> None:
    code.store(out, x.ne(x) if x.kind in REAL else False)


@form("clone", "_to_copy")
def _clone(code: Code, out: View, x: View, *_: Any) -> None:
    code.store(out, x)


@form("copy", "fill", "full", "full_like")
def _copy(code: Code, out: View, _: Any, source: Any, *__: Any) -> None:
    code.store(out, source)


@form("zero", "zeros", "zeros_like", "new_zeros")
def _zero(code: Code, out: View, *_: Any) -> None:
    code.store(out, 0)


@form("_foreach_lerp_.Scalar")
def _lerp_each(code: Code, _: None, starts: list[View], ends: list[View], weight: float) -> None:
    for start, end in zip(starts, ends, strict=True):
        code.store(start, lerp(start, end.to(start.kind), weight))


def _each(formula: Callable[..., Value], code: Code, outs: Any, xs: list[View], others: Any, alpha: float = 1) -> None:
    """:param others: One for all, or a list."""
    for index, (out, x) in enumerate(zip(outs or xs, xs, strict=True)):
        other = others[index] if isinstance(others, list) else others
        require(out.kind in REAL)
        code.store(out, formula(x.to(out.kind), _scaled(as_value(other, out.kind), alpha)))


FORMS.update({f"_foreach_{name}": partial(_each, getattr(operator, name)) for name in ("add", "sub", "mul")})
