"""The updates of ``losses`` in NumPy, with their gradients written out.

On one CPU thread, most of a small update's time goes to torch's dispatch and autograd, and this takes about half as
long. ``losses`` stays the definition: the tests hold the two to the same gradients.
"""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_extra.common.extractors import FittedCombinedExtractor
from sb3_extra.sdac.losses import CDF_CEILING, ActorStep, CriticStep
from sb3_extra.sdac.networks import Actor, Critics
from sb3_extra.sdac.policies import MultiInputPolicy, SDACPolicy

_LAYER_NORM_EPS = 1e-5


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities and their logarithms, which take the place of the logits."""
    logits -= logits.max(-1, keepdims=True)
    weights = np.exp(logits)
    totals = _row_sums(weights)
    weights /= totals
    logits -= np.log(totals)
    return weights, logits


def _row_sums(rows: np.ndarray) -> np.ndarray:
    """``sum(-1, keepdims=True)``, which is several times slower on short rows."""
    return np.einsum("...k->...", rows)[..., None]


def _row_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("...k,...k->...", first, second)[..., None]


def _project(pmf: np.ndarray, shift: np.ndarray, scale: np.ndarray, atoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As ``returns.project``."""
    last, per_unit = len(atoms) - 1, (len(atoms) - 1) / (atoms[-1] - atoms[0])
    wanted = (shift - atoms[0]) * per_unit + (scale * per_unit) * atoms
    position = wanted.clip(0, last)
    clamped = np.vdot(np.abs(wanted - position) > 1e-3, pmf) / len(pmf)
    below = np.minimum(np.floor(position), last - 1)
    upper_share = pmf * (position - below)
    index = (below.astype(np.intp) + np.arange(0, pmf.size, last + 1)[:, None]).ravel()
    projected = np.bincount(index, (pmf - upper_share).ravel(), pmf.size)
    projected[1:] += np.bincount(index, upper_share.ravel(), pmf.size)[:-1]
    return projected.astype(pmf.dtype).reshape(pmf.shape), np.asarray(clamped)


class _Linear:
    """Views of a layer's weights, as (..., inputs, outputs), and of their gradients."""

    def __init__(self, layer: Any, index: Any) -> None:
        def view(tensor: th.Tensor | None) -> Any:
            if tensor is None:
                return None
            return tensor.detach().numpy().T if isinstance(layer, nn.Linear) else tensor.detach().numpy()[index]

        self.weight, self.bias, self.weight_grad, self.bias_grad = map(
            view, (layer.weight, layer.bias, layer.weight.grad, layer.bias.grad)
        )
        self.is_transposed = isinstance(layer, nn.Linear)

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        self.inputs, outputs = inputs, inputs @ self.weight
        outputs += self.bias
        return outputs

    def set_gradient(self, slopes: np.ndarray) -> None:
        if self.is_transposed:
            np.matmul(slopes.T, self.inputs, out=self.weight_grad.T)
        else:
            np.matmul(self.inputs.swapaxes(-1, -2), slopes, out=self.weight_grad)
        np.einsum("...bk->...k", slopes, out=self.bias_grad.reshape(*slopes.shape[:-2], -1))

    def backward(self, slopes: np.ndarray) -> np.ndarray:
        return slopes @ self.weight.swapaxes(-1, -2)


class _Network:
    """An actor or critics. Each pass keeps what the way back needs.

    :param index: Picks one of the twin critics.
    """

    def __init__(self, network: Actor | Critics, index: Any = ...) -> None:
        layers = list(network.layers)
        entries = [layers.pop(0)] if isinstance(network, Actor) else [network.obs_in, network.action_in]
        self.entries, self.layers = ([_Linear(layer, index) for layer in part] for part in (entries, layers))
        self.layer_norm = isinstance(network, Critics) and network.layer_norm

    def forward(self, *inputs: np.ndarray) -> np.ndarray:
        hidden = self.entries[0].forward(inputs[0])
        if len(inputs) > 1:
            hidden += self.entries[1].forward(inputs[1])
        self.norms = []
        for layer in self.layers:
            if self.layer_norm:
                hidden -= _row_sums(hidden) / hidden.shape[-1]
                factor = (_row_dots(hidden, hidden) / hidden.shape[-1] + _LAYER_NORM_EPS) ** -0.5
                hidden *= factor
                self.norms.append((hidden, factor))
            hidden = layer.forward(np.maximum(hidden, np.zeros(hidden.shape, hidden.dtype)))
        return hidden

    def backward(self, slopes: np.ndarray, set_gradients: bool) -> np.ndarray:
        """From the loss's slopes at the outputs to those at the first hidden layer."""
        for layer in reversed(self.layers):
            if set_gradients:
                layer.set_gradient(slopes)
            slopes = layer.backward(slopes)
            slopes *= layer.inputs > 0
            if self.layer_norm:
                (normalized, factor), width = self.norms.pop(), slopes.shape[-1]
                normalized *= _row_dots(slopes, normalized) / width
                slopes -= _row_sums(slopes) / width
                slopes -= normalized
                slopes *= factor
        if set_gradients:
            for entry in self.entries:
                entry.set_gradient(slopes)
        return slopes


class NumpySteps:
    """``critic_step`` and ``actor_step``, which also set the gradients. Make it anew when the tensors are replaced."""

    def __init__(self, policy: SDACPolicy) -> None:
        self.actor, self.actor_target = _Network(policy.actor), _Network(policy.actor_target)
        self.critics, self.critics_target = _Network(policy.critic), _Network(policy.critic_target)
        self.first_critic = _Network(policy.critic, 0)
        self.extract = policy.critic.features_extractor.forward
        self.matrix, self.atoms = policy.embedding.matrices[0].numpy(), policy.support.atoms.numpy()

    @staticmethod
    def can_run(policy: SDACPolicy) -> bool:
        """Whether the policy is a stock one on the CPU, with nothing to train but its ReLU layers."""
        extractor = policy.critic.features_extractor
        return (
            type(policy) in (SDACPolicy, MultiInputPolicy)
            and policy.activation_fn is nn.ReLU
            and policy.grid.is_even
            and type(extractor) in (FlattenExtractor, FittedCombinedExtractor)
            and not list(extractor.parameters())
            and policy.support.atoms.is_cpu
        )

    def _act(self, actor: _Network, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probabilities and their logarithms, (B * n, m), and the embedded action."""
        probabilities, logs = _softmax(actor.forward(features).reshape(-1, len(self.matrix)))
        return probabilities, logs, (probabilities @ self.matrix).reshape(len(features), -1)

    def critic_step(
        self, obs: Any, bins: th.Tensor, next_obs: Any, rewards: th.Tensor, discounts: th.Tensor, weights: th.Tensor | None
    ) -> CriticStep:
        features = self.extract(next_obs).numpy()
        action, size = self._act(self.actor_target, features)[2], len(features)
        cdfs = _softmax(self.critics_target.forward(features, action))[0].cumsum(-1)
        cdf = np.maximum(cdfs[0], cdfs[1])
        next_pmf = cdf.copy()
        next_pmf[:, 1:] -= cdf[:, :-1]
        target, clamped_mass = _project(next_pmf, rewards.numpy(), discounts.numpy(), self.atoms)

        action = self.matrix.take(bins.numpy(), axis=0).reshape(size, -1)
        slopes, logs = _softmax(self.critics.forward(self.extract(obs).numpy(), action))
        losses, shares = -_row_dots(logs, target), 1 / size if weights is None else weights.numpy() / size
        slopes -= target
        slopes *= shares
        self.critics.backward(slopes, set_gradients=True)
        loss = np.asarray((losses * shares).sum())
        return CriticStep._make(map(th.from_numpy, (loss, losses[..., 0], next_pmf, target, clamped_mass)))

    def actor_step(self, obs: Any, floor_weights: th.Tensor, ent_coef: float, max_entropy: float) -> ActorStep:
        features, critic = self.extract(obs).numpy(), self.first_critic
        (probabilities, logs, action), size = self._act(self.actor, features), len(features)
        pmf = _softmax(critic.forward(features, action))[0]
        cdf = pmf[:, :-1].cumsum(-1) * CDF_CEILING
        entropy = _row_dots(probabilities.reshape(size, -1), logs.reshape(size, -1))[:, 0] / -max_entropy
        floor = (cdf * floor_weights.numpy()).max(-1)
        survival = 1 - cdf
        loss = ent_coef * np.maximum(floor - entropy, 0).sum() / size - np.log(survival).sum() / cdf.size

        # An atom's mass counts towards every threshold from its own on, and the last atom's towards none.
        slopes = np.zeros_like(pmf)
        np.cumsum((CDF_CEILING / cdf.size / survival)[:, ::-1], axis=-1, out=slopes[:, -2::-1])
        slopes = critic.entries[1].backward(critic.backward(pmf * (slopes - _row_dots(pmf, slopes)), set_gradients=False))
        slopes = slopes.reshape(len(logs), -1) @ self.matrix.T
        pull = (floor > entropy).astype(logs.dtype) * (ent_coef / size / max_entropy)
        slopes += (logs.reshape(size, -1) * pull[:, None]).reshape(logs.shape)
        slopes = probabilities * (slopes - _row_dots(probabilities, slopes))
        self.actor.backward(slopes.reshape(size, -1), set_gradients=True)
        return ActorStep._make(map(th.from_numpy, (np.asarray(loss), entropy, floor)))
