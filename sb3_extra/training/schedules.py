"""The one way in which a default learning rate falls."""

from dataclasses import dataclass

from sb3_extra.common.checks import check_int, check_number
from sb3_extra.common.records import record


@record
@dataclass(frozen=True)
class LinearDecay:
    """A learning rate that falls linearly from ``start`` to ``end`` over each call of ``learn``.

    SB3 stretches a schedule over all the calls that go on with a run, so the later ones of many short calls would hardly
    learn. SDAC and the DQN family begin this one again at each call.

    :param most_steps: The rate is at its end after this many steps of the run, however long the call is.
    """

    start: float
    end: float
    most_steps: int | None = None

    def __post_init__(self) -> None:
        check_number("start", self.start, 0)
        check_number("end", self.end, 0)
        if self.most_steps is not None:
            check_int("most_steps", self.most_steps, 1)

    def __call__(self, progress_remaining: float, n_steps: int = 0) -> float:
        """:param n_steps: The steps of the run so far."""
        share = max(1 - progress_remaining, n_steps / self.most_steps if self.most_steps else 0)
        return self.start + min(share, 1) * (self.end - self.start)
