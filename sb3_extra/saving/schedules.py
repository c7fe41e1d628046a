"""What stands in for a schedule that is code, when the zip isn't trusted."""

from dataclasses import dataclass

import cloudpickle
import numpy as np
from stable_baselines3.common.type_aliases import Schedule

from sb3_extra.common.records import record
from sb3_extra.saving.pickles import TRUST_ADVICE

_N_POINTS = 1001


@record
@dataclass(eq=False)
class TabulatedSchedule:
    """Straight lines between a schedule's values at every thousandth of the run."""

    progress: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, schedule: Schedule) -> "TabulatedSchedule":
        # The copy is asked, since a schedule may count its calls.
        copy, progress = cloudpickle.loads(cloudpickle.dumps(schedule)), np.arange(_N_POINTS) / (_N_POINTS - 1)
        values = np.array([float(copy(point)) for point in progress[::-1].tolist()])[::-1]
        bends = np.r_[True, np.abs(np.diff(values, 2)) > 1e-12 * np.abs(values[1:-1]), True]
        return cls(progress[bends], values[bends])

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, self.progress, self.values))


@record
@dataclass
class UnreadSchedule:
    """Lets a model be built and played, and stops its training with the way round."""

    name: str

    def __call__(self, progress_remaining: float) -> float:
        if progress_remaining == 1:  # SB3 asks this to build an optimizer.
            return 0.0
        raise ValueError(
            f"The saved `{self.name}` is a function, and loading runs no code from a file. To train on, give `load` a "
            f"`{self.name}`. {TRUST_ADVICE}"
        )
