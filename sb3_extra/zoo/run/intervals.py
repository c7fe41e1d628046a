"""How sure a mean is."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit


def margin(samples: Sequence[float] | np.ndarray, confidence: float = 0.95) -> Any:
    """Half the width of Student's interval for the mean over the first axis. Infinite for a single sample."""
    n = len(samples)
    if n < 2:
        return np.full(np.shape(samples)[1:], math.inf)[()]
    return stdtrit(n - 1, (1 + confidence) / 2) * np.std(samples, axis=0, ddof=1) / math.sqrt(n)
