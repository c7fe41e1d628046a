"""Action masks in losses. B is the batch, and n by m the bins."""

import math

import torch as th

from sb3_extra.buffers import Batch
from sb3_extra.envs.action_grid import ActionGrid


def among_legal(values: th.Tensor, legal: th.Tensor | None, otherwise: float = -math.inf) -> th.Tensor:
    """The values, with ``otherwise`` in place of those that are not ``legal``. None allows all."""
    return values if legal is None else values.masked_fill(~legal, otherwise)


def next_legal(batch: Batch, grid: ActionGrid) -> tuple[th.Tensor | None, th.Tensor | None]:
    """The legal bins at the next observations (B, n, m), and whether they are known (B, 1), or None if all are.

    Where a time limit hid the next mask there is no true target, so a loss leaves that item out.
    """
    legal = grid.spread(batch.next_action_masks)
    if legal is None or batch.next_action_masks is None:
        return legal, None
    known = legal.any(-1).all(-1, keepdim=True)
    return legal | ~known[..., None], known


def weighted_mean(losses: th.Tensor, *weights: th.Tensor | None) -> th.Tensor:
    """The mean of the losses (B, k), each times its row of all the weights (B, 1) that are not None."""
    for weight in weights:
        losses = losses if weight is None else losses * weight
    return losses.mean()
