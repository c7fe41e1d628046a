"""How a critic sees an action. B is the batch, n the action dimensions, and m the most bins in one of them."""

from collections.abc import Sequence

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.sdac.sampling import draw


def square_wave(m: int) -> np.ndarray:
    """The published matrix (m, 2 * (m // 2 + 1)) of square waves, in which the rows of neighbouring bins are alike."""
    c = m // 2 + 1
    rows, periods = np.arange(m)[:, None], np.arange(1, c + 1)
    waves = np.stack([(rows - c) % m // periods % 2, 1 - (c - rows) % m // periods % 2], axis=-1)
    return (2 * waves.reshape(m, -1) - 1) / m


class ActionEmbedding(nn.Module):
    """Called with an actor's probabilities (B, n, m), it gives the critic's input (B, ``output_dim``), with a gradient."""

    output_dim: int

    def of_bins(self, bins: th.Tensor) -> th.Tensor:
        """The critic's input for the actions with these bins (B, n)."""
        raise NotImplementedError


class ValueEmbedding(ActionEmbedding):
    """One drawn action, from -1 to 1, so that what a critic learns of an action holds for its neighbours."""

    def __init__(self, grid: ActionGrid) -> None:
        super().__init__()
        self.grid, self.output_dim = grid, grid.n_dims

    def forward(self, probabilities: th.Tensor) -> th.Tensor:
        return self.of_bins(draw(probabilities))

    def of_bins(self, bins: th.Tensor) -> th.Tensor:
        return self.grid.to_stored(bins).clamp(max=1)


class SquareWaveEmbedding(ActionEmbedding):
    """Each dimension's probabilities times its :func:`square_wave`. Smaller matrices are padded with zeros."""

    matrices: th.Tensor
    offsets: th.Tensor

    def __init__(self, grid: ActionGrid) -> None:
        super().__init__()
        parts = [square_wave(int(size)) for size in grid.sizes]
        columns = max(part.shape[1] for part in parts)
        padded = [np.pad(part, ((0, grid.width - len(part)), (0, columns - part.shape[1]))) for part in parts]
        self.register_buffer("matrices", th.tensor(np.stack(padded), dtype=th.get_default_dtype()), persistent=False)
        self.register_buffer("offsets", grid.offsets.clone(), persistent=False)
        self.is_even, self.output_dim = grid.is_even, grid.n_dims * columns

    def forward(self, probabilities: th.Tensor) -> th.Tensor:
        if self.is_even:
            return (probabilities @ self.matrices[0]).flatten(1)
        return th.einsum("bnm,nmc->bnc", probabilities, self.matrices).flatten(1)

    def of_bins(self, bins: th.Tensor) -> th.Tensor:
        return F.embedding(bins + self.offsets, self.matrices.flatten(0, 1)).flatten(1)


class OneHotEmbedding(ActionEmbedding):
    """Each choice's probability, less that under a uniform policy.

    :param counts: How many of each dimension's m numbers the critic gets.
    """

    bins: th.Tensor
    kept: th.Tensor
    uniform: th.Tensor

    def __init__(self, grid: ActionGrid, counts: np.ndarray) -> None:
        super().__init__()
        kept = np.flatnonzero(np.arange(grid.width) < counts[:, None])
        self.register_buffer("bins", th.arange(grid.width), persistent=False)
        self.register_buffer("kept", th.tensor(kept), persistent=False)
        self.register_buffer("uniform", th.tensor(1 / grid.sizes[:, None], dtype=th.get_default_dtype()), persistent=False)
        self.output_dim = len(kept)

    def forward(self, probabilities: th.Tensor) -> th.Tensor:
        return (probabilities - self.uniform).flatten(1).index_select(1, self.kept)

    def of_bins(self, bins: th.Tensor) -> th.Tensor:
        return self((bins[..., None] == self.bins).to(self.uniform.dtype))


class MixedEmbedding(OneHotEmbedding):
    """One drawn action of several parts: its value in each dimension whose bins are ordered, and elsewhere one-hot."""

    is_ordered: th.Tensor
    last_bins: th.Tensor

    def __init__(self, grid: ActionGrid, ordered: Sequence[bool]) -> None:
        super().__init__(grid, np.where(ordered, 1, grid.sizes))
        self.register_buffer("is_ordered", th.tensor(ordered)[:, None], persistent=False)
        self.register_buffer("last_bins", th.tensor(grid.sizes - 1), persistent=False)

    def _embed(self, bins: th.Tensor, slopes: th.Tensor | float) -> th.Tensor:
        choices = (bins.detach().round()[..., None] == self.bins).to(bins.dtype) + slopes - self.uniform
        values = 2 * bins / self.last_bins.clamp(min=1) - 1
        return th.where(self.is_ordered, values[..., None], choices).flatten(1).index_select(1, self.kept)

    def forward(self, probabilities: th.Tensor) -> th.Tensor:
        # A critic has never seen a blend of choices, so it gets one of them, with the gradient of the probabilities.
        return self._embed(draw(probabilities).minimum(self.last_bins), probabilities - probabilities.detach())

    def of_bins(self, bins: th.Tensor) -> th.Tensor:
        return self._embed(bins.to(self.uniform.dtype), 0.0)


def make_embedding(grid: ActionGrid, kind: str, ordered: Sequence[bool]) -> ActionEmbedding:
    if kind == "value":
        return ValueEmbedding(grid) if grid.is_box else MixedEmbedding(grid, ordered)
    return OneHotEmbedding(grid, grid.sizes) if kind == "one_hot" else SquareWaveEmbedding(grid)
