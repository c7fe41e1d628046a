"""When a model fits its atoms to the task's returns, and what it says about them."""

import warnings
from dataclasses import dataclass

from stable_baselines3.common.logger import Logger

from sb3_extra.common.parts import FieldState

_WARN_AT, _WARN_AFTER = 0.05, 500


@dataclass
class ReturnScale(FieldState):
    updates_until_refit: int = 0
    #: The lowest and the highest atom at the last fit. A copy, because reading a device's tensor waits for the device.
    ends: tuple[float, float] = (0.0, 0.0)
    #: The size of the critic's unit of reward in the task's, which is not 1 behind ``VecNormalize``.
    reward_unit: float = 1.0
    #: The mass that fell outside the atoms, summed over so many updates.
    clamped_mass: float = 0.0
    n_watched: int = 0
    has_warned: bool = False

    def is_due(self, n_updates: int, n_stored: int) -> bool:
        """Whether to fit before these updates. A fit reads much of the buffer, so fits get rarer as it fills."""
        if is_due := self.updates_until_refit <= 0:
            self.updates_until_refit = max(100, n_stored // 50)
        self.updates_until_refit -= n_updates
        return is_due

    def log(self, logger: Logger) -> None:
        logger.record("train/v_min", self.ends[0] * self.reward_unit)
        logger.record("train/v_max", self.ends[1] * self.reward_unit)

    def watch(self, clamped_mass: float, n_updates: int) -> None:
        """Warn once when ends that were set by hand keep cutting off much of the targets' mass."""
        self.clamped_mass, self.n_watched = self.clamped_mass + clamped_mass * n_updates, self.n_watched + n_updates
        if self.n_watched < _WARN_AFTER:
            return
        share, self.clamped_mass, self.n_watched = self.clamped_mass / self.n_watched, 0.0, 0
        if share > _WARN_AT and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"{share:.0%} of the targets' mass lies outside the returns from {self.ends[0]:g} to {self.ends[1]:g} and is "
                "clamped, so the critic can't tell those returns apart. Widen `v_min` and `v_max`, or leave the scale to be "
                "found for you.",
                stacklevel=2,
            )
