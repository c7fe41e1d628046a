"""What a learning curve is worth."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sb3_extra.common.checks import check_choice, check_number
from sb3_extra.zoo.tuning.trial import CurvePoint

OBJECTIVES = {"final": "final return", "auc": "mean return over training", "time": "seconds", "steps": "steps"}


@dataclass(frozen=True)
class Objective:
    """:param threshold: The return to reach, for ``time`` and ``steps``."""

    name: str
    threshold: float | None = None

    @property
    def sign(self) -> int:
        """Times a score gives what is maximised. Studies always maximise, so that pruning can go by returns."""
        return 1 if self.threshold is None else -1

    @property
    def label(self) -> str:
        return OBJECTIVES[self.name] + ("" if self.threshold is None else f" to a return of {self.threshold:g}")

    def progress(self, curve: Sequence[CurvePoint]) -> float:
        """How well a trial is doing so far, for pruning."""
        return float(np.mean([point.mean_return for point in curve])) if self.name == "auc" else curve[-1].mean_return

    def cost(self, point: CurvePoint) -> float:
        return point.seconds if self.name == "time" else point.steps

    def score(self, curve: Sequence[CurvePoint]) -> float | None:
        """None if the threshold is never reached. Only the policies that were within any cost limit count."""
        curve = [point for point in curve if not point.is_over_limit]
        if self.threshold is None:
            return self.progress(curve) if curve else None
        return next((self.cost(point) for point in curve if point.mean_return >= self.threshold), None)

    @property
    def miss(self) -> str:
        """Why a run has no score."""
        return "it was never within the cost limit" if self.threshold is None else "it didn't reach the threshold"


def choose_objective(name: str, threshold: float | None, stated: float | None) -> Objective:
    """:param stated: The environment's own threshold."""
    check_choice("objective", name, OBJECTIVES)
    if name in ("final", "auc"):
        if threshold is not None:
            raise ValueError(f"A `threshold` needs the objective 'time' or 'steps', not {name!r}.")
        return Objective(name)
    threshold = stated if threshold is None else threshold
    if threshold is None:
        raise ValueError(f"The objective {name!r} needs a `threshold`, since the environment states no reward_threshold.")
    check_number("threshold", threshold)
    return Objective(name, float(threshold))
