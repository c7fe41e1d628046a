"""How training uses the machine: threads, denormals and new processes."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator

import numpy as np
import torch as th
from torch import nn

from sb3_extra.native.team import flushes_denormals

# The multiply-adds in a batch's largest layer from which more threads pay, and from which a GPU is taken.
_WORK_FOR_THREADS, _WORK_FOR_A_GPU = 128 * 128 * 128, 256 * 256 * 128
_ELEMENTS_FOR_A_THREAD = 65_536


def _largest_work(policy: nn.Module, batch_size: int) -> float:
    if any(isinstance(module, nn.Conv2d) for module in policy.modules()):
        return math.inf
    return max((weight.shape[-2:].numel() * batch_size for weight in policy.parameters()), default=0)


def wants_threads(policy: nn.Module, batch_size: int) -> bool:
    return _largest_work(policy, batch_size) >= _WORK_FOR_THREADS


def wants_a_gpu(policy: nn.Module, batch_size: int) -> bool:
    return _largest_work(policy, batch_size) >= _WORK_FOR_A_GPU


def to_device(array: np.ndarray, device: th.device) -> th.Tensor:
    """The array as a tensor, without a wait for the device, and without float64 there, which Apple's MPS lacks."""
    tensor = th.from_numpy(array)
    if device.type == "cpu":
        return tensor
    tensor = tensor.float() if tensor.dtype == th.float64 else tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@contextlib.contextmanager
def training_runtime(threads: bool) -> Iterator[None]:
    """Flush denormals in this thread, and drop to one thread unless ``threads`` is set or the user chose a number."""
    with contextlib.ExitStack() as undo:
        if not threads and th.get_num_threads() > 1 and "OMP_NUM_THREADS" not in os.environ:
            undo.callback(th.set_num_threads, th.get_num_threads())
            th.set_num_threads(1)
        # Torch's threads would inherit the mode for good if they started under it, and NumPy 1.26 would warn of it.
        th.ones(_ELEMENTS_FOR_A_THREAD * th.get_num_threads())
        np.finfo(np.float32), np.finfo(np.float64)
        undo.callback(th.set_flush_denormal, flushes_denormals())
        th.set_flush_denormal(True)
        yield


def default_start_method() -> str:
    """Fork is quick and needs no pickling, but macOS's libraries and autograd's threads for a GPU don't survive it."""
    return "fork" if sys.platform == "linux" and not th.accelerator.is_available() else "spawn"
