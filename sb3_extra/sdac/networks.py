"""SDAC's actor and its C critics. They take features, and own the extractor that makes them."""

import math
from contextlib import nullcontext
from itertools import chain, pairwise
from typing import Any

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.nets.grid_policy import ActingNetwork
from sb3_extra.common.rl.legal import among_legal
from sb3_extra.common.rl.support import AtomWeights

# The logit of a bin that can't be chosen. Minus infinity would turn its share of the entropy into a NaN.
RULED_OUT = -1e9
# The logarithm of the temperature moves so many times as fast as a weight.
_TEMPERATURE_RATE = 3.0
# And that of an input's gain, up to this size.
_GAIN_RATE, _LARGEST_LOG_GAIN = 5.0, 4.0
_LOWEST_TEMPERATURE = 1e-12
# The critic's noise, in the temperature's unit of return. A dip of `_DEEP` nats counts at any temperature.
_NOISE, _DEEP = 0.005, 2.0

#: The features and the embedded actions of a batch, and then those of its next step.
Pairs = tuple[tuple[th.Tensor, th.Tensor], tuple[th.Tensor, th.Tensor]]


@th.no_grad()
def _to_unit_length(layers: list[Any]) -> None:
    """For each unit's weights. A norm after them ignores their length, so it would only grow, and slow the learning down."""
    for layer in layers:
        layer.weight.mul_(layer.weight.square().sum(1, keepdim=True).clamp_(min=1e-24).rsqrt_())


class InputGains(nn.Module):
    """A learned factor for each input, by which all units at once turn from a noisy sensor to one that matters."""

    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        self.logs = nn.Parameter(th.zeros(n_inputs))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return inputs * (_LARGEST_LOG_GAIN * (self.logs * (_GAIN_RATE / _LARGEST_LOG_GAIN)).tanh()).exp()


class Actor(ActingNetwork):
    """From features to the logits of each action dimension's bins.

    :param widths: Of the features, and then of each hidden layer.
    :param temperature: The first weight of the entropy. With None this is the published actor, which has no temperature, no
        gains on its inputs and no LayerNorm.
    """

    def __init__(
        self,
        extractor: nn.Module,
        widths: list[int],
        grid: ActionGrid,
        activation_fn: type[nn.Module],
        temperature: float | None,
    ) -> None:
        super().__init__()
        self.features_extractor, self.grid, self.is_normed = extractor, grid, temperature is not None
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([*widths, int(grid.sizes.sum())]))
        self.norms = nn.ModuleList(nn.LayerNorm(width) if self.is_normed else nn.Identity() for width in widths[1:])
        self.gains = InputGains(widths[0]) if self.is_normed else nn.Identity()
        self.activation = activation_fn()
        if temperature is not None:
            self.temperature_weight = nn.Parameter(th.tensor(math.log(temperature) / _TEMPERATURE_RATE))
            for tensor in self.layers[-1].parameters():  # It starts near the uniform policy.
                tensor.detach().mul_(0.1)
        self.rescale()

    def rescale(self) -> None:
        _to_unit_length(list(self.layers)[:-1] if self.is_normed else [])

    def log_temperature(self) -> th.Tensor:
        """The logarithm of the temperature, which weighs a nat against the return in tenths of the atoms' range."""
        return _TEMPERATURE_RATE * self.temperature_weight

    def limit_temperature(self, lowest: float, highest: float) -> None:
        ends = (math.log(max(end, _LOWEST_TEMPERATURE)) / _TEMPERATURE_RATE for end in (lowest, highest))
        self.temperature_weight.detach().clamp_(*ends)

    def shallow_dip(self) -> th.Tensor:
        """In nats, a dip in the policy that stands for too little return to be more than the critic's noise."""
        return (_NOISE / self.log_temperature().detach().exp()).clamp(max=_DEEP)

    def forward(self, features: th.Tensor, legal: th.Tensor | None = None) -> th.Tensor:
        """(B, features) -> logits (B, n, m), of which ``legal`` must rule out the bins that a dimension lacks."""
        features, grid = self.gains(features), self.grid
        for layer, norm in zip(self.layers, self.norms, strict=False):
            features = self.activation(norm(layer(features)))
        logits = self.layers[-1](features)
        logits = logits if grid.is_even else logits.index_select(1, grid.columns.flatten())
        return among_legal(logits.view(-1, grid.n_dims, grid.width), legal, RULED_OUT)


class StackedLinear(nn.Module):
    """One linear layer for each critic, laid out for one batched multiply, and initialised like ``nn.Linear``."""

    def __init__(self, count: int, n_in: int, n_out: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(n_in)
        self.weight = nn.Parameter(th.empty(count, n_in, n_out).uniform_(-bound, bound))
        self.bias = nn.Parameter(th.empty(count, 1, n_out).uniform_(-bound, bound))

    def forward(self, inputs: th.Tensor, which: int | None = None) -> th.Tensor:
        """(B, n_in) or (C, B, n_in) -> (C, B, n_out), or (B, n_out) from one of them."""
        if which is None:
            return th.baddbmm(self.bias, inputs if inputs.dim() == 3 else inputs.expand(len(self.bias), -1, -1), self.weight)
        return th.addmm(self.bias[which], inputs, self.weight[which])


class Critics(nn.Module):
    """:param widths: Of the features, of each hidden layer, and then the number of atoms."""

    def __init__(
        self,
        extractor: nn.Module,
        widths: list[int],
        action_dim: int,
        activation_fn: type[nn.Module],
        count: int,
        layer_norm: bool,
    ) -> None:
        super().__init__()
        self.features_extractor = extractor
        self.obs_in, self.action_in = StackedLinear(count, *widths[:2]), StackedLinear(count, action_dim, widths[1])
        self.layers = nn.ModuleList(StackedLinear(count, *pair) for pair in pairwise(widths[1:]))
        self.activation, self.layer_norm = activation_fn(), layer_norm

    def forward(self, features: th.Tensor, action: th.Tensor, which: int | None = None) -> th.Tensor:
        """(B, features) and an embedded action (B, action_dim) -> all critics' logits (C, B, K), or one's (B, K)"""
        hidden = self.obs_in(features, which) + self.action_in(action, which)
        for layer in self.layers:
            hidden = layer(self.activation(F.layer_norm(hidden, hidden.shape[-1:]) if self.layer_norm else hidden), which)
        return hidden

    def of_half(self, pairs: Pairs, half: int) -> th.Tensor:
        """(C, B, K), for the current pairs (0) or the next ones (1)."""
        return self(*pairs[half])

    def atom_weights(self) -> list[AtomWeights]:
        last = list(self.layers)[-1:] or [self.obs_in, self.action_in]
        return [AtomWeights(tensor, -1, name == "bias") for layer in last for name, tensor in layer.named_parameters()]

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)


class NormedLayer(nn.Module):
    """A linear layer and BatchNorm, which the caller and not the training mode switches to the batch's statistics."""

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(n_in, n_out, bias=False), nn.BatchNorm1d(n_out)
        self.norm.num_batches_tracked = None

    def forward(self, inputs: th.Tensor, by_batch: bool) -> th.Tensor:
        norm = self.norm
        return F.batch_norm(self.linear(inputs), norm.running_mean, norm.running_var, norm.weight, norm.bias, by_batch)


class NormedCritics(nn.Module):
    """:class:`Critics` with BatchNorm before each activation, and hidden weights of unit length (XQC, arXiv 2509.25174)."""

    #: Whether an update computes the hidden layers in bfloat16. The weights, the statistics and the logits never are.
    in_bfloat16 = False

    def __init__(
        self, extractor: nn.Module, widths: list[int], action_dim: int, activation_fn: type[nn.Module], count: int
    ) -> None:
        super().__init__()
        self.features_extractor = extractor
        self.activation = nn.ReLU(inplace=True) if activation_fn is nn.ReLU else activation_fn()
        hidden = list(pairwise([widths[0] + action_dim, *widths[1:-1]]))
        self.bodies: Any = nn.ModuleList(nn.ModuleList(NormedLayer(*pair) for pair in hidden) for _ in range(count))
        self.gains = InputGains(widths[0] + action_dim)
        self.heads = nn.ModuleList(nn.Linear(widths[-2] + action_dim * (not hidden), widths[-1]) for _ in range(count))
        self.rescale()

    def _logits(self, which: int, hidden: th.Tensor, bfloat16: bool, half: int | None = None) -> th.Tensor:
        dtype, hidden = hidden.dtype, self.gains(hidden)
        with th.autocast(hidden.device.type, th.bfloat16, cache_enabled=False) if bfloat16 else nullcontext():
            for layer in self.bodies[which]:
                hidden = self.activation(layer(hidden, half is not None))
        return self.heads[which]((hidden if half is None else hidden.chunk(2)[half]).to(dtype))

    def forward(self, features: th.Tensor, action: th.Tensor, which: int | None = None) -> th.Tensor:
        """By the running statistics: one critic's for the actor's loss, or all of them for a report."""
        inputs = th.cat([features, action], 1)
        if which is not None:
            return self._logits(which, inputs, self.in_bfloat16)
        return th.stack([self._logits(each, inputs, False) for each in range(len(self.heads))])

    def of_half(self, pairs: Pairs, half: int) -> th.Tensor:
        """By the statistics of both halves, since logged actions alone would make the policy's look strange (CrossQ)."""
        inputs = th.cat([th.cat(pair, 1) for pair in pairs])
        return th.stack([self._logits(which, inputs, self.in_bfloat16, half) for which in range(len(self.heads))])

    def rescale(self) -> None:
        _to_unit_length([layer.linear for layer in chain(*self.bodies)])

    def atom_weights(self) -> list[AtomWeights]:
        return [AtomWeights(tensor, 0, name == "bias") for head in self.heads for name, tensor in head.named_parameters()]

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)
