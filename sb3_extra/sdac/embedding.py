"""How a critic sees an action: by its value, or as published, by fixed matrices times the bins' probabilities."""

import math

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_extra.common.envs.action_grid import ActionGrid

# A draw moves by 1 / p when the probabilities do. This bounds that gradient in a bin that is next to impossible.
_LEAST_PROBABILITY = 1e-3
# With actions from -1 to 1. Twice as much reaches from a narrow mode into the trap beside it.
_NEAR = 0.15


def one_hot(m: int) -> np.ndarray:
    """(m, m), for choices that have no order."""
    return np.eye(m) - 1 / m


def square_wave(m: int) -> np.ndarray:
    """(m, 2 * (m // 2 + 1)): square waves of every period, running both ways, so that neighbouring bins are alike."""
    c = m // 2 + 1
    rows, periods = np.arange(m)[:, None], np.arange(1, c + 1)
    waves = np.stack([(rows - c) % m // periods % 2, 1 - (c - rows) % m // periods % 2], axis=-1)
    return (2 * waves.reshape(m, -1) - 1) / m


EMBEDDINGS = {"one_hot": one_hot, "square_wave": square_wave}


class ActionEmbedding(nn.Module):
    """Each dimension's probabilities times its matrix, side by side. Smaller matrices are padded with zeros."""

    matrices: th.Tensor
    offsets: th.Tensor

    def __init__(self, grid: ActionGrid, kind: str) -> None:
        super().__init__()
        parts = [EMBEDDINGS[kind](int(size)) for size in grid.sizes]
        columns = max(part.shape[1] for part in parts)
        padded = [np.pad(part, ((0, grid.width - len(part)), (0, columns - part.shape[1]))) for part in parts]
        self.register_buffer("matrices", th.tensor(np.stack(padded), dtype=th.get_default_dtype()), persistent=False)
        self.register_buffer("offsets", grid.offsets.clone(), persistent=False)
        self.is_even, self.output_dim = grid.is_even, grid.n_dims * columns

    def forward(self, probabilities: th.Tensor) -> th.Tensor:
        """(B, n, m) -> (B, output_dim)"""
        if self.is_even:
            return (probabilities @ self.matrices[0]).flatten(1)
        return th.einsum("bnm,nmc->bnc", probabilities, self.matrices).flatten(1)

    def of_bins(self, bins: th.Tensor) -> th.Tensor:
        """The same for one-hot probabilities. (B, n) -> (B, output_dim)"""
        return F.embedding(bins + self.offsets, self.matrices.flatten(0, 1)).flatten(1)


def draw(probabilities: th.Tensor) -> th.Tensor:
    """Sample fractional bins (B, n) by the inverse CDF, with the density flat in each bin. They have a gradient."""
    cdf, last = probabilities.cumsum(-1), probabilities.shape[-1] - 1
    u = th.rand_like(cdf[..., :1])
    bins = th.searchsorted(cdf.detach(), u).clamp_(max=last)
    beyond = (cdf.gather(-1, bins) - u) / probabilities.gather(-1, bins).clamp(min=_LEAST_PROBABILITY)
    return (0.5 - beyond + bins).clamp(0, last)[..., 0]


def around_mode(logits: th.Tensor, grid: ActionGrid) -> th.Tensor:
    """The mean (B, n) of the bins near the likeliest one. That of all bins could lie between two modes."""
    bins = th.arange(grid.width, dtype=logits.dtype, device=logits.device)
    is_far = (bins - logits.argmax(-1, keepdim=True)).abs() > _NEAR * (grid.width - 1) / 2
    return (logits.masked_fill(is_far, -math.inf).softmax(-1) * bins).sum(-1)


class ValueEmbedding(nn.Module):
    """The action itself, from -1 to 1, so that what a critic learns of one action holds for its neighbours."""

    def __init__(self, grid: ActionGrid) -> None:
        super().__init__()
        self.grid, self.output_dim = grid, grid.n_dims

    def forward(self, probabilities: th.Tensor) -> th.Tensor:
        """(B, n, m) -> (B, n), one action drawn from them."""
        return self.of_bins(draw(probabilities))

    def of_bins(self, bins: th.Tensor) -> th.Tensor:
        return self.grid.to_stored(bins).clamp(max=1)
