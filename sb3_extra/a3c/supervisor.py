"""Start the workers, wait for their reports, and replace those that die or hang."""

import time
import warnings
from collections import Counter
from collections.abc import Callable

from sb3_extra.a3c.local_transport import LocalTransport
from sb3_extra.a3c.protocol import Failure, Job, Lost, Report, WorkerError
from sb3_extra.a3c.ray_transport import RayTransport
from sb3_extra.a3c.settings import A3CSettings

# The longest that the parent goes without calling its callbacks, which may have a signal to act on.
POLL_SECONDS = 0.5


class Supervisor:
    def __init__(self, transport: LocalTransport | RayTransport, make_job: Callable[[int], Job]) -> None:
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
        before = time.monotonic()
        index, message = self.transport.receive(POLL_SECONDS) or (-1, None)
        self.clock += min(time.monotonic() - before, 2 * POLL_SECONDS)  # The machine may have slept.
        if isinstance(message, Failure):
            message.reraise()
        if isinstance(message, Lost):
            self._replace(index, message.reason, settings.max_restarts)
        elif message is not None:
            self.last_heard[index] = self.clock
            self.starting.discard(index)
        if (timeout := settings.worker_timeout) is not None:
            for silent in self._silent_since(self.clock - timeout):
                self._replace(silent, f"was silent for `worker_timeout={timeout:g}` seconds", settings.max_restarts)
        return (index, message) if isinstance(message, Report) else None

    def _silent_since(self, since: float) -> list[int]:
        """While others work, an actor that has not begun may only be waiting for Ray to find it a CPU."""
        silent = [index for index, heard in self.last_heard.items() if heard < since]
        may_wait = isinstance(self.transport, RayTransport) and len(silent) < len(self.last_heard)
        return [index for index in silent if not (may_wait and index in self.starting)]

    def _replace(self, index: int, reason: str, max_restarts: int) -> None:
        self.transport.kill(index)
        if self.restarts[index] >= max_restarts:
            raise WorkerError(
                f"A3C worker {index} {reason}, and has been replaced `max_restarts={max_restarts}` times already. "
                "The model keeps what it has learned. Look for a crash or a hang in the environment, or a lack of memory."
            )
        self.restarts[index] += 1
        warnings.warn(
            f"A3C worker {index} {reason}. Starting replacement {self.restarts[index]} of {max_restarts}.", stacklevel=2
        )
        self.start(index)
