"""Observation scaling that lives in the policy, so that a saved model needs no second file."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_extra.envs.images import image_side, is_image, is_picture
from sb3_extra.nets.observations import ByKey, make_preprocessor

_LONGEST_MEMORY = 2_000_000
# An untrained policy roams far. By the spread of that time, the states of a good one would all look alike.
_RECENT_SHARE, _SHORTEST_MEMORY = 0.25, 500
# A value far outside all that was seen must not swamp the network.
LIMIT = 10.0
_SMALLEST_PICTURE = 16
# What the step from black to white becomes.
_PICTURE_RANGE = 8.0
# After so many observations, a part that has hardly varied is taken to stay that way.
_ENOUGH_TO_JUDGE = 1000


def _rate(count: int, size: int, kind: str) -> float:
    """The weight in a running mean of each of ``size`` new observations, which bring their number to ``count``."""
    memory = max(count * _RECENT_SHARE, _SHORTEST_MEMORY) if kind == "recent" else _LONGEST_MEMORY
    return 1 / min(count, max(memory, size))


class Scaler(nn.Module):
    """Subtracts the running mean, and divides by the spread on that side of it.

    :param kind: "range" maps the smallest value seen to -1 and the largest to 1. "standard" divides by the deviation,
        and "recent" by that of about the newest quarter of the observations.
    """

    statistics: th.Tensor
    count: th.Tensor
    transform: th.Tensor

    def __init__(self, shape: tuple[int, ...], kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.register_buffer("count", th.zeros((), dtype=th.float64))
        # The mean, the variance, the minimum and the maximum.
        self.register_buffer("statistics", th.zeros((4, *shape), dtype=th.float64))
        # The mean, and the factors below and above it.
        self.register_buffer("transform", th.stack([th.zeros(shape), th.ones(shape), th.ones(shape)]))

    def _apply(self, fn: Callable[[th.Tensor], th.Tensor], recurse: bool = True) -> "Scaler":
        """The statistics stay on the CPU, which updates them, since not every device has float64."""
        self.transform = fn(self.transform)
        return self

    def observe(self, batch: np.ndarray) -> None:
        """Take a batch of observations into the statistics."""
        size, counter, transform = len(batch), self.count.numpy(), self.transform
        count, resolution = int(counter) + size, 1e-12 if batch.itemsize == 8 else 1e-6
        # Views, so that all that follows works in place.
        statistics, batch = self.statistics.numpy().reshape(4, -1), batch.astype(np.float64).reshape(size, -1)
        mean, variance, low, high, ends = statistics[0], statistics[1], statistics[2], statistics[3], statistics[2:]
        if count == size:
            statistics[:], variance[:] = batch[0], 0
        rate, offsets = _rate(count, size, self.kind), batch - mean
        shift = np.add.reduce(offsets) * rate
        mean += shift
        np.subtract(variance * (1 - rate * size) + np.add.reduce(offsets * offsets) * rate, shift * shift, out=variance)
        if self.kind == "recent":
            ends += (mean - ends) * rate * size
        np.minimum(low, np.minimum.reduce(batch), out=low)
        np.maximum(high, np.maximum.reduce(batch), out=high)
        counter[()] = count

        if self.kind == "range":
            spans = np.array([mean - low, high - mean])
        else:
            # A rare event, such as a leg's first contact, would otherwise come out many deviations large.
            spans = np.maximum(np.sqrt(np.abs(variance)), (high - low) / LIMIT)
        # A feature that has been constant, as far as its dtype can tell, is only centred.
        is_constant = spans <= resolution * np.abs(mean) + 1e-30
        if not transform.is_cpu:
            is_blurred = ~is_constant & (spans <= 1e-6 * np.abs(mean))
            is_constant |= is_blurred
            if count >= _ENOUGH_TO_JUDGE and is_blurred.any():
                raise ValueError(
                    "A part of the observation varies by less than a millionth of its size, which is lost in the float32 of "
                    f'{transform.device}. Subtract its offset in the environment, or pass device="cpu".'
                )
        spans[is_constant] = 1.0
        rows = transform.numpy().reshape(3, -1) if transform.is_cpu else np.empty((3, len(mean)), np.float32)
        rows[0], rows[1:] = mean, np.reciprocal(spans)
        if not transform.is_cpu:
            transform.copy_(th.from_numpy(rows).view_as(transform))

    def forward(self, obs: th.Tensor) -> th.Tensor:
        mean, below, above = self.transform.unbind()
        # In float32, a large offset would round the signal away.
        centred = (obs - self.statistics[0]).to(mean.dtype) if obs.is_cpu and obs.itemsize == 8 else obs.to(mean.dtype) - mean
        return (centred * (th.where(centred > 0, above, below) if self.kind == "range" else above)).clamp_(-LIMIT, LIMIT)


class Background(nn.Module):
    """Subtracts each pixel's mean over about the newest quarter of the pictures, so that what moves stands out.

    All pixels share one scale. With one of its own, the rare flicker of a still pixel would outweigh the rest.
    """

    mean: th.Tensor
    count: th.Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.factor = _PICTURE_RANGE / float(space.high.max())
        self.register_buffer("mean", th.zeros(space.shape))
        self.register_buffer("count", th.zeros((), dtype=th.int64))

    def observe(self, batch: np.ndarray) -> None:
        self.count += len(batch)
        newest = th.from_numpy(batch.mean(0, dtype=np.float32)).to(self.mean.device)
        self.mean.lerp_(newest, _rate(int(self.count), len(batch), "recent") * len(batch))

    def forward(self, obs: th.Tensor) -> th.Tensor:
        return (obs.to(self.mean.dtype) - self.mean) * self.factor


def _is_scaled(space: spaces.Box, with_grids: bool) -> bool:
    """:param with_grids: Count byte images that are too small to be pictures. Over 255, MiniGrid's codes are all but black."""
    if is_image(space):
        return with_grids and is_picture(space) and max(space.shape) < _SMALLEST_PICTURE
    return space.dtype != bool


def _has_background(space: spaces.Box) -> bool:
    is_large = is_image(space) and image_side(space) >= _SMALLEST_PICTURE
    return is_large and not space.low.any() and bool(np.isin(space.high, (1, 255)).all())


def make_scaler(
    space: spaces.Space, normalize_images: bool, kind: bool | str, subtracts_background: bool = False
) -> nn.Module:
    """``make_preprocessor``, with a :class:`Scaler` for each Box that isn't an image.

    :param kind: True stands for "all". That is "standard", but like "recent" it takes a small grid of bytes for no image.
    :param subtracts_background: Give each larger picture a :class:`Background`.
    """
    if isinstance(space, spaces.Dict):
        return ByKey(
            {key: make_scaler(part, normalize_images, kind, subtracts_background) for key, part in space.spaces.items()}
        )
    if subtracts_background and normalize_images and isinstance(space, spaces.Box) and _has_background(space):
        return Background(space)
    if kind and isinstance(space, spaces.Box) and _is_scaled(space, normalize_images and kind in (True, "all", "recent")):
        scaler: nn.Module = Scaler(space.shape, "standard" if kind in (True, "all") else str(kind))
    else:
        scaler = make_preprocessor(space, normalize_images)
    # Extractors need an axis beside the batch's, which a lone number lacks.
    return nn.Sequential(scaler, nn.Unflatten(0, (-1, 1))) if isinstance(space, spaces.Box) and not space.shape else scaler


def observe(scaler: nn.Module, batch: Any) -> None:
    """Update the statistics with a batch of observations."""
    if isinstance(scaler, Scaler | Background):
        scaler.observe(batch)
    elif isinstance(scaler, ByKey):
        for key, part in zip(scaler.keys, scaler.parts, strict=True):
            observe(part, batch[key])
    else:
        for inner in scaler.children():
            observe(inner, batch)
