"""What goes into a replay buffer, and what comes out."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs


class Step(NamedTuple):
    """One transition of each environment. The first six fields are the arguments of SB3's ``ReplayBuffer.add``."""

    observations: Any
    next_observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    #: (n_envs, choices): the legal actions before and after the step. After it, none is legal if that is unknown.
    masks: np.ndarray | None = None
    next_masks: np.ndarray | None = None
    #: (n_envs, state size): the state of the policy's LSTM before the step.
    memory: np.ndarray | None = None
    costs: np.ndarray | None = None


class Transitions(NamedTuple):
    """The steps of one environment in order, one in each row, as a buffer stores them."""

    observations: Any
    next_observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray
    #: (rows, 2, choices): the legal actions before and after each step.
    action_masks: np.ndarray | None = None
    costs: np.ndarray | None = None


class Batch(NamedTuple):
    """SB3's ``ReplayBufferSamples`` and more fields. ``dones`` is 1 at a termination, not at a time limit.

    On its way from the buffer to an update it holds NumPy arrays in place of the tensors.
    """

    observations: PyTorchObs
    actions: th.Tensor
    next_observations: PyTorchObs
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor | None = None
    #: Importance weights of shape (batch, 1), and the positions to give to ``update_priorities``.
    weights: th.Tensor | None = None
    indices: np.ndarray | None = None
    #: The legal actions at each of the two observations. At the next one, none is legal if that is unknown.
    action_masks: th.Tensor | None = None
    next_action_masks: th.Tensor | None = None
    #: Of shape (batch, 1): the weight of staying near each action, which is 0 unless it was logged.
    imitation: th.Tensor | None = None
    #: Of shape (batch, 1): the costs of the same steps as ``rewards``, discounted alike.
    costs: th.Tensor | None = None

    def bootstrap_discounts(self, gamma: float) -> th.Tensor:
        """(batch, 1): the weight of the next observation's value, which is zero after a termination."""
        discounts = th.full_like(self.dones, gamma) if self.discounts is None else self.discounts
        return th.addcmul(discounts, discounts, self.dones, value=-1)

    def split(self, n_batches: int) -> list["Batch"]:
        """So many batches of equal size, which share this one's memory."""
        if n_batches == 1:
            return [self]
        return list(map(Batch._make, zip(*[_split(field, n_batches) for field in self], strict=True)))


def _split(field: Any, n_parts: int) -> Any:
    if field is None:
        return [None] * n_parts
    if isinstance(field, dict):
        parts = zip(*(_split(part, n_parts) for part in field.values()), strict=True)
        return [dict(zip(field, row, strict=True)) for row in parts]
    size = len(field) // n_parts
    return [field[start : start + size] for start in range(0, len(field), size)]
