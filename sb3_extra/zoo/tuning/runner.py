"""Work through a study's trials in processes, alongside any other machines that share its storage.

Only this process talks to the storage, so a trial that is killed can't leave it half written.
"""

import contextlib
import os
import socket
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol

import optuna
import psutil
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from sb3_extra.common.evaluation.live import LiveLine
from sb3_extra.zoo.run.processes import Subprocess
from sb3_extra.zoo.tuning.trial import CurvePoint, RandomScore

HEARTBEAT_SECONDS = 15.0
#: A running trial is lost when its heartbeat has stood still for this long, by the observer's clock.
GRACE_SECONDS = 120.0
_POLL_SECONDS = 0.5


@dataclass
class RunningTrial:
    trial: optuna.Trial
    process: Subprocess
    curve: list[CurvePoint] = field(default_factory=list)


class Stage(Protocol):
    """Decides which trials a study needs, and what their evaluations are worth."""

    study: optuna.Study

    def start(self) -> tuple[optuna.Trial, Callable[..., None]] | None:
        """Take the next trial and give the function that trains it. None if all are taken."""

    def should_prune(self, trial: optuna.Trial, curve: list[CurvePoint]) -> bool: ...

    def value(self, curve: list[CurvePoint]) -> float | None:
        """The objective of a trial that ran to its end, or None to count it as pruned."""

    def outcome(self, trial: FrozenTrial) -> str:
        """A line about a trial that has just ended."""

    def status(self, curves: list[list[CurvePoint]]) -> tuple[int, str]:
        """The steps that are behind us and the scores to show, given the curves of the trials that are running here."""


def machine() -> str:
    """Names the space in which process ids mean something. Containers can share a host name without sharing that."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {namespace}"


def _witness(owner: dict[str, Any]) -> Path:
    """An empty file that exists only where the trial runs. Cloned machines share every name that could tell them apart."""
    return Path(tempfile.gettempdir(), f"sb3-extra-trial-{int(owner.get('witness', 0)):x}")


def claim(study: optuna.Study) -> optuna.Trial:
    """A new trial that is marked as this process's."""
    trial, owner = study.ask(), {"machine": machine(), "pid": os.getpid(), "witness": str(uuid.uuid4().int)}
    with contextlib.suppress(OSError):
        _witness(owner).touch()
    trial.set_user_attr("owner", owner)
    return trial


def _has_ended(owner: dict[str, Any] | None) -> bool:
    """Whether the owner of a trial that isn't running here is known to be gone, with no need to wait for its heartbeat."""
    if owner is None or owner["machine"] != machine() or not _witness(owner).exists():
        return False
    try:
        return owner["pid"] == os.getpid() or psutil.Process(owner["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Runner:
    """:param timeout: Seconds after which a trial is killed."""

    def __init__(self, stage: Stage, n_jobs: int, timeout: float | None, line: LiveLine) -> None:
        self.stage, self.study, self.n_jobs, self.timeout, self.line = stage, stage.study, n_jobs, timeout, line
        self.running: dict[int, RunningTrial] = {}
        self.last_beat = time.monotonic()
        #: For each trial that runs elsewhere, its heartbeat and when that was first seen.
        self.pulses: dict[int, tuple[Any, float]] = {}

    def run(self) -> None:
        """Return when the stage needs no more trials and none is running, here or elsewhere."""
        has_waited = False
        try:
            while True:
                self._give_up_lost_trials()
                while len(self.running) < self.n_jobs and (started := self.stage.start()):
                    trial, function = started
                    self.running[trial.number] = RunningTrial(trial, Subprocess(function))
                if self.running:
                    wait([run.process.connection for run in self.running.values()], _POLL_SECONDS)
                elif elsewhere := self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
                    if not has_waited:
                        self.line.say(
                            f"Waiting for {len(elsewhere)} running elsewhere. {GRACE_SECONDS:g} s of silence ends that."
                        )
                    has_waited = True
                    time.sleep(_POLL_SECONDS)
                else:
                    return
                for run in list(self.running.values()):
                    self._attend(run)
                self.line.update(*self.stage.status([run.curve for run in self.running.values() if run.curve]))
                if time.monotonic() - self.last_beat > HEARTBEAT_SECONDS:
                    self._beat()
        finally:
            for run in self.running.values():
                run.process.stop()
            for run in self.running.values():
                self._mark_lost(run.trial._trial_id, "the search was interrupted")

    def _attend(self, run: RunningTrial) -> None:
        process = run.process
        try:
            for message in process.receive():
                if isinstance(message, RandomScore):
                    run.trial.set_user_attr("random", message.mean_return)
                    continue
                run.curve.append(message)
                if self.stage.should_prune(run.trial, run.curve):
                    return self._finish(run, TrialState.PRUNED, f"behind after {message.steps:,} steps")
            if process.finished and process.failure:
                run.trial.set_user_attr("os_error", process.is_os_error)
                self._finish(run, TrialState.FAIL, process.failure)
            elif process.finished:
                value = self.stage.value(run.curve)
                if value is None:
                    self._finish(run, TrialState.PRUNED, "it didn't reach the threshold")
                else:
                    self._finish(run, TrialState.COMPLETE, None, value)
            elif self.timeout is not None and time.monotonic() - process.started > self.timeout:
                self._finish(run, TrialState.FAIL, f"it ran past its limit of {self.timeout:g} s")
        except UpdateFinishedTrialError:
            # This machine was silent for so long that another gave the trial up.
            if self.running.pop(run.trial.number, None):
                process.stop()

    def _finish(self, run: RunningTrial, state: TrialState, reason: str | None, value: float | None = None) -> None:
        self.running.pop(run.trial.number).process.stop()
        run.trial.set_user_attr("curve", [list(evaluation) for evaluation in run.curve])
        if reason:
            run.trial.set_user_attr("reason", reason)
        self._tell(run.trial, state, value)

    def _tell(self, trial: optuna.Trial, state: TrialState, value: float | None = None) -> None:
        ended = self.study.tell(trial, value, state, skip_if_finished=True)
        with contextlib.suppress(OSError):
            _witness(ended.user_attrs.get("owner", {})).unlink()
        self.line.say(self.stage.outcome(ended))

    def _beat(self) -> None:
        self.last_beat = time.monotonic()
        for run in self.running.values():
            with contextlib.suppress(UpdateFinishedTrialError):
                run.trial.set_user_attr("heartbeat", time.time())

    def _give_up_lost_trials(self) -> None:
        now = time.monotonic()
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if trial.number in self.running:
                continue
            beat = trial.user_attrs.get("heartbeat")
            if trial.number not in self.pulses or self.pulses[trial.number][0] != beat:
                self.pulses[trial.number] = (beat, now)
            if _has_ended(trial.user_attrs.get("owner")) or now - self.pulses[trial.number][1] > GRACE_SECONDS:
                self._mark_lost(trial._trial_id, "the search that ran it has died")

    def _mark_lost(self, trial_id: int, reason: str) -> None:
        with contextlib.suppress(UpdateFinishedTrialError):
            trial = optuna.Trial(self.study, trial_id)
            trial.set_user_attr("lost", True)
            trial.set_user_attr("reason", reason)
            self._tell(trial, TrialState.FAIL)
