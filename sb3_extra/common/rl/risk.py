"""The mean of the worst share of returns (CVaR), and quantiles. K counts atoms or quantiles, and ``cvar`` is the share."""

from collections.abc import Callable

import numpy as np
import torch as th

from sb3_extra.common.rl.legal import among_legal


def tail_cdf(cdf: th.Tensor, cvar: float) -> th.Tensor:
    """The CDF of the worst returns alone."""
    return (cdf / cvar).clamp(max=1)


def tail_mean(pmf: th.Tensor, atoms: th.Tensor, cvar: float) -> th.Tensor:
    """(..., K) over rising atoms (K,) -> (...)"""
    if cvar == 1:
        return pmf @ atoms
    return atoms[-1] - tail_cdf(pmf.cumsum(-1)[..., :-1], cvar) @ (atoms[1:] - atoms[:-1])


def quantile_tail_mean(quantiles: th.Tensor, cvar: float) -> th.Tensor:
    """(..., K), each of which stands for an equal share, from the lowest level up -> (...)"""
    if cvar == 1:
        return quantiles.mean(-1)
    count = quantiles.shape[-1]
    cdf = tail_cdf(th.arange(count + 1, dtype=quantiles.dtype, device=quantiles.device) / count, cvar)
    return quantiles @ (cdf[1:] - cdf[:-1])


def tail_loss(
    log_chances: th.Tensor, cdf: th.Tensor, legal: th.Tensor | None, cvar: float, critic: Callable[[th.Tensor], th.Tensor]
) -> th.Tensor:
    """An actor's loss: how far the tail's mean lies below the top atom, as a share of the atoms' range.

    A small step towards a safe action leaves the tail full of the risky one's losses, so the gradient can be zero or point
    away. The loss therefore also makes a random action likelier, by as much as its tail is better.

    :param log_chances: (B, n, m), of the actor's bins, among which ``legal`` says which may be chosen.
    :param cdf: (B, K - 1), of the return under the actor.
    :param critic: From bins (B, n) to the logits of their return (B, K).
    """
    shortfall = tail_cdf(cdf, cvar).mean(-1)
    with th.no_grad():
        bins = among_legal(th.rand_like(log_chances), legal).argmax(-1)
        gain = (shortfall - tail_cdf(critic(bins).softmax(-1)[:, :-1].cumsum(-1), cvar).mean(-1)).relu()
    return (shortfall - gain * log_chances.gather(2, bins[..., None]).sum((1, 2))).mean()


def levels(count: int) -> np.ndarray:
    """The levels of so many quantiles that each stand for an equal share."""
    return (np.arange(count) + 0.5) / count


def quantiles_of(atoms: np.ndarray, pmf: np.ndarray, at: np.ndarray) -> np.ndarray:
    """With each atom's mass spread evenly over its cell. (K,), (B, K), (L,) -> (B, L)"""
    edges = _edges(atoms)
    return np.array([np.interp(at, np.append(0, row.cumsum()), edges) for row in pmf])


def on_atoms(quantiles: np.ndarray, n_atoms: int = 256) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced atoms (``n_atoms``,) that span the quantiles (B, K), and each row's probabilities (B, ``n_atoms``)."""
    quantiles = np.sort(quantiles.astype(np.float64))
    low, high = quantiles.min(), quantiles.max()
    atoms = np.linspace(low, max(high, low + 1e-6 * max(abs(low), 1e-6)), n_atoms)
    edges, at = _edges(atoms), levels(quantiles.shape[1])
    return atoms, np.diff([np.interp(edges, row, at, left=0, right=1) for row in quantiles])


def _edges(atoms: np.ndarray) -> np.ndarray:
    half = (atoms[1] - atoms[0]) / 2
    return np.append(atoms - half, atoms[-1] + half)
