"""Each native operator against torch, with random shapes, strides, infinities and NaNs."""

import itertools
import zlib
from functools import partial

import pytest
import torch as th
from torch.nn import functional as F

from sb3_extra.native.code import FORMS
from sb3_extra.native.recording import Recording, schema_of
from tests.native.helpers import Draw, assert_like_torch, compiled, machines

INTEGERS = [th.int64, th.int32, th.int16, th.int8, th.uint8]
DTYPES = [th.float32, th.float64, th.bfloat16, th.bool, *INTEGERS]


def on(function, n_tensors=1, **options):
    """A case of tensors that broadcast to the first."""

    def case(draw):
        first = draw(*draw.shape(), **options)
        return partial(function, first, *(draw.like(first, **options) for _ in range(n_tensors - 1)))

    return case


def with_gradients(draw, function, *inputs):
    inputs = [each.requires_grad_() for each in inputs]
    with th.no_grad():
        pull = draw(*function(*inputs).shape)
    return lambda: (result := function(*inputs), th.autograd.grad(result, inputs, pull.to(result.dtype)))


def both_ways(function, n_tensors=1):
    def case(draw):
        shape = draw.shape()
        return with_gradients(draw, function, *(draw(*shape) for _ in range(n_tensors)))

    return case


def along(function, **options):
    def case(draw):
        x = draw(*draw.shape(), **options)
        return partial(function, x, int(draw.rng.integers(-x.dim(), x.dim())))

    return case


def softmax(function):
    def case(draw):
        x = draw(*draw.shape())
        return with_gradients(draw, partial(function, dim=int(draw.rng.integers(x.dim()))), x)

    return case


def indexed(function):
    def case(draw):
        x = draw(*draw.shape())
        dim = int(draw.rng.integers(x.dim()))
        shape = [draw.rng.integers(1, 20 if axis == dim else size + 1) for axis, size in enumerate(x.shape)]
        return partial(function, x, dim, draw(*shape, dtype=th.int64, low=0, high=x.shape[dim]), draw(*shape))

    return case


def picked(draw):
    x, rows, columns = draw(5, 7, 19), draw(4, 1, dtype=th.int64, low=-5, high=5), draw(18, dtype=th.int32, low=0, high=7)
    return lambda: (x[rows], x[rows, columns], x[:, :, rows], x.index_select(1, columns), F.embedding(columns, x[0]))


def product(function, dtype=th.float32):
    def case(draw):
        m, k, n = (int(draw.rng.choice(sizes)) for sizes in ([1, 2, 5, 8, 21], [1, 2, 7, 16, 38], [1, 5, 16, 32, 51, 81]))
        return partial(function, draw(2, m, k, dtype=dtype), draw(2, k, n, dtype=dtype), draw.like(draw(m, n, dtype=dtype)))

    return case


def layer_norm(draw):
    x = draw(*draw.shape(2)[:1], 2, draw.rng.choice([5, 16, 37]))
    shape = x.shape[-draw.rng.integers(1, 3) :]
    affine = [draw(*shape), draw(*shape)][: draw.rng.integers(3)]
    return with_gradients(draw, lambda x, *affine: F.layer_norm(x, shape, *affine), x, *affine)


def batch_norm(by_batch, dtype=th.float32):
    def case(draw):
        x = draw(9, *draw.shape(draw.rng.integers(1, 3)), dtype=dtype)
        running = draw(x.shape[1]).contiguous(), draw(x.shape[1], low=0.5, high=2).contiguous()
        affine = [draw(x.shape[1]) for _ in range(2)]
        run = with_gradients(draw, lambda x, *affine: F.batch_norm(x, *running, *affine, by_batch), x, *affine)
        return lambda: (run(), running)

    return case


def images(draw):
    x = draw(draw.rng.integers(1, 4), draw.rng.choice([1, 3, 17]), *draw.rng.integers(7, 26, 2))
    return x.contiguous(memory_format=th.channels_last) if draw.rng.random() < 0.5 else x


def convolution(draw):
    x, n_filters = images(draw), draw.rng.choice([1, 16, 35])
    options = {name: draw.rng.integers(low, 3, 2).tolist() for name, low in (("stride", 1), ("padding", 0), ("dilation", 1))}
    weights = [draw(n_filters, x.shape[1], *draw.rng.integers(1, 5, 2)) / 30, draw(n_filters)][: draw.rng.integers(1, 3)]
    return with_gradients(draw, lambda *inputs: F.conv2d(*inputs, **options) / 30, x, *weights)


def pooling(draw):
    return with_gradients(draw, partial(F.max_pool2d, kernel_size=(3, 2), stride=2, padding=1), images(draw).round())


def adam(step, decay):
    def case(draw):
        shapes = draw.shape(), ()
        weights, grads, means, squares = ([draw(*shape).contiguous() for shape in shapes] for _ in range(4))
        steps, skip = [th.tensor(1.0), th.tensor(900.0)], th.tensor(float(draw.rng.random() < 0.3))
        options = {"beta1": 0.9, "beta2": 0.999, "weight_decay": decay, "eps": 1e-8, "amsgrad": False, "maximize": False}
        state = weights, grads, means, [each.abs() for each in squares], [], steps
        return lambda: (step(*state, lr=th.tensor(0.1), found_inf=skip, **options), state)

    return case


def searched(draw):
    ordered, x = draw(3, 19, dtype=th.int64).float().sort().values.contiguous(), draw(3, 5).round().contiguous()
    return lambda: (th.searchsorted(ordered, x), th.searchsorted(ordered[0], x, right=True))


def each_in_place(x, y):
    xs, ys = [x.clone(), x * 2], [y.expand_as(x), x]
    th._foreach_lerp_(xs, ys, 0.3), th._foreach_add_(xs, 1), th._foreach_sub_(xs, ys), th._foreach_mul_(xs, 3)
    return xs, th._foreach_norm(xs)


def filled(x):
    others = th.zeros(3), th.zeros_like(x), x.new_zeros(2), th.full((3,), 2.5), th.full_like(x, 3), x.clone().zero_()
    return [each.add_(x.flatten()[0]) for each in others], x.clone().fill_(4), th.empty_like(x).copy_(x[..., :1])


UNARY = [
    "neg",
    "abs",
    "reciprocal",
    "sign",
    "sgn",
    "floor",
    "ceil",
    "trunc",
    "round",
    "sqrt",
    "rsqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sin",
    "cos",
    "isnan",
    "logical_not",
]
BINARY = [
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "maximum",
    "minimum",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "logical_and",
    "logical_or",
    "logical_xor",
]
ACTIVATIONS = [F.relu, F.leaky_relu, F.elu, F.silu, F.softplus, th.tanh, th.sigmoid]
CASES = {
    **{name: on(getattr(th, name)) for name in UNARY},
    **{name: on(getattr(th, name), 2) for name in BINARY},
    **{function.__name__: both_ways(function) for function in ACTIVATIONS},
    "entr": on(th.special.entr),
    "copysign": on(lambda x, y: x.copysign(y.unsqueeze(0)), 2),
    "numbers": on(
        lambda x: (x.add(2, alpha=3), 1 - x, x / 3, x > 1, x.clone().mul_(2).gt_(0.5), x.masked_fill(x < 0, -th.inf))
    ),
    "pow": on(lambda x: [x.clone().pow_(2), *(x**power for power in (1, 3, 0.5, -0.5, -1, -2))]),
    "clamp": on(lambda x, y: (x.clamp(-1, 2), x.clamp(min=y), x.clamp(max=0.5), x.clamp_min(1), x.clamp_max(y)), 2),
    "three": on(lambda x, y, z: (x.addcmul(y, z, value=2), x.addcdiv(y, z), th.where(x > 0, y, z)), 3),
    "lerp": on(lambda x, y, z: (x.lerp(y, 0.2), x.lerp(y, 1.0), x.lerp(y, z)), 3),
    "float64": on(
        lambda x, y: ((x - y) / 3, x.abs().sqrt(), x.sum(-1), x.amax(0), x.float() * y.float()), 2, dtype=th.float64
    ),
    "bfloat16": on(lambda x, y: ((x * y + 1).relu(), x > 0.3, x.sum(-1), x.float()), 2, dtype=th.bfloat16),
    "bool": on(lambda x, y: (x & y, x | y, x ^ y, ~x, x + y, x == y, x.sum(-1), x.any(), x.all(0), x * 2.5), 2, dtype=th.bool),
    **{
        str(dtype): on(lambda x, y: (x * y * 5 + 3, x / 2, -x, ~x, x.abs(), x < y, x.amin(0), x.cumsum(-1)), 2, dtype=dtype)
        for dtype in INTEGERS
    },
    **{
        f"from {source}": on(lambda x: [x.to(dtype, copy=True) for dtype in DTYPES], dtype=source, low=0, high=2)
        for source in DTYPES
    },
    "fills": on(filled),
    "foreach": on(each_in_place, 2),
    "sums": along(
        lambda x, dim: (x.sum(dim), x.sum(), x.mean(dim, True), x.mean(), x.sum((0, -1)[: x.dim()]), x.norm(dim=dim))
    ),
    "spread": along(lambda x, dim: (x.var(dim, correction=0), th.stack([x, 2 * x]).std())),
    "extremes": along(lambda x, dim: (x.amax(dim), x.amin(dim, True), x.max(), x.min(), x.max(dim), x.min(dim, True))),
    "arg": along(lambda x, dim: (x.round().argmax(dim), x.argmin(dim, True))),
    "cumsum": along(th.cumsum),
    "logsumexp": along(th.logsumexp),
    "flip": along(lambda x, dim: x.flip(dim)),
    "cat": along(
        lambda x, dim: (th.cat([x, x > 0, x.narrow(dim, 0, 0)], dim), th.stack([x, -x], dim), F.pad(x, (2, 1), value=3))
    ),
    "slices": both_ways(lambda x: x[..., ::2] + x[..., -1, None]),
    "softmax": softmax(th.softmax),
    "log_softmax": softmax(th.log_softmax),
    **{
        f"{loss.__name__} {how}": both_ways(partial(loss, reduction=how), 2)
        for loss, how in itertools.product((F.mse_loss, F.smooth_l1_loss), ("none", "mean"))
    },
    "gather": indexed(lambda x, dim, index, _: x.gather(dim, index)),
    "scatter": indexed(lambda x, dim, index, source: (x.scatter(dim, index, source), x.clone().scatter_(dim, index, 2.0))),
    "scatter_add": indexed(lambda x, dim, index, y: (x.scatter_add(dim, index, y), x.clone().scatter_add_(dim, index, y))),
    "scatter number": indexed(lambda x, dim, index, y: (x.scatter(dim, index, 1.0), x.clone().scatter_(dim, index, y))),
    "index": picked,
    "index_add": lambda draw: partial(
        th.index_add, draw(3, 7, 5), -2, draw(19, dtype=th.int64, low=0, high=7), draw(3, 19, 5)
    ),
    "searchsorted": searched,
    "mm": product(lambda a, b, bias: (a[0] @ b[0], th.addmm(bias, a[0], b[0]), a[0] @ b[0, :, 0], a[0, 0] @ b[0, :, 0])),
    "bmm": product(lambda a, b, bias: (a @ b, th.baddbmm(bias, a, b), th.addmm(bias, a[1], b[1], beta=2, alpha=0.5))),
    "mm in bfloat16": product(lambda a, b, bias: (a[0] @ b[0], a[0].contiguous() @ b[0].T.contiguous().T), th.bfloat16),
    "convolution": convolution,
    "pooling": pooling,
    "layer_norm": layer_norm,
    "batch_norm": batch_norm(True),
    "batch_norm at rest": batch_norm(False),
    "adam": adam(th._fused_adam_, 0.0),
    "adam with decay": adam(th._fused_adam_, 0.1),
    "adamw": adam(th._fused_adamw_, 0.1),
}
# Torch's own answer to a NaN or an infinity here depends on which of its loops runs, or is undefined.
FINITE_ONLY = (
    "from ",
    "convolution",
    "pooling",
    "layer_norm",
    "batch_norm",
    "spread",
    "copysign",
    "smooth_l1_loss",
    "lerp",
    "foreach",
    "adam",
)


def draws(name, count):
    seed = zlib.crc32(name.encode())
    return [Draw(seed + index, special=index % 2 and not name.startswith(FINITE_ONLY)) for index in range(count)]


@pytest.mark.parametrize("name", CASES)
def test_an_operator_computes_what_torch_does(name):
    for index, draw in enumerate(draws(name, 12 if "mm" in name else 4)):
        assert_like_torch(CASES[name](draw), machines()[index // 2 % len(machines())])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_operator_on_many_more_inputs(name):
    for index, draw in enumerate(draws(name + " again", 30)):
        assert_like_torch(CASES[name](draw), machines()[index // 2 % len(machines())], atol=1e-4, rtol=1e-4)


def test_every_native_operator_has_a_case():
    calls = [call for name, case in CASES.items() for draw in draws(name, 4) for call in Recording(case(draw)).calls]
    schemas = {schema_of(call.operator)[:2] for call in calls}
    assert set(FORMS) <= {form for name, overload in schemas for form in (name, name.removesuffix("_"), f"{name}.{overload}")}


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid"])
def test_an_elementary_function_is_exact_to_a_few_bits_over_the_whole_range(name):
    sizes = th.cat([th.logspace(-37, 38, 20_000), th.linspace(0, 87, 20_000)])
    x = th.cat([sizes, -sizes])
    program, _ = compiled(partial(getattr(th, name), x))
    th.testing.assert_close(program(), getattr(th, name)(x.double()).float(), rtol=6e-7, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("function", [th.sin, th.cos])
def test_a_sine_stays_exact_after_many_turns(function):
    x = th.cat([th.logspace(-9, 8, 9999), th.linspace(-50, 50, 9999)])
    th.testing.assert_close(compiled(partial(function, x))[0](), function(x), rtol=0, atol=3e-7)
