"""What came of a run."""

import math
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING

from sb3_extra.common.records import record
from sb3_extra.evaluation.history import Behaviour, Evaluation, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ENDINGS = {
    "solved": "solved",
    "plateau": "stopped improving",
    "budget": "ended at its budget",
    "time": "ended at its time limit",
    "callback": "stopped by a callback",
    "interrupted": "stopped by Ctrl-C",
}


@record
@dataclass(repr=False)
class Report(Behaviour):
    """The outcome of ``learn()`` without a step count, as ``model.report``. Printing it gives a summary.

    Every score is a mean return in the task's own units.
    """

    algorithm: str
    """The name of the model's class."""
    stop_reason: str
    """Why the run stopped: ``"solved"``, ``"plateau"``, ``"budget"``, ``"time"``, ``"callback"`` or ``"interrupted"``."""
    steps: int
    """The model's step count at the end."""
    best_step: int
    """The step at which the kept policy was taken."""
    score: float
    """The kept policy's score, on episodes that had no part in choosing it. NaN if none was played."""
    low: float
    """The lower end of the score's 95% interval."""
    high: float
    """Its upper end."""
    episodes: int
    """How many episodes the score rests on."""
    fresh: bool
    """False where no new episodes could be played, so that the score rests on those of the run."""
    random_score: float | None
    """A random policy's score, if one could be played."""
    threshold: float | None
    """The environment's ``reward_threshold``, if it states one that applies."""
    history: list[Evaluation]
    """The evaluations, in order."""
    findings: dict[str, str] = field(default_factory=dict)
    """What went wrong, by kind, with what was seen and what to try. Empty after a healthy run."""

    baseline: float | None = None
    """The score of ``learn``'s ``baseline`` on the same episodes."""
    cvar: float = 1.0
    """The share of the returns whose mean is ``tail``."""
    cost_limit: float | None = None
    """The model's limit on ``cost``."""
    cost_low: float | None = None
    """The lower end of the cost's 95% interval."""
    cost_high: float | None = None
    """Its upper end."""
    cut_at: int | None = None
    """The step at which episodes that hadn't ended were cut, if any were."""

    def __repr__(self) -> str:
        took = f" ({timedelta(seconds=round(self.history[-1].seconds))} of training)" if self.history else ""
        lines = [f"{self.algorithm}: {_ENDINGS[self.stop_reason]} after {self.steps:,} steps{took}."]
        if not self.episodes:
            return f"{lines[0]}\nNo episode was scored, and the last policy is kept."
        source = "fresh episodes" if self.fresh else "episodes of the run"
        lines.append(
            f"The policy of step {self.best_step:,} is kept. It scored {number(self.score)} on {self.episodes} {source} "
            f"(95% interval: {number(self.low)} to {number(self.high)})."
        )
        if self.tail is not None:
            lines.append(f"It is the best by the mean of its worst {self.cvar:.0%} of episodes, which is {number(self.tail)}.")
        if self.cost is not None:
            interval = f"95% interval: {number(self.cost_low or 0)} to {number(self.cost_high or 0)}"
            lines.append(f"Its cost is {number(self.cost)} ({interval}), and the limit is {number(self.cost_limit or 0)}.")
        if behaviour := replace(self, cost=None, tail=None).describe():
            cut = "" if self.cut_at is None else f" Those that hadn't ended were cut at {self.cut_at:,} steps."
            lines.append(f"Its episodes: {behaviour}.{cut}")
        if marks := self._marks():
            lines.append(f"For scale: {', '.join(f'{name} {number(score)}' for name, score in marks.items())}.")
        if self.stop_reason == "solved":
            lines.append("To train past the threshold, give `learn` a step count or `minutes`.")
        return "\n".join([*lines, *(f"! {finding}" for finding in self.findings.values())])

    def _marks(self) -> dict[str, float]:
        marks = {"a random policy": self.random_score, "the baseline": self.baseline, "the reward_threshold": self.threshold}
        return {name: score for name, score in marks.items() if score is not None}

    def plot(self) -> "Figure":
        """Draw the evaluations and the kept policy in a pyplot figure, which a notebook or ``plt.show()`` shows.

        Beneath the score is a panel for each measure of the policy's behaviour.
        """
        import matplotlib.pyplot as plt

        measures = self.behaviour()
        ratios = [4] + [1] * len(measures)
        figure = plt.figure(figsize=(7, 0.5 + sum(ratios)), layout="constrained")
        axes, *panels = figure.subplots(len(ratios), sharex=True, height_ratios=ratios, squeeze=False)[:, 0]
        axes.set(ylabel="score", title=repr(self).partition("\n")[0])
        steps, scores, errors = ([getattr(each, name) for each in self.history] for name in ("steps", "score", "error"))
        axes.errorbar(steps, scores, errors, fmt=".-", elinewidth=0.5, label="evaluations, with their standard errors")
        if math.isfinite(self.high):
            kept = "the kept policy, with its 95% interval"
            axes.errorbar([self.best_step], [self.score], [self.high - self.score], fmt="o", capsize=4, label=kept)
        for (name, score), style in zip(self._marks().items(), (":", "--", "-."), strict=False):
            axes.axhline(score, color="grey", linestyle=style, label=name)
        for panel, (name, value) in zip(panels, measures.items(), strict=True):
            panel.plot(steps, [each.behaviour().get(name, math.nan) for each in self.history], ".-")
            panel.plot(self.best_step, value, "o")
            panel.set_ylabel(name.replace("_", "\n"))
            if name == "cost":
                panel.axhline(self.cost_limit, color="grey", linestyle="--")
        for each in figure.axes:
            each.grid(alpha=0.3)
        figure.axes[-1].set_xlabel("steps")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        return figure
