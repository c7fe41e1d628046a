"""From the probabilities of bins to an action. B is the batch, n the action dimensions, and m the bins of each."""

import math

import torch as th

# A draw moves by 1 / p when the probabilities do. This bounds that gradient in a bin that is next to impossible.
_LEAST_PROBABILITY = 1e-3
# The reach of a mode, with actions from -1 to 1. Twice as much reaches from a narrow mode into a trap beside it.
_NEAR = 0.15
# In nats. The log-probability of a draw from an n-dimensional Gaussian has a deviation of sqrt(n / 2).
_OFF_POLICY_MARGIN = 1.4


def draw(probabilities: th.Tensor, levels: th.Tensor | None = None) -> th.Tensor:
    """Sample fractional bins (B, n) by the inverse CDF, which gives them a gradient. The density is flat in each bin.

    :param probabilities: (B, n, m)
    :param levels: (B, n), from 0 to 1, at which the CDF is inverted. By default they are uniformly random.
    """
    cdf, last = probabilities.cumsum(-1), probabilities.shape[-1] - 1
    levels = th.rand_like(cdf[..., :1]) if levels is None else levels[..., None].contiguous()
    bins = th.searchsorted(cdf.detach(), levels).clamp_(max=last)
    beyond = (cdf.gather(-1, bins) - levels) / probabilities.gather(-1, bins).clamp(min=_LEAST_PROBABILITY)
    return (0.5 - beyond + bins).clamp(0, last)[..., 0]


def draw_whole(probabilities: th.Tensor, levels: th.Tensor | None = None) -> th.Tensor:
    """Like :func:`draw`, but the bins are integers, and never one that has no probability."""
    cdf = probabilities.cumsum(-1)
    levels = 1 - th.rand_like(cdf[..., :1]) if levels is None else levels[..., None]
    return (cdf < levels * cdf[..., -1:]).sum(-1)


def central_bins(logits: th.Tensor, shallow: th.Tensor | float) -> th.Tensor:
    """The deterministic action in fractional bins (B, n): the mean, unless that lies in a valley between two modes.

    With one log-concave mode, the mean is at least as likely as a typical draw. Where it isn't, only the bins near the
    likeliest one count.

    :param shallow: In nats. A dip of less than this is no valley.
    """
    logs, bins = logits.log_softmax(-1), th.arange(logits.shape[-1], dtype=logits.dtype, device=logits.device)
    mean, typical = (logs.exp() * bins).sum(-1), (logs.exp() * logs).sum(-1)
    at_mean = ((1 - (mean[..., None] - bins).abs()).relu() * logs).sum(-1)
    is_far = (bins - logits.argmax(-1, keepdim=True)).abs() > _NEAR * (logits.shape[-1] - 1) / 2
    near_mode = (logits.masked_fill(is_far, -math.inf).softmax(-1) * bins).sum(-1)
    return th.where(at_mean > typical - shallow, mean, near_mode)


def is_off_policy(logs: th.Tensor, bins: th.Tensor) -> th.Tensor:
    """Whether each action's bins (B, n) are far less likely than a draw from the log-probabilities (B, n, m) would be.

    A Gaussian policy would say so of about one in twenty of its own draws, with any number of dimensions.
    """
    own = logs.gather(2, (bins.round().long() if bins.is_floating_point() else bins)[..., None]).sum((1, 2))
    return own < (logs.exp() * logs).sum((1, 2)) - _OFF_POLICY_MARGIN * math.sqrt(logs.shape[1])
