"""A bonus for states that have seldom been visited, which shrinks by itself as they become familiar."""

import math
from typing import Any

import torch as th
from torch import nn

_N_FEATURES = 128
# Two states count as alike if their scaled numbers differ by about this much each.
_REACH = 0.5
# The share that the newest batch has in the running mean of the features' products.
_LEAST_RATE = 0.01


class Novelty(nn.Module):
    """The elliptical bonus ``b(s) = f(s)^T (N G + I)^-1 f(s)`` of arXiv 2210.05805, about ``1 / (1 + visits near s)``.

    ``f`` is a vector of random Fourier features of about unit length, ``G`` the mean of ``f f^T`` over the replayed states,
    and ``N`` the number of states that are stored. Where states have many numbers, most are about equally new, and only
    a tight cluster of them gets less. It has a state of its own, and is no part of a policy's weights.
    """

    frequencies: th.Tensor
    phases: th.Tensor
    products: th.Tensor
    rate: th.Tensor
    whitening: th.Tensor

    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        generator = th.Generator().manual_seed(0)
        for name, tensor in {
            "frequencies": th.randn(n_inputs, _N_FEATURES, generator=generator) / (_REACH * math.sqrt(n_inputs)),
            "phases": th.rand(_N_FEATURES, generator=generator) * (2 * math.pi),
            "products": th.zeros(_N_FEATURES, _N_FEATURES),
            "rate": th.ones(()),
            "whitening": th.zeros(_N_FEATURES, _N_FEATURES),
        }.items():
            self.register_buffer(name, tensor, persistent=False)

    @th.no_grad()
    def forward(self, states: th.Tensor) -> th.Tensor:
        """Count a replayed batch of states (B, n), and return their weighted bonuses (B, 1), less the batch's mean."""
        features = th.addmm(self.phases, states, self.frequencies).cos() * math.sqrt(2 / _N_FEATURES)
        self.products.lerp_(features.T @ features / len(features), self.rate)
        self.rate.copy_((self.rate / (1 + self.rate)).clamp(min=_LEAST_RATE))
        bonuses = (features @ self.whitening).square().sum(1, keepdim=True)
        return bonuses - bonuses.mean()

    def fit(self, n_stored: int, weight: float) -> float:
        """Make the bonuses follow what has been counted, times ``weight``. Returns their mean."""
        if self.rate == 1:  # Nothing has been counted yet.
            return 0.0
        products, identity = self.products.cpu().double(), th.eye(_N_FEATURES, dtype=th.float64)
        # Rounding leaves the running mean a hair short of positive semi-definite, which a large count would magnify.
        root = th.linalg.cholesky(n_stored * products + (1 + 1e-7 * n_stored) * identity)
        whitening = math.sqrt(weight) * th.linalg.solve_triangular(root, identity, upper=False).T
        self.whitening.copy_(whitening.to(self.whitening.dtype))
        return (whitening * (products @ whitening)).sum().item()

    def get_state(self) -> dict[str, Any]:
        return {name: self.get_buffer(name).cpu().numpy().copy() for name in ("products", "rate", "whitening")}

    def set_state(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            self.get_buffer(name).copy_(th.tensor(value))
