"""All that the watcher of a run has gathered, apart from the callback so that a checkpoint can hold it."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sb3_extra.common.evaluation.history import Evaluation
from sb3_extra.common.evaluation.snapshots import Snapshot

_CANDIDATES = 3
RECENT_EPISODES = 20


class Candidate(NamedTuple):
    evaluation: Evaluation
    policy: Snapshot


@dataclass
class AutoRun:
    #: The least steps between evaluations.
    interval: int
    #: The step at which the run began, once it has.
    start: int | None = None
    next_evaluation: int = 0
    #: Set if the run has stopped before its budget of its own accord.
    stop_reason: str | None = None
    seconds: float = 0.0
    history: list[Evaluation] = field(default_factory=list)
    #: The policies that may be the best, the likeliest first.
    candidates: list[Candidate] = field(default_factory=list)
    #: The mean length of the last evaluation's episodes.
    length: float = math.inf
    #: The returns of policies that have learned nothing, by their kind in ``findings.RIVALS``.
    rivals: dict[str, list[float]] = field(default_factory=dict)
    #: The returns of the last training episodes, and of those since the last evaluation.
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))
    pending: list[float] = field(default_factory=list)
    #: Whether any two training episodes, or any two of one evaluation, have differed in their returns.
    varied: bool = False

    def add_episode(self, value: float) -> None:
        self.varied |= bool(self.recent) and value != self.recent[-1]
        self.recent.append(value)
        self.pending.append(value)

    def add_evaluation(self, evaluation: Evaluation, policy: Snapshot) -> bool:
        """Whether it takes the lead. A score counts less its standard error, and the later of two equals is better."""
        self.varied |= evaluation.spread > 0 or any(evaluation.score != each.score for each in self.history[-1:])
        self.history.append(evaluation)
        self.pending = []
        entrants = [Candidate(evaluation, policy), *self.candidates]
        self.candidates = sorted(entrants, key=lambda each: each.evaluation.error - each.evaluation.score)[:_CANDIDATES]
        return self.candidates[0].evaluation is evaluation

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "best_weights" not in state:
            vars(self).update(state)
            return
        # Version 0.1.0 kept one policy, which had played ten episodes or more, and no history.
        vars(self).update(
            vars(AutoRun(state["interval"], None, state["next_evaluation"], "solved" if state["solved"] else None))
        )
        if state["best_weights"]:
            best = Snapshot(state["best_step"], state["best_weights"], state["best_statistics"])
            self.candidates = [Candidate(Evaluation(best.steps, 0.0, state["best_score"], 0.0, 10), best)]
