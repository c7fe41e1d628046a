"""The Q-network.

B is the batch, n the action dimensions, m the most choices in one of them, A the choices of all of them together, and K
the outputs for each choice: atoms, quantiles, or 1 for a value.
"""

import math
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.nn import functional as F

from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.nets.extractors import IMAGE_EXTRACTORS
from sb3_extra.nets.grid_policy import ActingNetwork
from sb3_extra.rl.legal import among_legal
from sb3_extra.rl.risk import quantile_tail_mean, tail_mean
from sb3_extra.rl.support import AtomWeights, Support, ValueUnit


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise on the weights (arXiv 1706.10295), drawn anew at each noisy call, in any mode."""

    def __init__(self, n_in: int, n_out: int, std: float) -> None:
        super().__init__(n_in, n_out)
        self.weight_std = nn.Parameter(th.full((n_out, n_in), std / math.sqrt(n_in)))
        self.bias_std = nn.Parameter(th.full((n_out,), std / math.sqrt(n_in)))

    def forward(self, inputs: th.Tensor, noisy: bool = False) -> th.Tensor:
        if not noisy:
            return super().forward(inputs)
        draws = th.randn(self.in_features + self.out_features, dtype=inputs.dtype, device=inputs.device)
        noise_in, noise_out = draws.abs().sqrt_().copysign_(draws).split((self.in_features, self.out_features))
        weight = th.addcmul(self.weight, self.weight_std, th.outer(noise_out, noise_in))
        return F.linear(inputs, weight, th.addcmul(self.bias, self.bias_std, noise_out))


class _NoisyLayers(nn.Sequential):
    def forward(self, inputs: th.Tensor, noisy: bool = False) -> th.Tensor:
        for layer in self:
            inputs = layer(inputs, noisy) if isinstance(layer, NoisyLinear) else layer(inputs)
        return inputs


class QNetwork(ActingNetwork):
    """With no switch set, its parameters have the names and shapes of SB3's.

    :param support: Makes the outputs logits over its atoms. Without one they are quantiles, or the value if K is 1.
    :param unit: What the last layer's values or quantiles are multiples of. None is the rewards' own unit.
    :param noisy_std: The initial noise of the layers after the extractor, or None for plain ones.
    :param layer_norm: Normalise each hidden layer before its activation, or where there is none an image's features.
    """

    dimensions: th.Tensor
    sizes: th.Tensor

    def __init__(
        self,
        preprocess: nn.Module,
        features_extractor: BaseFeaturesExtractor,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        grid: ActionGrid,
        n_outputs: int,
        support: Support | None,
        dueling: bool,
        noisy_std: float | None,
        layer_norm: bool = False,
        unit: ValueUnit | None = None,
    ) -> None:
        super().__init__()
        self.preprocess, self.features_extractor, self.support = preprocess, features_extractor, support
        self.net_arch, self.activation_fn, self.features_dim = net_arch, activation_fn, int(features_extractor.features_dim)
        self.shape, self.is_even = (-1, int(grid.sizes.sum()), n_outputs), grid.is_even
        self.dueling, self.unit = dueling, unit
        linear = nn.Linear if noisy_std is None else partial(NoisyLinear, std=noisy_std)
        widths = [self.features_dim, *net_arch]
        norms_features = layer_norm and not net_arch and isinstance(features_extractor, IMAGE_EXTRACTORS)
        layers: list[nn.Module] = [nn.LayerNorm(self.features_dim)] if norms_features else []
        for n_in, n_out in pairwise(widths):
            layers += [linear(n_in, n_out), *([nn.LayerNorm(n_out)] if layer_norm else []), activation_fn()]
        layers.append(linear(widths[-1], (self.shape[1] + dueling) * n_outputs))
        self.q_net = (nn.Sequential if noisy_std is None else _NoisyLayers)(*layers)
        sizes = th.as_tensor(grid.sizes)
        self.register_buffer("sizes", sizes.float()[:, None], persistent=False)
        self.register_buffer("dimensions", th.repeat_interleave(sizes), persistent=False)  # Of each choice

    def outputs(self, obs: PyTorchObs, noisy: bool = False) -> th.Tensor:
        """(B, A, K)"""
        hidden = self.features_extractor(self.preprocess(obs))
        hidden = self.q_net(hidden, noisy=True) if noisy and isinstance(self.q_net, _NoisyLayers) else self.q_net(hidden)
        if self.unit is not None:
            hidden = hidden * self.unit.size
        if not self.dueling:
            return hidden.view(self.shape)
        _, n_choices, n_outputs = self.shape
        value, advantages = hidden.view(-1, 1 + n_choices, n_outputs).split((1, n_choices), dim=1)
        if self.is_even:
            advantages = advantages.unflatten(1, (len(self.sizes), -1))
            return (advantages + (value[:, None] - advantages.mean(2, keepdim=True))).flatten(1, 2)
        sums = th.zeros_like(advantages[:, : len(self.sizes)]).index_add(1, self.dimensions, advantages)
        return advantages + (value - sums / self.sizes).index_select(1, self.dimensions)

    def forward(self, obs: PyTorchObs, noisy: bool = False, whole: bool = False) -> th.Tensor:
        """Q-values (B, A), in the order of an action mask, or with ``whole`` the :meth:`outputs` whose means they are."""
        outputs = self.outputs(obs, noisy)
        return outputs if whole else _values(outputs, self.support, 1.0)

    def output_weights(self) -> list[AtomWeights]:
        last = next(layer for layer in reversed(self.q_net) if isinstance(layer, nn.Linear))
        return [AtomWeights(tensor, 0, name == "bias") for name, tensor in last.named_parameters()]


def outputs_of(network: nn.Module, obs: PyTorchObs, noisy: bool) -> th.Tensor:
    """``QNetwork.outputs``, also for the network of a custom policy that was written for SB3."""
    # A hook on a plain network sees what it would see in SB3.
    is_plain = not isinstance(network, QNetwork) or (network.shape[-1] == 1 and not isinstance(network.q_net, _NoisyLayers))
    return network(obs)[..., None] if is_plain else network(obs, noisy, whole=True)


def _values(outputs: th.Tensor, support: Support | None, cvar: float) -> th.Tensor:
    """(B, A, K) -> (B, A)"""
    if support is not None:
        return tail_mean(outputs.softmax(-1), support.atoms, cvar)
    return outputs.squeeze(-1) if outputs.shape[-1] == 1 else quantile_tail_mean(outputs, cvar)


class Head(NamedTuple):
    """How a network's outputs (B, A, K) are read, with a branch for each action dimension (arXiv 1711.08946)."""

    grid: ActionGrid
    #: The atoms, if the outputs are logits.
    support: Support | None
    #: A choice's value is the mean of this worst share of its returns.
    cvar: float

    def values(self, outputs: th.Tensor) -> th.Tensor:
        """(B, n, m). Those of the bins that a dimension lacks mean nothing, and ``grid.spread`` rules them out."""
        values, grid = _values(outputs, self.support, self.cvar), self.grid
        if not grid.is_even:
            values = values.index_select(1, grid.columns.flatten())
        return values.view(-1, grid.n_dims, grid.width)

    def pick(self, outputs: th.Tensor, bins: th.Tensor) -> th.Tensor:
        """The outputs (B, n, K) of the bins (B, n)."""
        columns = bins if self.grid.n_dims == 1 else bins + self.grid.columns[:, 0]
        return outputs.gather(1, columns[..., None].expand(-1, -1, outputs.shape[-1]))

    def average(self, outputs: th.Tensor, chances: th.Tensor) -> th.Tensor:
        """The mean (B, K) over the dimensions of the outputs that each expects, given its bins' chances (B, n, m)."""
        chances = chances.flatten(1)
        if not self.grid.is_even:
            chances = th.zeros_like(outputs[..., 0]).index_add(1, self.grid.columns.flatten(), chances)
        return (chances[..., None] * outputs).sum(1) / self.grid.n_dims


def best_bins(
    policy: BasePolicy,
    network: nn.Module,
    head: Head,
    noisy: bool,
    obs: PyTorchObs,
    masks: th.Tensor | None,
    bonus: th.Tensor | None = None,
) -> th.Tensor:
    """The legal bins (B, n) with the highest values.

    :param bonus: (B, n, m), added to the values in units of the distance from the worst legal one to the best.
    """
    policy.set_training_mode(False)
    values, legal = head.values(outputs_of(network, obs, noisy)), head.grid.spread(masks)
    if bonus is not None:
        spread = among_legal(values, legal).amax(-1) - among_legal(values, legal, math.inf).amin(-1)
        values = values + bonus * spread[..., None]
    return among_legal(values, legal).argmax(-1)
