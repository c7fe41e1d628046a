"""The Q-network. B is the batch, n the action dimensions, m the most choices in one, and K the atoms."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.nn import functional as F

from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.rl.support import Head, Support


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise on the weights (arXiv 1706.10295), drawn anew at each noisy call, in any mode."""

    def __init__(self, n_in: int, n_out: int, std: float) -> None:
        super().__init__(n_in, n_out)
        self.weight_std = nn.Parameter(th.full((n_out, n_in), std / math.sqrt(n_in)))
        self.bias_std = nn.Parameter(th.full((n_out,), std / math.sqrt(n_in)))

    def noisy(self, inputs: th.Tensor) -> th.Tensor:
        draws = th.randn(self.in_features + self.out_features, dtype=inputs.dtype, device=inputs.device)
        noise_in, noise_out = draws.abs().sqrt_().copysign_(draws).split((self.in_features, self.out_features))
        weight = th.addcmul(self.weight, self.weight_std, th.outer(noise_out, noise_in))
        return F.linear(inputs, weight, th.addcmul(self.bias, self.bias_std, noise_out))


class QNetwork(nn.Module):
    """With no switch set, its parameters have the names and shapes of SB3's.

    :param support: Makes the outputs logits over its atoms. Without one they are quantiles, or the value if K is 1.
    :param noisy_std: The initial noise of the layers after the extractor, or None for plain ones.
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
    ) -> None:
        super().__init__()
        self.preprocess, self.features_extractor, self.support = preprocess, features_extractor, support
        self.net_arch, self.activation_fn, self.features_dim = net_arch, activation_fn, int(features_extractor.features_dim)
        self.shape, self.dueling = (-1, grid.n_dims, grid.width, n_outputs), dueling
        self.is_flat = type(features_extractor) is FlattenExtractor
        layers: list[nn.Module] = []
        for pair in pairwise([self.features_dim, *net_arch, (grid.n_dims * grid.width + dueling) * n_outputs]):
            layers += [nn.Linear(*pair) if noisy_std is None else NoisyLinear(*pair, noisy_std), activation_fn()]
        self.q_net = nn.Sequential(*layers[:-1])
        # The weights of the mean advantage, which leaves out the choices that a dimension doesn't have.
        shares = (grid.padding == 0) / th.as_tensor(grid.sizes)[:, None]
        self.register_buffer("centring", shares[..., None].float(), persistent=False)

    def outputs(self, obs: PyTorchObs, noisy: bool = False) -> th.Tensor:
        """(B, n, m, K)"""
        hidden = self.preprocess.forward(obs)
        if not self.is_flat:
            hidden = self.features_extractor(hidden)
        elif hidden.dim() != 2:
            hidden = hidden.flatten(1)
        layer: Any
        for layer in self.q_net:
            kind = type(layer)
            if kind is nn.ReLU:
                hidden = hidden.relu_()
            else:
                hidden = layer.noisy(hidden) if noisy and kind is NoisyLinear else layer.forward(hidden)
        if not self.dueling:
            return hidden.view(self.shape)
        n_outputs = self.shape[-1]
        value, advantages = hidden.split((n_outputs, hidden.shape[1] - n_outputs), dim=1)
        advantages = advantages.view(self.shape)
        return advantages + (value.view(-1, 1, 1, n_outputs) - (advantages * self.centring).sum(2, keepdim=True))

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        """Q-values without noise, (B, n * m)."""
        return action_values(self.outputs(obs), self.support).flatten(1)

    def best_bins(self, last_layer: np.ndarray) -> np.ndarray:
        """The greedy bins (B, n) from the last layer's output in NumPy, where all dimensions have equally many choices."""
        n_outputs = self.shape[-1]
        choices = last_layer[:, n_outputs:] if self.dueling else last_layer
        if n_outputs == 1:
            return choices.reshape(self.shape[:3]).argmax(-1)
        outputs = choices.reshape(self.shape)
        # A dueling value is the same for all choices, so it matters only inside a softmax.
        if self.support is not None:
            if self.dueling:
                outputs = outputs + (last_layer[:, None, None, :n_outputs] - outputs.sum(2, keepdims=True) / self.shape[2])
            weights = np.exp(outputs - outputs.max(-1, keepdims=True))
            return (weights.dot(np.arange(n_outputs)) / weights.sum(-1)).argmax(-1)
        return outputs.sum(-1).argmax(-1)

    def heads(self) -> list[Head]:
        return [(tensor, 0, name == "bias") for name, tensor in self.q_net[-1].named_parameters()]

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)


def outputs_of(network: nn.Module, obs: PyTorchObs, noisy: bool) -> th.Tensor:
    """``QNetwork.outputs``, also for the network of a custom policy that was written for SB3."""
    return network.outputs(obs, noisy) if isinstance(network, QNetwork) else network(obs)[:, None, :, None]


def action_values(outputs: th.Tensor, support: Support | None) -> th.Tensor:
    """(B, n, m, K) -> (B, n, m)"""
    if support is not None:
        return outputs.softmax(-1) @ support.atoms
    return outputs.squeeze(-1) if outputs.shape[-1] == 1 else outputs.mean(-1)


def among_legal(values: th.Tensor, legal: th.Tensor | None) -> th.Tensor:
    return values if legal is None else values.masked_fill(~legal, -math.inf)
