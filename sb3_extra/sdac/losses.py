"""SDAC's two losses, as functions of tensors alone. B is the batch, K the atoms, n by m the bins."""

from typing import NamedTuple

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_extra.common.rl.returns import cross_entropy, pessimistic_pmf, project
from sb3_extra.sdac.policies import SDACPolicy

# Keeps -log(1 - F) finite where the critic is sure.
CDF_CEILING = 1 - 1e-4


class CriticStep(NamedTuple):
    loss: th.Tensor
    #: (2, B)
    cross_entropies: th.Tensor
    #: (B, K)
    next_pmf: th.Tensor
    target_pmf: th.Tensor
    clamped_mass: th.Tensor


class ActorStep(NamedTuple):
    loss: th.Tensor
    #: (B,), as shares of the largest possible entropy
    entropy: th.Tensor
    entropy_floor: th.Tensor


def critic_step(
    policy: SDACPolicy,
    obs: PyTorchObs,
    bins: th.Tensor,
    next_obs: PyTorchObs,
    rewards: th.Tensor,
    discounts: th.Tensor,
    weights: th.Tensor | None,
) -> CriticStep:
    """Observations are preprocessed. ``discounts`` (B, 1) is zero after a termination."""
    embedding, critic, critic_target, actor_target = policy.embedding, policy.critic, policy.critic_target, policy.actor_target
    with th.no_grad():
        features = critic_target.features_extractor(next_obs)
        actor_features = features if policy.share_features_extractor else actor_target.features_extractor(next_obs)
        next_action = embedding(actor_target(actor_features).softmax(-1))
        next_pmf = pessimistic_pmf(critic_target(features, next_action).softmax(-1))
        target_pmf, clamped_mass = project(next_pmf, rewards, discounts, policy.support.atoms)
    losses = cross_entropy(critic(critic.features_extractor(obs), embedding.of_bins(bins)), target_pmf)
    loss = (losses if weights is None else losses * weights.T).sum() / len(bins)
    return CriticStep(loss, losses.detach(), next_pmf, target_pmf, clamped_mass)


def actor_step(
    policy: SDACPolicy, obs: PyTorchObs, floor_weights: th.Tensor, ent_coef: float, max_entropy: float
) -> ActorStep:
    """:param floor_weights: (K - 1,), the entropy to keep where the return is sure to fall short of each threshold."""
    actor, critic = policy.actor, policy.critic
    with th.no_grad():
        features = critic.features_extractor(obs)
    log_probabilities = actor(features if policy.share_features_extractor else actor.features_extractor(obs)).log_softmax(-1)
    probabilities = log_probabilities.exp()
    cdf = critic.first(features, policy.embedding(probabilities)).softmax(-1)[:, :-1].cumsum(-1) * CDF_CEILING
    entropy = (probabilities * log_probabilities).sum((1, 2)) / -max_entropy
    floor = (cdf.detach() * floor_weights).amax(-1)
    loss = ent_coef * (floor - entropy).relu().mean() - (1 - cdf).log().mean()
    return ActorStep(loss, entropy.detach(), floor)
