"""The live line of a training run: its steps, the time left and its scores."""

import statistics
import time
from collections import deque
from collections.abc import Callable

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_extra.evaluation.evaluator import Evaluator
from sb3_extra.evaluation.history import number
from sb3_extra.evaluation.intervals import margin
from sb3_extra.evaluation.live import LiveLine, time_left
from sb3_extra.evaluation.units import monitor_has_task_units

#: The pace is timed in laps, which are whole rollouts with their updates and last at least this long.
_LAP_SECONDS = 0.25
#: So many of the slowest laps are left out, since those hold the compiling.
_SLOW_LAPS = 2
_FEWEST_LAPS, _MOST_LAPS = 5, 400


def scores_of(evaluator: Evaluator) -> str:
    """The score is the lower end of a one-sided 95% interval, so that the report seldom has to take it back."""
    state = evaluator.state
    if not state.history:
        return ""
    returns = state.returns_like(len(state.history) - 1) or [state.history[-1].score]
    score = number(statistics.fmean(returns))
    if len(set(returns)) > 1:
        score = f"{number(statistics.fmean(returns) - margin(returns, 0.9))} or more"
    baselines = [f"{kind} {number(mean)}" for kind, mean in state.baseline_scores().items() if kind != "idle"]
    return ", ".join(filter(None, [f"score {score}", state.history[-1].describe(), *baselines]))


class Progress(BaseCallback):
    """List it before the evaluator, and call ``close`` when the run has ended.

    :param evaluator: Gives the scores. Without one, they are those of the training episodes.
    :param live: Whether the line is redrawn. By default, it is if the output allows it and has no SB3 tables.
    :param send: Gets the line's text in place of the output, a few times a second.
    """

    keeps_progress, keeps_the_layers = False, True

    def __init__(
        self, evaluator: Evaluator | None, live: bool | None = None, send: Callable[[str], None] | None = None
    ) -> None:
        super().__init__()
        self.evaluator, self.live, self.send = evaluator, True if send else live, send
        self.line = LiveLine("")
        #: The seconds and the steps of each recent lap, and the time and the step count at which the running one began.
        self._laps = deque[tuple[float, int]](maxlen=_MOST_LAPS)
        self._lap_start: tuple[float, int] | None = None
        self._has_shown_score = False

    def _on_training_start(self) -> None:
        model = self.model
        self.line = LiveLine(type(model).__name__, False if self.live is None and model.verbose else self.live)
        self._total = int(self.locals["total_timesteps"])
        # The warm-up has no updates, so its pace says nothing about the rest of the run.
        self._timed_from = model.num_timesteps + (model.learning_starts if isinstance(model, OffPolicyAlgorithm) else 0)

    def _on_rollout_start(self) -> None:
        now, steps = time.monotonic(), self.model.num_timesteps
        if self._lap_start is None:
            self._lap_start = (now, steps) if steps >= self._timed_from else None
        elif now - self._lap_start[0] >= _LAP_SECONDS and steps > self._lap_start[1]:
            self._laps.append((now - self._lap_start[0], steps - self._lap_start[1]))
            self._lap_start = now, steps

    def _on_step(self) -> bool:
        is_first_score = not self._has_shown_score and self.evaluator is not None and bool(self.evaluator.state.history)
        if self.line.is_due() or is_first_score:
            self._has_shown_score |= is_first_score
            self._draw(self._scores())
        return True

    def _on_training_end(self) -> None:
        if self.evaluator is not None and self.line.live:
            self._draw("scoring the best policy")

    def close(self) -> None:
        self.line.close()

    def _draw(self, scores: str) -> None:
        done, evaluator = min(self.model.num_timesteps, self._total), self.evaluator
        steps, left = f"{done:,}/{self._total:,} steps", time_left(self._seconds_for(self._total - done))
        if evaluator is not None and evaluator.plan.minutes is not None:
            steps, left = f"{done:,} steps", time_left(evaluator.clock.deadline - time.monotonic())
        elif evaluator is not None and evaluator.plan.stops and left:
            left = f"at most {left}"
        (self.send or self.line.draw)(", ".join(filter(None, [steps, left, scores])))

    def _seconds_for(self, steps: int) -> float | None:
        if len(self._laps) < _FEWEST_LAPS:
            return None
        usual = sorted(self._laps, key=lambda lap: lap[0] / lap[1])[:-_SLOW_LAPS]
        return steps * sum(seconds for seconds, _ in usual) / sum(count for _, count in usual)

    def _scores(self) -> str:
        if self.evaluator is not None:
            return scores_of(self.evaluator)
        if not (self.model.ep_info_buffer and monitor_has_task_units(self.training_env)):
            return ""
        return f"training episodes {number(statistics.fmean(episode['r'] for episode in self.model.ep_info_buffer))}"
