"""Act with a small network through NumPy, whose calls cost a fraction of torch's."""

from collections.abc import Callable, Sequence

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_extra.common.fast.numpy_backprop import Linear, signed_roots
from sb3_extra.common.nets.obs_scaler import LIMIT, Scaler
from sb3_extra.common.nets.observations import Floats

# With more multiply-adds in a layer, the arithmetic dominates.
_MOST_WORK = 2**18
_ZERO = np.zeros((), np.float32)
_ACTIVATIONS: dict[type, Callable[[np.ndarray], np.ndarray]] = {
    nn.ReLU: lambda values: np.maximum(values, _ZERO),
    nn.Tanh: np.tanh,
}


class QuickMLP:
    """Views of the layers' weights, which follow training for as long as the weights stay where they are.

    :param layers: Linear layers and activations, in their order.
    """

    def __init__(self, preprocess: nn.Module, layers: Sequence[nn.Module]) -> None:
        self.transform = preprocess.transform.numpy() if isinstance(preprocess, Scaler) else None
        self.layers = [_ACTIVATIONS.get(type(layer)) or Linear(layer) for layer in layers]
        self.n_draws = sum(sum(layer.weight.shape) for layer in self.layers if isinstance(layer, Linear) and layer.stds)

    @classmethod
    def of(cls, preprocess: nn.Module, extractor: nn.Module, layers: Sequence[nn.Module], n_rows: int) -> "QuickMLP | None":
        """None for a network that this can't run, or wouldn't run faster."""

        def fits(layer: nn.Module) -> bool:
            if layer._forward_hooks or layer._forward_pre_hooks:
                return False
            if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
                return type(layer) in _ACTIVATIONS
            weight = layer.weight
            return (
                layer.bias is not None
                and weight.is_cpu
                and weight.dtype == th.float32
                and n_rows * weight.numel() <= _MOST_WORK
            )

        is_plain = isinstance(preprocess, Floats | Scaler) and type(extractor) is FlattenExtractor
        return cls(preprocess, layers) if is_plain and all(map(fits, layers)) else None

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        """The last layer's output. Layers that have noise draw it anew."""
        hidden = obs.astype(np.float32, copy=False)
        if self.transform is not None:
            mean, below, above = self.transform
            hidden = hidden - mean
            hidden = np.minimum(np.maximum(hidden * np.where(hidden > 0, above, below), -LIMIT), LIMIT)
        hidden = hidden.reshape(len(obs), -1)
        if self.n_draws:
            draws = signed_roots(self.n_draws)
        for layer in self.layers:
            if not isinstance(layer, Linear):
                hidden = layer(hidden)
                continue
            inputs, hidden = hidden, hidden.dot(layer.weight)
            hidden += layer.bias
            if layer.stds:
                n_in, n_out = layer.weight.shape
                hidden += ((inputs * draws[:n_in]).dot(layer.stds[0]) + layer.stds[1]) * draws[n_in : n_in + n_out]
                draws = draws[n_in + n_out :]
        return hidden
