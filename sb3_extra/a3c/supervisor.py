"""Start the workers, wait for their reports, and replace those that die or hang."""

import time
import warnings
from collections import Counter
from collections.abc import Callable

from sb3_extra.a3c.protocol import Failure, Job, Lost, Report, Transport, WorkerError
from sb3_extra.a3c.settings import A3CSettings

# The longest that the parent goes without calling its callbacks, which may have a signal to act on.
POLL_SECONDS = 0.5


class Supervisor:
    def __init__(self, transport: Transport, make_job: Callable[[int], Job]) -> None:
        self.transport, self.make_job = transport, make_job
        self.restarts: Counter[int] = Counter()
        #: Seconds spent waiting for reports. Time in callbacks is left out, since workers stand still in it.
        self.clock = 0.0
        self.last_heard: dict[int, float] = {}
        self.starting: set[int] = set()

    def start(self, index: int) -> None:
        self.transport.start(self.make_job(index))
        self.last_heard[index] = self.clock
        self.starting.add(index)

    def next_report(self, settings: A3CSettings) -> tuple[int, Report] | None:
        """A report and its worker's index, or None if there was none for a while. Each needs a reply."""
        self.max_restarts, self.timeout = settings.max_restarts, settings.worker_timeout
        before = time.monotonic()
        index, message = self.transport.receive(POLL_SECONDS) or (-1, None)
        self.clock += min(time.monotonic() - before, 2 * POLL_SECONDS)  # The machine may have slept.
        if isinstance(message, Failure):
            message.reraise()
        if isinstance(message, Lost):
            self._replace(index, message.reason)
        elif message is not None:
            self.last_heard[index] = self.clock
            self.starting.discard(index)
        if self.timeout is not None:
            self._replace_silent(self.clock - self.timeout)
        return (index, message) if isinstance(message, Report) else None

    def _replace_silent(self, since: float) -> None:
        silent = [index for index, heard in self.last_heard.items() if heard < since]
        others_work = len(silent) < len(self.last_heard)
        for index in silent:
            if not (others_work and index in self.starting and self.transport.queues_workers):
                self._replace(index, f"was silent for `worker_timeout={self.timeout:g}` seconds")

    def _replace(self, index: int, reason: str) -> None:
        self.transport.kill(index)
        if self.restarts[index] >= self.max_restarts:
            raise WorkerError(
                f"A3C worker {index} {reason}, and has been replaced `max_restarts={self.max_restarts}` times already. "
                "The model keeps what it has learned. Look for a crash or a hang in the environment, or a lack of memory."
            )
        self.restarts[index] += 1
        warnings.warn(
            f"A3C worker {index} {reason}. Starting replacement {self.restarts[index]} of {self.max_restarts}.", stacklevel=2
        )
        self.start(index)
