"""Feature extractors that fit themselves to the image."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from torch import nn

from sb3_extra.envs.images import LARGE_SIDE, has_channels_last, is_image, is_picture

# (channels, kernel, stride) of each convolution and the width of the features, by the image's shorter side.
_CNN_BY_SIZE = (
    (LARGE_SIDE, ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512),  # The Nature DQN network, with SB3's parameter names.
    (16, ((32, 4, 2), (64, 3, 2)), 256),
    (3, ((16, 3, 1),), 128),  # MinAtar's.
    (1, ((16, 1, 1),), 128),
)
# (kernel, stride, padding) of each convolution, by the image's shorter side.
_POOLED_BY_SIZE = (
    (LARGE_SIDE, ((4, 4, 0), (3, 2, 1), (3, 2, 1))),
    (16, ((3, 2, 1), (3, 2, 1))),
    (1, ((3, 1, 1), (3, 2, 1))),
)


class _Convolution(nn.Conv2d):
    """Its result has the channels innermost, which is quicker. Laying out the filters so costs less than the images."""

    def forward(self, images: th.Tensor) -> th.Tensor:
        return self._conv_forward(images, self.weight.contiguous(memory_format=th.channels_last), self.bias)


class _ImageExtractor(BaseFeaturesExtractor):
    """Convolutions and a linear layer."""

    def __init__(self, observation_space: spaces.Space) -> None:
        shape = observation_space.shape or ()
        if not isinstance(observation_space, spaces.Box | spaces.MultiBinary) or len(shape) not in (2, 3):
            raise ValueError(
                f"A convolutional network needs observations with 2 or 3 axes, not {observation_space}. "
                "Use MlpPolicy for vectors and MultiInputPolicy for a Dict."
            )
        super().__init__(observation_space, features_dim=1)
        self.channels_last = has_channels_last(observation_space)
        self.image_shape = (shape[2], *shape[:2]) if self.channels_last else (1, *shape)[-3:]

    def _finish(self, layers: list[nn.Module], features_dim: int) -> None:
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        with th.no_grad():
            n_flatten = self.cnn(th.zeros(1, *self.image_shape)).shape[1]
        self.linear = nn.Sequential(nn.Linear(n_flatten, features_dim), nn.ReLU())
        self._features_dim = features_dim

    def forward(self, observations: th.Tensor) -> th.Tensor:
        images = observations.permute(0, 3, 1, 2) if self.channels_last else observations.reshape(-1, *self.image_shape)
        return self.linear(self.cnn(images))


class FittedCNN(_ImageExtractor):
    """The Nature network for images of at least 36 pixels a side, and a shallower one for smaller images.

    :param features_dim: By default 512, 256 or 128, by the image's size.
    :param channels: The width of each convolution.
    :param normalized_image: Has no effect, since any dtype will do. SB3's ``NatureCNN`` needs it, so configs have it.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        features_dim: int | None = None,
        channels: Sequence[int] | None = None,
        normalized_image: bool = False,
    ) -> None:
        super().__init__(observation_space)
        width, side = self.image_shape[0], min(self.image_shape[1:])
        plan, default_features = next((plan, features) for least, plan, features in _CNN_BY_SIZE if side >= least)
        if channels is not None and len(channels) != len(plan):
            raise ValueError(f"`channels` must hold {len(plan)} width(s) for a {side}-pixel image, not {list(channels)}.")
        layers: list[nn.Module] = []
        for index, (default_width, kernel, stride) in enumerate(plan):
            next_width = default_width if channels is None else channels[index]
            layers += [_Convolution(width, next_width, kernel, stride), nn.ReLU(inplace=True)]
            width = next_width
        self._finish(layers, features_dim or default_features)


class _WithMaxima(nn.Module):
    """Flattens feature maps, and appends the largest value in each."""

    def forward(self, maps: th.Tensor) -> th.Tensor:
        return th.cat([maps.permute(0, 2, 3, 1).flatten(1), maps.amax((2, 3))], 1)


class PooledCNN(_ImageExtractor):
    """A small network whose linear layer sees both the last feature maps and their global maxima.

    A maximum says that a pattern occurs somewhere, such as food to the left of the agent. So what is learned of that pattern
    in one place holds in every other.

    :param width: The channels of the first convolution. The others have twice as many.
    :param features_dim: By default ``8 * width`` for an image of under 16 pixels a side, and otherwise ``16 * width``.
    :param normalized_image: Has no effect, as in :class:`FittedCNN`.
    """

    def __init__(
        self, observation_space: spaces.Space, features_dim: int | None = None, width: int = 16, normalized_image: bool = False
    ) -> None:
        super().__init__(observation_space)
        side = min(self.image_shape[1:])
        windows = next(windows for least, windows in _POOLED_BY_SIZE if side >= least)
        widths = pairwise([self.image_shape[0], width, 2 * width, 2 * width])
        layers: list[nn.Module] = []
        for (n_in, n_out), (kernel, stride, padding) in zip(widths, windows, strict=False):
            layers += [_Convolution(n_in, n_out, kernel, stride, padding), nn.ReLU(inplace=True)]
        self._finish([*layers, _WithMaxima()], features_dim or width * (8 if side < 16 else 16))


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.ReLU(), nn.Conv2d(width, width, 3, 1, 1), nn.ReLU(), nn.Conv2d(width, width, 3, 1, 1))

    def forward(self, images: th.Tensor) -> th.Tensor:
        return images + self.body(images)


class ImpalaCNN(_ImageExtractor):
    """IMPALA's residual network (arXiv 1802.01561). Each stage halves the image and has two residual blocks.

    :param channels: The width of each stage.
    """

    def __init__(
        self, observation_space: spaces.Space, features_dim: int = 256, channels: Sequence[int] = (16, 32, 32)
    ) -> None:
        super().__init__(observation_space)
        layers: list[nn.Module] = []
        for width, next_width in zip((self.image_shape[0], *channels), channels, strict=False):
            layers += [_Convolution(width, next_width, 3, 1, 1), nn.MaxPool2d(3, 2, 1)]
            layers += [_ResidualBlock(next_width), _ResidualBlock(next_width)]
        self._finish([*layers, nn.ReLU()], features_dim)


class FittedCombinedExtractor(BaseFeaturesExtractor):
    """SB3's ``CombinedExtractor`` with a :class:`FittedCNN` for each image, so that small ones work too.

    :param normalized_image: Take every Box with three axes for an image, whatever its dtype.
    :param width: Take a :class:`PooledCNN` of this width for each image instead.
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        cnn_output_dim: int = 256,
        normalized_image: bool = False,
        width: int | None = None,
    ) -> None:
        if not isinstance(observation_space, spaces.Dict):
            raise ValueError(f"MultiInputPolicy needs Dict observations, not {observation_space}. Use MlpPolicy or CnnPolicy.")
        parts = observation_space.spaces
        boxes = {key: part for key, part in parts.items() if isinstance(part, spaces.Box)}
        images = {key for key, part in boxes.items() if (is_image if normalized_image else is_picture)(part)}
        widths = [cnn_output_dim if key in images else int(get_flattened_obs_dim(part)) for key, part in parts.items()]
        super().__init__(observation_space, sum(widths))
        self.keys, self.extractors = list(parts), nn.ModuleDict()
        for key, part in parts.items():
            # A key such as "items" or "arm.angle" can't name a module.
            name = str(key).replace(".", "_")
            while not name or hasattr(self.extractors, name):
                name += "_"
            if key not in images:
                self.extractors[name] = nn.Flatten()
            else:
                self.extractors[name] = PooledCNN(part, cnn_output_dim, width) if width else FittedCNN(part, cnn_output_dim)

    def forward(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        return th.cat(
            [extractor(observations[key]) for key, extractor in zip(self.keys, self.extractors.values(), strict=True)], 1
        )


#: These end in a hidden layer, so by default none follows them.
IMAGE_EXTRACTORS = (NatureCNN, FittedCNN, PooledCNN, ImpalaCNN)


def with_pooled_cnn(policy_kwargs: dict[str, Any], default: type | None, width: int | None) -> dict[str, Any]:
    """A policy's arguments, with a :class:`PooledCNN` of this width for images unless they describe another network.

    :param default: The extractor that the policy takes if none is named.
    """
    given = policy_kwargs.get("features_extractor_kwargs") or {}
    is_left_open = not policy_kwargs.get("features_extractor_class") and "channels" not in given
    if not (width and is_left_open and default in (FittedCNN, FittedCombinedExtractor)):
        return policy_kwargs
    extractor = PooledCNN if default is FittedCNN else default
    return policy_kwargs | {"features_extractor_class": extractor, "features_extractor_kwargs": {"width": width} | given}
