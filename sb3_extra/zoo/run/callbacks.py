"""What a run of ``train`` does at each step, apart from evaluating."""

import contextlib
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import ResultsWriter

from sb3_extra.evaluation.evaluator import Evaluator
from sb3_extra.evaluation.history import number
from sb3_extra.evaluation.live import LiveLine
from sb3_extra.evaluation.logs import forgive_full_disk
from sb3_extra.evaluation.units import monitor_has_task_units
from sb3_extra.zoo.run.runs import Run
from sb3_extra.zoo.run.writing import save_or_warn

#: Takes the step count, and the scores as the live line has them.
StatusReport = Callable[[tuple[int, str]], None]


class Keeper(BaseCallback):
    """Writes each training episode to a ``monitor.csv``, and keeps a model every ``interval`` steps if that is positive.

    A ``Monitor`` that wrote the file itself wouldn't know the step count, and would end the run on a full disk.
    """

    keeps_progress, keeps_the_layers = False, True

    def __init__(self, run: Run, interval: int) -> None:
        super().__init__()
        self.run, self.interval = run, interval
        self.writer: ResultsWriter | None = None
        self.has_warned = False

    def _on_training_start(self) -> None:
        forgive_full_disk(self.logger)
        self.before, self.began = self.model.num_timesteps, time.time()
        self.path = next(path for n in itertools.count() if not (path := self.run.folder / f"{n}.monitor.csv").exists())

    def _on_step(self) -> bool:
        for info in self.locals.get("infos", ()):
            if "episode" in info:
                self._write(info["episode"])
        if self.interval > 0 and self.num_timesteps // self.interval > self.before // self.interval:
            save_or_warn(self.model, *self.run.snapshot_files(self.num_timesteps))
        self.before = self.num_timesteps
        return True

    def _write(self, episode: dict[str, Any]) -> None:
        row = {"steps": self.model.num_timesteps} | episode | {"t": round(time.time() - self.began, 6)}
        try:
            if self.writer is None:
                header: dict[str, Any] = {"t_start": self.began, "env_id": self.run.env_id}
                self.writer = ResultsWriter(str(self.path), header, tuple(key for key in row if key not in ("r", "l", "t")))
                self.writer.logger.extrasaction = "ignore"  # Later episodes may say more than the first, as a game's do.
            self.writer.write_row(row)
        except OSError as error:
            if not self.has_warned:
                warnings.warn(f"Can't write {self.path}, so it may lack some episodes: {error}.", stacklevel=2)
            self.has_warned = True

    def close(self) -> None:
        if self.writer is not None:
            with contextlib.suppress(OSError):
                self.writer.close()


class Status(BaseCallback):
    """Stands in for the evaluator's line: where there is no evaluator, or where ``report`` shows it in another process."""

    keeps_progress, keeps_the_layers = False, True

    def __init__(self, evaluator: Evaluator | None, report: StatusReport | None) -> None:
        super().__init__()
        self.evaluator, self.report, self.due = evaluator, report, 0.0

    def _on_training_start(self) -> None:
        self.line = LiveLine(type(self.model).__name__, self.locals["total_timesteps"], self.model.num_timesteps)
        self.line.live &= not self.model.verbose
        self.reads_episodes = self.evaluator is None and monitor_has_task_units(self.training_env)

    def _on_step(self) -> bool:
        if (now := time.monotonic()) > self.due:
            self.due, scores = now + 0.25, self.evaluator.scores if self.evaluator else ""
            if self.reads_episodes and self.model.ep_info_buffer:
                scores = f"training episodes {number(statistics.fmean(each['r'] for each in self.model.ep_info_buffer))}"
            self.report((self.num_timesteps, scores)) if self.report else self.line.update(self.num_timesteps, scores)
        return True

    def close(self) -> None:
        if self.n_calls:
            self.line.close()

    _on_training_end = close
