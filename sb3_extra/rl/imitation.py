"""Losses that keep a policy near logged actions. B is the batch, and n by m the bins."""

import torch as th

from sb3_extra.rl.legal import among_legal
from sb3_extra.rl.support import Support

# Of a logged action's label, in bins, where neighbouring bins are alike.
_SPREAD = 1.0
# The gap between action values that counts as a clear preference, as a share of the values' scale.
_CLEAR_GAP = 0.01
# Much more, and it pays the network to put a wrong return on the action that the log has most often.
_PER_WIDTH = 4.0
_RULED_OUT = -1e4


def imitation_loss(logits: th.Tensor, bins: th.Tensor, weights: th.Tensor, ordered: bool = False) -> th.Tensor:
    """The cross-entropy of the logged bins (B, n) under logits (B, n, m), with a weight (B, 1) for each row.

    Added to an actor's loss, it is the cloning term of TD3+BC (arXiv 2106.06860).
    """
    logs = logits.log_softmax(-1).clamp(min=_RULED_OUT)
    if not ordered:
        return -(logs.gather(-1, bins[..., None])[..., 0] * weights).mean()
    distances = th.arange(logits.shape[-1], dtype=logits.dtype, device=logits.device) - bins[..., None]
    labels = among_legal(-0.5 * (distances / _SPREAD).square(), logs > _RULED_OUT, _RULED_OUT).softmax(-1)
    return -((labels * logs).sum(-1) * weights).mean()


def conservative_loss(
    values: th.Tensor, legal: th.Tensor | None, bins: th.Tensor, weights: th.Tensor, support: Support | None
) -> th.Tensor:
    """CQL's penalty (arXiv 2006.04779): the soft maximum of the action values (B, n, m), less the logged action's.

    Its temperature follows the task's units. Beside a categorical loss, which has none, it counts in widths of the atoms.
    """
    scale = values.detach().abs().mean() if support is None else support.atoms[-1] - support.atoms[0]
    temperature = (_CLEAR_GAP * scale).clamp(min=1e-20)
    loss = imitation_loss(among_legal(values / temperature, legal), bins, weights)
    return loss * temperature if support is None else loss * (_CLEAR_GAP * _PER_WIDTH)
