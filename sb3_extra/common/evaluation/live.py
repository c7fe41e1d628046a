"""One line that shows how a run is doing."""

import shutil
import sys
import time
from datetime import timedelta

_REDRAW_SECONDS, _FIRST_LOG_SECONDS, _MOST_LOG_SECONDS = 0.25, 5.0, 300.0


class LiveLine:
    """A terminal or a notebook gets one line that is redrawn. A log file gets a new line now and then, ever more rarely.

    :param done: How much of ``total`` was done before, which the estimate of the time left leaves out.
    :param live: Whether to redraw. By default, the standard output decides.
    """

    def __init__(self, label: str, total: int, done: int = 0, live: bool | None = None) -> None:
        self.label, self.total = label, total
        self.live = (sys.stdout.isatty() or "ipykernel" in sys.modules) if live is None else live
        self._first, self._began = done, time.monotonic()
        self._due = 0.0 if self.live else _FIRST_LOG_SECONDS
        self._drawn = 0

    def update(self, done: int, text: str = "", force: bool = False) -> None:
        """Cheap enough for every step. Unless forced, it writes only when a line is due."""
        elapsed = time.monotonic() - self._began
        if elapsed < self._due and not force:
            return
        parts = [f"{self.label}: {min(done, self.total):,}/{self.total:,} steps", text]
        if done > self._first:
            left = timedelta(seconds=round(elapsed * max(self.total - done, 0) / (done - self._first)))
            parts.append(f"{str(left).removeprefix('0:')} left")
        line = ", ".join(filter(None, parts))
        if self.live:
            self._due = elapsed + _REDRAW_SECONDS
            # A line that wraps can't be redrawn, and the label is the least loss.
            self._draw(line[1 - shutil.get_terminal_size((120, 1)).columns :])
        else:
            self._due = elapsed + min(max(elapsed / 2, _FIRST_LOG_SECONDS), _MOST_LOG_SECONDS)
            print(line, flush=True)

    def say(self, message: str) -> None:
        """Print above the line."""
        self.close()
        print(message, flush=True)

    def close(self) -> None:
        """Erase the line."""
        if self._drawn:
            self._draw("", end="\r")

    def _draw(self, line: str, end: str = "") -> None:
        print("\r" + line.ljust(self._drawn), end=end, flush=True)
        self._drawn = len(line)

    def __enter__(self) -> "LiveLine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
