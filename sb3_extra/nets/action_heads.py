"""Action distributions as plain tensor operations, which cost a fraction of ``torch.distributions`` on small batches.

Each takes the output of the policy's last layer. ``mode`` and ``sample`` give raw actions, which have the shape (batch,
dimensions), count from 0 and are not clipped. ``score`` gives their log-probabilities and the entropies, both of shape
(batch,). :class:`ActionMap` makes raw actions fit the environment.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

_HALF_LOG_TAU = 0.5 * math.log(math.tau)
# The logit of an illegal action. It is finite, so that its probability of 0 times its logarithm is 0.
_ILLEGAL = -1e30


class Categorical:
    """One softmax for each of ``sizes``, side by side in ``logits``."""

    def __init__(self, logits: th.Tensor, sizes: list[int], masks: th.Tensor | None = None) -> None:
        self.logits, self.sizes = logits if masks is None else th.where(masks, logits, _ILLEGAL), sizes

    def _argmax(self, values: th.Tensor) -> th.Tensor:
        if len(self.sizes) == 1:
            return values.argmax(1, keepdim=True)
        return th.stack([part.argmax(1) for part in values.split(self.sizes, 1)], 1)

    def mode(self) -> th.Tensor:
        return self._argmax(self.logits)

    def sample(self) -> th.Tensor:
        return self._argmax(self.logits - th.empty_like(self.logits).exponential_().log_())  # The Gumbel-max trick.

    def score(self, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        if len(self.sizes) == 1:
            log_probs = self.logits.log_softmax(1)
            return log_probs.gather(1, actions.long()).view(-1), -(log_probs.exp() * log_probs).sum(1)
        parts = zip(self.logits.split(self.sizes, 1), actions.split(1, 1), strict=True)
        logs, entropies = zip(*(Categorical(part, [part.shape[1]]).score(column) for part, column in parts), strict=True)
        return th.stack(logs).sum(0), th.stack(entropies).sum(0)


class Bernoulli:
    """:param masks: Whether 0 and 1 are legal, for each bit in turn."""

    def __init__(self, logits: th.Tensor, masks: th.Tensor | None = None) -> None:
        if masks is not None:
            logits = th.where(masks[:, 1::2], th.where(masks[:, ::2], logits, -_ILLEGAL), _ILLEGAL)
        self.logits = logits

    def mode(self) -> th.Tensor:
        return (self.logits > 0).float()

    def sample(self) -> th.Tensor:
        return th.bernoulli(self.logits.sigmoid())

    def score(self, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        normalizer = F.softplus(self.logits)
        return (actions * self.logits - normalizer).sum(1), (normalizer - self.logits.sigmoid() * self.logits).sum(1)


class Gaussian:
    """:param log_std: Of shape (dimensions,) or (batch, dimensions)."""

    def __init__(self, mean: th.Tensor, log_std: th.Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def mode(self) -> th.Tensor:
        return self.mean

    def sample(self) -> th.Tensor:
        return th.addcmul(self.mean, th.randn_like(self.mean), self.log_std.exp())

    def score(self, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self._score(actions, None)

    def score_clipped(self, actions: th.Tensor, low: th.Tensor, high: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """As ``score``, but an action beyond a bound has the probability of all that are clipped to it (arXiv 1802.07564).

        The environment can't tell these apart, so the gradient has the same mean and less noise.
        """
        clipped = actions.clamp(low, high)
        return self._score(clipped, (actions - clipped).sign())

    def _score(self, actions: th.Tensor, sides: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        log_scale = (self.log_std + _HALF_LOG_TAU).expand_as(self.mean)
        deviation = (actions - self.mean) / self.log_std.exp()
        log_probs = -0.5 * deviation.square() - log_scale
        if sides is not None:
            tails = 0.5 * th.erfc(sides * deviation * math.sqrt(0.5)) + 1e-30
            log_probs = th.where(sides == 0, log_probs, tails.log())
        return log_probs.sum(1), (0.5 + log_scale).sum(1)


def flat_space(space: spaces.Space) -> spaces.Space:
    """The same choices along one axis, which is all that SB3's distributions take."""
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec.ravel())
    return spaces.MultiBinary(math.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else space


class ActionMap(nn.Module):
    """Gives raw actions the bounds, ``start``, shape and dtype of the action space.

    :param squashed: Raw Box actions lie in [-1, 1], and are stretched to the bounds.
    """

    low: th.Tensor
    high: th.Tensor

    def __init__(self, space: Any, squashed: bool = False) -> None:
        super().__init__()
        self.shape, self.squashed, self.is_box = (-1, *space.shape), squashed, isinstance(space, spaces.Box)
        self.dtype = th.from_numpy(np.zeros(0, space.dtype)).dtype
        low = np.asarray(space.low if self.is_box else getattr(space, "start", 0))
        self.is_shifted = bool(low.any())
        self.register_buffer("low", th.tensor(low), persistent=False)
        self.register_buffer("high", th.tensor(space.high) if self.is_box else None, persistent=False)

    def _apply(self, fn: Callable[[th.Tensor], th.Tensor], recurse: bool = True) -> "ActionMap":
        """Float64 actions are made on the CPU, since not every device has that dtype."""
        return self if self.dtype == th.float64 else super()._apply(fn, recurse)

    def forward(self, raw: th.Tensor) -> th.Tensor:
        actions = raw.reshape(self.shape).to(self.low.device)
        if not self.is_box:
            return (actions + self.low if self.is_shifted else actions).to(self.dtype)
        low, high = self.low, self.high
        if not self.dtype.is_floating_point:
            low, high = low.float(), high.float()
        if self.squashed:
            actions = low + 0.5 * (actions + 1.0) * (high - low)
        actions = th.clamp(actions.to(low.dtype), low, high)
        return actions if self.dtype.is_floating_point else actions.round().to(self.dtype)
