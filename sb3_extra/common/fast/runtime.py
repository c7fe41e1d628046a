"""How training uses the machine: threads, denormals and new processes."""

import contextlib
import os
import sys
from collections.abc import Iterator

import numpy as np
import torch as th
from torch import nn

from sb3_extra.common.native.team import flushes_denormals

# Below this many multiply-adds in a batch's largest layer, a second thread gains little. An SDAC update takes 5% longer
# with two threads at width 128 and batch 64, and 27% less time at width 256 and batch 128.
_WORK_FOR_THREADS = 256 * 256 * 128
_ELEMENTS_FOR_A_THREAD = 65_536


def wants_threads(policy: nn.Module, batch_size: int) -> bool:
    """Whether the network is large enough to gain from more than one thread."""
    if any(isinstance(module, nn.Conv2d) for module in policy.modules()):
        return True
    return any(weight.shape[-2:].numel() * batch_size >= _WORK_FOR_THREADS for weight in policy.parameters())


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
