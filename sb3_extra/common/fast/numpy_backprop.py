"""The parts of an update in NumPy, with their gradients written out.

On one CPU thread, most of a small update's time goes to torch's dispatch and to autograd. The torch losses stay the
definition, and run everywhere else: the tests hold both to the same gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_extra.common.fast.optim import FlatOptimizer, TargetTracker
from sb3_extra.common.nets.extractors import FittedCombinedExtractor

StepsT = TypeVar("StepsT")
_LAYER_NORM_EPS = 1e-5


def row_sums(rows: np.ndarray) -> np.ndarray:
    """``sum(-1, keepdims=True)``, which is several times slower on short rows."""
    return np.einsum("...k->...", rows)[..., None]


def row_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("...k,...k->...", first, second)[..., None]


def softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities and their logarithms, which overwrite the logits."""
    logits -= logits.max(-1, keepdims=True)
    weights = np.exp(logits)
    totals = row_sums(weights)
    weights /= totals
    logits -= np.log(totals)
    return weights, logits


def project(pmf: np.ndarray, shift: np.ndarray, scale: np.ndarray, atoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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


def signed_roots(n: int, dtype: th.dtype | None = None) -> np.ndarray:
    """The factors of a noisy layer's noise, from torch's generator."""
    draws = th.randn(n, dtype=dtype).numpy()
    return np.copysign(np.sqrt(np.abs(draws)), draws)


class Linear:
    """Views of a layer's parameters and of their gradients. Matrices are (..., inputs, outputs).

    :param layer: An ``nn.Linear``, with or without the deviations of weight noise, or a stack of layers.
    :param index: Picks from a stack.
    """

    def __init__(self, layer: Any, index: Any = ...) -> None:
        def view(tensor: th.Tensor | None) -> Any:
            return None if tensor is None else tensor.detach().numpy().T if self.is_single else tensor.detach().numpy()[index]

        self.is_single = isinstance(layer, nn.Linear)
        parts = [getattr(layer, name) for name in ("weight", "bias", "weight_std", "bias_std") if hasattr(layer, name)]
        self.weight, self.bias, *self.stds = (view(part) for part in parts)
        self.weight_grad, self.bias_grad, *self.std_grads = (view(part.grad) for part in parts)

    def forward(self, inputs: np.ndarray, noisy: bool = False) -> np.ndarray:
        self.inputs, self.used, bias = inputs, self.weight, self.bias
        if noisy and self.stds:
            n_in, n_out = self.weight.shape
            draws = signed_roots(n_in + n_out)
            self.noise = np.dot(draws[n_in:, None], draws[None, :n_in]).T, draws[n_in:]
            self.used, bias = self.weight + self.stds[0] * self.noise[0], bias + self.stds[1] * self.noise[1]
        outputs = inputs @ self.used
        outputs += bias
        return outputs

    def set_gradients(self, slopes: np.ndarray) -> None:
        if self.is_single:
            np.matmul(slopes.T, self.inputs, out=self.weight_grad.T)
        else:
            np.matmul(self.inputs.swapaxes(-1, -2), slopes, out=self.weight_grad)
        np.einsum("...bk->...k", slopes, out=self.bias_grad.reshape(*slopes.shape[:-2], -1))
        if self.stds:
            np.multiply(self.weight_grad, self.noise[0], out=self.std_grads[0])
            np.multiply(self.bias_grad, self.noise[1], out=self.std_grads[1])

    def backward(self, slopes: np.ndarray) -> np.ndarray:
        return slopes @ self.used.swapaxes(-1, -2)


class Network:
    """Linear layers with ReLU between them. Each pass keeps what the way back needs.

    :param n_inputs: So many of the first layers each take an input, and their outputs are added.
    """

    def __init__(self, layers: Sequence[Any], n_inputs: int = 1, layer_norm: bool = False, index: Any = ...) -> None:
        views = [Linear(layer, index) for layer in layers]
        self.entries, self.layers, self.layer_norm = views[:n_inputs], views[n_inputs:], layer_norm

    def forward(self, *inputs: np.ndarray, noisy: bool = False) -> np.ndarray:
        hidden = self.entries[0].forward(inputs[0], noisy)
        for entry, values in zip(self.entries[1:], inputs[1:], strict=True):
            hidden += entry.forward(values, noisy)
        self.norms = []
        for layer in self.layers:
            if self.layer_norm:
                hidden -= row_sums(hidden) / hidden.shape[-1]
                factor = (row_dots(hidden, hidden) / hidden.shape[-1] + _LAYER_NORM_EPS) ** -0.5
                hidden *= factor
                self.norms.append((hidden, factor))
            active = np.zeros(hidden.shape, hidden.dtype)  # NumPy's maximum with a scalar is not vectorised.
            hidden = layer.forward(np.maximum(hidden, active, out=active), noisy)
        return hidden

    def backward(self, slopes: np.ndarray, set_gradients: bool = True) -> np.ndarray:
        """From the loss's slopes at the outputs to those at the first hidden layer."""
        for layer in reversed(self.layers):
            if set_gradients:
                layer.set_gradients(slopes)
            slopes = layer.backward(slopes)
            slopes *= layer.inputs > 0
            if self.layer_norm:
                (normalized, factor), width = self.norms.pop(), slopes.shape[-1]
                normalized *= row_dots(slopes, normalized) / width
                slopes -= row_sums(slopes) / width
                slopes -= normalized
                slopes *= factor
        if set_gradients:
            for entry in self.entries:
                entry.set_gradients(slopes)
        return slopes


def is_plain(extractor: nn.Module, activation_fn: type) -> bool:
    """Whether a network has nothing to train but linear layers with ReLU between them."""
    only_flattens = type(extractor) in (FlattenExtractor, FittedCombinedExtractor) and not list(extractor.parameters())
    return only_flattens and activation_fn is nn.ReLU


class NumpyPath(Generic[StepsT]):
    """Decides before each run of updates whether NumPy makes them, and keeps its views on the current tensors.

    :param make: Builds the steps. None if the model is not one that they can train.
    """

    def __init__(
        self, make: Callable[[], StepsT] | None, optimizers: Sequence[FlatOptimizer], trackers: Sequence[TargetTracker]
    ) -> None:
        self.make, self.optimizers, self.trackers = make, optimizers, trackers
        self.steps: StepsT | None = None
        self._viewed: list[th.Tensor] = []

    def link(self, device: th.device) -> None:
        """Call after the optimizers' ``link``."""
        viewed = [optimizer.grad for optimizer in self.optimizers]  # It is made anew whenever the weights have moved.
        all_trained = all(optimizer.grad.shape == optimizer.weights.data.shape for optimizer in self.optimizers)
        if self.make is None or not (all_trained and device.type == "cpu" and th.get_num_threads() == 1):
            self.steps = None
            return
        for tracker in self.trackers:
            tracker.target.link()
            viewed.append(tracker.target.data)
        if self.steps is None or any(new is not old for new, old in zip(viewed, self._viewed, strict=True)):
            self.steps, self._viewed = self.make(), viewed
