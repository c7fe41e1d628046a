"""Work through a study's trials in processes, alongside any other machines that share its storage.

Only this process talks to the storage, so a trial that is killed can't leave it half written.
"""

import contextlib
import os
import socket
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import optuna
import psutil
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import TrialState

from sb3_extra.evaluation.live import LiveLine, time_left
from sb3_extra.saving.secrets import redact
from sb3_extra.zoo.run.processes import Ended, Pool
from sb3_extra.zoo.tuning.stages import Recheck, Search
from sb3_extra.zoo.tuning.trial import CurvePoint

HEARTBEAT_SECONDS = 15.0
#: A running trial is lost when its heartbeat has stood still for this long, by the observer's clock.
GRACE_SECONDS = 120.0
_LONGEST_REASON = 500


def machine() -> str:
    """Names the space in which process ids mean something. Containers can share a host name without sharing that."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {namespace}"


def _witness(owner: dict[str, Any]) -> Path:
    """An empty file that exists only where the trial runs. Cloned machines share every name that could tell them apart."""
    return Path(tempfile.gettempdir(), f"sb3-extra-trial-{int(owner.get('witness', 0)):x}")


def _has_ended(owner: dict[str, Any] | None) -> bool:
    """Whether the owner of a trial that isn't running here is known to be gone, with no need to wait for its heartbeat."""
    if owner is None or owner["machine"] != machine() or not _witness(owner).exists():
        return False
    try:
        return owner["pid"] == os.getpid() or psutil.Process(owner["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Runner:
    """Runs one stage of a search."""

    def __init__(self, search: Search, stage: Search | Recheck, line: LiveLine) -> None:
        self.search, self.stage, self.study, self.line = search, stage, stage.study, line
        self.pool, self.last_beat = Pool(search.budget.trial_timeout), time.monotonic()
        #: The time, and the runs that were done, when this stage began.
        self.began, self.done_before = time.monotonic(), stage.status([])[0]
        #: The trials that run here, each with its curve so far.
        self.running: dict[int, tuple[optuna.Trial, list[CurvePoint]]] = {}
        #: For each trial that runs elsewhere, its heartbeat and when that was first seen.
        self.pulses: dict[int, tuple[Any, float]] = {}

    def run(self) -> None:
        """Return when the stage needs no more trials and none is running, here or elsewhere."""
        has_waited = False
        try:
            while True:
                self._give_up_lost_trials()
                while len(self.running) < self.search.budget.n_jobs and (started := self.stage.start(self._claim)):
                    trial, work = started
                    self.running[trial.number] = trial, []
                    self.pool.start(trial.number, work)
                if not self.running:
                    if not (elsewhere := self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING])):
                        return
                    if not has_waited:
                        self.line.say(f"Waiting for {len(elsewhere)} running elsewhere, or {GRACE_SECONDS:g} s of silence.")
                    has_waited = True
                    time.sleep(0.5)
                for number, message in self.pool.messages():
                    try:
                        self._attend(*self.running[number], message)
                    except UpdateFinishedTrialError:  # This machine was silent for so long that another gave the trial up.
                        self._stop(number)
                if self.line.is_due():
                    self._draw()
                self._beat()
        finally:
            self.pool.close()
            for number in self.running:
                self._tell(number, TrialState.FAIL)

    def _draw(self) -> None:
        done, scores = self.stage.status([curve for _, curve in self.running.values() if curve])
        total, new = self.search.n_runs, done - self.done_before
        # Less than a whole run says little about the pace, since a run begins by compiling and warming up.
        left = (time.monotonic() - self.began) * (total - done) / new if new >= 1 else None
        self.line.draw(f"{int(done)}/{total} runs", time_left(left), scores)

    def _claim(self) -> optuna.Trial:
        """A new trial that is marked as this process's."""
        trial, owner = self.study.ask(), {"machine": machine(), "pid": os.getpid(), "witness": str(uuid.uuid4().int)}
        with contextlib.suppress(OSError):
            _witness(owner).touch()
        trial.set_user_attr("owner", owner)
        return trial

    def _attend(self, trial: optuna.Trial, curve: list[CurvePoint], message: Any) -> None:
        if isinstance(message, CurvePoint):
            curve.append(message)
            if self.stage.should_prune(trial, curve):
                self._finish(trial, curve, TrialState.PRUNED, f"behind after {message.steps:,} steps")
        elif not isinstance(message, Ended):
            for name, value in message.items():
                trial.set_user_attr(name, value)
        elif message.failure:
            trial.set_user_attr("os_error", message.is_os_error)
            self._finish(trial, curve, TrialState.FAIL, redact(message.failure, self.search.plan.secrets)[:_LONGEST_REASON])
        else:
            value = self.stage.value(curve)
            self._finish(trial, curve, TrialState.PRUNED if isinstance(value, str) else TrialState.COMPLETE, value)

    def _stop(self, number: int) -> None:
        self.pool.stop(number)
        self.running.pop(number, None)

    def _finish(self, trial: optuna.Trial, curve: list[CurvePoint], state: TrialState, outcome: float | str) -> None:
        """:param outcome: The trial's value, or the reason why it has none."""
        self._stop(trial.number)
        trial.set_user_attr("curve", [list(point) for point in curve])
        if isinstance(outcome, str):
            trial.set_user_attr("reason", outcome)
        self._tell(trial.number, state, None if isinstance(outcome, str) else outcome)

    def _tell(self, number: int, state: TrialState, value: float | None = None) -> None:
        with contextlib.suppress(UpdateFinishedTrialError):
            ended = self.study.tell(number, value, state, skip_if_finished=True)
            with contextlib.suppress(OSError):
                _witness(ended.user_attrs.get("owner", {})).unlink()
            self.line.say(self.stage.outcome(ended))

    def _beat(self) -> None:
        if time.monotonic() - self.last_beat > HEARTBEAT_SECONDS:
            self.last_beat = time.monotonic()
            for trial, _ in self.running.values():
                with contextlib.suppress(UpdateFinishedTrialError):
                    trial.set_user_attr("heartbeat", time.time())

    def _give_up_lost_trials(self) -> None:
        now = time.monotonic()
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if trial.number in self.running:
                continue
            beat = trial.user_attrs.get("heartbeat")
            if trial.number not in self.pulses or self.pulses[trial.number][0] != beat:
                self.pulses[trial.number] = (beat, now)
            if _has_ended(trial.user_attrs.get("owner")) or now - self.pulses[trial.number][1] > GRACE_SECONDS:
                self._tell(trial.number, TrialState.FAIL)
