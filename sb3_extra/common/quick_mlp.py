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
_PARTS = ("weight", "bias", "weight_std", "bias_std")
_ZERO = np.zeros((), np.float32)


class QuickMLP:
    """Views of the layers' weights, which follow training for as long as the weights stay where they are."""

    def __init__(self, preprocess: nn.Module, layers: Sequence[nn.Module]) -> None:
        self.transform = preprocess.transform.numpy() if isinstance(preprocess, Scaler) else None
        #: The weight, the bias and any deviations of their noise. Matrices are transposed, to (inputs, outputs).
        self.layers = [
            [getattr(layer, name).detach().numpy().T for name in _PARTS if hasattr(layer, name)] for layer in layers
        ]
        self.n_draws = sum(sum(weight.shape) for weight, _, *noise in self.layers if noise)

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
        inputs = None
        for weight, bias, *noise in self.layers:
            inputs = hidden if inputs is None else np.maximum(hidden, _ZERO, out=hidden)
            hidden = inputs.dot(weight)
            hidden += bias
            if noise:
                n_in, n_out = weight.shape
                hidden += ((inputs * draws[:n_in]).dot(noise[0]) + noise[1]) * draws[n_in : n_in + n_out]
                draws = draws[n_in + n_out :]
        return hidden
