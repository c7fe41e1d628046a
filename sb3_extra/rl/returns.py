"""The maths of return distributions, as pure functions. B is the batch, and K the atoms or quantiles."""

import numpy as np
import torch as th
from torch.nn import functional as F


def pessimistic_pmf(pmfs: th.Tensor) -> th.Tensor:
    """The distribution whose CDF is the largest of several, ``F(z) = max_i F_i(z)`` (arXiv 2510.17212).

    :param pmfs: (critics, B, K), probabilities of the same rising atoms.
    :return: (B, K)
    """
    cdf = pmfs.cumsum(-1).amax(0)
    return th.cat([cdf[..., :1], cdf[..., 1:] - cdf[..., :-1]], dim=-1)


def project(pmf: th.Tensor, shift: th.Tensor, scale: th.Tensor, atoms: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The distribution of ``shift + scale * Z``, by C51's projection (arXiv 1707.06887).

    Each moved atom's mass is shared between the two atoms beside it, so that the mean is kept.

    :param pmf: (B, K), the distribution of Z.
    :param shift: (B, 1), usually the reward.
    :param scale: (B, 1), usually the discount, which is 0 after a termination.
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
    """The loss of a categorical critic, ``-sum_k target[k] * log softmax(logits)[k]``.

    :param logits: (..., K)
    :param target: Probabilities that broadcast to the logits.
    :return: (...)
    """
    return -(logits.log_softmax(-1) * target).sum(-1)


def divergence(cross_entropies: th.Tensor, target: th.Tensor) -> th.Tensor:
    """KL(target || prediction), which is the cross-entropy less the target's entropy, and so 0 for a perfect prediction.

    :param cross_entropies: (...), from :func:`cross_entropy`.
    :param target: (..., K), the same probabilities.
    """
    return cross_entropies + (target * target.clamp(min=1e-12).log()).sum(-1)


def quantile_loss(quantiles: th.Tensor, targets: th.Tensor, kappa: float = 1.0) -> th.Tensor:
    """The quantile Huber loss (arXiv 1710.10044) of each item, which sb3-contrib gives only as a batch's mean.

    It is ``sum_i mean_j |tau_i - [u < 0]| * huber(u) / kappa``, with ``u = targets[j] - quantiles[i]`` and the levels
    ``tau_i = (i + 0.5) / K``.

    :param quantiles: (B, n, K)
    :param targets: (B, 1, K), equally likely returns.
    :param kappa: The error up to which the loss is quadratic.
    :return: (B, n)
    """
    count = quantiles.shape[-1]
    levels = (th.arange(count, dtype=quantiles.dtype, device=quantiles.device)[:, None] + 0.5) / count
    predicted, observed = th.broadcast_tensors(quantiles[..., :, None], targets[..., None, :])
    asymmetry = th.where(observed < predicted, 1 - levels, levels)
    return (F.smooth_l1_loss(predicted, observed, reduction="none", beta=kappa) * asymmetry).sum((-2, -1)) / count


def discounted_sums(rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """The returns ``G[t] = rewards[t] + discounts[t] * G[t + 1]``, in log T passes that each double the horizon.

    :param rewards: (T,), oldest first.
    :param discounts: (T,), which are 0 where an episode ends.
    """
    sums, discounts, reach = rewards.astype(np.float64), discounts.astype(np.float64), 1
    while reach < len(sums) and discounts[:-reach].max() > 1e-9:
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] *= discounts[reach:].copy()
        reach *= 2
    return sums
