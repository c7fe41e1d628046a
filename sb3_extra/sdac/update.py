"""One SDAC update, as a function of tensors alone. B is the batch, K the atoms, n by m the bins."""

from typing import NamedTuple

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_extra.common.buffers import Batch
from sb3_extra.common.fast.descent import Descent, move_target
from sb3_extra.common.rl.imitation import imitation_loss
from sb3_extra.common.rl.legal import next_legal, weighted_mean
from sb3_extra.common.rl.returns import cross_entropy, divergence, pessimistic_pmf, project
from sb3_extra.common.rl.risk import tail_loss
from sb3_extra.sdac.policies import SDACPolicy

# Keeps -log(1 - F) finite where the critic is sure.
CDF_CEILING = 1 - 1e-4


class UpdateSettings(NamedTuple):
    gamma: float
    tau: float
    ent_coef: float
    entropy_floor: tuple[float, ...]
    trains_actor: bool
    moves_targets: bool
    cvar: float = 1.0


def update(
    policy: SDACPolicy, critic_descent: Descent, actor_descent: Descent, settings: UpdateSettings, batch: Batch
) -> tuple[dict[str, th.Tensor], th.Tensor | None]:
    """Returns the metrics, and for a batch with weights the errors (B,) that set priorities."""
    policy.set_training_mode(True)
    obs = policy.preprocess(batch.observations)

    legal, is_known = next_legal(batch, policy.grid)
    next_pmf = next_returns(policy, policy.preprocess(batch.next_observations), legal)
    target, clamped_mass = project(next_pmf, batch.rewards, batch.bootstrap_discounts(settings.gamma), policy.support.atoms)
    losses = critic_losses(policy, obs, policy.grid.from_stored(batch.actions), target)
    loss = weighted_mean(losses[:, None], batch.weights, is_known)
    critic_descent.minimize(loss)
    metrics = {"critic_loss": loss, "clamped_mass": clamped_mass}
    errors = None if batch.weights is None else divergence(losses.detach() / 2, target)

    if settings.trains_actor:
        loss, entropy, floor = actor_loss(policy, obs, policy.grid.spread(batch.action_masks), settings, batch)
        actor_descent.minimize(loss)
        metrics |= {"actor_loss": loss, "entropy": entropy.mean(), "entropy_floor": floor.mean()}

    if settings.moves_targets:
        shared = policy.actor.features_extractor if policy.share_features_extractor else None
        move_target(policy.critic, policy.critic_target, settings.tau)
        move_target(policy.actor, policy.actor_target, settings.tau, apart_from=shared)
    return metrics, errors if errors is None or is_known is None else errors * is_known[:, 0]


@th.no_grad()
def next_returns(policy: SDACPolicy, next_obs: PyTorchObs, legal: th.Tensor | None) -> th.Tensor:
    """(B, K): the return that the targets expect from the next observations on. The critics' worse view counts."""
    critic, actor = policy.critic_target, policy.actor_target
    features = critic.features_extractor(next_obs)
    logits = actor(features if policy.share_features_extractor else actor.features_extractor(next_obs), legal)
    return pessimistic_pmf(critic(features, policy.embedding(logits.softmax(-1))).softmax(-1))


def critic_losses(policy: SDACPolicy, obs: PyTorchObs, bins: th.Tensor, target: th.Tensor) -> th.Tensor:
    """(B,): the sum of the two critics' cross-entropies."""
    logits = policy.critic(policy.critic.features_extractor(obs), policy.embedding.of_bins(bins))
    return cross_entropy(logits, target).sum(0)


def actor_loss(
    policy: SDACPolicy, obs: PyTorchObs, legal: th.Tensor | None, settings: UpdateSettings, logged: Batch | None = None
) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
    """Raise the chance of beating every threshold, and keep some entropy where the return is likely to fall short.

    Returns the loss, and the entropy and its floor (B,), as shares of the largest possible entropy.
    """
    actor, critic = policy.actor, policy.critic
    with th.no_grad():
        features = critic.features_extractor(obs)
    logs = actor(features if policy.share_features_extractor else actor.features_extractor(obs), legal).log_softmax(-1)
    probabilities = logs.exp()
    logits = critic(features, policy.embedding(probabilities), which=0)
    cdf = logits.softmax(-1)[:, :-1].cumsum(-1) * CDF_CEILING
    largest = policy.max_entropy if legal is None else legal.sum(-1).to(logs.dtype).log().sum(-1).clamp(min=1e-6)
    entropy = (probabilities * logs).sum((1, 2)) / -largest
    low, high = settings.entropy_floor
    floor_by_threshold = th.linspace(low, high, cdf.shape[1], dtype=cdf.dtype, device=cdf.device).clamp(0, 1)
    floor = (cdf.detach() * floor_by_threshold).amax(-1)
    if settings.cvar == 1:
        shortfall = -(1 - cdf).log().mean()
    else:
        shortfall = tail_loss(
            logs, cdf, legal, settings.cvar, lambda bins: critic(features, policy.embedding.of_bins(bins), which=0)
        )
    loss = settings.ent_coef * (floor - entropy).relu().mean() + shortfall
    if logged is not None and logged.imitation is not None:
        loss = loss + imitation_loss(logs, policy.grid.from_stored(logged.actions), logged.imitation, policy.grid.is_box)
    return loss, entropy.detach(), floor


def with_terminal_bonus(batch: Batch, bonus: float, gamma: float) -> Batch:
    """The bonus comes with the last reward of an n-step return, and is discounted like it."""
    discounts = batch.discounts / gamma if batch.discounts is not None and gamma else 1.0
    return batch._replace(rewards=batch.rewards + batch.dones * bonus * discounts)
