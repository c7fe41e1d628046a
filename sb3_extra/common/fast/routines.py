"""The quickest way to do one recorded operator again, into the result that it gave the first time.

On small arrays a call of NumPy costs a fifth of a call of torch, and on some processors it multiplies quicker too.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th

Step = Callable[[], Any]

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "reciprocal": np.reciprocal,
    "floor": np.floor,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
# torch's last bit can differ from NumPy's, and what was done in place at the first run can't be done again by NumPy.
_ROUNDED_APART = ("sqrt_", "reciprocal_", "div_")
_PRODUCTS = ("mm", "bmm", "mv", "addmm", "baddbmm")
_DTYPES = (th.float32, th.float64, th.int64, th.bool)
# From this many numbers on, the time of a call no longer counts, and torch's loops are the quicker ones.
_LARGE = 16_384


def _product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> Step:
    return partial(left.dot, right, out) if out.ndim <= 2 and out.flags.c_contiguous else partial(np.matmul, left, right, out)


def _float_steps(name: str, args: list[Any], out: np.ndarray) -> list[Step] | None:
    """For operands that all have the result's dtype."""
    in_place, first = name.endswith("_"), args[0]
    if name in _ROUNDED_APART or (out.size >= _LARGE and name not in _PRODUCTS):
        return None
    if (ufunc := _UFUNCS.get(name.removesuffix("_"))) and len(args) == ufunc.nin:
        return [partial(ufunc, *(np.asarray(value, out.dtype) for value in args), out=out)]
    if name in ("relu", "relu_"):
        return [partial(np.maximum, first, np.zeros_like(out), out=out)]  # With a scalar it is not vectorised.
    if name in ("clamp", "clamp_") and all(np.isscalar(end) or end is None for end in args[1:]):
        ends = [(ufunc, end) for ufunc, end in zip((np.maximum, np.minimum), args[1:], strict=False) if end is not None]
        return [partial(f, out if index else first, np.full_like(out, end), out=out) for index, (f, end) in enumerate(ends)]
    if in_place:
        return None
    if name in ("mm", "bmm", "mv"):
        return [_product(first, args[1], out)]
    if name in ("addmm", "baddbmm"):
        add = partial(np.add, out, first, out) if out.size < _LARGE else partial(th.from_numpy(out).add_, th.from_numpy(first))
        return [_product(args[1], args[2], out), add]
    if name == "sum" and len(args) > 1 and len(args[1] or ()) == 1 and first.ndim > 1 and out.flags.c_contiguous:
        axis = args[1][0] % first.ndim
        ones, rest = np.ones(first.shape[axis], out.dtype), out.reshape(first.shape[:axis] + first.shape[axis + 1 :])
        if axis == first.ndim - 2:
            return [partial(np.matmul, ones, first, rest)]
        if axis == first.ndim - 1:
            return [partial(np.matmul, first, ones, rest)]
    return None


def numpy_steps(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> list[Step] | None:
    """The operator in NumPy, on views of the same memory. None for one that is left to torch."""
    if not isinstance(result, th.Tensor):
        return None
    tensors = [value for value in (*args, result) if isinstance(value, th.Tensor)]
    if any(tensor.dtype not in _DTYPES for tensor in tensors):
        return None
    if name == "cat" and all(part.dtype == result.dtype and part.dim() == result.dim() for part in args[0]):
        axis = args[1] if len(args) > 1 else 0
        return [partial(np.concatenate, [part.numpy() for part in args[0]], axis, result.numpy())]
    *values, out = (value.numpy() if isinstance(value, th.Tensor) else value for value in (*args, result))
    if name in ("copy_", "clone", "_to_copy"):
        return [partial(out.__setitem__, ..., values[name == "copy_"])]
    if name in ("zero_", "zeros", "zeros_like", "new_zeros"):
        return [partial(out.fill, 0)]
    if kwargs or not values:
        return None
    if name == "argmax" and len(values) == 2:
        return [partial(values[0].argmax, values[1], out)]
    is_uniform = result.is_floating_point() and all(tensor.dtype == result.dtype for tensor in tensors)
    return _float_steps(name, values, out) if is_uniform else None


@functools.cache
def _out_variant(operator: Any) -> tuple[Any, list[str]] | None:
    """The overload that writes into given tensors, and its names for them, unless it only makes results and copies them."""
    arguments = [(argument.name, str(argument.type)) for argument in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        outputs = [argument.name for argument in overload._schema.arguments if argument.is_out]
        inputs = [(argument.name, str(argument.type)) for argument in overload._schema.arguments if not argument.is_out]
        if outputs and th.Tag.generated not in overload.tags and inputs == arguments:
            return overload.op, outputs
    return None


def torch_step(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Step:
    run = partial(operator.op, *args, **kwargs)
    if operator._schema.is_mutable:
        return run
    if operator is th.ops.aten._to_copy.default:
        return partial(result.copy_, args[0])
    results = result if isinstance(result, tuple) else (result,)
    # A loss's reduction uses its output as scratch space of another size.
    if all(isinstance(each, th.Tensor) and each.dim() for each in results) and (variant := _out_variant(operator)):
        return partial(variant[0], *args, **kwargs, **dict(zip(variant[1], results, strict=True)))
    if isinstance(result, th.Tensor):
        return lambda: result.copy_(run())
    keeps_workspace = th.is_grad_enabled()  # A recurrent layer's kernel looks at this.

    def step() -> None:
        with th.set_grad_enabled(keeps_workspace):
            for old, new in zip(result, run(), strict=True):
                if old is not None:
                    old.copy_(new)

    return step
