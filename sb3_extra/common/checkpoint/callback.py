"""The callback that writes checkpoints."""

import json
import math
import os
import signal
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import cloudpickle
from stable_baselines3.common.callbacks import BaseCallback

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.buffers.packing import dump_buffer
from sb3_extra.common.checkpoint import folder as files
from sb3_extra.common.checkpoint.env_state import EnvState
from sb3_extra.common.checkpoint.run_state import RunState
from sb3_extra.common.checks import check_int, check_number
from sb3_extra.common.saving.files import atomic_write


class ResumeCallback(BaseCallback):
    """Writes all that :func:`resume` needs: at the start, at intervals, at the end, and on SIGTERM or Ctrl-C.

    Checkpoints are taken between rollouts, where nothing is half done. After the one for a signal, ``learn`` raises
    ``KeyboardInterrupt`` or ``SystemExit``. A second Ctrl-C stops at once.

    :param folder: Holds the checkpoints of one run.
    :param every_steps: Environment steps between checkpoints, whatever the number of environments.
    :param every_minutes: Minutes between them. Whichever interval runs out first counts.
    :param keep: How many checkpoints stay.
    """

    model: ExtraAlgorithm
    _keeps_no_progress = True

    def __init__(
        self,
        folder: str | os.PathLike,
        every_steps: int | None = None,
        every_minutes: float | None = 10.0,
        keep: int = 3,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        for name, interval in (("every_steps", every_steps), ("every_minutes", every_minutes)):
            if interval is not None:
                check_number(name, interval, 0, above=True)
        check_int("keep", keep, 1)
        self.folder, self.every_steps, self.every_minutes, self.keep = (
            Path(folder).absolute(),
            every_steps,
            every_minutes,
            keep,
        )
        #: Set by ``resume``, to be put back when the first rollout starts.
        self._resumed: RunState | None = None
        self._signal: int | None = None

    def _init_callback(self) -> None:
        if not isinstance(self.model, ExtraAlgorithm):
            raise TypeError(
                f"ResumeCallback serves sb3_extra's algorithms. For {type(self.model).__name__}, use CheckpointCallback."
            )
        self.model._run_id = self.model._run_id or uuid.uuid4().hex
        for newest in files.checkpoints(self.folder)[-1:]:
            if files.read_info(newest)["run_id"] != self.model._run_id:
                raise FileExistsError(
                    f"{self.folder} holds the checkpoints of another run. Go on with that one by `sb3_extra.resume(folder)`, "
                    "or give this one a folder of its own."
                )

    def _on_training_start(self) -> None:
        self._signal = None
        self._last_step, self._last_time = self.model.num_timesteps, time.monotonic() if self._resumed else -math.inf
        self._root = self.locals["callback"]
        if self._resumed is not None:
            self._resumed.restore_callbacks(self._root)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.model._cleanup.callback(signal.signal, number, signal.signal(number, self._note_signal) or signal.SIG_DFL)
        self.model._cleanup.push(self._on_exit)

    def _note_signal(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def _on_rollout_start(self) -> None:
        if self._resumed is not None:
            self._resumed.restore_randomness(self.model)
            self._resumed = None
        waited = time.monotonic() - self._last_time
        if (
            self._signal is not None
            or waited >= 60 * (self.every_minutes or math.inf)
            or self.model.num_timesteps - self._last_step >= (self.every_steps or math.inf)
        ):
            self._write()
        self._obey_signal()

    def _on_step(self) -> bool:
        return True

    def _on_exit(self, _: Any, error: BaseException | None, __: Any) -> None:
        """After the loop and every callback's ``on_training_end``."""
        if error is None:
            model = self.model
            self._write(
                finished=model.num_timesteps >= model._total_timesteps or bool(model._auto_run and model._auto_run.solved)
            )
            self._obey_signal()
        elif self._signal is not None and isinstance(error, EOFError | ConnectionError):
            # The signal ended SubprocVecEnv's workers too. The model is whole, since it was waiting for them.
            self._write()
            self._obey_signal()

    def _obey_signal(self) -> None:
        if self._signal is not None:
            print(f"Stopped at step {self.model.num_timesteps:,}, with a checkpoint in {self.folder}", flush=True)
            raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + self._signal)

    def _write(self, finished: bool = False) -> None:
        model = self.model
        assert model.env is not None
        info = {
            "format_version": files.FORMAT_VERSION,
            "run_id": model._run_id,
            "steps": model.num_timesteps,
            "total_steps": model._total_timesteps,
            "finished": finished,
            "callback": {"every_steps": self.every_steps, "every_minutes": self.every_minutes, "keep": self.keep},
        }
        with files.new_checkpoint(self.folder, model.num_timesteps, self.keep) as checkpoint:
            model.save(checkpoint / files.MODEL)
            if (buffer := getattr(model, "replay_buffer", None)) is not None:
                with atomic_write(checkpoint / files.BUFFER) as file:
                    dump_buffer(buffer, file)
            for name, state in ((files.RUN, RunState.of(model, self._root)), (files.ENVIRONMENT, EnvState.of(model.env))):
                with atomic_write(checkpoint / name) as file:
                    cloudpickle.dump(state, file)
            with atomic_write(checkpoint / files.INFO) as file:
                file.write(json.dumps(info, indent=2, default=float).encode())
        self._last_step, self._last_time = model.num_timesteps, time.monotonic()
        if self.verbose:
            print(f"Checkpoint of step {model.num_timesteps:,} written to {self.folder}")
