"""Statistics for a handful of runs, after Agarwal et al. (2021), arXiv 2108.13264."""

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
    """The 95% interval of all runs' IQM, for at least two seeds on each task.

    It is ``IQM ± t(n - 1) * sqrt(n / (n - 1)) * s`` for ``n`` seeds, where ``s`` is the deviation of the IQM when each task's
    seeds are drawn anew from that task's own. The percentiles of those draws would be too narrow under about ten seeds.
    """
    rng, n = np.random.default_rng(0), min(map(len, scores))
    drawn = iqm(np.hstack([rng.choice(task, (_DRAWS, len(task))) for task in scores]))
    middle, half = iqm(np.concatenate(scores)), stats.t.ppf(0.975, n - 1) * math.sqrt(n / (n - 1)) * drawn.std()
    return float(middle - half), float(middle + half)


def _wins(ranks: np.ndarray, n: int) -> np.ndarray:
    """The share of the pairs, of one of the first ``n`` runs and one of the rest, that the first wins. A tie counts half."""
    return (ranks[..., :n].mean(axis=-1) - (n + 1) / 2) / (ranks.shape[-1] - n)


def improvement(first: Scores, second: Scores) -> tuple[float, float]:
    """The chance that a run of the first beats one of the second, as the mean over the tasks, and its p-value.

    That is how often a lead as large, for either side, comes of dealing each task's runs to the two at random.
    """
    rng = np.random.default_rng(0)
    tasks = [(stats.rankdata([*ours, *theirs]), len(ours)) for ours, theirs in zip(first, second, strict=True)]
    chance = np.mean([_wins(ranks, n) for ranks, n in tasks])
    dealt = np.mean([_wins(rng.permuted(np.tile(ranks, (_DRAWS, 1)), axis=1), n) for ranks, n in tasks], axis=0)
    p_value = (1 + np.sum(np.abs(dealt - 0.5) >= abs(chance - 0.5) - 1e-9)) / (1 + _DRAWS)
    return float(chance), max(float(p_value), least_p_value(first, second))


def least_p_value(first: Scores, second: Scores) -> float:
    """The p-value of a clean sweep."""
    return 2 / math.prod(math.comb(len(ours) + len(theirs), len(ours)) for ours, theirs in zip(first, second, strict=True))


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Holm's (1979) adjustment, after which the chance of any false claim among all the tests is at most the level."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1)).clip(max=1)
    return adjusted
