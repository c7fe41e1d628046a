"""The callback that writes checkpoints."""

import errno
import math
import os
import signal
import threading
import time
import uuid
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_extra.base.algorithm import ExtraAlgorithm
from sb3_extra.base.off_policy import ExtraOffPolicyAlgorithm
from sb3_extra.checkpoint import folder as files
from sb3_extra.checkpoint.env_state import EnvState, EnvWatch
from sb3_extra.checkpoint.generators import get_generators, set_generators
from sb3_extra.checkpoint.progress import Progress, ProgressWatch, move_first
from sb3_extra.common.checks import check_int, check_number
from sb3_extra.saving.files import atomic_write

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C has stopped a run that is to be resumed, so ``learn`` must not wind it up and return."""


class Resumed(NamedTuple):
    """What ``resume`` leaves to be put back when the first rollout starts. None is for what it was told to change."""

    environment: EnvState
    progress: Progress
    generators: dict[str, Any] | None
    action_noise: ActionNoise | None

    def put_back(self, model: ExtraAlgorithm, callbacks: BaseCallback) -> None:
        self.progress.restore(callbacks)
        if self.generators is not None:
            set_generators(self.generators, model.device)
        if self.action_noise is not None and type(self.action_noise).__name__ == type(model.action_noise).__name__:
            # In place, because the loop that is starting already holds this object.
            vars(model.action_noise).update(vars(self.action_noise))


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
    keeps_progress = False
    #: Spares the loop a second check of its recordings.
    keeps_the_layers = True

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
        self.folder, self.keep = Path(folder).absolute(), keep
        self.every_steps, self.every_minutes = every_steps, every_minutes
        self.resumed: Resumed | None = None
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
        self._last_step, self._last_time = self.model.num_timesteps, time.monotonic() if self.resumed else -math.inf
        self._root = self.locals["callback"]
        self._watches: tuple[ProgressWatch, EnvWatch] | None = None
        self._may_fail = self.resumed is not None
        # So that no callback has begun the rollout before which a checkpoint is taken, or put back.
        move_first(self, self._root)
        if threading.current_thread() is threading.main_thread():
            handlers = {number: signal.signal(number, self._note_signal) for number in (signal.SIGINT, signal.SIGTERM)}

            def release(_: BaseException | None) -> None:
                for number, handler in handlers.items():
                    signal.signal(number, handler or signal.SIG_DFL)

            self.model.on_exit(release)
        self.model.on_exit(self._on_exit)

    def _note_signal(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise Interrupted
        self._signal = number

    def _begin(self) -> tuple[ProgressWatch, EnvWatch]:
        """Once every callback's ``on_training_start`` has run, which would undo what is put back here."""
        if self._watches is None:
            model, resumed, self.resumed = self.model, self.resumed, None
            assert model.env is not None
            callbacks = ProgressWatch(self._root, model.policy)
            self._watches = callbacks, EnvWatch(model.env, resumed and resumed.environment)
            if resumed is not None:
                resumed.put_back(model, self._root)
                callbacks.first_parts = callbacks.parts()
        return self._watches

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

    def _on_exit(self, error: BaseException | None) -> None:
        """After the loop and every callback's ``on_training_end``."""
        if error is None:
            run = self.model.get_run_state()
            has_stopped = bool(run["auto_run"] and run["auto_run"].stop_reason)
            self._write(finished=has_stopped or self.model.num_timesteps >= run["total_steps"])
            self._obey_signal()
        elif self._signal is not None and isinstance(error, EOFError | ConnectionError):
            # The signal ended SubprocVecEnv's workers too. The model is whole, since it was waiting for them.
            self._write()
            self._obey_signal()

    def _obey_signal(self) -> None:
        if self._signal is not None:
            newest = "".join(path.name for path in files.checkpoints(self.folder)[-1:])
            print(f"Stopped at step {self.model.num_timesteps:,}, with a checkpoint in {self.folder} ({newest})", flush=True)
            raise Interrupted if self._signal == signal.SIGINT else SystemExit(128 + self._signal)

    def _write(self, finished: bool = False) -> None:
        """A first checkpoint that fails for another cause than a full disk stops the run, which has nothing to lose yet."""
        step = self.model.num_timesteps
        try:
            self._write_files(finished)
        except Exception as error:
            if not self._may_fail and not (isinstance(error, OSError) and error.errno in _NO_ROOM):
                raise
            warnings.warn(f"The checkpoint of step {step:,} could not be written to {self.folder}: {error}", stacklevel=2)
        else:
            if self.verbose:
                print(f"Checkpoint of step {step:,} written to {self.folder}")
        self._last_step, self._last_time, self._may_fail = step, time.monotonic(), True

    def _write_files(self, finished: bool) -> None:
        model, (callbacks, environment), previous = self.model, self._begin(), self._own_newest()
        assert model.env is not None
        model.checkpoint_ids += (run_id := uuid.uuid4().hex,)
        model.checkpoint_owner = owner = run_id if model.checkpoint_owner is None else model.checkpoint_owner
        run = model.get_run_state() | {
            "algorithm": type(model),
            "statistics": model.get_statistics(),
            "progress": vars(callbacks.progress(environment.first_parts)),
            "action_noise": model.action_noise,
            "generators": get_generators(model.device),
        }
        info = {
            "run_id": run_id,
            "owner": owner,
            "steps": model.num_timesteps,
            "total_steps": run.pop("total_steps"),
            "finished": finished,
            "callback": {"every_steps": self.every_steps, "every_minutes": self.every_minutes, "keep": self.keep},
        }
        with files.new_checkpoint(self.folder, model.num_timesteps, self.keep, owner) as checkpoint:
            # Without the ids, a model that is loaded from this zip starts another run, which needs another folder.
            model.save(checkpoint / files.MODEL, exclude=["checkpoint_ids"])
            if isinstance(model, ExtraOffPolicyAlgorithm):
                model.save_experience(checkpoint / files.BUFFER, checkpoint / files.DEMONSTRATIONS)
            elif isinstance(model, OffPolicyAlgorithm):
                model.save_replay_buffer(checkpoint / files.BUFFER)
            for name, state in ((files.RUN, run), (files.ENVIRONMENT, vars(environment.state(model.env)))):
                with atomic_write(checkpoint / name) as file:
                    cloudpickle.dump(state, file)
            files.write_info(checkpoint, info)
        model.checkpoint_ids = tuple(each for each in model.checkpoint_ids if each != previous)
