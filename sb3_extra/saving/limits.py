"""Hold what a zip makes ``load`` allocate to ``max_size``, and refuse before the memory is taken."""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch.nn.modules.module import register_module_parameter_registration_hook

from sb3_extra.common.trees import flatten
from sb3_extra.envs.translation import leaves

#: Bytes that a zip may make ``load`` take, unless that is given another ``max_size``.
MAX_SIZE = 4 * 2**30
# A layer's Python objects, and an entry of the NumPy tables that are made for each choice of a space.
_BYTES_PER_TENSOR, _BYTES_PER_CHOICE = 2000, 100


def _n_bytes(tensors: Any) -> int:
    return sum(leaf.nbytes + _BYTES_PER_TENSOR for leaf in flatten(tensors) if isinstance(leaf, th.Tensor))


def _space_bytes(space: spaces.Space, n_bins: int | None) -> int:
    """For observations, one of them. For actions, a table with a row for each dimension, as wide as the widest."""
    parts = [part for _, part in leaves(space)]
    n_dims = sum(math.prod(part.shape or ()) for part in parts)
    if n_bins is None:
        return 8 * n_dims
    counts = [part.n if isinstance(part, spaces.Discrete) else getattr(part, "nvec", n_bins) for part in parts]
    return _BYTES_PER_CHOICE * n_dims * max((int(np.max(count)) for count in counts), default=1)


@dataclass(frozen=True)
class SizeLimit:
    file_name: str
    max_size: float

    def check(self, n_bytes: float, verb: str) -> None:
        if n_bytes > self.max_size:
            raise ValueError(
                f"{self.file_name} {verb} {n_bytes:,} bytes or more, and the limit is {self.max_size:,.0f}. "
                "If you expect a model that large, raise `max_size`."
            )

    def check_content(self, data: dict[str, Any], tensors: dict[str, Any]) -> None:
        """Refuse tensors that repeat one stored number to be far larger than their file, and settings that ask for tables."""
        self.check(_n_bytes(tensors), "has tensors of")
        n_bins = max(int(data.get(name) or 2) for name in ("n_bins", "_action_bins"))
        n_bytes = _BYTES_PER_CHOICE * (int(data.get("n_envs", 1)) + int(data.get("n_atoms") or 0))
        for name, value in data.items():
            if isinstance(value, spaces.Space):
                n_bytes += _space_bytes(value, n_bins if name.endswith("action_space") else None)
        self.check(n_bytes, "has spaces that take")

    @contextlib.contextmanager
    def building_network(self, tensors: dict[str, Any]) -> Iterator[None]:
        """Let the parameters that are made in this block take ``max_size`` more than these tensors do.

        A layer registers a parameter before it fills it, and until then the system has lent it no memory.
        """
        excess, thread = -_n_bytes(tensors), threading.get_ident()

        def count(module: th.nn.Module, name: str, parameter: th.Tensor) -> None:
            nonlocal excess
            if threading.get_ident() == thread:
                excess += _n_bytes([parameter])
                self.check(excess, "asks for a network of")

        with register_module_parameter_registration_hook(count):
            try:
                yield
            except RuntimeError as error:
                if "memory" in str(error):  # The system wouldn't even reserve it.
                    self.check(self.max_size + 1, "asks for a network of")
                raise
