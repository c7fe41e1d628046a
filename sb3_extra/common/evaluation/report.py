"""What came of a run."""

import math
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING

from sb3_extra.common.evaluation.history import Evaluation
from sb3_extra.common.saving.records import record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ENDINGS = {
    "solved": "solved",
    "plateau": "stopped improving",
    "budget": "ended at its budget",
    "callback": "stopped by a callback",
}


def number(score: float) -> str:
    return f"{score:.0f}" if abs(score) >= 1000 else f"{score:.4g}"


@record
@dataclass(repr=False)
class Report:
    """The outcome of ``learn()`` without a step count, as ``model.report``. Printing it gives a summary.

    Every score is a mean return in the task's own units.
    """

    algorithm: str
    """The name of the model's class."""
    stop_reason: str
    """Why the run stopped: ``"solved"``, ``"plateau"``, ``"budget"`` or ``"callback"``."""
    steps: int
    """The model's step count at the end."""
    best_step: int
    """The step at which the kept policy was taken."""
    score: float
    """The kept policy's score, on episodes that had no part in choosing it. NaN if no episode ended."""
    low: float
    """The lower end of the score's 95% interval."""
    high: float
    """Its upper end."""
    episodes: int
    """How many episodes the score rests on."""
    fresh: bool
    """False where the environment couldn't be copied, so that training episodes stood in for all evaluation."""
    random_score: float | None
    """A random policy's score, if one could be played."""
    threshold: float | None
    """The environment's ``reward_threshold``, if it states one."""
    history: list[Evaluation]
    """The evaluations, in order."""
    findings: dict[str, str] = field(default_factory=dict)
    """What went wrong, by kind, with what was seen and what to try. Empty after a healthy run."""

    def __repr__(self) -> str:
        took = f" ({timedelta(seconds=round(self.history[-1].seconds))} of training)" if self.history else ""
        lines = [f"{self.algorithm}: {_ENDINGS[self.stop_reason]} after {self.steps:,} steps{took}."]
        if self.episodes:
            lines.append(
                f"The policy of step {self.best_step:,} is kept. It scored {number(self.score)} on {self.episodes} "
                f"{'fresh' if self.fresh else 'training'} episodes (95% interval: {number(self.low)} to {number(self.high)})."
            )
        if marks := self._marks():
            lines.append(f"For scale: {', '.join(f'{name} {number(score)}' for name, score in marks.items())}.")
        if self.stop_reason == "solved":
            lines.append("To train past the threshold, give `learn` a step count.")
        return "\n".join([*lines, *(f"! {finding}" for finding in self.findings.values())])

    def _marks(self) -> dict[str, float]:
        marks = {"a random policy": self.random_score, "the reward_threshold": self.threshold}
        return {name: score for name, score in marks.items() if score is not None}

    def plot(self) -> "Figure":
        """Draw the evaluations and the kept policy's score in a pyplot figure, which a notebook or ``plt.show()`` shows."""
        import matplotlib.pyplot as plt

        figure = plt.figure(figsize=(7, 4.5), layout="constrained")
        axes = figure.add_subplot(xlabel="steps", ylabel="score", title=repr(self).partition("\n")[0])
        steps, scores, errors = ([getattr(each, name) for each in self.history] for name in ("steps", "score", "error"))
        axes.errorbar(steps, scores, errors, fmt=".-", elinewidth=0.5, label="evaluations, with their standard errors")
        if math.isfinite(self.high):
            kept = "the kept policy, with its 95% interval"
            axes.errorbar([self.best_step], [self.score], [self.high - self.score], fmt="o", capsize=4, label=kept)
        for (name, score), style in zip(self._marks().items(), (":", "--"), strict=False):
            axes.axhline(score, color="grey", linestyle=style, label=name)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        return figure
