"""The callback that writes checkpoints."""

import math
import os
import signal
import threading
import time
import uuid
import warnings
from pathlib import Path
from typing import Any

import cloudpickle
from stable_baselines3.common.callbacks import BaseCallback

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.base.off_policy import ExtraOffPolicyAlgorithm
from sb3_extra.common.buffers.packing import dump_buffer
from sb3_extra.common.checkpoint import folder as files
from sb3_extra.common.checkpoint.env_state import EnvState, env_parts
from sb3_extra.common.checkpoint.progress import ProgressWatch, move_first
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
        self._own_newest()

    def _own_newest(self) -> str | None:
        """The id of the newest checkpoint. Only a model that goes on from that one may write after it."""
        infos = (info for checkpoint in reversed(files.checkpoints(self.folder)) if (info := files.read_info(checkpoint)))
        newest = next((info["run_id"] for info in infos), None)
        if newest is not None and newest not in self.model.checkpoint_ids:
            raise FileExistsError(
                f"{self.folder} holds the checkpoints of another run. Go on with that one by `sb3_extra.resume(folder)`, "
                "or give this one a folder of its own."
            )
        return newest

    def _on_training_start(self) -> None:
        self._signal = None
        self._last_step, self._last_time = self.model.num_timesteps, time.monotonic() if self._resumed else -math.inf
        self._root = self.locals["callback"]
        self._watch: ProgressWatch | None = None
        self._may_fail = self._resumed is not None
        # So that no callback has begun the rollout before which a checkpoint is taken, or put back.
        move_first(self, self._root)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.model._cleanup.callback(signal.signal, number, signal.signal(number, self._note_signal) or signal.SIG_DFL)
        self.model._cleanup.push(self._on_exit)

    def _note_signal(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def _begin(self) -> ProgressWatch:
        """Once every callback's ``on_training_start`` has run, which would undo what is put back here."""
        if self._watch is None:
            assert self.model.env is not None
            self._watch, self._env_parts = ProgressWatch(self._root, self.model), env_parts(self.model.env)
            if self._resumed is not None:
                self._resumed.progress.restore(self._root)
                self._resumed.restore_randomness(self.model)
                self._resumed, self._watch.first_parts = None, self._watch.parts()
        return self._watch

    def _on_rollout_start(self) -> None:
        self._begin()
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
                finished=model.num_timesteps >= model._total_timesteps or bool(model._auto_run and model._auto_run.stop_reason)
            )
            self._obey_signal()
        elif self._signal is not None and isinstance(error, EOFError | ConnectionError):
            # The signal ended SubprocVecEnv's workers too. The model is whole, since it was waiting for them.
            self._write()
            self._obey_signal()

    def _obey_signal(self) -> None:
        if self._signal is not None:
            newest = "".join(path.name for path in files.checkpoints(self.folder)[-1:])
            print(f"Stopped at step {self.model.num_timesteps:,}, with a checkpoint in {self.folder} ({newest})", flush=True)
            raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + self._signal)

    def _write(self, finished: bool = False) -> None:
        """A run that can't write its first checkpoint stops, with nothing to lose. Later it would lose its training."""
        step = self.model.num_timesteps
        try:
            self._write_files(finished)
        except Exception as error:
            if not self._may_fail:
                raise
            warnings.warn(f"The checkpoint of step {step:,} could not be written to {self.folder}: {error}", stacklevel=2)
        else:
            if self.verbose:
                print(f"Checkpoint of step {step:,} written to {self.folder}")
        self._last_step, self._last_time, self._may_fail = step, time.monotonic(), True

    def _write_files(self, finished: bool) -> None:
        model, watch, previous = self.model, self._begin(), self._own_newest()
        assert model.env is not None
        model.checkpoint_ids += (run_id := uuid.uuid4().hex,)
        info = {
            "run_id": run_id,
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
            if isinstance(model, ExtraOffPolicyAlgorithm) and model._replay.demonstrations is not None:
                with atomic_write(checkpoint / files.DEMONSTRATIONS) as file:
                    cloudpickle.dump(model._replay.demonstrations, file)
            run, env = RunState.of(model, watch.progress(self._env_parts)), EnvState.of(model.env, self._env_parts)
            for name, state in ((files.RUN, run), (files.ENVIRONMENT, env)):
                with atomic_write(checkpoint / name) as file:
                    cloudpickle.dump(state, file)
            files.write_info(checkpoint, info)
        model.checkpoint_ids = tuple(each for each in model.checkpoint_ids if each != previous)
