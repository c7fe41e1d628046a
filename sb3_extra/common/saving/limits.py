"""Hold what a zip makes ``load`` allocate to ``max_size``, and refuse before the memory is taken."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_extra.common.envs.translation import leaves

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


def _tensors(nest: Any) -> list[th.Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, th.Tensor)]


def _n_bytes(nest: Any) -> int:
    return sum(tensor.nbytes + _BYTES_PER_TENSOR for tensor in _tensors(nest))


class _Metered(TorchDispatchMode):
    """Learns the size of each operator's result from a dry run. New tensors add up, and other results are short-lived."""

    def __init__(self, allowance: Allowance) -> None:
        super().__init__()
        self.allowance = allowance

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, size = kwargs or {}, 0
        is_new = not _tensors((args, kwargs))
        if not operator._schema.is_mutable and not operator.is_view:
            dry_args, dry_kwargs = tree_map_only(th.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            # An operator whose result depends on values has no dry run.
            with contextlib.suppress(RuntimeError):
                result = operator(*dry_args, **dry_kwargs | ({"device": "meta"} if is_new or "device" in kwargs else {}))
                size = _n_bytes(result)
        (self.allowance.spend if is_new else self.allowance.check)(size, "asks for a network of")
        return operator(*args, **kwargs)


def _n_choices(space: Any, n_bins: int) -> int:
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
    n_numbers = sum(math.prod(part.shape or ()) for _, part in leaves(data["observation_space"]))
    allowance.check(_BYTES_PER_CHOICE * n_entries + 8 * n_numbers, "has spaces that take")


def metered(allowance: Allowance, tensors: dict[str, Any]) -> TorchDispatchMode:
    """A context for building the network that will get these tensors. It may take ``max_size`` more than they do."""
    return _Metered(Allowance(allowance.name, allowance.max_size, -_n_bytes(tensors)))
