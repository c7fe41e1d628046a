"""A run's evaluations, and what their course shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from sb3_extra.common.evaluation.intervals import half_width
from sb3_extra.common.saving.records import record

_FEWEST_FOR_PLATEAU, _FEWEST_FOR_TREND = 5, 4


@record
@dataclass
class Evaluation:
    """The episodes that a policy played at one moment of a run."""

    steps: int
    """The model's step count."""
    seconds: float
    """The training time so far, without that of evaluations."""
    score: float
    """The mean of the episodes' returns."""
    spread: float
    """Their standard deviation."""
    episodes: int
    """How many there were."""

    @property
    def error(self) -> float:
        """The standard error of ``score``."""
        return self.spread / math.sqrt(self.episodes)

    @property
    def margin(self) -> float:
        """Half the width of the score's 95% interval."""
        return float(half_width(self.spread, self.episodes))


def _since(history: Sequence[Evaluation], start: int, share: float) -> list[Evaluation]:
    """The evaluations after a share of the run that began at step ``start``."""
    return [each for each in history if each.steps - start >= share * (history[-1].steps - start)]


def _rise(window: Sequence[Evaluation]) -> tuple[float, float]:
    """How far the straight line through the scores climbs, and by how much more or less it may (one-sided, 90%)."""
    steps, scores = np.array([(each.steps, each.score) for each in window]).T
    x, y, freedom = (steps - steps.mean()) / np.ptp(steps), scores - scores.mean(), len(window) - 2
    rise = x @ y / (x @ x)
    return rise, stdtrit(freedom, 0.9) * math.sqrt(np.sum((y - rise * x) ** 2) / freedom / (x @ x))


def has_levelled_off(history: Sequence[Evaluation], start: int, baseline: Evaluation) -> bool:
    """Whether the score has stood still, well above ``baseline``, for the last two thirds of the run.

    It must neither move by much of the episodes' own spread, nor be too noisy to rule out a tenth more of its gain.
    A dip says nothing of a rise, so it is also enough that each third of the run came to the very same top, and that
    the score was mostly near it. A few episodes of a task with few possible returns can tie at the top by luck.
    """
    window = _since(history, start, 1 / 3)
    if len(window) < _FEWEST_FOR_PLATEAU:
        return False
    scores, spread = [each.score for each in window], np.mean([each.spread for each in window])
    gain = np.mean(scores) - baseline.score
    nothing, little = gain / 1000, gain / 10
    rise, doubt = _rise(window)
    is_flat = abs(rise) <= max(spread / 3, nothing) and abs(rise) + doubt <= little
    tops = [third.max() for third in np.array_split([each.score for each in _since(history, start, 0)], 3)]
    has_a_ceiling = np.ptp(tops) <= nothing and max(tops) - np.median(scores) <= little
    return bool((is_flat or has_a_ceiling) and gain > spread + baseline.margin)


def late_rise(history: Sequence[Evaluation], start: int, baseline: float) -> float | None:
    """What the score gained over the last third of the run, if that is clear, is worth having and had not ended."""
    window = _since(history, start, 2 / 3)
    window = list(history[-max(len(window), _FEWEST_FOR_TREND) :])
    if len(window) < _FEWEST_FOR_TREND:
        return None
    rise, doubt = _rise(window)
    goes_on = _rise(window[(len(window) - 1) // 2 :])[0] > rise / 10
    return rise if goes_on and rise - doubt > abs(window[-1].score - baseline) / 20 else None
