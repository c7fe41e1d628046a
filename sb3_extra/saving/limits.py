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
from torch.utils._pytree import tree_leaves

from sb3_extra.envs.translation import leaves

# A layer's Python objects, and an entry of the NumPy tables that are made for each choice of a space.
_BYTES_PER_TENSOR, _BYTES_PER_CHOICE = 2000, 100


@dataclass
class Allowance:
    name: str
    max_size: float
    spent: int = 0

    def check(self, n_bytes: int, verb: str) -> None:
        if self.spent + n_bytes > self.max_size:
            raise ValueError(
                f"{self.name} {verb} {self.spent + n_bytes:,} bytes or more, and the limit is {self.max_size:,.0f}. "
                "If you expect a model that large, raise `max_size`."
            )

    def spend(self, n_bytes: int, verb: str) -> None:
        self.check(n_bytes, verb)
        self.spent += n_bytes


def _n_bytes(nest: Any) -> int:
    return sum(leaf.nbytes + _BYTES_PER_TENSOR for leaf in tree_leaves(nest) if isinstance(leaf, th.Tensor))


def _n_choices(space: spaces.Space, n_bins: int) -> int:
    """The entries of a table with a row for each dimension, as wide as the one with the most choices."""
    n_dims, width = 0, 1
    for _, part in leaves(space):
        counts = part.n if isinstance(part, spaces.Discrete) else getattr(part, "nvec", n_bins)
        n_dims, width = n_dims + math.prod(part.shape or ()), max(width, int(np.max(counts)))
    return n_dims * width


def check_sizes(allowance: Allowance, data: dict[str, Any], tensors: dict[str, Any]) -> None:
    """Refuse what NumPy would be asked for, and tensors that repeat one stored number to be far larger than their file."""
    allowance = Allowance(allowance.name, allowance.max_size)
    allowance.check(_n_bytes(tensors), "has tensors of")
    n_bins = max(int(data.get(name) or 2) for name in ("n_bins", "_action_bins"))
    n_entries = sum(
        _n_choices(data[name], n_bins) for name in ("action_space", "_own_action_space") if data.get(name) is not None
    )
    n_entries += int(data.get("n_envs", 1)) + int(data.get("n_atoms") or 0)
    observed = [
        data[name]
        for name in ("observation_space", "_own_observation_space", "_own_picture_space")
        if data.get(name) is not None
    ]
    n_numbers = sum(math.prod(part.shape or ()) for space in observed for _, part in leaves(space))
    allowance.check(_BYTES_PER_CHOICE * n_entries + 8 * n_numbers, "has spaces that take")


@contextlib.contextmanager
def limited_network(allowance: Allowance, tensors: dict[str, Any]) -> Iterator[None]:
    """For building the network that will get these tensors. Its parameters may take ``max_size`` more than they do.

    A layer registers a parameter before it fills it, and until then the system has lent it no memory.
    """
    allowance, thread = Allowance(allowance.name, allowance.max_size, -_n_bytes(tensors)), threading.get_ident()

    def count(module: th.nn.Module, name: str, parameter: th.Tensor) -> None:
        if threading.get_ident() == thread:
            allowance.spend(_n_bytes(parameter), "asks for a network of")

    with register_module_parameter_registration_hook(count):
        try:
            yield
        except RuntimeError as error:
            if "memory" in str(error):  # The system wouldn't even reserve it.
                allowance.check(int(allowance.max_size) + 1 - allowance.spent, "asks for a network of")
            raise
