"""The files that a run of ``train`` writes as it steps."""

import contextlib
import itertools
import time
import warnings
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import ResultsWriter

from sb3_extra.evaluation.logs import forgive_full_disk
from sb3_extra.zoo.run.runs import Run
from sb3_extra.zoo.run.writing import save_or_warn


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
