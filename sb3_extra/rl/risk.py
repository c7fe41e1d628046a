"""The mean of the worst share of returns (CVaR), and quantiles. K counts atoms or quantiles, and ``cvar`` is the share."""

from collections.abc import Callable

import numpy as np
import torch as th

from sb3_extra.rl.legal import among_legal


def tail_cdf(cdf: th.Tensor, cvar: float) -> th.Tensor:
    """The CDF of the worst share of the returns alone, ``min(F / cvar, 1)``."""
    return (cdf / cvar).clamp(max=1)


def tail_mean(pmf: th.Tensor, atoms: th.Tensor, cvar: float) -> th.Tensor:
    """The CVaR of a categorical distribution, ``z[-1] - sum_k tail_cdf[k] * (z[k + 1] - z[k])``.

    :param pmf: (..., K)
    :param atoms: (K,), the rising returns z.
    :return: (...)
    """
    if cvar == 1:
        return pmf @ atoms
    return atoms[-1] - tail_cdf(pmf.cumsum(-1)[..., :-1], cvar) @ (atoms[1:] - atoms[:-1])


def quantile_tail_mean(quantiles: th.Tensor, cvar: float) -> th.Tensor:
    """The CVaR of quantiles: the mean of the lowest ``cvar * K`` of them, of which the last may count in part.

    :param quantiles: (..., K), from the lowest level up. Each stands for an equal share.
    :return: (...)
    """
    if cvar == 1:
        return quantiles.mean(-1)
    count = quantiles.shape[-1]
    cdf = tail_cdf(th.arange(count + 1, dtype=quantiles.dtype, device=quantiles.device) / count, cvar)
    return quantiles @ (cdf[1:] - cdf[:-1])


def tail_loss(
    log_chances: th.Tensor, legal: th.Tensor | None, cvar: float, critic: Callable[[th.Tensor], th.Tensor]
) -> th.Tensor:
    """An actor's score-function loss, ``-sum_i gain_i * log pi(a_i)``, where a gain is an action's advantage in CVaR.

    The critic is asked about real actions only: for a blend of a safe and a risky one it can invent a thin tail. Two draws
    of the actor's are compared with each other. A random action counts where it is better, so that a sure actor can move.

    :param log_chances: (B, n, m), of the actor's bins, among which ``legal`` says which may be chosen.
    :param critic: From bins (B, n) to the logits of their return (B, K).
    """
    with th.no_grad():
        scores = [log_chances - (-th.rand_like(log_chances).log()).log() for _ in range(2)] + [th.rand_like(log_chances)]
        draws = [among_legal(score, legal).argmax(-1) for score in scores]
        # The tail's mean less the top atom, as a share of the atoms' range.
        first, second, other = (-tail_cdf(critic(bins).softmax(-1)[:, :-1].cumsum(-1), cvar).mean(-1) for bins in draws)
        usual = (first + second) / 2
        gains = th.stack([first - usual, second - usual, (other - usual).relu()], -1)
    return -(gains * log_chances.gather(2, th.stack(draws, -1)).sum(1)).sum(-1).mean()


def levels(count: int) -> np.ndarray:
    """The levels of so many quantiles that each stand for an equal share."""
    return (np.arange(count) + 0.5) / count


def quantiles_of(atoms: np.ndarray, pmf: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The quantiles of categorical distributions, with each atom's mass spread evenly over its cell.

    :param atoms: (K,), evenly spaced.
    :param pmf: (B, K)
    :param at: (L,), the levels.
    :return: (B, L)
    """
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
