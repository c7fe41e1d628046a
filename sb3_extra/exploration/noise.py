"""Action noise for SB3's off-policy algorithms. Zips name it by this module's path."""

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.noise import ActionNoise

from sb3_extra.common.checks import check_int


class DecayingActionNoise(ActionNoise):
    """Gaussian noise whose standard deviation falls linearly to a floor. An episode's end doesn't restart it.

    As with SB3's noise, actions are scaled to [-1, 1] before it is added.

    :param mean: One value for each action dimension.
    :param sigma: The first standard deviation: a number, or one for each dimension.
    :param final_sigma: The floor, likewise.
    :param decay_steps: Steps of *each* environment until the floor, since SB3 gives each a copy of the noise.
    """

    def __init__(self, mean: ArrayLike, sigma: ArrayLike, final_sigma: ArrayLike, decay_steps: int) -> None:
        super().__init__()
        check_int("decay_steps", decay_steps, 1)
        values = [np.asarray(value, np.float64) for value in (mean, sigma, final_sigma)]
        try:
            self.mean, self.initial_sigma, self.final_sigma = (np.array(part) for part in np.broadcast_arrays(*values))
        except ValueError:
            shapes = [value.shape for value in values]
            raise ValueError(f"`mean`, `sigma` and `final_sigma` must have the actions' shape, not {shapes}.") from None
        if self.mean.ndim == 0:
            raise ValueError("`mean` must have one value for each action dimension: `np.zeros(env.action_space.shape)`.")
        is_finite = all(np.isfinite(value).all() for value in values)
        if not (is_finite and np.all((self.final_sigma >= 0) & (self.final_sigma <= self.initial_sigma))):
            raise ValueError(f"Noise needs finite values with 0 <= `final_sigma` <= `sigma`, not {final_sigma!r}, {sigma!r}.")
        self.decay_steps, self.steps = decay_steps, 0

    @property
    def sigma(self) -> np.ndarray:
        """The standard deviation of the next sample."""
        remaining = max(1.0 - self.steps / self.decay_steps, 0.0)
        return self.final_sigma + remaining * (self.initial_sigma - self.final_sigma)

    def __call__(self) -> np.ndarray:
        noise = np.random.normal(self.mean, self.sigma).astype(np.float32)
        self.steps += 1
        return noise

    def __repr__(self) -> str:
        return f"DecayingActionNoise(sigma={self.sigma}, final_sigma={self.final_sigma}, step {self.steps}/{self.decay_steps})"
