"""Act with a small ReLU network through NumPy, whose calls cost a fraction of torch's. Updates never come here."""

from collections.abc import Sequence

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_extra.common.obs_scaler import LIMIT, Scaler
from sb3_extra.common.observations import Floats

# With more multiply-adds in a layer, the arithmetic dominates, and NumPy would start threads of its own.
_MOST_WORK = 2**18


class QuickMLP:
    """Views of the layers' weights, which follow training for as long as the weights stay where they are."""

    def __init__(self, preprocess: nn.Module, layers: Sequence[nn.Module]) -> None:
        self.transform = preprocess.transform.numpy() if isinstance(preprocess, Scaler) else None
        self.layers = [{name: tensor.detach().numpy() for name, tensor in layer.named_parameters()} for layer in layers]
        self.n_draws = sum(sum(layer["weight"].shape) for layer in self.layers if "weight_std" in layer)

    @classmethod
    def of(
        cls, preprocess: nn.Module, extractor: nn.Module, layers: Sequence[nn.Module], activation_fn: type, n_rows: int
    ) -> "QuickMLP | None":
        """None for a network that this can't run, or wouldn't run faster."""
        weights = [weight for layer in layers for weight in layer.parameters()]
        is_plain = isinstance(preprocess, Floats | Scaler) and type(extractor) is FlattenExtractor and activation_fn is nn.ReLU
        is_small = all(w.device.type == "cpu" and w.dtype == th.float32 and n_rows * w.numel() <= _MOST_WORK for w in weights)
        return cls(preprocess, layers) if is_plain and is_small else None

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        """The last layer's output. Layers that have noise draw it anew."""
        hidden = obs.astype(np.float32, copy=False)
        if self.transform is not None:
            mean, below, above = self.transform
            hidden = hidden - mean
            hidden = np.minimum(np.maximum(hidden * np.where(hidden > 0, above, below), -LIMIT), LIMIT)
        hidden = hidden.reshape(len(obs), -1)
        if self.n_draws:
            draws = th.randn(self.n_draws).numpy()
            draws = np.copysign(np.sqrt(np.abs(draws)), draws)
        for index, layer in enumerate(self.layers):
            inputs = np.maximum(hidden, 0, out=hidden) if index else hidden
            hidden = inputs.dot(layer["weight"].T)
            hidden += layer["bias"]
            if self.n_draws:
                n_out, n_in = layer["weight"].shape
                hidden += ((inputs * draws[:n_in]).dot(layer["weight_std"].T) + layer["bias_std"]) * draws[n_in : n_in + n_out]
                draws = draws[n_in + n_out :]
        return hidden
