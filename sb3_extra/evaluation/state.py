"""What the evaluator of a run was asked to do, and all that it has gathered. A checkpoint holds both."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sb3_extra.common.checks import check_int, check_number
from sb3_extra.evaluation.goal import Goal
from sb3_extra.evaluation.history import Evaluation
from sb3_extra.evaluation.playing import Episode
from sb3_extra.evaluation.snapshots import Snapshot

#: The step count of a run that only the clock ends.
UNLIMITED_STEPS = 10**12
_CANDIDATES, _POOLED = 3, 30
#: Every evaluation plays the same seeds and so shares their luck. A cost may be off by these many standard errors.
_CAUTIONS = (-2, -1, 0, 1, 2)


@dataclass(frozen=True)
class Plan:
    """How a run is to be evaluated.

    :param interval: The steps between evaluations. By default they come as often as their share of the steps allows.
    :param episodes: Of each evaluation. By default 3 to 100, and the more the shorter they are.
    :param stops: Whether the run ends once it is solved or has stopped improving.
    :param minutes: The time for training and scoring together.
    :param info_keywords: Numbers to take from each episode's last ``info``.
    :param reports: Whether to play baselines, and to choose and score the best policy at the end.
    """

    interval: int | None = None
    episodes: int | None = None
    stops: bool = False
    minutes: float | None = None
    info_keywords: Sequence[str] = ()
    reports: bool = True

    def __post_init__(self) -> None:
        for name, count in (("interval", self.interval), ("episodes", self.episodes)):
            if count is not None:
                check_int(name, count, 1)
        if self.minutes is not None:
            check_number("minutes", self.minutes, 0, above=True)
        if isinstance(self.info_keywords, str) or not all(isinstance(key, str) for key in self.info_keywords):
            raise ValueError(f'`info_keywords` must be keys of the `info`, such as ("speed",). Got {self.info_keywords!r}.')


class Candidate(NamedTuple):
    evaluation: Evaluation
    policy: Snapshot
    #: Whether it has been tried against the threshold, and has failed.
    is_refuted: bool = False


@dataclass
class EvaluationState:
    plan: Plan
    #: The step at which the run began, once it has.
    start: int | None = None
    next_evaluation: int = 0
    #: Set if the run has stopped before its budget of its own accord.
    stop_reason: str | None = None
    #: The run's time so far, and the part of it that evaluation took.
    elapsed: float = 0.0
    evaluation_seconds: float = 0.0
    #: The steps that evaluation has taken.
    spent: int = 0
    history: list[Evaluation] = field(default_factory=list)
    #: For each evaluation, the returns on the seeds that all play, and those on seeds of its own.
    returns: list[tuple[list[float], list[float]]] = field(default_factory=list)
    #: The policies that may be the best, the likeliest first.
    candidates: list[Candidate] = field(default_factory=list)
    #: The episodes of "random", "idle" and the user's "baseline", on the seeds of the final score.
    baselines: dict[str, list[Episode]] = field(default_factory=dict)
    #: Where an episode of a task without a time limit is cut.
    horizon: int = 0

    #: How many training episodes have ended, and how many of them while an evaluation was waiting for the environment.
    n_episodes: int = 0
    n_waited: int = 0
    #: The last step at which any environment began an episode, and the last at which all did.
    last_end: int = 0
    boundary: int = -1
    #: The length of the longest training episode, and the return of the last.
    longest: int = 0
    last_return: float = math.nan
    #: Whether any two training episodes have differed in their returns.
    varied: bool = False
    #: The training episodes since the last evaluation, where they stand in for it.
    pending: list[Episode] = field(default_factory=list)

    def baseline_scores(self) -> dict[str, float]:
        return {kind: statistics.fmean(each.score for each in played) for kind, played in self.baselines.items()}

    def baseline_episodes(self) -> list[Episode]:
        return [each for played in self.baselines.values() for each in played]

    def returns_like(self, index: int) -> list[float]:
        """An evaluation's returns, with those on new seeds of the evaluations just before it that scored about the same."""
        evaluation, pool = self.history[index], list(self.returns[index][0])
        for earlier, (_, unseen) in zip(self.history[index::-1], self.returns[index::-1], strict=True):
            if abs(earlier.score - evaluation.score) > evaluation.error or len(pool) > _POOLED + evaluation.episodes:
                break
            pool += unseen
        return pool

    def enter(self, candidate: Candidate, goal: Goal) -> None:
        """Keep a policy if it may be the best. It replaces an earlier entry of the same step."""
        others = [each for each in self.candidates if each.policy.steps != candidate.policy.steps]
        ranked = sorted([candidate, *others], key=lambda each: goal.rank(each.evaluation))
        if goal.cost_limit is None:
            self.candidates = ranked[:_CANDIDATES]
        else:
            steps = {min(ranked, key=lambda each: goal.rank(each.evaluation, caution)).policy.steps for caution in _CAUTIONS}
            self.candidates = [each for each in ranked if each.policy.steps in steps]
