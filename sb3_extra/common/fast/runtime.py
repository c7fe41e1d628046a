"""How training uses the machine: threads, denormals, compilation and new processes."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch as th
from threadpoolctl import threadpool_limits
from torch import nn

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# Below this many multiply-adds in a batch's largest layer, a second thread gains little. An SDAC update takes 5% longer
# with two threads at width 128 and batch 64, and 27% less time at width 256 and batch 128.
_WORK_FOR_THREADS = 256 * 256 * 128


def wants_threads(policy: nn.Module, batch_size: int) -> bool:
    """Whether the network is large enough to gain from more than one thread."""
    if any(isinstance(module, nn.Conv2d) for module in policy.modules()):
        return True
    return any(weight.shape[-2:].numel() * batch_size >= _WORK_FOR_THREADS for weight in policy.parameters())


@contextlib.contextmanager
def training_runtime(threads: bool) -> Iterator[None]:
    """Flush denormals, and drop to one thread unless ``threads`` is set or the user chose a number. NumPy follows torch."""
    were_flushed = (th.tensor(1e-30) * 1e-10).item() == 0
    n_threads = th.get_num_threads()
    narrow = not threads and n_threads > 1 and "OMP_NUM_THREADS" not in os.environ
    th.set_flush_denormal(True)
    if narrow:
        th.set_num_threads(1)
    try:
        with threadpool_limits(th.get_num_threads(), "blas"):
            yield
    finally:
        th.set_flush_denormal(were_flushed)
        if narrow:
            th.set_num_threads(n_threads)


def maybe_compile(function: FunctionT, enabled: bool, device: th.device) -> FunctionT:
    """Hand a function that returns a named tuple of tensors to ``torch.compile``, with CUDA graphs on a GPU."""
    if not enabled:
        return function
    on_gpu = device.type == "cuda"
    compiled = th.compile(function, dynamic=False, mode="reduce-overhead" if on_gpu else None)

    def with_own_outputs(*args: Any) -> Any:
        # A CUDA graph writes its next outputs over these, and the metrics outlive that.
        th.compiler.cudagraph_mark_step_begin()
        outputs = compiled(*args)
        return outputs._make(None if output is None else output.clone() for output in outputs)

    return with_own_outputs if on_gpu else compiled  # type: ignore[return-value]


def default_start_method() -> str:
    """Fork is quick and needs no pickling, but macOS's libraries and autograd's threads for a GPU don't survive it."""
    return "fork" if sys.platform == "linux" and not th.accelerator.is_available() else "spawn"
