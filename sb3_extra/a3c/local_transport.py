"""Workers as processes on this machine. They apply their own gradients to shared memory, and report through a pipe."""

import contextlib
import gc
import os
import pickle
import queue
import signal
import sys
import threading
import time
import types
from collections.abc import Iterator
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.multiprocessing

from sb3_extra.a3c.protocol import Failure, Job, Lost, Orders, Report, dumps
from sb3_extra.a3c.store import Applier, Store
from sb3_extra.a3c.worker import GradientWorker
from sb3_extra.fast.runtime import default_start_method

# A worker reports after whole rollouts of this many steps, or sooner if they take this long. It goes on while the
# parent reads one report, and waits before it sends another.
REPORT_STEPS, REPORT_SECONDS = 256, 0.25
# How long a worker may take to finish its rollout and close its environment once it is told to stop.
GRACE_SECONDS = 3.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Processes started meanwhile inherit the mask, so a signal to the whole group can't end them before the parent acts."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """Stop spawn from running the user's script again in the worker. The job carries what it needs from there."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class LocalTransport:
    def __init__(self, store: Store, start_method: str | None) -> None:
        self.store, self.start_method = store, start_method or default_start_method()
        self.context: Any = torch.multiprocessing.get_context(self.start_method)
        self.processes: dict[int, Any] = {}
        self.pipes: dict[int, Connection] = {}
        self.unsent: dict[int, bytes] = {}
        store.share_memory()

    def start(self, job: Job) -> None:
        forks, env_pipes = self.start_method == "fork", job.envs.pipes
        if not forks:
            job.envs.pipes = []  # Only multiprocessing's own pickler can pass a pipe on.
            self.unsent[job.index] = job.dumps()
            if os.name == "posix":
                resource_tracker.ensure_running()  # Its start would unblock the signals.
        self.pipes[job.index], far_end = self.context.Pipe()
        inherited = (job, list(self.pipes.values())) if forks else (None, [])
        process = self.context.Process(
            target=_serve, args=(job.index, far_end, self.store, os.getpid(), env_pipes, *inherited), name=f"A3C-{job.index}"
        )
        with far_end, _stop_signals_blocked(), contextlib.nullcontext() if forks else _without_main():
            process.start()
            self.processes[job.index] = process

    def _send(self, index: int, message: bytes) -> None:
        with contextlib.suppress(OSError):  # The worker is dead, which receive() will find.
            self.pipes[index].send_bytes(message)

    def receive(self, timeout: float) -> tuple[int, Report | Failure | Lost] | None:
        """The next message and its worker's index. Workers take turns when several are ready."""
        while self.unsent:  # Only now, so that a large job doesn't hold up the start of the next worker.
            self._send(*self.unsent.popitem())
        ready = wait(list(self.pipes.values()), timeout)
        for index, pipe in self.pipes.items():
            # A process that the environment started may hold a dead worker's end of the pipe open.
            if pipe in ready or not (self.processes[index].is_alive() or pipe.poll()):
                self.pipes[index] = self.pipes.pop(index)  # To the back of the queue.
                return index, self._read(index)
        return None

    def _read(self, index: int) -> Report | Failure | Lost:
        try:
            message = self.pipes[index].recv_bytes() if self.pipes[index].poll() else None
        except (EOFError, OSError):
            message = None
        if message is not None:
            return pickle.loads(message)
        self.processes[index].join(0.5)
        return Lost(f"ended with exit code {self.processes[index].exitcode}")

    def reply(self, index: int, orders: Orders) -> None:
        self._send(index, dumps(orders))

    def kill(self, index: int) -> None:
        self.pipes.pop(index).close()
        process = self.processes.pop(index)
        process.kill()
        process.join()
        process.close()

    def close(self) -> None:
        try:
            for pipe in self.pipes.values():
                pipe.close()
            deadline = time.monotonic() + GRACE_SECONDS
            for process in self.processes.values():
                process.join(max(deadline - time.monotonic(), 0))
        finally:  # A second Ctrl-C only cuts the wait short.
            for index in list(self.processes):
                self.kill(index)


class _Inbox:
    """Takes orders in a thread until the parent closes the pipe or dies. It then ends this process, even a stuck one."""

    def __init__(self, pipe: Connection, parent: int) -> None:
        #: None comes last.
        self.orders: queue.SimpleQueue[Orders | None] = queue.SimpleQueue()
        self.is_closed = threading.Event()
        threading.Thread(target=self._listen, args=(pipe, parent), daemon=True).start()

    def _listen(self, pipe: Connection, parent: int) -> None:
        with contextlib.suppress(Exception):
            while os.name != "posix" or os.getppid() == parent:
                if pipe.poll(0.5):
                    self.orders.put(pickle.loads(pipe.recv_bytes()))
        self.is_closed.set()
        self.orders.put(None)
        time.sleep(GRACE_SECONDS)
        os._exit(1)


def _serve(
    index: int, pipe: Connection, store: Store, parent: int, env_pipes: list[Any], job: Job | None, parent_ends: list[Any]
) -> None:
    """The body of a worker process. A forked one inherits its job and the parent's ends of the pipes."""
    gc.freeze()  # A collection would write to every object of the parent's, and so copy all its memory.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # The parent decides when to stop. SIG_IGN would pass on to a simulator.
    if hasattr(signal, "pthread_sigmask"):
        signal.set_wakeup_fd(-1)  # A notebook's event loop must not hear this process's signals.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    for end in parent_ends:
        end.close()
    try:
        job = job or pickle.loads(pipe.recv_bytes())
        job.envs.pipes, inbox = env_pipes, _Inbox(pipe, parent)
        with contextlib.closing(GradientWorker(job)) as worker:
            _work(worker, store, pipe, inbox)
    except BaseException as error:
        with contextlib.suppress(OSError):
            pipe.send_bytes(dumps(Failure(index, error)))


def _work(worker: GradientWorker, store: Store, pipe: Connection, inbox: _Inbox) -> None:
    applier = Applier(store, worker.policy, worker.settings.shortcuts)
    # A lone worker reports each rollout, so that the clock has no say in when it hears back, and a seed repeats the run.
    report_steps = REPORT_STEPS if len(store.applied) > 1 else 1
    inbox.orders.put(worker.job.orders)  # They stand in for the answer to an earlier report.
    while worker.steps_left > 0:
        staleness: list[int] = []
        deadline, size = time.monotonic() + REPORT_SECONDS, min(report_steps, worker.steps_left)
        while not staleness or (worker.unreported < size and time.monotonic() < deadline):
            update = worker.compute(store.weights, store.buffers, store.version())
            if inbox.is_closed.is_set():
                return
            staleness.append(applier.apply(worker.job.index, update))
        if (orders := inbox.orders.get()) is None:
            return
        pipe.send_bytes(dumps(report := worker.report(staleness)))
        worker.adopt(orders, report)
    inbox.is_closed.wait()
