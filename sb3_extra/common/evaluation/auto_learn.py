"""What ``learn()`` does when it is given no step count: evaluate, stop when solved, and keep the best policy."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_extra.common.envs.layers import normalizer_statistics
from sb3_extra.common.evaluation.playing import Player, player, reward_threshold

if TYPE_CHECKING:
    from sb3_extra.common.base.algorithm import ExtraAlgorithm

EVALUATIONS_PER_BUDGET = 100
FEW_EPISODES, EPISODES_FOR_BEST, EPISODES_FOR_SOLVED, MOST_EPISODES = 5, 10, 20, 50


def _bounds(returns: list[float]) -> tuple[float, float]:
    """Two standard errors either side of the mean."""
    mean, margin = np.mean(returns), 2 * np.std(returns, ddof=1) / math.sqrt(len(returns))
    return float(mean - margin), float(mean + margin)


@dataclass
class AutoRun:
    """The progress of such a run, apart from the callback so that a checkpoint can hold it."""

    interval: int
    next_evaluation: int
    solved: bool = False
    best_score: float = -math.inf
    best_step: int = 0
    best_weights: dict[str, Any] = field(default_factory=dict)
    best_statistics: dict[str, Any] = field(default_factory=dict)


class AutoLearnCallback(BaseCallback):
    model: "ExtraAlgorithm"

    def __init__(self, run: AutoRun) -> None:
        super().__init__()
        self.run = run

    def _on_training_start(self) -> None:
        self.threshold = reward_threshold(self.training_env)
        budget = f"{self.model._total_timesteps - self.model.num_timesteps:,} steps"
        if self.threshold is None:
            plan = f"for the default budget of {budget} (the environment states no reward_threshold that applies)"
        else:
            plan = f"until the mean return is clearly above {self.threshold:g}, or for the default budget of {budget}"
        with player(self.model, 0, False) as play:
            judge = "" if play else " The environment can't be copied, so training episodes stand in for evaluation."
        print(f"{type(self.model).__name__}: training {plan}.{judge}", flush=True)

    def _on_step(self) -> bool:
        if self.num_timesteps >= self.run.next_evaluation:
            self._evaluate()
        return not self.run.solved

    def _on_training_end(self) -> None:
        run = self.run
        if not self.run.solved:
            self._evaluate()
        if not run.best_weights:
            return
        self.model.policy.load_state_dict(run.best_weights)
        if (normalizer := self.model.get_vec_normalize_env()) is not None:
            vars(normalizer).update(run.best_statistics)
        outcome = "solved" if self.run.solved else "ended"
        print(
            f"{type(self.model).__name__}: {outcome} after {self.num_timesteps:,} steps. "
            f"Keeping the policy of step {run.best_step:,}, which scored {run.best_score:.4g}.",
            flush=True,
        )

    def _evaluate(self) -> None:
        run, model = self.run, self.model
        with player(model, (model.seed or 0) + 10_000 + model.num_timesteps, model._uses_masks) as play:
            if play is None:
                returns, cost = [episode["r"] for episode in model.ep_info_buffer or []][-EPISODES_FOR_SOLVED:], 0
            else:
                returns, cost = self._play_until_sure(play)
        run.next_evaluation = model.num_timesteps + max(run.interval, int(cost / model._evaluation_steps_per_step))
        if len(returns) < FEW_EPISODES:
            return
        score = float(np.mean(returns))
        self.logger.record("eval/mean_reward", score)
        self.run.solved = self._is_solved(returns)
        if self.run.solved or (score >= run.best_score and len(returns) >= EPISODES_FOR_BEST):
            run.best_score, run.best_step = score, model.num_timesteps
            run.best_weights = {name: value.to("cpu", copy=True) for name, value in model.policy.state_dict().items()}
            if (normalizer := model.get_vec_normalize_env()) is not None:
                run.best_statistics = normalizer_statistics(normalizer)

    def _is_solved(self, returns: list[float]) -> bool:
        return self.threshold is not None and len(returns) >= EPISODES_FOR_SOLVED and _bounds(returns)[0] >= self.threshold

    def _play_until_sure(self, play: Player) -> tuple[list[float], int]:
        """Play a few episodes at a time, for as long as the policy may be the best so far or may solve the task."""
        returns: list[float] = []
        steps = 0
        while len(returns) < MOST_EPISODES and not self._is_solved(returns):
            more, lengths = play(max(FEW_EPISODES, self.training_env.num_envs))
            returns, steps = returns + more, steps + sum(lengths)
            may_be_best = len(returns) < EPISODES_FOR_BEST and _bounds(returns)[1] >= self.run.best_score
            if not may_be_best and (self.threshold is None or np.mean(returns) < self.threshold):
                break
        return returns, steps
