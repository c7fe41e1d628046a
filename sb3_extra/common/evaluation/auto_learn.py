"""What ``learn()`` adds to a watched run when it has no step count: it spaces the evaluations, stops, and keeps the best."""

import math
import time
from typing import Any

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_extra.common.evaluation.history import has_levelled_off
from sb3_extra.common.evaluation.playing import player, reward_threshold
from sb3_extra.common.evaluation.progress import RECENT_EPISODES, AutoRun, Candidate
from sb3_extra.common.evaluation.snapshots import Snapshot
from sb3_extra.common.evaluation.verdict import FEW_EPISODES, SEED_GAP, summarize
from sb3_extra.common.evaluation.watcher import MOST_EPISODES, Watcher

EVALUATIONS_PER_BUDGET = 100
#: Many tasks rest on a ledge early on, so no plateau counts before this share of the budget.
LEAST_SHARE_OF_BUDGET = 0.15
_MOST_EPISODES_FOR_SOLVED, _SEED_OFFSET = 50, 10_000


def is_solved(returns: list[float], threshold: float) -> bool:
    if len(returns) < RECENT_EPISODES:
        return False
    evaluation = summarize(returns, 0, 0.0)
    return evaluation.score - 2 * evaluation.error >= threshold


class AutoLearnCallback(Watcher):
    """Evaluates on copies of the model's environment. No decision depends on the clock, so a run can be repeated.

    :param uses_masks: Whether ``predict`` takes the environment's action masks.
    :param progress_bar: ``learn``'s argument.
    """

    _keeps_no_progress = True

    def __init__(self, run: AutoRun, uses_masks: bool, progress_bar: bool | None) -> None:
        super().__init__(self._play_on_a_copy, run.interval, live=progress_bar, quiet=progress_bar is False)
        self.run, self.uses_masks = run, uses_masks
        self._steps_played = 0

    def _play_on_a_copy(self, actor: Any, episodes: int, seed: int) -> tuple[list[float], list[int]]:
        with player(self.model, seed, self.uses_masks) as play:
            assert play is not None
            returns, lengths = play(episodes, actor)
        self._steps_played += sum(lengths) if actor is self.model else 0
        return returns, lengths

    def _on_training_start(self) -> None:
        self.seed = ((self.model.seed or 0) + _SEED_OFFSET) % 2**31
        # The steps of evaluation that a step of training may cost. Without a replay buffer, training steps are cheap.
        self.steps_per_step = 0.3 if isinstance(self.model, OffPolicyAlgorithm) else 0.1
        self.threshold = reward_threshold(self.training_env)
        with player(self.model, self.seed, self.uses_masks) as play:
            self.play = play and self.play
        super()._on_training_start()
        if self.threshold is not None:
            goal = f"until the mean return is clearly above {self.threshold:g}, for at most"
        else:
            goal = "until the score stops improving, for at most" if self.play else "for"
        notes = " The environment states no reward_threshold that applies." * (self.threshold is None)
        notes += " The environment can't be copied, so training episodes stand in for evaluation." * (self.play is None)
        print(
            f"{type(self.model).__name__}: training {goal} {self._total - self.model.num_timesteps:,} steps.{notes}",
            flush=True,
        )

    def _episodes_due(self) -> int:
        return int(np.clip(self.run.interval * self.steps_per_step / self.run.length, FEW_EPISODES, MOST_EPISODES))

    def _evaluate(self) -> None:
        run, now, self._steps_played = self.run, self.model.num_timesteps, 0
        super()._evaluate()
        if self.threshold is not None and self._is_solved(self.threshold):
            # The rest of this rollout may still change the policy.
            run.stop_reason, run.candidates = "solved", [Candidate(run.history[-1], Snapshot.of(self.model))]
        elif self.threshold is None and self._has_levelled_off():
            run.stop_reason = "plateau"
        run.next_evaluation = now + max(run.interval, math.ceil(self._steps_played / self.steps_per_step))
        self._clock = time.monotonic()

    def _is_solved(self, threshold: float) -> bool:
        """Play new episodes, five at a time, for as long as their mean keeps the hope alive."""
        if self.play is None:
            return is_solved(list(self.run.recent), threshold)
        latest = self.run.history[-1]
        returns: list[float] = []
        hopeful = latest.score + latest.error / 2 >= threshold
        while hopeful and len(returns) < _MOST_EPISODES_FOR_SOLVED and not is_solved(returns, threshold):
            seed = self.seed + SEED_GAP * (10 + _MOST_EPISODES_FOR_SOLVED * len(self.run.history) + len(returns))
            returns += self.play(self.model, 5, seed)[0]
            hopeful = bool(np.mean(returns) >= threshold)
        return is_solved(returns, threshold)

    def _has_levelled_off(self) -> bool:
        """A sparse task teaches an agent to do nothing first, so a plateau must be above that too."""
        run, start = self.run, self.run.start or 0
        if self.play is None or self.model.num_timesteps - start < LEAST_SHARE_OF_BUDGET * (self._total - start):
            return False
        return all(has_levelled_off(run.history, start, self._rival(kind)) for kind in ("random", "idle"))

    def _on_training_end(self) -> None:
        super()._on_training_end()
        self.best.restore(self.model)
        vars(self.model)["report"] = self.report
        print(self.report, flush=True)
