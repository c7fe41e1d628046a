"""The maths of return distributions over evenly spaced atoms, as pure functions. B is the batch and K the atoms."""

import numpy as np
import torch as th
from torch.nn import functional as F


def pessimistic_pmf(pmfs: th.Tensor) -> th.Tensor:
    """The distribution whose CDF is the largest of several. (critics, B, K) -> (B, K)"""
    cdf = pmfs.cumsum(-1).amax(0)
    return th.cat([cdf[..., :1], cdf[..., 1:] - cdf[..., :-1]], dim=-1)


def project(pmf: th.Tensor, shift: th.Tensor, scale: th.Tensor, atoms: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The distribution of ``shift + scale * Z``, with each atom's mass shared between its two neighbours (C51).

    :param pmf: (B, K), the distribution of Z.
    :param shift: (B, 1)
    :param scale: (B, 1)
    :param atoms: (K,), evenly spaced.
    :return: The distribution (B, K), and the mean mass that fell outside the atoms and was clamped to the ends.
    """
    last = len(atoms) - 1
    low = atoms[0]
    per_unit = last / (atoms[-1] - low)
    wanted = th.addcmul((shift - low) * per_unit, scale * per_unit, atoms)
    position = wanted.clamp(0, last)
    # Rounding can push an atom that belongs on an end a hair beyond it, which is no loss.
    clamped = th.dot((wanted - position).abs_().gt_(1e-3).reshape(-1), pmf.reshape(-1)) / len(pmf)
    below = position.floor().clamp_(max=last - 1)
    upper_share = pmf * (position - below)
    index = below.long()
    projected = th.zeros_like(pmf).scatter_add_(1, index, pmf - upper_share)
    return projected.scatter_add_(1, index + 1, upper_share), clamped


def cross_entropy(logits: th.Tensor, target: th.Tensor) -> th.Tensor:
    """(..., B, K) and (B, K) -> (..., B)"""
    return -(logits.log_softmax(-1) * target).sum(-1)


def divergence(cross_entropies: th.Tensor, target: th.Tensor) -> th.Tensor:
    """KL(target || prediction), which unlike the cross-entropy is zero for a perfect prediction. (B,), (B, K) -> (B,)"""
    return cross_entropies + (target * target.clamp(min=1e-12).log()).sum(-1)


def quantile_loss(quantiles: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """sb3-contrib's ``quantile_huber_loss`` for each item, which weights need. (B, n, K) and (B, 1, K) -> (B, n)"""
    count = quantiles.shape[-1]
    levels = (th.arange(count, dtype=quantiles.dtype, device=quantiles.device)[:, None] + 0.5) / count
    predicted, observed = th.broadcast_tensors(quantiles[..., :, None], targets[..., None, :])
    asymmetry = th.where(observed < predicted, 1 - levels, levels)
    return (F.smooth_l1_loss(predicted, observed, reduction="none") * asymmetry).sum((-2, -1)) / count


def discounted_sums(rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """G[t] = rewards[t] + discounts[t] * G[t + 1], by doubling the horizon at each pass. (T,), (T,) -> (T,)"""
    sums, discounts, reach = rewards.astype(np.float64), discounts.astype(np.float64), 1
    while reach < len(sums) and discounts[:-reach].max() > 1e-9:
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] *= discounts[reach:].copy()
        reach *= 2
    return sums
