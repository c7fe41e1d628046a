"""The DQN family's one loss, as a function of tensors alone. Shapes are named as in ``networks``."""

from typing import NamedTuple

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_extra.common.buffers import Batch
from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.rl.returns import cross_entropy, divergence, project
from sb3_extra.common.rl.support import Support
from sb3_extra.dqn.networks import action_values, among_legal, outputs_of

# The Munchausen bonus is clipped here, as in its paper.
LOWEST_LOG_POLICY = -1.0


class Recipe(NamedTuple):
    """What the loss is made of, apart from the batch."""

    online: nn.Module
    target: nn.Module
    grid: ActionGrid
    support: Support | None
    #: "huber", "mse", "categorical" or "quantile"
    loss: str
    gamma: float
    double_q: bool
    #: The Munchausen scale and temperature.
    munchausen: tuple[float, float] | None


class Step(NamedTuple):
    loss: th.Tensor
    #: (B,), for priorities. None for a batch that has no weights.
    errors: th.Tensor | None
    clamped_mass: th.Tensor | None


def _pick(outputs: th.Tensor, bins: th.Tensor) -> th.Tensor:
    """(B, n, m, K) and (B, n) -> (B, n, K)"""
    if outputs.shape[-1] == 1:
        return outputs.squeeze(-1).gather(2, bins.unsqueeze(-1))
    return outputs.gather(2, bins[..., None, None].expand(-1, -1, 1, outputs.shape[-1])).squeeze(2)


def quantile_loss(quantiles: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """sb3-contrib's ``quantile_huber_loss`` for each item, which weights need. (B, n, K) and (B, 1, K) -> (B, n)"""
    count = quantiles.shape[-1]
    levels = (th.arange(count, dtype=quantiles.dtype, device=quantiles.device)[:, None] + 0.5) / count
    predicted, observed = th.broadcast_tensors(quantiles[..., :, None], targets[..., None, :])
    slopes = th.where(observed < predicted, 1 - levels, levels)
    return (F.smooth_l1_loss(predicted, observed, reduction="none") * slopes).sum((-2, -1)) / count


def _target(recipe: Recipe, batch: Batch, bins: th.Tensor, legal: th.Tensor | None) -> tuple[th.Tensor, th.Tensor | None]:
    """The target (B, K), which all branches share, and the mass that its projection clamped. It has no weight noise."""
    support, rewards = recipe.support, batch.rewards
    discounts = batch.bootstrap_discounts(recipe.gamma)
    outputs = outputs_of(recipe.target, batch.next_observations, False)
    if recipe.munchausen is None and not recipe.double_q and legal is None and outputs.shape[-1] == 1:
        future = outputs.amax(2)
    elif recipe.munchausen is None:
        chooser = outputs_of(recipe.online, batch.next_observations, False) if recipe.double_q else outputs
        future = _pick(outputs, among_legal(action_values(chooser, support), legal).argmax(-1))
        future = future if support is None else future.softmax(-1)
    else:
        scale, temperature = recipe.munchausen
        policy = (among_legal(action_values(outputs, support), legal) / temperature).softmax(-1)
        future = (policy[..., None] * (outputs if support is None else outputs.softmax(-1))).sum(2)
        entropy = th.special.entr(policy).sum(-1).mean(-1, keepdim=True)
        values = action_values(outputs_of(recipe.target, batch.observations, False), support)
        log_policy = (among_legal(values, recipe.grid.spread(batch.action_masks)) / temperature).log_softmax(-1)
        bonus = (temperature * log_policy.gather(2, bins[..., None])).clamp(min=LOWEST_LOG_POLICY).mean(1)
        rewards = rewards + scale * bonus + discounts * temperature * entropy
    future = future.squeeze(1) if future.shape[1] == 1 else future.mean(1)
    if support is None:
        return th.addcmul(rewards, discounts, future), None
    return project(future, rewards, discounts, support.atoms)


def dqn_step(recipe: Recipe, batch: Batch) -> Step:
    bins, weights = recipe.grid.from_stored(batch.actions), batch.weights
    legal = recipe.grid.spread(batch.next_action_masks)
    if batch.next_action_masks is not None:
        assert legal is not None
        # Where a time limit hid the next mask there is no true target, so the item is left out.
        known = legal.any(-1).all(-1, keepdim=True)
        legal, weights = legal | ~known[..., None], known if weights is None else weights * known
    with th.no_grad():
        target, clamped_mass = _target(recipe, batch, bins, legal)
    predicted, target = _pick(outputs_of(recipe.online, batch.observations, True), bins), target.unsqueeze(1)
    if recipe.loss == "categorical":
        losses = cross_entropy(predicted, target)
    elif recipe.loss == "quantile":
        losses = quantile_loss(predicted, target)
    else:
        wanted = target if recipe.grid.n_dims == 1 else target.expand_as(predicted)
        if weights is None:
            # The same operators without their Python wrappers, which cost more than they do.
            mean_loss = th.ops.aten.mse_loss.default if recipe.loss == "mse" else th.ops.aten.smooth_l1_loss.default
            return Step(mean_loss(predicted, wanted), None, None)
        regression = F.mse_loss if recipe.loss == "mse" else F.smooth_l1_loss
        losses = regression(predicted, wanted, reduction="none").squeeze(-1)
    errors = None
    if batch.weights is not None:
        with th.no_grad():
            if recipe.loss == "categorical":
                errors = divergence(losses, target)
            else:
                errors = losses if recipe.loss == "quantile" else (predicted - target).abs().squeeze(-1)
            errors = (errors if batch.next_action_masks is None else errors * known).mean(1)
    return Step((losses if weights is None else losses * weights).mean(), errors, clamped_mass)
