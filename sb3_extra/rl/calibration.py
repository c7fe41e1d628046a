"""Fit the quantiles of returns that were really seen, as a function of what a critic knows of each state."""

import math
from dataclasses import dataclass

import numpy as np
import torch as th

from sb3_extra.common.records import record
from sb3_extra.rl.risk import levels

N_QUANTILES = 64
_WIDTH, _BATCH, _UPDATES, _LEARNING_RATE = 64, 256, 2000, 1e-2
#: The share of the fit that goes to first steps. They are few, but theirs is the return of a whole episode.
_FIRST_STEPS = 0.25


def _network(weights: list[th.Tensor], inputs: th.Tensor) -> th.Tensor:
    """Quantiles that can't cross: a centre, plus a spread times a rising shape. Most states differ only in the first two."""
    first, first_bias, second, second_bias, last, last_bias = weights
    outputs = th.addmm(last_bias, th.addmm(second_bias, th.addmm(first_bias, inputs, first).relu(), second).relu(), last)
    shape = outputs[:, 2:].softmax(-1).cumsum(-1)
    return outputs[:, :1] + 4 * outputs[:, 1:2].exp() * (shape - shape.mean(-1, keepdim=True))


@record
@dataclass
class Calibration:
    """Gives the quantiles of the critic's error, the real return less the critic's mean."""

    weights: list[np.ndarray]
    centre: np.ndarray
    spread: np.ndarray
    unit: float

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """(B, features) -> (B, N_QUANTILES)"""
        inputs = th.tensor((features - self.centre) / self.spread, dtype=th.float32).clamp(-10, 10)
        return self.unit * _network([*map(th.tensor, self.weights)], inputs).double().numpy()

    @classmethod
    @th.enable_grad()
    def fit(cls, features: np.ndarray, errors: np.ndarray, is_first: np.ndarray) -> "Calibration":
        """Minimise the pinball loss ``u * (level - [u < 0])``, where u is an error less its predicted quantile.

        It draws from a generator of its own, so that a run which goes on is not disturbed.

        :param features: (T, features), of each step that was played.
        :param errors: (T,), the real return from each step less the critic's mean.
        :param is_first: (T,), whether each step began an episode.
        """
        generator = th.Generator().manual_seed(0)
        centre, spread, unit = features.mean(0), features.std(0), float(np.sqrt(np.mean(errors**2))) or 1e-9
        spread = np.where(spread > 1e-6 * np.abs(centre), spread, np.inf)
        inputs = th.tensor((features - centre) / spread, dtype=th.float32).clamp(-10, 10)
        targets = th.tensor(errors / unit, dtype=th.float32)[:, None]
        chances = th.tensor(_FIRST_STEPS * is_first / is_first.sum() + (1 - _FIRST_STEPS) / len(is_first))
        weights = []
        for n_in, n_out, gain in ((inputs.shape[1], _WIDTH, 1), (_WIDTH, _WIDTH, 1), (_WIDTH, N_QUANTILES + 2, 0)):
            weights += [th.randn(n_in, n_out, generator=generator) * gain / math.sqrt(n_in), th.zeros(n_out)]
        optimizer = th.optim.AdamW([weight.requires_grad_() for weight in weights], _LEARNING_RATE)
        at = th.tensor(levels(N_QUANTILES), dtype=th.float32)
        batches = th.multinomial(chances, _UPDATES * _BATCH, True, generator=generator).view(_UPDATES, _BATCH)
        for update, rows in enumerate(batches):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - update / _UPDATES)
            misses = targets[rows] - _network(weights, inputs[rows])
            optimizer.zero_grad()
            (misses * (at - (misses < 0).float())).mean().backward()
            optimizer.step()
        return cls([weight.detach().numpy() for weight in weights], centre, spread, unit)
