"""What the user asked for, by which one policy is better than another."""

import math
from dataclasses import dataclass

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_extra.envs.layers import is_self_play
from sb3_extra.evaluation.history import Evaluation
from sb3_extra.evaluation.playing import FEW_EPISODES


@dataclass(frozen=True)
class Goal:
    """The highest mean of the worst share ``cvar`` of the returns, among the policies whose mean cost is within the limit."""

    cvar: float = 1.0
    cost_limit: float | None = None
    #: In self-play the opponents grow stronger, so scores of different times can't be compared.
    is_self_play: bool = False

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "Goal":
        return cls(getattr(model, "cvar", 1.0), getattr(model, "cost_limit", None), is_self_play(model.env))

    def excess(self, evaluation: Evaluation, caution: float = 0.0) -> float:
        """By how much the cost, plus so many of its standard errors, is over the limit."""
        if self.cost_limit is None or evaluation.cost is None:
            return 0.0
        return max(evaluation.cost + caution * evaluation.cost_spread / math.sqrt(evaluation.episodes) - self.cost_limit, 0)

    def rank(self, evaluation: Evaluation, caution: float = 0.0) -> tuple[float, float, int]:
        """The lower, the better. A score counts less its standard error, and the later of two equals is better."""
        wanted = evaluation.wanted()
        return self.excess(evaluation, caution), 0.0 if self.is_self_play else wanted.error - wanted.score, -evaluation.steps

    def fewest_episodes(self, length: float) -> int:
        """Enough to see two of the tail, and to tell a cost from its limit where episodes are short."""
        for_cost = 0 if self.cost_limit is None else min(round(600 / length), 30)
        return max(FEW_EPISODES, min(math.ceil(2 / self.cvar), 100), for_cost)
