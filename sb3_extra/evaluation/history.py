"""A run's evaluations, and what their course shows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from sb3_extra.common.records import record
from sb3_extra.evaluation.intervals import half_width
from sb3_extra.evaluation.playing import Episode

_FEWEST_FOR_PLATEAU, _FEWEST_FOR_TREND = 5, 4


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _spread(values: Any) -> float:
    return float(np.std(values, ddof=1)) if len(set(values)) > 1 else 0.0


def number(score: float) -> str:
    return f"{score:.0f}" if abs(score) >= 1000 else f"{score:.4g}"


def merits(episodes: Sequence[Episode], cvar: float) -> np.ndarray:
    """A number for each episode, whose mean is that of the worst share ``cvar`` of the returns R.

    It is q + min(R - q, 0) / cvar, where q is the returns' quantile at ``cvar`` (Rockafellar and Uryasev, 2000).
    """
    returns = np.array([episode.score for episode in episodes])
    if cvar == 1:
        return returns
    quantile = np.quantile(returns, cvar, method="inverted_cdf")
    return quantile + np.minimum(returns - quantile, 0) / cvar


@dataclass(kw_only=True)
class Behaviour:
    """What a policy does in its episodes, beside its return. What wasn't measured is None."""

    episode_length: float | None = None
    """The mean number of steps."""
    terminated: float | None = None
    """The share of episodes that the task ended, and not a time limit."""
    success_rate: float | None = None
    """The share whose last ``info["is_success"]`` was true."""
    cost: float | None = None
    """The mean of an episode's sum of ``info["cost"]``, for a model with a ``cost_limit``."""
    tail: float | None = None
    """The mean of the worst share of the returns, for a model with a ``cvar``."""
    info: dict[str, float] | None = None
    """The mean of each of ``info_keywords`` at the episodes' ends."""

    def behaviour(self) -> dict[str, float]:
        """All that was measured, with the user's own numbers under their keywords."""
        own = {"episode_length": self.episode_length, "terminated": self.terminated, "success_rate": self.success_rate}
        own |= {"cost": self.cost, "tail": self.tail}
        measured = {name: value for name, value in own.items() if value is not None}
        return measured | {key: value for key, value in (self.info or {}).items() if key not in measured}

    def describe(self) -> str:
        forms = {"terminated": "{:.0%} terminate", "success_rate": "success {:.0%}"}
        return ", ".join(
            forms[name].format(value) if name in forms else f"{name.removeprefix('episode_')} {number(value)}"
            for name, value in self.behaviour().items()
        )


@record
@dataclass
class Evaluation(Behaviour):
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
    cost_spread: float = 0.0
    tail_spread: float = 0.0

    @classmethod
    def of(cls, episodes: Sequence[Episode], steps: int = 0, seconds: float = 0.0, cvar: float = 1.0) -> "Evaluation":
        keys = dict.fromkeys(key for episode in episodes for key in episode.info)
        tails = merits(episodes, cvar) if cvar < 1 else ()
        return replace(
            summarize([episode.score for episode in episodes], steps, seconds),
            episode_length=_mean(episode.length for episode in episodes),
            terminated=_mean(episode.terminated for episode in episodes),
            # A task may report `is_success` only when it is true.
            success_rate=None if {each.success for each in episodes} == {None} else _mean(bool(e.success) for e in episodes),
            cost=_mean(episode.cost for episode in episodes),
            cost_spread=_spread([episode.cost for episode in episodes]),
            tail=_mean(tails),
            tail_spread=_spread(tails),
            info={key: float(np.mean([each.info[key] for each in episodes if key in each.info])) for key in keys},
        )

    @property
    def error(self) -> float:
        """The standard error of ``score``."""
        return self.spread / math.sqrt(self.episodes)

    @property
    def margin(self) -> float:
        """Half the width of the score's 95% interval."""
        return float(half_width(self.spread, self.episodes))

    def wanted(self) -> "Evaluation":
        """With the tail's mean for its score, if that is what the model was asked to raise."""
        return self if self.tail is None else replace(self, score=self.tail, spread=self.tail_spread)


def summarize(returns: Sequence[float], steps: int = 0, seconds: float = 0.0) -> Evaluation:
    return Evaluation(int(steps), seconds, float(np.mean(returns)), _spread(returns), len(returns))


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

    It must neither rise by much of the episodes' own spread, nor be too noisy to rule out a tenth more of its gain.
    A dip says nothing of a rise, so it is also enough that each third of the run came to the same top, and that
    the score was mostly near it. A few episodes of a task with few possible returns can tie at the top by luck.
    """
    window = _since(history, start, 1 / 3)
    if len(window) < _FEWEST_FOR_PLATEAU:
        return False
    scores, spread = [each.score for each in window], np.mean([each.spread for each in window])
    gain = np.mean(scores) - baseline.score
    nothing, little = gain / 1000, gain / 10
    rise, doubt = _rise(window)
    is_flat = rise <= max(spread / 3, nothing) and abs(rise) + doubt <= little
    tops = [third.max() for third in np.array_split([each.score for each in _since(history, start, 0)], 3)]
    has_a_ceiling = np.ptp(tops) <= np.clip(spread / 10, nothing, 5 * nothing) and max(tops) - np.median(scores) <= little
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


def is_still_rising(history: Sequence[Evaluation], start: int) -> bool:
    """Whether the last fifth of the run has clearly outdone all that came before it, by a fiftieth of the gain or more.

    Where the returns used to differ and now all tie at the best score, that is the task's ceiling.
    """
    best = max(history[::-1], key=lambda each: each.score)
    if best.spread == 0 and any(each.spread > 0 for each in history):
        return False
    count = max(len(_since(history, start, 4 / 5)), 2)  # One poor evaluation is no end of a rise.
    if count >= len(history):
        return True
    now, before = (max(part, key=lambda each: each.score) for part in (history[-count:], history[:-count]))
    gain = now.score - min(each.score for each in history)
    return now.score - before.score > max(math.hypot(now.error, before.error), gain / 50)
