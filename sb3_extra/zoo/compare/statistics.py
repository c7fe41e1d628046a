"""Statistics for a handful of runs, after Agarwal et al. (2021)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

#: For each task, a score for each seed.
Scores = Sequence[Sequence[float]]

_DRAWS = 10_000


def iqm(scores: Any, axis: int = -1) -> Any:
    """The interquartile mean: that of the scores without their lowest and highest quarter."""
    return stats.trim_mean(scores, 0.25, axis)


def bootstrap(scores: Scores) -> tuple[float, float]:
    """The 95% interval of all runs' IQM. It is stratified: each task's seeds are drawn anew from that task's own."""
    rng = np.random.default_rng(0)
    drawn = np.hstack([rng.choice(task, (_DRAWS, len(task))) for task in scores])
    low, high = np.quantile(iqm(drawn), [0.025, 0.975])
    return float(low), float(high)


def _wins(ranks: np.ndarray, n: int) -> np.ndarray:
    """The share of the pairs, of one of the first ``n`` runs and one of the rest, that the first wins. A tie counts half."""
    return (ranks[..., :n].mean(axis=-1) - (n + 1) / 2) / (ranks.shape[-1] - n)


def improvement(first: Scores, second: Scores) -> tuple[float, float]:
    """The chance that a run of the first beats one of the second, as the mean over the tasks, and its p-value.

    That is how often a lead as large, for either side, comes of dealing each task's runs to the two at random. Unlike
    the bootstrap, this holds for very few seeds.
    """
    rng = np.random.default_rng(0)
    tasks = [(stats.rankdata([*ours, *theirs]), len(ours)) for ours, theirs in zip(first, second, strict=True)]
    chance = np.mean([_wins(ranks, n) for ranks, n in tasks])
    dealt = np.mean([_wins(rng.permuted(np.tile(ranks, (_DRAWS, 1)), axis=1), n) for ranks, n in tasks], axis=0)
    p_value = np.mean(np.abs(dealt - 0.5) >= abs(chance - 0.5) - 1e-9)
    return float(chance), max(float(p_value), least_p_value(first, second))


def least_p_value(first: Scores, second: Scores) -> float:
    """That of a clean sweep."""
    return 2 / math.prod(math.comb(len(ours) + len(theirs), len(ours)) for ours, theirs in zip(first, second, strict=True))
