import functools

import numpy as np
import torch as th

from sb3_extra.native.machine import Cache, Machine, Processor, host, host_machine
from sb3_extra.native.program import Program
from sb3_extra.native.recording import Recording, tensors_in

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 100.0, -100.0]


@functools.cache
def machines():
    """This processor, and the older ones of its family whose code it can run too."""
    older = [Processor("haswell", "+avx,+avx2,+fma", True)] * (host().has("avx2") and host().lanes > 8)
    older += [Processor("x86-64", "+sse2", True)] * host().is_x86
    return [host_machine(), *(Machine(processor, Cache.of_user()) for processor in older)]


class Draw:
    """Tensors with random sizes, strides and offsets."""

    def __init__(self, seed, special=False):
        self.rng, self.special = np.random.default_rng(seed), special

    def shape(self, rank=None):
        rank = rank or self.rng.integers(1, 4)
        return (*map(int, self.rng.integers(1, 5, rank - 1)), int(self.rng.choice([1, 3, 16, 19, 37])))

    def __call__(self, *shape, dtype=th.float32, low=None, high=None):
        if dtype.is_floating_point:
            values = self.rng.normal(size=shape) * 2 if low is None else self.rng.uniform(low, high, shape)
            values = np.where(self.rng.random(shape) < 0.1 * self.special, self.rng.choice(SPECIAL, shape), values)
        else:
            values = self.rng.integers(
                -9 * dtype.is_signed if low is None else low, high or (2 if dtype == th.bool else 9), shape
            )
        order = self.rng.permutation(len(shape)) if self.rng.random() < 0.3 else np.arange(len(shape))
        steps = [int(self.rng.choice([1, 1, 1, 2])) for _ in shape]
        room = th.zeros([shape[dim] * step + 1 for dim, step in zip(order, steps, strict=True)], dtype=dtype)
        view = room[tuple(slice(1, None, step) for step in steps)].permute(np.argsort(order).tolist())
        return view.copy_(th.as_tensor(values))

    def like(self, tensor, **options):
        """One that broadcasts to the tensor."""
        shape = [1 if self.rng.random() < 0.2 else size for size in tensor.shape]
        return self(*shape[self.rng.integers(2) :], **{"dtype": tensor.dtype} | options)


def compiled(function, n_threads=1, machine=None):
    """The program, with every result overwritten, so that none can be left over from the recording."""
    recording = Recording(function)
    assert recording.can_replay
    program, expected = Program(recording, n_threads, machine), [each.clone() for each in tensors_in([recording.result])]
    for call in recording.calls:
        for each in call.made:
            if any(each.is_set_to(result) for result in tensors_in([recording.result])):
                each.fill_(1)
    recording.undo()
    return program, expected


def assert_like_torch(function, machine=None, **tolerances):
    program, expected = compiled(function, machine=machine)
    assert not program.in_torch
    for actual, wanted in zip(tensors_in([program()]), expected, strict=True):
        close = {"rtol": 2e-2, "atol": 2e-2} if wanted.dtype == th.bfloat16 else {"rtol": 2e-5, "atol": 2e-5} | tolerances
        th.testing.assert_close(actual, wanted, equal_nan=True, **close)
