"""One update of the DQN family, as a function of tensors alone. Shapes are named as in ``networks``."""

from typing import NamedTuple

import torch as th
from torch.nn import functional as F

from sb3_extra.common.buffers import Batch
from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.fast.descent import Descent
from sb3_extra.common.rl.imitation import conservative_loss
from sb3_extra.common.rl.legal import among_legal, next_legal, weighted_mean
from sb3_extra.common.rl.returns import cross_entropy, divergence, project, quantile_loss
from sb3_extra.common.rl.shifts import Shift
from sb3_extra.common.rl.support import ROOM_BELOW, Support
from sb3_extra.dqn.networks import action_values, outputs_of
from sb3_extra.dqn.policies import DQNPolicy

# The Munchausen bonus is clipped here, as in its paper.
LOWEST_LOG_POLICY = -1.0
# As a share of the atoms' range, advantage learning takes no more than fits in the room that they leave below the returns.
_MOST_PENALTY = ROOM_BELOW / 2


class UpdateSettings(NamedTuple):
    grid: ActionGrid
    support: Support | None
    #: "huber", "mse", "categorical" or "quantile"
    loss: str
    gamma: float
    double_q: bool
    #: The Munchausen scale and temperature.
    munchausen: tuple[float, float] | None
    max_grad_norm: float | None
    max_grad_value: float | None
    cut_returns: bool
    advantage_learning: float
    shift: Shift | None


def update(
    policy: DQNPolicy, descent: Descent, settings: UpdateSettings, batch: Batch
) -> tuple[dict[str, th.Tensor], th.Tensor | None, th.Tensor | None]:
    """Returns the metrics, the errors (B,) that set priorities, and which actions (B,) are to cut returns."""
    policy.set_training_mode(True)
    bins, (legal, is_known) = settings.grid.from_stored(batch.actions), next_legal(batch, settings.grid)
    observations = batch.observations if settings.shift is None else settings.shift(batch.observations)  # type: ignore[arg-type]
    outputs, allowed = outputs_of(policy.q_net, observations, True), settings.grid.spread(batch.action_masks)
    strays = None
    if settings.cut_returns or settings.advantage_learning:
        values = action_values(outputs.detach(), settings.support, getattr(policy, "cvar", 1.0))
        gaps = action_gaps(values, allowed).gather(2, bins[..., None]).squeeze(2)
        if settings.cut_returns:
            strays = (gaps > 0).any(1)
        if settings.advantage_learning:
            penalties = gap_penalties(gaps, settings.advantage_learning, settings.support)
            batch = batch._replace(rewards=batch.rewards - penalties.sum(1, keepdim=True))
    target, metrics = bellman_target(policy, settings, batch, bins, legal)
    predicted, target = pick(outputs, bins), target.unsqueeze(1)

    if settings.loss == "categorical":
        losses = cross_entropy(predicted, target)
    elif settings.loss == "quantile":
        losses = quantile_loss(predicted, target)
    else:
        regression = F.mse_loss if settings.loss == "mse" else F.smooth_l1_loss
        losses = regression(predicted, target.expand_as(predicted), reduction="none").squeeze(-1)
    metrics["loss"] = weighted_mean(losses, batch.weights, is_known)
    loss = metrics["loss"]
    if batch.imitation is not None:
        values = action_values(outputs, settings.support)
        loss = loss + conservative_loss(values, allowed, bins, batch.imitation, settings.support)
    descent.minimize(loss, settings.max_grad_norm, settings.max_grad_value)

    with th.no_grad():
        if strays is not None:
            metrics["stray_share"] = strays.float().mean()
        if batch.weights is None:
            return metrics, None, strays
        if settings.loss == "categorical":
            errors = divergence(losses, target)
        else:
            errors = losses if settings.loss == "quantile" else (predicted - target).abs().squeeze(-1)
        return metrics, (errors if is_known is None else errors * is_known).mean(1), strays


def action_gaps(values: th.Tensor, legal: th.Tensor | None) -> th.Tensor:
    """By how much each of the values (B, n, m) is worse than the best legal one of its dimension."""
    return (among_legal(values, legal).amax(-1, keepdim=True) - values).relu()


def gap_penalties(gaps: th.Tensor, share: float, support: Support | None) -> th.Tensor:
    """What advantage learning takes from the target for each of the gaps (B, n, ...). The dimensions' parts add up."""
    penalties = share * gaps
    if support is not None:
        penalties = th.minimum(penalties, _MOST_PENALTY * (support.atoms[-1] - support.atoms[0]))
    return penalties / gaps.shape[1]


@th.no_grad()
def bellman_target(
    policy: DQNPolicy, settings: UpdateSettings, batch: Batch, bins: th.Tensor, legal: th.Tensor | None
) -> tuple[th.Tensor, dict[str, th.Tensor]]:
    """The target (B, K), which all action dimensions share, and its metrics. It has no weight noise."""
    support, rewards, discounts = settings.support, batch.rewards, batch.bootstrap_discounts(settings.gamma)
    outputs = outputs_of(policy.q_net_target, batch.next_observations, False)
    cvar = getattr(policy, "cvar", 1.0)
    if settings.munchausen is None:
        chooser = outputs_of(policy.q_net, batch.next_observations, False) if settings.double_q else outputs
        future = pick(outputs, among_legal(action_values(chooser, support, cvar), legal).argmax(-1))
        future = future if support is None else future.softmax(-1)
    else:
        scale, temperature = settings.munchausen
        chances = (among_legal(action_values(outputs, support, cvar), legal) / temperature).softmax(-1)
        future = (chances[..., None] * (outputs if support is None else outputs.softmax(-1))).sum(2)
        entropy = th.special.entr(chances).sum(-1).mean(-1, keepdim=True)
        values = action_values(outputs_of(policy.q_net_target, batch.observations, False), support, cvar)
        log_policy = (among_legal(values, settings.grid.spread(batch.action_masks)) / temperature).log_softmax(-1)
        bonus = (temperature * log_policy.gather(2, bins[..., None])).clamp(min=LOWEST_LOG_POLICY).mean(1)
        rewards = rewards + scale * bonus + discounts * temperature * entropy
    future = future.squeeze(1) if future.shape[1] == 1 else future.mean(1)
    if support is None:
        return rewards + discounts * future, {}
    target, clamped_mass = project(future, rewards, discounts, support.atoms)
    return target, {"clamped_mass": clamped_mass}


def pick(outputs: th.Tensor, bins: th.Tensor) -> th.Tensor:
    """(B, n, m, K) and (B, n) -> (B, n, K)"""
    return outputs.gather(2, bins[..., None, None].expand(-1, -1, 1, outputs.shape[-1])).squeeze(2)
