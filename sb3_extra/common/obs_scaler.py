"""Observation scaling that lives in the policy, so that a saved model needs no second file."""

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_extra.common.observations import ByKey, make_preprocessor

_LONGEST_MEMORY = 2_000_000
# A value far outside all that was seen must not swamp the network.
_LIMIT = 10.0


class RangeScaler(nn.Module):
    """Subtracts the running mean, then maps the smallest value seen to -1 and the largest to 1."""

    statistics: th.Tensor
    count: th.Tensor
    transform: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", th.zeros((), dtype=th.int64))
        # The mean, the minimum and the maximum.
        self.register_buffer("statistics", th.zeros((3, *shape), dtype=th.float64))
        # The mean, and the factors below and above it.
        self.register_buffer("transform", th.stack([th.zeros(shape), th.ones(shape), th.ones(shape)]))

    def observe(self, batch: np.ndarray) -> None:
        count = int(self.count) + len(batch)
        batch = batch.astype(np.float64)
        mean, low, high = self.statistics.cpu().numpy() if count > len(batch) else (batch[0],) * 3
        mean = mean + (batch - mean).mean(axis=0) * (len(batch) / min(count, max(_LONGEST_MEMORY, len(batch))))
        low, high = np.minimum(low, batch.min(axis=0)), np.maximum(high, batch.max(axis=0))
        spans = np.stack([mean - low, high - mean])
        # A feature that has been constant, as far as float32 can tell, is only centred.
        spans[spans <= 1e-6 * np.abs(mean) + 1e-30] = 1.0
        self.count.fill_(count)
        self.statistics.copy_(th.from_numpy(np.stack([mean, low, high])))
        self.transform.copy_(th.from_numpy(np.stack([mean, *(1 / spans)])))

    def forward(self, obs: th.Tensor) -> th.Tensor:
        mean, below, above = self.transform.unbind()
        centred = obs.to(mean.dtype) - mean
        return (centred * th.where(centred > 0, above, below)).clamp_(-_LIMIT, _LIMIT)


def make_scaler(space: spaces.Space, normalize_images: bool = True) -> nn.Module:
    """``make_preprocessor``, with a :class:`RangeScaler` for each Box that isn't an image."""
    if isinstance(space, spaces.Dict):
        return ByKey({key: make_scaler(part, normalize_images) for key, part in space.spaces.items()})
    if isinstance(space, spaces.Box) and not is_image_space(space, normalized_image=True) and space.dtype != bool:
        return RangeScaler(space.shape)
    return make_preprocessor(space, normalize_images)


def observe(scaler: nn.Module, batches: list) -> None:
    """Update the statistics with a list of batches of observations."""
    if isinstance(scaler, ByKey):
        for key, part in zip(scaler.keys, scaler.parts, strict=True):
            observe(part, [batch[key] for batch in batches])
    elif isinstance(scaler, RangeScaler) and batches:
        scaler.observe(np.concatenate(batches))
