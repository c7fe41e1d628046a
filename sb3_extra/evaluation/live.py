"""One line that shows how a run is doing."""

import contextlib
import shutil
import sys
import time
from datetime import timedelta

_REDRAW_SECONDS, _FIRST_LOG_SECONDS, _MOST_LOG_SECONDS = 0.25, 5.0, 300.0


def show(text: str, end: str = "\n") -> None:
    """Print, unless the output is a full disk or a closed pipe."""
    with contextlib.suppress(OSError):
        print(text, end=end, flush=True)


class LiveLine:
    """A terminal or a notebook gets one line that is redrawn. A log file gets a new line now and then, ever more rarely.

    :param done: How much of ``total`` was done before, which the estimate of the time left leaves out.
    :param live: Whether to redraw. By default, the standard output decides.
    :param deadline: The ``time.monotonic()`` at which the run ends, if the clock ends it and not ``total``.
    """

    def __init__(
        self,
        label: str,
        total: int,
        done: int = 0,
        live: bool | None = None,
        deadline: float | None = None,
        unit: str = "steps",
    ) -> None:
        self.label, self.total, self.deadline, self.unit = label, total, deadline, unit
        self.live = (sys.stdout.isatty() or "ipykernel" in sys.modules) if live is None else live
        self._first, self._began = done, time.monotonic()
        self._due = 0.0 if self.live else _FIRST_LOG_SECONDS
        self._drawn = 0

    def update(self, done: int, text: str = "", force: bool = False) -> None:
        """Cheap enough for every step. Unless forced, it writes only when a line is due."""
        elapsed = time.monotonic() - self._began
        if elapsed < self._due and not force:
            return
        if self.deadline is not None:
            steps, left = f"{done:,} {self.unit}", self.deadline - self._began - elapsed
        else:
            steps, left = (
                f"{min(done, self.total):,}/{self.total:,} {self.unit}",
                elapsed * (self.total - done) / max(done - self._first, 1),
            )
        time_left = f"{str(timedelta(seconds=round(max(left, 0)))).removeprefix('0:')} left" * (done > self._first)
        line = ", ".join(filter(None, [f"{self.label}: {steps}", time_left, text]))
        if self.live:
            self._due = elapsed + _REDRAW_SECONDS
            # A line that wraps can't be redrawn. The label is the least loss, and then the end.
            width = shutil.get_terminal_size((160, 1)).columns - 1
            self._draw(line if len(line) <= width else line.removeprefix(f"{self.label}: ")[:width])
        else:
            self._due = elapsed + min(max(elapsed / 2, _FIRST_LOG_SECONDS), _MOST_LOG_SECONDS)
            show(line)

    def say(self, message: str) -> None:
        """Print above the line."""
        self.close()
        show(message)

    def close(self) -> None:
        """Erase the line."""
        if self._drawn:
            self._draw("", end="\r")

    def _draw(self, line: str, end: str = "") -> None:
        show("\r" + line.ljust(self._drawn), end)
        self._drawn = len(line)

    def __enter__(self) -> "LiveLine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
