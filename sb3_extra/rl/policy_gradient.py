"""The advantages and the loss of A3C and REINFORCE."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_extra.common.records import record
from sb3_extra.rl.returns import discounted_sums

# The steps that the running statistics of the advantages remember.
_MEMORY = 3000


def generalized_advantages(
    rewards: np.ndarray, values: np.ndarray, dones: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """GAE (arXiv 1506.02438): A[t] = r[t] + gamma * V[t + 1] - V[t] + gamma * lambda * A[t + 1], within each episode.

    ``rewards`` and ``dones`` have the shape (steps, envs), and ``values`` (steps + 1, envs).
    """
    discounts = gamma * ~dones
    errors, traces = rewards + discounts * values[1:] - values[:-1], gae_lambda * discounts
    traces[-1] = 0
    return discounted_sums(errors.T.ravel(), traces.T.ravel()).reshape(errors.T.shape).T


@record
@dataclass
class AdvantageNormalizer:
    """Holds moving averages of the advantages and of their squares, and the total weight of those averages."""

    mean: float = 0.0
    square: float = 0.0
    weight: float = 0.0

    def __call__(self, advantages: np.ndarray, how: bool | str, unit: float) -> np.ndarray:
        """:param how: ``normalize_advantage``. True looks at this batch alone, as SB3's A2C does.
        :param unit: The size of a return.
        """
        if how == "running":
            scaled, rate = advantages / unit, -math.expm1(-advantages.size / _MEMORY)
            self.weight += rate * (1 - self.weight)
            self.mean += rate / self.weight * (float(scaled.sum()) / scaled.size - self.mean)
            self.square += rate / self.weight * (float(np.square(scaled).sum()) / scaled.size - self.square)
            return (scaled - self.mean) / (math.sqrt(max(self.square - self.mean**2, 0)) + 1e-8)
        if how and advantages.size > 1:
            return (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8 * unit)
        return advantages


class Scores(NamedTuple):
    """What a policy says about a batch of steps. Each is of shape (batch,).

    :param overshoot: How far the mean action lies outside its bounds, where no reward would ever lead it back.
    """

    values: th.Tensor
    log_probs: th.Tensor
    entropies: th.Tensor
    overshoot: th.Tensor | float = 0.0


class Targets(NamedTuple):
    """Float32 arrays or tensors. The first three are of shape (batch,), and the others are scalars.

    :param weights: Each step's share of the loss.
    :param vf_coef: None leaves the values out.
    :param unit: The size of a return, by which the errors of the values are divided.
    """

    advantages: Any
    returns: Any
    weights: Any
    ent_coef: Any
    vf_coef: Any
    unit: Any

    @classmethod
    def of(cls, *parts: Any) -> "Targets":
        return cls(*(None if part is None else np.asarray(part, np.float32) for part in parts))


def policy_gradient_loss(scores: Scores, targets: Targets) -> tuple[th.Tensor, th.Tensor]:
    """The weighted sum over the steps of -A * log pi(a|s) - ent_coef * entropy + vf_coef * ((V - G) / unit)^2.

    :return: The loss, and for the log the sums of the policy loss, the value loss and the entropy over the steps that count.
    """
    policy_losses = -targets.advantages * scores.log_probs
    value_losses = ((scores.values - targets.returns) / targets.unit).square()
    losses = policy_losses - targets.ent_coef * scores.entropies + scores.overshoot
    if targets.vf_coef is not None:
        losses = losses + targets.vf_coef * value_losses
    terms = th.stack([policy_losses, value_losses, scores.entropies]).detach() * (targets.weights > 0)
    return (targets.weights * losses).sum(), terms.sum(1)


def clip_gradient(flat: th.Tensor, max_norm: float | None) -> None:
    """Shorten a gradient in place, and refuse one that isn't finite."""
    if not math.isfinite(norm := math.sqrt(th.dot(flat, flat).item())):
        raise ValueError(
            "The gradient is NaN or infinite, and was not applied. Lower `learning_rate`, or look for a huge observation or "
            "reward."
        )
    if max_norm is not None and norm > max_norm:
        flat *= max_norm / (norm + 1e-6)
