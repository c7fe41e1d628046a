"""SDAC's actor and twin critics. Both take features, and own the extractor that makes them."""

import math
from itertools import pairwise

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_extra.common.envs.action_grid import ActionGrid


def _activation(activation_fn: type[nn.Module]) -> nn.Module:
    return nn.ReLU(inplace=True) if activation_fn is nn.ReLU else activation_fn()


class Actor(nn.Module):
    padding: th.Tensor

    def __init__(self, extractor: nn.Module, widths: list[int], grid: ActionGrid, activation_fn: type[nn.Module]) -> None:
        """:param widths: Of the features, and then of each hidden layer."""
        super().__init__()
        self.features_extractor = extractor
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([*widths, grid.n_dims * grid.width]))
        self.activation = _activation(activation_fn)
        self.shape, self.is_even = (-1, grid.n_dims, grid.width), grid.is_even
        self.register_buffer("padding", grid.padding.clone(), persistent=False)

    def forward(self, features: th.Tensor) -> th.Tensor:
        """(B, features) -> logits (B, n, m)"""
        activation = self.activation.forward
        for index, layer in enumerate(self.layers):
            features = F.linear(activation(features) if index else features, layer.weight, layer.bias)  # type: ignore[arg-type]
        return features.view(self.shape) if self.is_even else features.view(self.shape) + self.padding


class TwinLinear(nn.Module):
    """The weights of two linear layers, laid out for one batched multiply, and initialised like ``nn.Linear``."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(n_in)
        self.weight = nn.Parameter(th.empty(2, n_in, n_out).uniform_(-bound, bound))
        self.bias = nn.Parameter(th.empty(2, 1, n_out).uniform_(-bound, bound))


class Critics(nn.Module):
    def __init__(
        self, extractor: nn.Module, widths: list[int], action_dim: int, activation_fn: type[nn.Module], layer_norm: bool
    ) -> None:
        """:param widths: Of the features, of each hidden layer, and then the number of atoms."""
        super().__init__()
        self.features_extractor = extractor
        self.obs_in, self.action_in = TwinLinear(*widths[:2]), TwinLinear(action_dim, widths[1])
        self.layers = nn.ModuleList(TwinLinear(*pair) for pair in pairwise(widths[1:]))
        self.activation = _activation(activation_fn)
        self.layer_norm = layer_norm

    def forward(self, features: th.Tensor, action: th.Tensor) -> th.Tensor:
        """(B, features) and an embedded action (B, action_dim) -> both critics' logits (2, B, K)"""
        obs_in, action_in = self.obs_in, self.action_in
        hidden = th.baddbmm(obs_in.bias + action_in.bias, features.expand(2, -1, -1), obs_in.weight)
        hidden = hidden.baddbmm_(action.expand(2, -1, -1), action_in.weight)
        for layer in self.layers:
            hidden = th.baddbmm(layer.bias, self._activate(hidden), layer.weight)  # type: ignore[arg-type]
        return hidden

    def first(self, features: th.Tensor, action: th.Tensor) -> th.Tensor:
        """The first critic's logits (B, K), with a gradient for the action alone."""
        with th.no_grad():
            hidden = th.addmm(self.obs_in.bias[0] + self.action_in.bias[0], features, self.obs_in.weight[0])
        hidden = hidden.addmm_(action, self.action_in.weight.detach()[0])
        for layer in self.layers:
            hidden = th.addmm(layer.bias.detach()[0], self._activate(hidden), layer.weight.detach()[0])  # type: ignore[operator]
        return hidden

    def _activate(self, hidden: th.Tensor) -> th.Tensor:
        return self.activation.forward(F.layer_norm(hidden, hidden.shape[-1:]) if self.layer_norm else hidden)
