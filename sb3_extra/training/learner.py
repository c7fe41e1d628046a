"""What an update returns, and the part that sets the updates' learning rate and gathers their metrics."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_extra.training.schedules import LinearDecay


class UpdateResult(NamedTuple):
    """What one update found. The next update may write into the same tensors."""

    #: Scalars by name, whose means are logged.
    metrics: dict[str, th.Tensor]
    #: (batch,): the error of each item, which sets its priority. None if the batch has no weights.
    errors: th.Tensor | None = None
    #: (batch,): whether each action is one that the policy would not take now. An n-step return ends before such an action.
    off_policy: th.Tensor | None = None


class Learner:
    """The weights and the optimizers' moments are not part of its state, since SB3 saves those."""

    def __init__(self) -> None:
        #: The run's remaining progress when the current call of ``learn`` began.
        self.remaining_at_start = 1.0
        #: The updates whose metrics have not been read.
        self.n_unread = 0
        self._values: dict[str, list] = defaultdict(list)

    def get_state(self) -> dict[str, Any]:
        return {"remaining_at_start": self.remaining_at_start}

    def set_state(self, state: dict[str, Any]) -> None:
        self.remaining_at_start = state["remaining_at_start"]

    def rate(self, learning_rate: float | Schedule, progress_remaining: float, n_steps: int) -> float:
        """The value of a learning rate at this point of the run."""
        if isinstance(learning_rate, FloatSchedule):
            learning_rate = learning_rate.value_schedule
        if isinstance(learning_rate, LinearDecay):
            return learning_rate(progress_remaining / self.remaining_at_start, n_steps)
        return float(learning_rate(progress_remaining) if callable(learning_rate) else learning_rate)

    def note(self, metrics: dict[str, th.Tensor]) -> None:
        """Keep an update's metrics, without waiting for a device."""
        self.n_unread += 1
        for name, value in metrics.items():
            self._values[name].append(value.item() if value.is_cpu else value.detach().clone())

    def read_metrics(self) -> dict[str, float]:
        """The mean of each metric since the last call."""
        values, self._values, self.n_unread, means = self._values, defaultdict(list), 0, {}
        for name, some in values.items():
            means[name] = mean = sum(some) / len(some) if type(some[0]) is float else th.stack(some).mean().item()
            if not math.isfinite(mean):
                raise ValueError(
                    f"Training has diverged: `{name}` is {mean}. Lower `learning_rate`, or look for huge rewards and "
                    "observations. The model can still be saved."
                )
        return means
