"""Turn observations of any space that SB3 allows into the float tensors that extractors take."""

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_extra.envs.images import is_picture


class Floats(nn.Module):
    def forward(self, obs: th.Tensor) -> th.Tensor:
        return obs.float()


class _Pixels(nn.Module):
    def forward(self, obs: th.Tensor) -> th.Tensor:
        return obs.to(th.float32, copy=True).div_(255.0)


class _OneHot(nn.Module):
    """Counts from the space's ``start``, which SB3 ignores."""

    dimension: th.Tensor
    value: th.Tensor

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        values = [start + np.arange(size) for start, size in zip(np.ravel(space.start), sizes, strict=True)]
        self.register_buffer("dimension", th.as_tensor(np.repeat(np.arange(len(sizes)), sizes)), persistent=False)
        self.register_buffer("value", th.as_tensor(np.concatenate(values).astype(np.int64)), persistent=False)

    def forward(self, obs: th.Tensor) -> th.Tensor:
        values = obs.reshape(obs.shape[0], -1).long()
        return ((values if values.shape[1] == 1 else values.index_select(1, self.dimension)) == self.value).float()


class ByKey(nn.Module):
    """One module for each key of a Dict observation. Keys are free text, so they can't name the modules."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        super().__init__()
        self.keys = list(modules)
        self.parts = nn.ModuleList(modules.values())

    def forward(self, obs: dict[str, th.Tensor]) -> PyTorchObs:
        return {key: part(obs[key]) for key, part in zip(self.keys, self.parts, strict=True)}


def make_preprocessor(space: spaces.Space, normalize_images: bool = True) -> nn.Module:
    """SB3's ``preprocess_obs`` as a module with no state, which inspects the space once and not at every call."""
    if isinstance(space, spaces.Dict):
        return ByKey({key: make_preprocessor(part, normalize_images) for key, part in space.spaces.items()})
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _OneHot(space)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return _Pixels() if normalize_images and is_picture(space) else Floats()
    raise ValueError(f"Observations from {space} are not supported. Wrap the environment in gymnasium's FlattenObservation.")
