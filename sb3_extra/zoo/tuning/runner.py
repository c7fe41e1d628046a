"""Work through a study's trials in processes, alongside any other machines that share its storage.

Only this process talks to the storage, so a trial that is killed can't leave it half written.
"""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any, Protocol

import optuna
import psutil
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from sb3_extra.zoo.tuning.trial import Evaluation
from sb3_extra.zoo.tuning.worker import Worker

HEARTBEAT_SECONDS = 15.0
#: A running trial is lost when its heartbeat has stood still for this long, by the observer's clock.
GRACE_SECONDS = 120.0
_POLL_SECONDS = 0.5


@dataclass
class Running:
    trial: optuna.Trial
    worker: Worker
    curve: list[Evaluation] = field(default_factory=list)


class Stage(Protocol):
    """Decides which trials a study needs, and what their evaluations are worth."""

    study: optuna.Study

    def start(self) -> tuple[optuna.Trial, Callable[..., None]] | None:
        """Take the next trial and give the function that trains it. None if all are taken."""

    def should_prune(self, trial: optuna.Trial, curve: list[Evaluation]) -> bool: ...

    def value(self, curve: list[Evaluation]) -> float | None:
        """The objective of a trial that ran to its end, or None to count it as pruned."""

    def announce(self, trial: FrozenTrial) -> None: ...


def is_lost(trial: FrozenTrial) -> bool:
    """Whether the search itself was stopped under this trial. It says nothing about the config, so it is replaced."""
    return trial.state == TrialState.FAIL and trial.user_attrs.get("lost", False)


def machine() -> str:
    """Names the space in which process ids mean something. Containers can share a host name without sharing that."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {namespace}"


def claim(study: optuna.Study) -> optuna.Trial:
    """A new trial that is marked as this process's."""
    trial = study.ask()
    trial.set_user_attr("owner", {"machine": machine(), "pid": os.getpid()})
    return trial


def _has_ended(owner: dict[str, Any] | None) -> bool:
    """Whether the owner of a trial that isn't running here is known to be gone, with no need to wait for its heartbeat."""
    if owner is None or owner["machine"] != machine():
        return False
    try:
        return owner["pid"] == os.getpid() or psutil.Process(owner["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Runner:
    """:param timeout: Seconds after which a trial is killed."""

    def __init__(self, stage: Stage, n_jobs: int, timeout: float | None, say: Callable[[str], None]) -> None:
        self.stage, self.study, self.n_jobs, self.timeout, self.say = stage, stage.study, n_jobs, timeout, say
        self.running: dict[int, Running] = {}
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
                    self.running[trial.number] = Running(trial, Worker(function))
                if self.running:
                    wait([run.worker.connection for run in self.running.values()], _POLL_SECONDS)
                elif elsewhere := self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
                    if not has_waited:
                        self.say(f"Waiting for {len(elsewhere)} running elsewhere. {GRACE_SECONDS:g} s of silence ends that.")
                    has_waited = True
                    time.sleep(_POLL_SECONDS)
                else:
                    return
                for run in list(self.running.values()):
                    self._attend(run)
                if time.monotonic() - self.last_beat > HEARTBEAT_SECONDS:
                    self._beat()
        finally:
            for run in self.running.values():
                run.worker.stop()
            for run in self.running.values():
                self._mark_lost(run.trial._trial_id, "the search was interrupted")

    def _attend(self, run: Running) -> None:
        worker = run.worker
        try:
            for evaluation in worker.receive():
                run.curve.append(evaluation)
                if self.stage.should_prune(run.trial, run.curve):
                    return self._finish(run, TrialState.PRUNED, f"behind after {evaluation.steps:,} steps")
            if worker.finished and worker.failure:
                self._finish(run, TrialState.FAIL, worker.failure)
            elif worker.finished:
                value = self.stage.value(run.curve)
                if value is None:
                    self._finish(run, TrialState.PRUNED, "it didn't reach the threshold")
                else:
                    self._finish(run, TrialState.COMPLETE, None, value)
            elif self.timeout is not None and time.monotonic() - worker.started > self.timeout:
                self._finish(run, TrialState.FAIL, f"it ran past its limit of {self.timeout:g} s")
        except UpdateFinishedTrialError:
            # This machine was silent for so long that another gave the trial up.
            if self.running.pop(run.trial.number, None):
                worker.stop()

    def _finish(self, run: Running, state: TrialState, reason: str | None, value: float | None = None) -> None:
        self.running.pop(run.trial.number).worker.stop()
        run.trial.set_user_attr("curve", [list(evaluation) for evaluation in run.curve])
        if reason:
            run.trial.set_user_attr("reason", reason)
        self.stage.announce(self.study.tell(run.trial, value, state, skip_if_finished=True))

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
            self.stage.announce(self.study.tell(trial, state=TrialState.FAIL, skip_if_finished=True))
