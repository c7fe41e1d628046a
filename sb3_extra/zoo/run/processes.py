"""Run functions in processes of their own, so that whatever happens to one of them ends there."""

import contextlib
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import psutil
import torch as th
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper

from sb3_extra.fast.runtime import default_start_method

#: Takes a function that sends a message to the pool's owner.
Work = Callable[[Callable[[Any], None]], None]
_POLL_SECONDS = 0.25


class Ended(NamedTuple):
    """The last message of each function."""

    #: Why it didn't return.
    failure: str | None = None
    #: Whether that was an ``OSError``, which speaks of the machine or the network more than of the function.
    is_os_error: bool = False


class _Member(NamedTuple):
    process: Any
    connection: Connection
    deadline: float


class Pool:
    """Unlike the standard library's pools, it hears from a function while that runs, and can kill one and keep the others.

    :param timeout: Seconds after which a function is killed.
    """

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout = timeout or math.inf
        self.running: dict[int, _Member] = {}

    def start(self, key: int, work: Work) -> None:
        context: Any = multiprocessing.get_context(default_start_method())
        ours, theirs = context.Pipe(duplex=False)
        # Not a daemon, because A3C and SubprocVecEnv start processes of their own.
        process = context.Process(target=_work, args=(CloudpickleWrapper(work), theirs, os.getpid()))
        process.start()
        theirs.close()
        self.running[key] = _Member(process, ours, time.monotonic() + self.timeout)

    def messages(self) -> Iterator[tuple[int, Any]]:
        """Wait for a moment, and give each message that has come with its sender's key."""
        wait([member.connection for member in self.running.values()], _POLL_SECONDS)
        for key in list(self.running):
            while key in self.running and (message := self._receive(self.running[key])) is not None:
                if isinstance(message, Ended):
                    self.stop(key)
                yield key, message

    def _receive(self, member: _Member) -> Any:
        code = member.process.exitcode
        with contextlib.suppress(EOFError, OSError):
            if member.connection.poll():
                return member.connection.recv()
        if code is not None:
            return Ended(f"its process was killed by signal {-code}" if code < 0 else f"its process exited with {code}")
        return Ended(f"it ran past its limit of {self.timeout:g} s") if time.monotonic() > member.deadline else None

    def stop(self, key: int) -> None:
        """End a process, and those that it started."""
        if member := self.running.pop(key, None):
            _kill_group(member.process.pid)
            member.process.kill()
            member.process.join()
            member.process.close()
            member.connection.close()

    def interrupt(self) -> None:
        """Press Ctrl-C for each, and wait until it has ended. Only on Windows does the terminal's own reach them."""
        for member in self.running.values() if hasattr(os, "setpgid") else ():
            if member.process.is_alive():
                os.kill(member.process.pid, signal.SIGINT)
        while self.running:
            list(self.messages())

    def close(self) -> None:
        for key in list(self.running):
            self.stop(key)


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError, psutil.Error):
        if hasattr(os, "killpg"):
            os.killpg(leader, signal.SIGKILL)
        else:
            for member in [*psutil.Process(leader).children(recursive=True), psutil.Process(leader)]:
                member.kill()


def _follow(parent: int) -> None:
    """A parent that is killed must not leave its children training."""
    while os.getppid() == parent and psutil.pid_exists(parent):
        time.sleep(0.5)
    _kill_group(os.getpid())


def _work(work: CloudpickleWrapper, connection: Connection, parent: int) -> None:
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    # The processes share the cores, and OpenMP's threads can hang after a fork.
    th.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    ended = Ended()
    try:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            work.var(connection.send)
    except (Exception, KeyboardInterrupt) as error:
        ended = Ended(f"{type(error).__name__}: {' '.join(str(error).split())}", isinstance(error, OSError))
    connection.send(ended)
