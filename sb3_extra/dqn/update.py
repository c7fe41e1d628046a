"""One update of the DQN family, as a function of tensors alone. Shapes are named as in ``networks``."""

from typing import NamedTuple

import torch as th
from torch.nn import functional as F

from sb3_extra.buffers import Batch
from sb3_extra.dqn.networks import Head, outputs_of
from sb3_extra.dqn.policies import DQNPolicy
from sb3_extra.fast.descent import Descent
from sb3_extra.rl.imitation import conservative_loss
from sb3_extra.rl.legal import among_legal, next_legal, weighted_mean
from sb3_extra.rl.returns import cross_entropy, divergence, project, quantile_loss
from sb3_extra.rl.shifts import Shift
from sb3_extra.rl.support import ROOM_BELOW, Support, ValueUnit
from sb3_extra.training.learner import UpdateResult

# The Munchausen bonus is clipped here, as in its paper.
LOWEST_LOG_POLICY = -1.0
# As a share of the atoms' range, advantage learning takes no more than fits in the room that they leave below the returns.
_MOST_PENALTY = ROOM_BELOW / 2
# The quantile loss is quadratic within this share of a value unit. Where it is, it learns no quantile.
_QUADRATIC_SHARE = 0.1


class UpdateSettings(NamedTuple):
    head: Head
    #: What a scalar or quantile loss counts its errors in. None is the rewards' own unit.
    unit: ValueUnit | None
    #: "huber", "mse", "categorical" or "quantile"
    loss: str | None
    gamma: float
    double_q: bool
    #: The Munchausen scale and temperature.
    munchausen: tuple[float, float] | None
    max_grad_norm: float | None
    max_grad_value: float | None
    cut_returns: bool
    advantage_learning: float
    shift: Shift | None


def update(policy: DQNPolicy, descent: Descent, settings: UpdateSettings, batch: Batch) -> UpdateResult:
    policy.set_training_mode(True)
    head, grid = settings.head, settings.head.grid
    bins, legal = grid.from_stored(batch.actions), grid.spread(batch.action_masks)
    legal_next, is_known = next_legal(batch, grid)
    observations = batch.observations if settings.shift is None else settings.shift(batch.observations)  # type: ignore[arg-type]
    outputs, off_policy = outputs_of(policy.q_net, observations, True), None
    if settings.cut_returns or settings.advantage_learning:
        gaps = action_gaps(head.values(outputs.detach()), legal).gather(2, bins[..., None]).squeeze(2)
        if settings.cut_returns:
            off_policy = (gaps > 0).any(1)
        if settings.advantage_learning:
            penalties = gap_penalties(gaps, settings.advantage_learning, head.support)
            batch = batch._replace(rewards=batch.rewards - penalties.sum(1, keepdim=True))
    target, metrics = bellman_target(policy, settings, batch, bins, legal_next)
    predicted, target = head.pick(outputs, bins), target.unsqueeze(1)
    if settings.unit is not None:
        outputs, predicted, target = (part / settings.unit.size for part in (outputs, predicted, target))

    if settings.loss == "categorical":
        losses = cross_entropy(predicted, target)
    elif settings.loss == "quantile":
        losses = quantile_loss(predicted, target, 1.0 if settings.unit is None else _QUADRATIC_SHARE)
    else:
        regression = F.mse_loss if settings.loss == "mse" else F.smooth_l1_loss
        losses = regression(predicted, target.expand_as(predicted), reduction="none").squeeze(-1)
    loss = metrics["loss"] = weighted_mean(losses, batch.weights, is_known)
    if batch.imitation is not None:
        means = head._replace(cvar=1.0).values(outputs)
        loss = loss + conservative_loss(means, legal, bins, batch.imitation, head.support)
    descent.minimize(loss, settings.max_grad_norm, settings.max_grad_value)

    with th.no_grad():
        if off_policy is not None:
            metrics["off_policy_share"] = off_policy.float().mean()
        if batch.weights is None:
            return UpdateResult(metrics, None, off_policy)
        if settings.loss == "categorical":
            errors = divergence(losses, target)
        else:
            errors = losses if settings.loss == "quantile" else (predicted - target).abs().squeeze(-1)
        return UpdateResult(metrics, (errors if is_known is None else errors * is_known).mean(1), off_policy)


def action_gaps(values: th.Tensor, legal: th.Tensor | None) -> th.Tensor:
    """By how much each of the values (B, n, m) is worse than the best legal one of its dimension."""
    return (among_legal(values, legal).amax(-1, keepdim=True) - values).relu()


def gap_penalties(gaps: th.Tensor, share: float, support: Support | None) -> th.Tensor:
    """What advantage learning (arXiv 1512.04860) takes from the target for each of the gaps (B, n, ...).

    That is ``share * gap / n``, so that the parts of all dimensions add up.
    """
    penalties = share * gaps
    if support is not None:
        penalties = th.minimum(penalties, _MOST_PENALTY * (support.atoms[-1] - support.atoms[0]))
    return penalties / gaps.shape[1]


@th.no_grad()
def bellman_target(
    policy: DQNPolicy, settings: UpdateSettings, batch: Batch, bins: th.Tensor, legal: th.Tensor | None
) -> tuple[th.Tensor, dict[str, th.Tensor]]:
    """The target (B, K), which all action dimensions share, and its metrics. It has no weight noise.

    :param legal: The bins that may be chosen at the next observations.
    """
    head, support = settings.head, settings.head.support
    rewards, discounts = batch.rewards, batch.bootstrap_discounts(settings.gamma)
    outputs = outputs_of(policy.q_net_target, batch.next_observations, False)
    if settings.munchausen is None:
        chooser = outputs_of(policy.q_net, batch.next_observations, False) if settings.double_q else outputs
        future = head.pick(outputs, among_legal(head.values(chooser), legal).argmax(-1))
        future = future if support is None else future.softmax(-1)
        future = future.squeeze(1) if future.shape[1] == 1 else future.mean(1)
    else:
        scale, temperature = settings.munchausen
        chances = (among_legal(head.values(outputs), legal) / temperature).softmax(-1)
        future = head.average(outputs if support is None else outputs.softmax(-1), chances)
        entropy = th.special.entr(chances).sum(-1).mean(-1, keepdim=True)
        values = head.values(outputs_of(policy.q_net_target, batch.observations, False))
        log_policy = (among_legal(values, head.grid.spread(batch.action_masks)) / temperature).log_softmax(-1)
        bonus = (temperature * log_policy.gather(2, bins[..., None])).clamp(min=LOWEST_LOG_POLICY).mean(1)
        rewards = rewards + scale * bonus + discounts * temperature * entropy
    if support is None:
        return rewards + discounts * future, {}
    target, clamped_mass = project(future, rewards, discounts, support.atoms)
    return target, {"clamped_mass": clamped_mass}
