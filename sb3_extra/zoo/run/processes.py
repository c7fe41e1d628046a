"""Run a function in a process of its own, so that whatever happens to it ends there."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch as th
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper

from sb3_extra.common.fast.runtime import default_start_method


class Subprocess:
    """Calls ``function(report)``, where ``report`` sends a message to this process."""

    def __init__(self, function: Callable[[Callable[[Any], None]], None]) -> None:
        context: Any = multiprocessing.get_context(default_start_method())
        self.connection, theirs = context.Pipe(duplex=False)
        # Not a daemon, because A3C and SubprocVecEnv start processes of their own.
        self.process = context.Process(target=_work, args=(CloudpickleWrapper(function), theirs, os.getpid()))
        self.process.start()
        theirs.close()
        self.started = time.monotonic()
        self.finished = False
        #: Why the function didn't return, once ``finished``.
        self.failure: str | None = None
        #: Whether that was an ``OSError``, which speaks of the machine or the network more than of the function.
        self.is_os_error = False

    def receive(self) -> list[Any]:
        """The messages that have come since the last call."""
        messages = []
        was_alive = self.process.is_alive()
        with contextlib.suppress(EOFError, OSError):
            while not self.finished and self.connection.poll():
                kind, content = self.connection.recv()
                if kind == "report":
                    messages.append(content)
                else:
                    self.finished, (self.failure, self.is_os_error) = True, content
        if not was_alive and not self.finished:
            code = self.process.exitcode
            self.finished = True
            self.failure = f"its process was killed by signal {-code}" if code < 0 else f"its process exited with {code}"
        return messages

    def interrupt(self) -> None:
        """Press Ctrl-C for it, since the terminal's doesn't reach its process group. On Windows, it does."""
        if hasattr(os, "setpgid") and self.process.is_alive():
            os.kill(self.process.pid, signal.SIGINT)

    def stop(self) -> None:
        """End the process, and those that it started."""
        _kill_group(self.process.pid)
        self.process.kill()
        self.process.join()
        self.process.close()
        self.connection.close()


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


def _work(function: CloudpickleWrapper, connection: Connection, parent: int) -> None:
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    # The processes share the cores, and OpenMP's threads can hang after a fork.
    th.set_num_threads(1)
    failure, is_os_error = None, False
    try:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            function.var(lambda message: connection.send(("report", message)))
    except (Exception, KeyboardInterrupt) as error:
        failure, is_os_error = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}", isinstance(error, OSError)
    connection.send(("end", (failure, is_os_error)))
