"""SDAC's actor and its C critics. They take features, and own the extractor that makes them."""

import math
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.nets.grid_policy import ActingNetwork
from sb3_extra.rl.legal import among_legal
from sb3_extra.rl.support import AtomWeights

#: The logit of a bin that can't be chosen. Minus infinity would turn its share of the entropy into a NaN.
RULED_OUT = -1e9
# The logarithm of the temperature moves so many times as fast as a weight.
_TEMPERATURE_RATE, _LOWEST_TEMPERATURE = 3.0, 1e-12
# So does that of an input's gain, up to a largest size.
_GAIN_RATE, _LARGEST_LOG_GAIN = 5.0, 4.0
# The critic's noise, in the temperature's unit of return. A dip of `_DEEP` nats counts at any temperature.
_NOISE, _DEEP = 0.005, 2.0


@th.no_grad()
def _to_unit_length(weights: list[th.Tensor]) -> None:
    """Rescale each unit's weights, which run along axis 1 of all these tensors.

    The LayerNorm after a layer ignores the size of its weights, so they would only grow, and the learning slow down.
    """
    factor = th.stack([weight.square().sum(1, keepdim=True) for weight in weights]).sum(0).clamp_(min=1e-24).rsqrt_()
    for weight in weights:
        weight.mul_(factor)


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
        for layer in list(self.layers)[:-1] if self.is_normed else ():
            _to_unit_length([layer.weight])  # type: ignore[list-item]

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
    """One linear layer for each critic, laid out for a batched multiply and initialised like ``nn.Linear``."""

    def __init__(self, count: int, n_in: int, n_out: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(n_in)
        self.weight = nn.Parameter(th.empty(count, n_in, n_out).uniform_(-bound, bound))
        self.bias = nn.Parameter(th.empty(count, 1, n_out).uniform_(-bound, bound))

    def forward(self, inputs: th.Tensor, which: int | None, beside: "StackedLinear | None" = None) -> th.Tensor:
        """From (B, n_in) or (C, B, n_in) to (C, B, n_out), or to (B, n_out) by one of the critics.

        :param beside: A layer whose inputs follow this one's, and whose outputs are added in the same multiply.
        """
        weight = self.weight if beside is None else th.cat([self.weight, beside.weight], 1)
        bias = self.bias if beside is None else self.bias + beside.bias
        if which is None:
            return th.baddbmm(bias, inputs.expand(len(bias), -1, -1), weight)
        return th.addmm(bias[which], inputs, weight[which])


class Critics(nn.Module):
    """From features and an embedded action to the logits of the return's K atoms.

    :param widths: Of the features, of each hidden layer, and then the number of atoms.
    :param is_published: Leave out the gains on the inputs, and let the weights before a LayerNorm have any length.
    """

    #: Whether an update computes the hidden layers in bfloat16. The weights and the logits never are.
    in_bfloat16 = False

    def __init__(
        self,
        extractor: nn.Module,
        widths: list[int],
        action_dim: int,
        activation_fn: type[nn.Module],
        count: int,
        layer_norm: bool,
        is_published: bool,
    ) -> None:
        super().__init__()
        self.features_extractor = extractor
        self.obs_in, self.action_in = StackedLinear(count, *widths[:2]), StackedLinear(count, action_dim, widths[1])
        self.layers = nn.ModuleList(StackedLinear(count, *pair) for pair in pairwise(widths[1:]))
        self.gains = nn.Identity() if is_published else InputGains(widths[0] + action_dim)
        self.activation, self.layer_norm = activation_fn(), layer_norm
        self.has_unit_weights = layer_norm and not is_published and len(self.layers) > 0
        if self.has_unit_weights:
            # Without biases as large as the inputs, LayerNorm would leave the critics blind to the size of those.
            nn.init.uniform_(self.obs_in.bias, -math.sqrt(3), math.sqrt(3))
            nn.init.zeros_(self.action_in.bias)
            self.action_in.weight.detach().mul_(math.sqrt(action_dim / widths[0]))
        self.rescale()

    def forward(self, features: th.Tensor, action: th.Tensor, which: int | None = None, exact: bool = False) -> th.Tensor:
        """The logits (C, B, K) of all the critics, or (B, K) of one.

        :param exact: Never compute in bfloat16.
        """
        hidden = self.gains(th.cat([features, action], 1))
        *body, head = partial(self.obs_in, beside=self.action_in), *self.layers
        is_rounded = self.in_bfloat16 and not exact
        with th.autocast(hidden.device.type, th.bfloat16, cache_enabled=False) if is_rounded else nullcontext():
            for layer in body:
                hidden = layer(hidden, which)
                hidden = self.activation(F.layer_norm(hidden, hidden.shape[-1:]) if self.layer_norm else hidden)
        return head(hidden.to(action.dtype), which)

    def _by_depth(self) -> list[list[StackedLinear]]:
        return [[self.obs_in, self.action_in], *([layer] for layer in self.layers)]  # type: ignore[list-item]

    def rescale(self) -> None:
        for layers in self._by_depth()[:-1] if self.has_unit_weights else ():
            _to_unit_length([layer.weight for layer in layers])

    def atom_weights(self) -> list[AtomWeights]:
        last = self._by_depth()[-1]
        return [AtomWeights(tensor, -1, name == "bias") for layer in last for name, tensor in layer.named_parameters()]

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)
