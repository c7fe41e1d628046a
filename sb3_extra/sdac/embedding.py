"""How a critic sees an action: by its value, or as published, by fixed matrices times the bins' probabilities."""

import math
from collections.abc import Callable, Sequence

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

    def __init__(self, grid: ActionGrid, kinds: Sequence[Callable[[int], np.ndarray]]) -> None:
        super().__init__()
        parts = [kind(int(size)) for kind, size in zip(kinds, grid.sizes, strict=True)]
        columns = max(part.shape[1] for part in parts)
        padded = [np.pad(part, ((0, grid.width - len(part)), (0, columns - part.shape[1]))) for part in parts]
        self.register_buffer("matrices", th.tensor(np.stack(padded), dtype=th.get_default_dtype()), persistent=False)
        self.register_buffer("offsets", grid.offsets.clone(), persistent=False)
        self.is_even, self.output_dim = grid.is_even and len(set(kinds)) == 1, grid.n_dims * columns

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


def central_bins(logits: th.Tensor, shallow: th.Tensor | float) -> th.Tensor:
    """The deterministic action, in fractional bins (B, n): the mean, unless that lies in a valley between two modes.

    With one log-concave mode, the mean is at least as likely as a typical draw. Where it isn't, only the bins near the
    likeliest one count.

    :param shallow: In nats. A dip of less than this is no valley.
    """
    logs, bins = logits.log_softmax(-1), th.arange(logits.shape[-1], dtype=logits.dtype, device=logits.device)
    mean, typical = (logs.exp() * bins).sum(-1), (logs.exp() * logs).sum(-1)
    at_mean = ((1 - (mean[..., None] - bins).abs()).relu() * logs).sum(-1)
    is_far = (bins - logits.argmax(-1, keepdim=True)).abs() > _NEAR * (logits.shape[-1] - 1) / 2
    near_mode = (logits.masked_fill(is_far, -math.inf).softmax(-1) * bins).sum(-1)
    return th.where(at_mean > typical - shallow, mean, near_mode)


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


def _values(m: int) -> np.ndarray:
    return np.linspace(-1, 1, m)[:, None]


class MixedEmbedding(ActionEmbedding):
    """For the parts of a Dict or Tuple action: a drawn action's value where the bins are ordered, and otherwise one-hot."""

    is_ordered: th.Tensor
    last_bins: th.Tensor

    def __init__(self, grid: ActionGrid, ordered: Sequence[bool]) -> None:
        super().__init__(grid, [_values if each else one_hot for each in ordered])
        self.register_buffer("is_ordered", th.tensor(ordered)[:, None], persistent=False)
        self.register_buffer("last_bins", th.tensor(grid.sizes - 1), persistent=False)

    def forward(self, probabilities: th.Tensor) -> th.Tensor:
        bins = th.arange(probabilities.shape[-1], device=probabilities.device)
        drawn = draw(probabilities).minimum(self.last_bins)[..., None]
        # The two bins around a draw share it, so that their values add up to its own.
        shares = (1 - (drawn - bins).abs()).relu()
        # A critic has never seen a blend of choices, so it gets one of them, with the gradient of the probabilities.
        choices = (drawn.detach().round() == bins) + (probabilities - probabilities.detach())
        return super().forward(th.where(self.is_ordered, shares, choices))


def make_embedding(grid: ActionGrid, kind: str, ordered: Sequence[bool]) -> ActionEmbedding | ValueEmbedding:
    if kind != "value":
        return ActionEmbedding(grid, [EMBEDDINGS[kind]] * grid.n_dims)
    return ValueEmbedding(grid) if grid.is_box else MixedEmbedding(grid, ordered)
