"""How training uses the machine: threads, denormals, compilation and new processes."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator

import numpy as np
import torch as th
from threadpoolctl import threadpool_limits
from torch import nn

# Below this many multiply-adds in a batch's largest layer, a second thread gains little. An SDAC update takes 5% longer
# with two threads at width 128 and batch 64, and 27% less time at width 256 and batch 128.
_WORK_FOR_THREADS = 256 * 256 * 128
# NumPy's limit holds for the process, so of several threads that train, only the first sets it and lifts it.
_BLAS_LOCK = threading.Lock()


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


def _flush_denormals(flush: bool) -> None:
    """torch's switch holds for the calling thread, so have OpenMP call it from each of torch's threads."""
    th.set_flush_denormal(flush)
    if th.get_num_threads() > 1:
        call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: th.set_flush_denormal(flush))
        if in_parallel := getattr(ctypes.CDLL(th._C.__file__), "GOMP_parallel", None):  # Windows has none.
            in_parallel(call, None, th.get_num_threads(), 0)


@contextlib.contextmanager
def training_runtime(threads: bool) -> Iterator[None]:
    """Flush denormals, and drop to one thread unless ``threads`` is set or the user chose a number. NumPy follows torch."""
    with contextlib.ExitStack() as undo:
        if not threads and th.get_num_threads() > 1 and "OMP_NUM_THREADS" not in os.environ:
            undo.callback(th.set_num_threads, th.get_num_threads())
            th.set_num_threads(1)
        undo.callback(_flush_denormals, (th.tensor(1e-30) * 1e-10).item() == 0)
        _flush_denormals(True)
        if _BLAS_LOCK.acquire(blocking=False):
            undo.callback(_BLAS_LOCK.release)
            undo.enter_context(threadpool_limits(th.get_num_threads(), "blas"))
        yield


def default_start_method() -> str:
    """Fork is quick and needs no pickling, but macOS's libraries and autograd's threads for a GPU don't survive it."""
    return "fork" if sys.platform == "linux" and not th.accelerator.is_available() else "spawn"
