"""The means of what updates report, read from a device as seldom as can be."""

import math
from collections import defaultdict

import torch as th


class Metrics:
    """It has no state to save."""

    def __init__(self) -> None:
        self.values: dict[str, list] = defaultdict(list)
        self.n_updates = 0

    def add(self, metrics: dict[str, th.Tensor]) -> None:
        self.n_updates += 1
        for name, value in metrics.items():
            # The next update may write into the same tensor.
            self.values[name].append(value.item() if value.is_cpu else value.detach().clone())

    def pop(self) -> dict[str, float]:
        """The mean of each metric since the last call."""
        values, self.values, self.n_updates = self.values, defaultdict(list), 0
        means = {
            name: th.stack(some).mean().item() if isinstance(some[0], th.Tensor) else sum(some) / len(some)
            for name, some in values.items()
        }
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise ValueError(
                    f"Training has diverged: `{name}` is {mean}. Lower `learning_rate`, or look for huge rewards and "
                    "observations. The model can still be saved."
                )
        return means
