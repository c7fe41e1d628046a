"""One SDAC update, as a function of tensors alone. B is the batch, K the atoms, n by m the bins."""

from typing import NamedTuple

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_extra.buffers import Batch
from sb3_extra.fast.descent import Descent, move_target
from sb3_extra.rl.imitation import imitation_loss
from sb3_extra.rl.legal import next_legal, weighted_mean
from sb3_extra.rl.returns import cross_entropy, divergence, pessimistic_pmf, project
from sb3_extra.sdac.objectives import Choice, MeanReturn, Metrics, Published
from sb3_extra.sdac.policies import SDACPolicy
from sb3_extra.sdac.sampling import is_off_policy
from sb3_extra.training.learner import UpdateResult


class UpdateSettings(NamedTuple):
    gamma: float
    tau: float
    objective: MeanReturn | Published
    cut_returns: bool
    #: In units of ``reward_scale``.
    terminal_bonus: float
    rewards_novelty: bool


def update(
    policy: SDACPolicy,
    critic_descent: Descent,
    actor_descent: Descent,
    settings: UpdateSettings,
    trains_actor: bool,
    moves_targets: bool,
    is_offline: bool,
    batch: Batch,
) -> UpdateResult:
    policy.set_training_mode(True)
    if settings.terminal_bonus:
        batch = with_terminal_bonus(batch, settings.terminal_bonus * policy.reward_unit, settings.gamma)
    obs, bins = policy.preprocess(batch.observations), policy.grid.from_stored(batch.actions)
    legal, is_known = next_legal(batch, policy.grid)
    next_features, next_pmf = next_returns(policy, policy.preprocess(batch.next_observations), legal)
    rewards, discounts = batch.rewards, batch.bootstrap_discounts(settings.gamma)
    if settings.rewards_novelty and not is_offline:
        # The bonus is in units of return, of which these steps have the share that the discount leaves them.
        rewards = rewards + policy.novelty(next_features) * (1 - discounts) * (1 - batch.dones)
    target, clamped_mass = project(next_pmf, rewards, discounts, policy.support.atoms)

    logits = policy.critic(policy.critic.features_extractor(obs), policy.embedding.of_bins(bins))
    losses = cross_entropy(logits, target).sum(0)
    loss = weighted_mean(losses[:, None], batch.weights, is_known)
    critic_descent.minimize(loss)
    policy.critic.rescale()
    metrics = {"critic_loss": loss, "clamped_mass": clamped_mass}
    errors = None if batch.weights is None else divergence(losses.detach() / policy.n_critics, target)

    off_policy = None
    if trains_actor:
        objective = settings.objective
        if is_offline and isinstance(objective, MeanReturn):  # Nothing would ever correct a guess about a random action.
            objective = objective._replace(leaps=False)
        actor_metrics, logs = actor_loss(policy, obs, objective, batch)
        metrics |= actor_metrics
        if settings.cut_returns:
            off_policy = is_off_policy(logs.detach(), bins)
            metrics["off_policy_share"] = off_policy.float().mean()
        actor_descent.minimize(metrics["actor_loss"])
        policy.actor.rescale()
        if isinstance(settings.objective, MeanReturn) and settings.objective.target_entropy is not None:
            policy.actor.limit_temperature(0, settings.objective.highest_temperature)

    if moves_targets:
        shared = policy.actor.features_extractor if policy.share_features_extractor else None
        move_target(policy.critic, policy.critic_target, settings.tau)
        move_target(policy.actor, policy.actor_target, settings.tau, apart_from=shared)
    return UpdateResult(metrics, errors if errors is None or is_known is None else errors * is_known[:, 0], off_policy)


@th.no_grad()
def next_returns(policy: SDACPolicy, next_obs: PyTorchObs, legal: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
    """The target critics' features of the next observations, and the probabilities (B, K) of the return from there on."""
    actor, features = policy.actor_target, policy.critic_target.features_extractor(next_obs)
    logits = actor(features if policy.share_features_extractor else actor.features_extractor(next_obs), legal)
    pmfs = policy.critic_target(features, policy.embedding(logits.softmax(-1))).softmax(-1)
    return features, pessimistic_pmf(pmfs) if len(pmfs) > 1 else pmfs[0]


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


def with_terminal_bonus(batch: Batch, bonus: th.Tensor | float, gamma: float) -> Batch:
    """The bonus comes with the last reward of an n-step return, and is discounted like it."""
    discounts = batch.discounts / gamma if batch.discounts is not None and gamma else 1.0
    return batch._replace(rewards=batch.rewards + batch.dones * bonus * discounts)
