"""How much a search may spend, how it chooses its next config, and when it gives a trial up."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.pruners import BasePruner, MedianPruner, NopPruner, SuccessiveHalvingPruner
from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from sb3_extra.common.checks import check_choice, check_int, check_number
from sb3_extra.zoo.tuning.objectives import Objective
from sb3_extra.zoo.tuning.spaces import Space
from sb3_extra.zoo.tuning.trial import CurvePoint

_TRIALS_BEFORE_PRUNING = 5
_MOST_TOP, _MOST_SEEDS, _TRIALS_PER_TOP = 3, 5, 13


@dataclass(frozen=True)
class Budget:
    n_trials: int
    n_top: int | None
    n_seeds: int | None
    n_jobs: int
    trial_timeout: float | None

    def __post_init__(self) -> None:
        check_int("n_trials", self.n_trials, 1)
        check_int("n_jobs", self.n_jobs, 1)
        for name, value, least in (("n_top", self.n_top, 1), ("n_seeds", self.n_seeds, 2)):
            check_int(name, least if value is None else value, least)
        if self.trial_timeout is not None:
            check_number("trial_timeout", self.trial_timeout, 0, above=True)

    def recheck(self) -> tuple[int, int]:
        """How many of the best trials run again, and on how many seeds. By default, it is half as many runs as trials."""
        n_top = self.n_top or min(max(self.n_trials // _TRIALS_PER_TOP, 1), _MOST_TOP)
        return n_top, self.n_seeds or min(max(self.n_trials // 2 // (n_top + 1), 2), _MOST_SEEDS)


class _JointSampler(TPESampler):
    """TPE models together only the settings that every trial has, and the starting config may lie outside the space."""

    def __init__(self, space: Space, **arguments: Any) -> None:
        super().__init__(multivariate=True, constant_liar=True, **arguments)
        self.space = space

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, BaseDistribution]:
        return {name: dimension.distribution for name, dimension in self.space.items() if not dimension.distribution.single()}


@dataclass(frozen=True)
class Strategy:
    sampler: str
    pruner: str
    n_startup_trials: int

    def __post_init__(self) -> None:
        check_choice("sampler", self.sampler, ("tpe", "random"))
        check_choice("pruner", self.pruner, ("median", "halving", "none"))
        check_int("n_startup_trials", self.n_startup_trials, 0)

    def make_sampler(self, space: Space, seed: int) -> BaseSampler:
        if self.sampler == "random":
            return RandomSampler(seed)
        return _JointSampler(space, n_startup_trials=self.n_startup_trials, seed=seed)

    def make_pruner(self, objective: Objective, warm_up: int) -> BasePruner:
        """:param warm_up: The evaluations before which no trial is pruned."""
        if self.pruner == "halving":
            return SuccessiveHalvingPruner(min_resource=warm_up, reduction_factor=2)
        if self.pruner == "median" and objective.threshold is None:
            return MedianPruner(min(self.n_startup_trials, _TRIALS_BEFORE_PRUNING), n_warmup_steps=warm_up)
        return NopPruner()

    def is_losing_race(
        self, objective: Objective, curve: Sequence[CurvePoint], others: list[list[CurvePoint]], warm_up: int
    ) -> bool:
        """The median rule for a race to a threshold, at equal cost. Optuna's loses sight of a trial once that has arrived.

        :param others: The curves of the trials that ran to their end.
        """
        needed = max(min(self.n_startup_trials, _TRIALS_BEFORE_PRUNING), 1)
        if self.pruner == "none" or objective.threshold is None or len(others) < needed:
            return False
        spent, threshold = objective.cost(curve[-1]), objective.threshold

        def standing(points: Sequence[CurvePoint]) -> float:
            best = max((point.mean_return for point in points if objective.cost(point) <= spent), default=-math.inf)
            return math.inf if best >= threshold else best

        median = statistics.median_low(map(standing, others))
        return standing(curve) < median and (median == math.inf or len(curve) >= warm_up)
