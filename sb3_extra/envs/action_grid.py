"""Any action space as n dimensions with a few choices, or bins, each."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn


def _box_bins(low: float, high: float, n_bins: int, dtype: np.dtype) -> np.ndarray:
    """Evenly spaced values. Those that the dtype can't tell apart count once."""
    share = np.arange(n_bins) / (n_bins - 1)
    values = float(low) + (float(high) - float(low)) * share
    values = (values if dtype.kind == "f" else np.rint(values)).astype(dtype)
    values[0], values[-1] = low, high
    return np.unique(values.clip(low, high))


class ActionGrid(nn.Module):
    """Maps bins of shape (batch, n) to the environment's actions and to the replay buffer's, and back.

    The buffer follows SB3: it holds a Box action scaled to [-1, 1], and any other as the environment got it.

    :param continuous: A Box's bins may be fractions, which stand for the actions in between.
    """

    table: th.Tensor
    offsets: th.Tensor
    padding: th.Tensor
    #: Where each bin stands among all the choices, as in a mask. Its shape is (n, width).
    columns: th.Tensor
    _origin: th.Tensor
    _per_unit: th.Tensor

    def __init__(self, space: spaces.Space, n_bins: int = 2, continuous: bool = False) -> None:
        super().__init__()
        dtype = np.dtype(space.dtype)
        self.shape, self.is_box = tuple(space.shape or ()), isinstance(space, spaces.Box)
        self.is_continuous = continuous and self.is_box
        if isinstance(space, spaces.Box):
            rows = [_box_bins(*ends, n_bins, dtype) for ends in zip(space.low.ravel(), space.high.ravel(), strict=True)]
        elif isinstance(space, spaces.MultiBinary):
            rows = [np.arange(2)] * int(np.prod(self.shape))
        else:
            assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            rows = [start + np.arange(count) for start, count in zip(np.ravel(space.start), counts, strict=True)]
        #: The number of bins of each dimension, and the largest of those numbers.
        self.sizes = np.array([len(row) for row in rows])
        self.n_dims, self.width = len(rows), int(self.sizes.max())
        self.is_even = bool((self.sizes == self.width).all())
        #: The value of each bin, of shape (n, width). Short rows repeat their last value.
        self.values = np.array([np.pad(row, (0, self.width - len(row)), "edge") for row in rows], dtype)
        self.origin = np.full(self.n_dims, -1.0) if self.is_box else self.values[:, 0].astype(np.float64)
        self.per_unit = np.maximum(self.sizes - 1, 1) / 2 if self.is_box else np.ones(self.n_dims)
        self._counts_from_zero = not self.is_box and not self.origin.any()
        self._offsets = np.arange(self.n_dims) * self.width
        self._columns = np.minimum((np.cumsum(self.sizes) - self.sizes)[:, None] + np.arange(self.width), self.sizes.sum() - 1)
        for name, array in {
            "columns": self._columns,
            "table": self._exact_table(),
            "offsets": self._offsets,
            # Added to logits, it rules out the bins that a dimension doesn't have.
            "padding": np.where(np.arange(self.width) < self.sizes[:, None], 0, -1e9).astype(np.float32),
            "_origin": self.origin.astype(np.float32),
            "_per_unit": self.per_unit.astype(np.float32),
        }.items():
            self.register_buffer(name, th.tensor(array), persistent=False)

    def _exact_table(self) -> np.ndarray:
        """Torch has few operators for unsigned integers that are wider than a byte."""
        dtype = self.values.dtype
        return self.values.ravel().astype(np.int64 if dtype.kind == "u" and dtype.itemsize > 1 else dtype)

    def _apply(self, fn: Callable[[th.Tensor], th.Tensor], recurse: bool = True) -> "ActionGrid":
        """Not every device has float64, so a table of that dtype is float32 while it is away from the CPU."""
        if self.values.dtype != np.float64:
            return super()._apply(fn, recurse)
        self.table = self.table.float()
        super()._apply(fn, recurse)
        if self.table.is_cpu:
            self.table = th.tensor(self._exact_table())
        return self

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        """The lowest and the highest value of each dimension, and the distance between them or else 1."""
        low, high = self.values[:, [0, -1]].astype(np.float64).T
        return np.array([low, high, np.where(high > low, high - low, 1)])

    @functools.cached_property
    def _midpoints(self) -> list[np.ndarray]:
        rows = [row[:size].astype(np.float64) for row, size in zip(self.values, self.sizes, strict=True)]
        return [(row[:-1] + row[1:]) / 2 for row in rows]

    @property
    def stored_space(self) -> spaces.Space:
        if self.is_box:
            return spaces.Box(-1, 1, (self.n_dims,), np.float32)
        return spaces.MultiDiscrete(self.sizes, start=self.values[:, 0])

    def forward(self, bins: th.Tensor) -> th.Tensor:
        """The environment's actions, as a tensor."""
        if not self.is_continuous:
            return self.table[bins + self.offsets].reshape(-1, *self.shape)
        low, high = self.table[self.offsets], self.table[self.offsets + self.width - 1]
        share = bins / (2 * self._per_unit)
        actions = low * (1 - share) + high * share
        wide = low.dtype if low.is_floating_point() else th.int64  # onnxruntime has no Max or Min for narrow integers.
        actions = (actions if low.is_floating_point() else actions.round()).to(wide)
        return actions.maximum(low.to(wide)).minimum(high.to(wide)).to(low.dtype).reshape(-1, *self.shape)

    def to_env(self, bins: np.ndarray) -> np.ndarray:
        if self.is_continuous:
            (low, high, _), share, dtype = self._ends, bins / (2 * self.per_unit), self.values.dtype
            actions = low * (1 - share) + high * share
            actions = np.minimum(np.maximum(actions if dtype.kind == "f" else np.rint(actions), low), high)
            return actions.astype(dtype).reshape(len(bins), *self.shape)
        return self.values.take(bins + self._offsets if self.n_dims > 1 else bins).reshape(len(bins), *self.shape)

    def to_stored(self, bins: Any) -> Any:
        if isinstance(bins, th.Tensor):
            return self._origin + bins / self._per_unit
        return self.origin + bins / self.per_unit

    def from_stored(self, actions: th.Tensor) -> th.Tensor:
        """The nearest bins, so that actions which another algorithm stored will do."""
        if self._counts_from_zero:
            return actions.long()
        bins = (actions - self._origin) * self._per_unit
        return bins if self.is_continuous else bins.round_().long()

    def nearest(self, actions: np.ndarray) -> np.ndarray:
        """The bins nearest to the environment's actions."""
        actions = np.asarray(actions, np.float64).reshape(-1, self.n_dims)
        if not self.is_continuous:
            return np.array([*map(np.ndarray.searchsorted, self._midpoints, actions.T)]).T
        low, _, span = self._ends
        return (np.minimum(np.maximum((actions - low) / span, 0), 1) * (self.sizes - 1)).astype(np.float32)

    def spread(self, masks: th.Tensor | None) -> th.Tensor | None:
        """Which bins may be chosen, (batch or 1, n, width), given masks of shape (batch, sum(sizes)). None if all may."""
        if masks is None:
            return None if self.is_even else (self.padding == 0)[None]
        if self.is_even:
            return masks.reshape(-1, self.n_dims, self.width)
        return masks.index_select(1, self.columns.flatten()).reshape(-1, self.n_dims, self.width) & (self.padding == 0)

    def random(self, n: int, masks: np.ndarray | None = None) -> np.ndarray:
        """Uniform bins, among the legal ones if there are masks."""
        if masks is None:
            return (np.random.random((n, self.n_dims)) * self.sizes).astype(np.int64)
        draws = (1 + np.random.random(masks.shape)) * masks
        if self.is_even:
            return draws.reshape(-1, self.n_dims, self.width).argmax(-1)
        return np.array([part.argmax(1) for part in np.split(draws, self._columns[1:, 0], axis=1)]).T
