"""One SDAC update, as a function of tensors alone. B is the batch, K the atoms, n by m the bins."""

import math
from typing import NamedTuple

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_extra.common.buffers import Batch
from sb3_extra.common.fast.descent import Descent, move_target
from sb3_extra.common.rl.imitation import imitation_loss
from sb3_extra.common.rl.legal import next_legal, weighted_mean
from sb3_extra.common.rl.returns import cross_entropy, divergence, pessimistic_pmf, project
from sb3_extra.sdac.networks import NormedCritics, Pairs
from sb3_extra.sdac.objectives import Choice, MeanReturn, Metrics, Published
from sb3_extra.sdac.policies import SDACPolicy

# In nats. The log-probability of a draw from an n-dimensional Gaussian has a deviation of sqrt(n / 2).
_STRAY_MARGIN = 1.4


class UpdateSettings(NamedTuple):
    gamma: float
    tau: float
    objective: MeanReturn | Published
    cut_returns: bool
    trains_actor: bool
    moves_targets: bool


def update(
    policy: SDACPolicy, critic_descent: Descent, actor_descent: Descent, settings: UpdateSettings, batch: Batch
) -> tuple[Metrics, th.Tensor | None, th.Tensor | None]:
    """Returns the metrics, the errors (B,) that set priorities, and which actions (B,) are to cut returns."""
    policy.set_training_mode(True)
    obs, bins = policy.preprocess(batch.observations), policy.grid.from_stored(batch.actions)
    legal, is_known = next_legal(batch, policy.grid)
    pairs = (
        (policy.critic.features_extractor(obs), policy.embedding.of_bins(bins)),
        next_pair(policy, policy.preprocess(batch.next_observations), legal),
    )

    next_pmf = next_returns(policy, pairs)
    target, clamped_mass = project(next_pmf, batch.rewards, batch.bootstrap_discounts(settings.gamma), policy.support.atoms)
    losses = cross_entropy(policy.critic.of_half(pairs, 0), target).sum(0)
    loss = weighted_mean(losses[:, None], batch.weights, is_known)
    critic_descent.minimize(loss)
    if isinstance(policy.critic, NormedCritics):
        policy.critic.rescale()
    metrics = {"critic_loss": loss, "clamped_mass": clamped_mass}
    errors = None if batch.weights is None else divergence(losses.detach() / policy.n_critics, target)

    strays = None
    if settings.trains_actor:
        actor_metrics, logs = actor_loss(policy, obs, settings.objective, batch)
        metrics |= actor_metrics
        if settings.cut_returns:
            strays = is_stray(logs.detach(), bins)
            metrics["stray_share"] = strays.float().mean()
        actor_descent.minimize(metrics["actor_loss"])
        policy.actor.rescale()

    if settings.moves_targets:
        shared = policy.actor.features_extractor if policy.share_features_extractor else None
        move_target(policy.critic, policy.critic_target, settings.tau)
        move_target(policy.actor, policy.actor_target, settings.tau, apart_from=shared)
    return metrics, errors if errors is None or is_known is None else errors * is_known[:, 0], strays


def is_stray(logs: th.Tensor, bins: th.Tensor) -> th.Tensor:
    """Whether each action (B, n) is far less likely than a draw from the log-probabilities (B, n, m) would be. -> (B,)

    A Gaussian policy would call about one in twenty of its own draws stray, with any number of dimensions.
    """
    own = logs.gather(2, (bins.round().long() if bins.is_floating_point() else bins)[..., None]).sum((1, 2))
    return own < (logs.exp() * logs).sum((1, 2)) - _STRAY_MARGIN * math.sqrt(logs.shape[1])


@th.no_grad()
def next_pair(policy: SDACPolicy, next_obs: PyTorchObs, legal: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
    """The target critics' features of the next observations, and the embedded action that follows."""
    actor, features = policy.actor_target, policy.critic_target.features_extractor(next_obs)
    logits = actor(features if policy.share_features_extractor else actor.features_extractor(next_obs), legal)
    return features, policy.embedding(logits.softmax(-1))


@th.no_grad()
def next_returns(policy: SDACPolicy, pairs: Pairs) -> th.Tensor:
    """(B, K): the return that the targets expect from the next observations on. Of several, the worse view counts."""
    pmfs = policy.critic_target.of_half(pairs, 1).softmax(-1)
    return pessimistic_pmf(pmfs) if len(pmfs) > 1 else pmfs[0]


def actor_loss(
    policy: SDACPolicy, obs: PyTorchObs, objective: MeanReturn | Published, batch: Batch
) -> tuple[Metrics, th.Tensor]:
    """The metrics, ``actor_loss`` among them, and the log-probabilities."""
    actor, legal = policy.actor, policy.grid.spread(batch.action_masks)
    with th.no_grad():
        features = policy.critic.features_extractor(obs)
    logs = actor(features if policy.share_features_extractor else actor.features_extractor(obs), legal).log_softmax(-1)
    choice = Choice(policy, features, logs, legal)
    loss, metrics = objective.loss(choice)
    if batch.imitation is not None:
        loss = loss + imitation_loss(logs, policy.grid.from_stored(batch.actions), batch.imitation, policy.grid.is_box)
    return metrics | {"entropy": choice.entropy.detach().mean(), "actor_loss": loss}, logs


def with_terminal_bonus(batch: Batch, bonus: float, gamma: float) -> Batch:
    """The bonus comes with the last reward of an n-step return, and is discounted like it."""
    discounts = batch.discounts / gamma if batch.discounts is not None and gamma else 1.0
    return batch._replace(rewards=batch.rewards + batch.dones * bonus * discounts)
