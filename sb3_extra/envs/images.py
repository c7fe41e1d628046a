"""Which observations are images, and how a picture is brought into the form that is stored: small, with its channels first."""

import math
from typing import Any, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecTransposeImage
from torch import nn

from sb3_extra.common.checks import check_int
from sb3_extra.envs.dict_obs import by_key, space_parts, unkeyed
from sb3_extra.envs.masks import is_mask_key

#: The side of a square, or (height, width). None shrinks large pictures to ``DEFAULT_SIDE``, and False shrinks none.
ImageSize = int | tuple[int, int] | Literal[False] | None

DEFAULT_SIDE = 84
#: The Nature network needs an image with at least this many pixels a side.
LARGE_SIDE = 36
_MOST_PIXELS = 100 * 100
_MOST_COLOURS = 4


def is_image(space: spaces.Space) -> bool:
    """Whether an observation has a height, a width and channels, in any order and of any dtype."""
    return isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) == 3


def is_picture(space: spaces.Space) -> bool:
    """Whether it is an image of bytes from 0 to 255, which a policy divides by 255."""
    return is_image_space(space)


def image_side(space: spaces.Space) -> int:
    """The shorter side of an image or a matrix, which is its second longest axis. A vector has 0."""
    return sorted((0, 0, *(space.shape or ())))[-2]


def has_channels_last(space: spaces.Space) -> bool:
    """Whether an image that a policy sees has its channels last. A picture's have been moved first by then."""
    if not is_image(space) or is_picture(space):
        return False
    first, second, third = space.shape or ()
    # Of a square image's three axes, the channels are the odd one out. Otherwise they are the shorter end.
    return second != third and (first == second or third < first)


def height_and_width(size: Any, name: str = "image_size") -> tuple[int, int]:
    """Check the side of a square or a (height, width), and return the latter."""
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    check_int(name, height, 1)
    check_int(name, width, 1)
    return height, width


def _frame_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The height and the width of each frame, and the number of channels that follow those axes, which may be 1."""
    is_last = shape[-1] <= _MOST_COLOURS if len(shape) == 4 else len(shape) == 3 and min(shape) != shape[0]
    return (shape[-3], shape[-2], shape[-1]) if is_last else (shape[-2], shape[-1], 1)


def _holds_pictures(space: spaces.Space) -> bool:
    """Whether a space is a picture in any of its usual forms: grey, coloured or stacked, as bytes or as floats."""
    if not isinstance(space, spaces.Box) or len(shape := space.shape) not in (2, 3, 4) or space.low.any():
        return False
    is_bytes = space.dtype == np.uint8 and (space.high == 255).all()
    if len(shape) == 2:
        return bool(is_bytes and min(shape) >= LARGE_SIDE)
    is_floats = space.dtype in (np.float32, np.float64) and np.isin(space.high, (1, 255)).all()
    has_colours = len(shape) == 3 or min(shape[1], shape[3]) <= _MOST_COLOURS < min(_frame_shape(shape)[:2])
    return bool((is_bytes or is_floats) and has_colours)


def _area_weights(n_in: int, n_out: int) -> th.Tensor:
    """The share (n_in, n_out) that each pixel of a row has in each pixel of the shrunk row."""
    edges, starts = np.linspace(0, n_in, n_out + 1), np.arange(n_in)[:, None]
    overlaps = np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)
    return th.tensor(overlaps.clip(0) * n_out / n_in, dtype=th.float32)


class _Shrink(nn.Module):
    """Turns one part of an observation into (channels, height, width), by averaging over each new pixel's area.

    ``convert`` does so for arrays with OpenCV, and ``forward`` for a batch of tensors in operators that ONNX has.
    """

    rows: th.Tensor
    columns: th.Tensor

    def __init__(self, own_space: Any, shape: Any) -> None:
        super().__init__()
        self.own_space, self.shape, self.frame = own_space, shape, _frame_shape(own_space.shape)
        self.register_buffer("rows", _area_weights(self.frame[0], shape[1]).T.contiguous())
        self.register_buffer("columns", _area_weights(self.frame[1], shape[2]))

    def convert(self, obs: Any) -> np.ndarray:
        """Takes one picture or a batch. One that has been converted stays as it is."""
        obs, own_shape = np.asarray(obs), self.own_space.shape
        if obs.shape[-3:] == self.shape and obs.shape[-len(own_shape) :] != own_shape:
            return obs
        if obs.shape[-len(own_shape) :] != own_shape and obs.ndim > 2:
            obs = maybe_transpose(obs, self.own_space)
        if obs.shape[-len(own_shape) :] != own_shape:
            raise ValueError(f"The picture has the shape {obs.shape}, and the model takes {own_shape} or a batch of those.")
        frames = obs.reshape(-1, *self.frame).astype(self.own_space.dtype, copy=False)
        if self.frame[:2] != self.shape[1:]:
            import cv2

            if self.frame[2] > _MOST_COLOURS:  # OpenCV averages no more channels than these at once.
                frames = frames.transpose(0, 3, 1, 2).reshape(-1, *self.frame[:2], 1)
            small = [cv2.resize(frame, self.shape[:0:-1], interpolation=cv2.INTER_AREA) for frame in frames]
            frames = np.reshape(small, (len(frames), *self.shape[1:], -1))
        return frames.transpose(0, 3, 1, 2).reshape(*obs.shape[: -len(own_shape)], *self.shape)

    def forward(self, obs: th.Tensor) -> th.Tensor:
        frames = obs.reshape(obs.shape[0], -1, *self.frame).permute(0, 1, 4, 2, 3).flatten(1, 2)
        if self.frame[:2] == self.shape[1:]:
            return frames
        small = self.rows @ frames.float() @ self.columns
        return (small if obs.is_floating_point() else (small + 0.5).floor()).to(obs.dtype)


class Pictures(nn.Module):
    """Converts the pictures of a plain or a flat Dict observation, from ``own_space`` to ``space``."""

    def __init__(self, own_space: spaces.Space, space: spaces.Space) -> None:
        super().__init__()
        self.own_space, self.space = own_space, space
        own, new = space_parts(own_space), space_parts(space)
        self.keys = [key for key in own if own[key].shape != new[key].shape]
        self.parts: Any = nn.ModuleList(_Shrink(own[key], new[key].shape) for key in self.keys)

    @classmethod
    def fit(cls, space: spaces.Space, size: ImageSize) -> "Pictures | None":
        """What the pictures of a space need, or None if SB3's ``VecTransposeImage`` is enough for them."""
        parts: dict[Any, Any] = space_parts(space)
        pictures = {key: part for key, part in parts.items() if _holds_pictures(part) and not is_mask_key(key)}
        largest = None if size is None or size is False else height_and_width(size)
        if largest and not pictures:
            raise ValueError(f"`image_size` is for pictures, and {space} has none. Leave it out.")
        is_needed, orders = False, set()
        for key, part in pictures.items():
            height, width, _ = _frame_shape(part.shape)
            is_large = size is None and height * width > _MOST_PIXELS
            limits = (DEFAULT_SIDE, DEFAULT_SIDE) if is_large else largest or (height, width)
            shape = (math.prod(part.shape) // (height * width), min(height, limits[0]), min(width, limits[1]))
            is_changed = shape[1:] != (height, width) or len(part.shape) != 3
            if is_changed or is_picture(part):
                parts[key] = spaces.Box(0, part.high.max(), shape, part.dtype)
                is_needed |= is_changed
                orders.add(shape == part.shape)
        # VecTransposeImage fails on a Dict in which only some pictures have their channels last.
        if not is_needed and len(orders) < 2:
            return None
        return cls(space, spaces.Dict(list(parts.items())) if isinstance(space, spaces.Dict) else parts[None])

    def convert(self, obs: Any) -> Any:
        parts = by_key(obs)
        return unkeyed(parts | {key: part.convert(parts[key]) for key, part in zip(self.keys, self.parts, strict=True)})

    def forward(self, obs: Any) -> Any:
        parts = by_key(obs)
        return unkeyed(parts | {key: part(parts[key]) for key, part in zip(self.keys, self.parts, strict=True)})


class VecPictures(VecTransposeImage):
    """Takes the place of SB3's ``VecTransposeImage`` where pictures need more than to have their channels moved."""

    def __init__(self, venv: VecEnv, pictures: Pictures) -> None:
        VecEnvWrapper.__init__(self, venv, pictures.space)
        self.pictures = pictures

    def transpose_observations(self, observations: Any) -> Any:
        return self.pictures.convert(observations)
