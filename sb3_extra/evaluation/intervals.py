"""How sure a mean is."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit


def half_width(spread: Any, n: int, confidence: float = 0.95) -> Any:
    """Of Student's interval for the mean of ``n`` samples with this standard deviation. Infinite for a single sample."""
    return stdtrit(n - 1, (1 + confidence) / 2) * spread / math.sqrt(n) if n > 1 else np.full(np.shape(spread), math.inf)[()]


def margin(samples: Sequence[float] | np.ndarray, confidence: float = 0.95) -> Any:
    """Half the width of the interval for the mean over the first axis."""
    return half_width(np.std(samples, axis=0, ddof=int(len(samples) > 1)), len(samples), confidence)


def is_clearly_positive(leads: Sequence[float] | np.ndarray) -> bool:
    """Whether the mean of paired differences is above zero, by a one-sided test at the 95% level."""
    return bool(np.mean(leads) > margin(leads, 0.9))
