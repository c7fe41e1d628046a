"""What a run of ``train`` does at each step, apart from evaluating."""

import statistics
import time
from collections.abc import Callable

from stable_baselines3.common.callbacks import BaseCallback

from sb3_extra.common.evaluation.live import LiveLine
from sb3_extra.common.evaluation.report import number
from sb3_extra.common.evaluation.units import monitor_has_task_units
from sb3_extra.zoo.run.evaluator import Evaluator
from sb3_extra.zoo.run.runs import Run
from sb3_extra.zoo.run.writing import save_or_warn

#: Takes the step count, and the scores as the live line has them.
StatusReport = Callable[[int, str], None]


class Keeper(BaseCallback):
    """Keeps a model every ``interval`` steps, if that is positive. It knows the model, even if ``resume`` doesn't return."""

    _keeps_no_progress = True

    def __init__(self, run: Run, interval: int) -> None:
        super().__init__()
        self.run, self.interval = run, interval

    def _on_training_start(self) -> None:
        self.before = self.model.num_timesteps

    def _on_step(self) -> bool:
        if self.interval > 0 and self.num_timesteps // self.interval > self.before // self.interval:
            save_or_warn(self.model, *self.run.snapshot_files(self.num_timesteps))
        self.before = self.num_timesteps
        return True


class Status(BaseCallback):
    """Stands in for the evaluator's line: where there is no evaluator, or where ``report`` shows it in another process."""

    _keeps_no_progress = True

    def __init__(self, evaluator: Evaluator | None, report: StatusReport | None) -> None:
        super().__init__()
        self.evaluator, self.report, self.due = evaluator, report, 0.0

    def _on_training_start(self) -> None:
        self.line = LiveLine(type(self.model).__name__, self.locals["total_timesteps"], self.model.num_timesteps)
        self.line.live &= not self.model.verbose
        self.reads_episodes = monitor_has_task_units(self.training_env)

    def _scores(self) -> str:
        if self.evaluator is not None:
            return self.evaluator.scores
        returns = [episode["r"] for episode in self.model.ep_info_buffer or () if self.reads_episodes]
        return f"training episodes {number(statistics.fmean(returns))}" if returns else ""

    def _on_step(self) -> bool:
        if (now := time.monotonic()) > self.due:
            self.due = now + 0.25
            (self.report or self.line.update)(self.num_timesteps, self._scores())
        return True

    def close(self) -> None:
        if self.n_calls:
            self.line.close()

    _on_training_end = close
