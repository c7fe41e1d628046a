"""The Q-network. B is the batch, n the action dimensions, m the most choices in one, and K the atoms."""

import math
from functools import partial
from itertools import pairwise

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.nn import functional as F

from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.nets.extractors import FittedCNN, ImpalaCNN
from sb3_extra.common.nets.grid_policy import ActingNetwork
from sb3_extra.common.rl.legal import among_legal
from sb3_extra.common.rl.risk import quantile_tail_mean, tail_mean
from sb3_extra.common.rl.support import AtomWeights, Support

#: These end in a hidden layer, so by default none follows them.
IMAGE_EXTRACTORS = (NatureCNN, FittedCNN, ImpalaCNN)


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
    :param noisy_std: The initial noise of the layers after the extractor, or None for plain ones.
    :param layer_norm: Normalise each hidden layer before its activation, or where there is none an image's features.
    """

    centring: th.Tensor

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
    ) -> None:
        super().__init__()
        self.preprocess, self.features_extractor, self.support = preprocess, features_extractor, support
        self.net_arch, self.activation_fn, self.features_dim = net_arch, activation_fn, int(features_extractor.features_dim)
        self.shape, self.dueling = (-1, grid.n_dims, grid.width, n_outputs), dueling
        linear = nn.Linear if noisy_std is None else partial(NoisyLinear, std=noisy_std)
        widths = [self.features_dim, *net_arch]
        norms_features = layer_norm and not net_arch and isinstance(features_extractor, IMAGE_EXTRACTORS)
        layers: list[nn.Module] = [nn.LayerNorm(self.features_dim)] if norms_features else []
        for n_in, n_out in pairwise(widths):
            layers += [linear(n_in, n_out), *([nn.LayerNorm(n_out)] if layer_norm else []), activation_fn()]
        layers.append(linear(widths[-1], (grid.n_dims * grid.width + dueling) * n_outputs))
        self.q_net = (nn.Sequential if noisy_std is None else _NoisyLayers)(*layers)
        # The weights of the mean advantage, which leaves out the choices that a dimension doesn't have.
        weights = (grid.padding == 0) / th.as_tensor(grid.sizes)[:, None]
        self.register_buffer("centring", weights[..., None].float(), persistent=False)

    def outputs(self, obs: PyTorchObs, noisy: bool = False) -> th.Tensor:
        """(B, n, m, K)"""
        hidden = self.features_extractor(self.preprocess(obs))
        hidden = self.q_net(hidden, noisy=True) if noisy and isinstance(self.q_net, _NoisyLayers) else self.q_net(hidden)
        if not self.dueling:
            return hidden.view(self.shape)
        n_outputs = self.shape[-1]
        value, advantages = hidden.split((n_outputs, hidden.shape[1] - n_outputs), dim=1)
        advantages = advantages.view(self.shape)
        return advantages + (value.view(-1, 1, 1, n_outputs) - (advantages * self.centring).sum(2, keepdim=True))

    def forward(self, obs: PyTorchObs, noisy: bool = False, whole: bool = False) -> th.Tensor:
        """Q-values (B, n * m), or with ``whole`` the :meth:`outputs` that they are the means of."""
        outputs = self.outputs(obs, noisy)
        return outputs if whole else action_values(outputs, self.support).flatten(1)

    def atom_weights(self) -> list[AtomWeights]:
        last = next(layer for layer in reversed(self.q_net) if isinstance(layer, nn.Linear))
        return [AtomWeights(tensor, 0, name == "bias") for name, tensor in last.named_parameters()]


def outputs_of(network: nn.Module, obs: PyTorchObs, noisy: bool) -> th.Tensor:
    """``QNetwork.outputs``, also for the network of a custom policy that was written for SB3."""
    if not isinstance(network, QNetwork):
        return network(obs)[:, None, :, None]
    # A hook on a plain network sees what it would see in SB3.
    is_plain = network.shape[-1] == 1 and not isinstance(network.q_net, _NoisyLayers)
    return network(obs).view(network.shape) if is_plain else network(obs, noisy, whole=True)


def action_values(outputs: th.Tensor, support: Support | None, cvar: float = 1.0) -> th.Tensor:
    """(B, n, m, K) -> (B, n, m)"""
    if support is not None:
        return tail_mean(outputs.softmax(-1), support.atoms, cvar)
    return outputs.squeeze(-1) if outputs.shape[-1] == 1 else quantile_tail_mean(outputs, cvar)


def best_bins(
    policy: BasePolicy,
    network: nn.Module,
    grid: ActionGrid,
    noisy: bool,
    obs: PyTorchObs,
    masks: th.Tensor | None,
    bonus: th.Tensor | None = None,
) -> th.Tensor:
    """(B, n)

    :param bonus: (B, n, m), added to the values in units of their spread in that observation.
    """
    policy.set_training_mode(False)
    values = action_values(outputs_of(network, obs, noisy), getattr(network, "support", None), getattr(policy, "cvar", 1.0))
    legal = grid.spread(masks)
    if bonus is not None:
        values = values + bonus * spread(values, legal)[..., None]
    return among_legal(values, legal).argmax(-1)


def spread(values: th.Tensor, legal: th.Tensor | None) -> th.Tensor:
    """From the worst legal action's value to the best one's. (B, n, m) -> (B, n)"""
    return among_legal(values, legal).amax(-1) - among_legal(values, legal, math.inf).amin(-1)
