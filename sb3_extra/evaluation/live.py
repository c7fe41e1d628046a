"""One line of output that shows how something is going."""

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


def time_left(seconds: float | None) -> str:
    return "" if seconds is None else f"{str(timedelta(seconds=round(max(seconds, 0)))).removeprefix('0:')} left"


class LiveLine:
    """A terminal or a notebook gets one line that is redrawn. A log file gets a new line now and then, ever more rarely.

    :param live: Whether to redraw. By default, the standard output decides.
    """

    def __init__(self, label: str, live: bool | None = None) -> None:
        self.label = label
        self.live = (sys.stdout.isatty() or "ipykernel" in sys.modules) if live is None else live
        self._began, self._drawn = time.monotonic(), 0
        self._due = 0.0 if self.live else _FIRST_LOG_SECONDS

    def is_due(self) -> bool:
        """Whether it is time to draw. After a yes, the wait starts again. It is cheap enough for every step."""
        elapsed = time.monotonic() - self._began
        if elapsed < self._due:
            return False
        self._due = elapsed + (_REDRAW_SECONDS if self.live else min(max(elapsed / 2, _FIRST_LOG_SECONDS), _MOST_LOG_SECONDS))
        return True

    def draw(self, *parts: str) -> None:
        text = ", ".join(filter(None, parts))
        line = f"{self.label}: {text}"
        if not self.live:
            return show(line)
        # A line that wraps can't be redrawn. The label is the least loss, and then the end.
        width = shutil.get_terminal_size((160, 1)).columns - 1
        self._overwrite(line if len(line) <= width else text[:width])

    def say(self, message: str) -> None:
        """Print above the line."""
        self.close()
        show(message)

    def close(self) -> None:
        """Erase the line."""
        if self._drawn:
            self._overwrite("", end="\r")

    def _overwrite(self, line: str, end: str = "") -> None:
        show("\r" + line.ljust(self._drawn), end)
        self._drawn = len(line)
