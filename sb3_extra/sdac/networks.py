"""SDAC's actor and twin critics. Both take features, and own the extractor that makes them."""

import math
from itertools import pairwise

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.nets.grid_policy import ActingNetwork
from sb3_extra.common.rl.legal import among_legal

# The logit of a bin that can't be chosen. Minus infinity would turn its share of the entropy into a NaN.
RULED_OUT = -1e9


class Actor(ActingNetwork):
    def __init__(self, extractor: nn.Module, widths: list[int], grid: ActionGrid, activation_fn: type[nn.Module]) -> None:
        """:param widths: Of the features, and then of each hidden layer."""
        super().__init__()
        self.features_extractor = extractor
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([*widths, grid.n_dims * grid.width]))
        self.activation, self.shape = activation_fn(), (-1, grid.n_dims, grid.width)

    def forward(self, features: th.Tensor, legal: th.Tensor | None = None) -> th.Tensor:
        """(B, features) -> logits (B, n, m)"""
        for index, layer in enumerate(self.layers):
            features = layer(self.activation(features) if index else features)
        return among_legal(features.view(self.shape), legal, RULED_OUT)


class TwinLinear(nn.Module):
    """Two linear layers, laid out for one batched multiply, and initialised like ``nn.Linear``."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(n_in)
        self.weight = nn.Parameter(th.empty(2, n_in, n_out).uniform_(-bound, bound))
        self.bias = nn.Parameter(th.empty(2, 1, n_out).uniform_(-bound, bound))

    def forward(self, inputs: th.Tensor, which: int | None = None) -> th.Tensor:
        """(B, n_in) or (2, B, n_in) -> (2, B, n_out), or (B, n_out) from one of the two."""
        if which is None:
            return th.baddbmm(self.bias, inputs if inputs.dim() == 3 else inputs.expand(2, -1, -1), self.weight)
        return th.addmm(self.bias[which], inputs, self.weight[which])


class Critics(nn.Module):
    def __init__(
        self, extractor: nn.Module, widths: list[int], action_dim: int, activation_fn: type[nn.Module], layer_norm: bool
    ) -> None:
        """:param widths: Of the features, of each hidden layer, and then the number of atoms."""
        super().__init__()
        self.features_extractor = extractor
        self.obs_in, self.action_in = TwinLinear(*widths[:2]), TwinLinear(action_dim, widths[1])
        self.layers = nn.ModuleList(TwinLinear(*pair) for pair in pairwise(widths[1:]))
        self.activation, self.layer_norm = activation_fn(), layer_norm

    def forward(self, features: th.Tensor, action: th.Tensor, which: int | None = None) -> th.Tensor:
        """(B, features) and an embedded action (B, action_dim) -> both critics' logits (2, B, K), or one's (B, K)"""
        hidden = self.obs_in(features, which) + self.action_in(action, which)
        for layer in self.layers:
            hidden = layer(self.activation(F.layer_norm(hidden, hidden.shape[-1:]) if self.layer_norm else hidden), which)
        return hidden

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)
