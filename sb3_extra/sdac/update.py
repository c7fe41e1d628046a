"""One SDAC update, as a function of tensors alone. B is the batch, K the atoms, n by m the bins."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_extra.common.buffers import Batch
from sb3_extra.common.fast.descent import Descent, move_target
from sb3_extra.common.rl.imitation import imitation_loss
from sb3_extra.common.rl.legal import among_legal, next_legal, weighted_mean
from sb3_extra.common.rl.returns import cross_entropy, divergence, pessimistic_pmf, project
from sb3_extra.common.rl.risk import tail_loss, tail_mean
from sb3_extra.sdac.networks import NormedCritics, Pairs
from sb3_extra.sdac.policies import SDACPolicy

# Keeps -log(1 - F) finite where the critic is sure.
CDF_CEILING = 1 - 1e-4
# The temperature weighs the entropy, in nats, against the return, in this share of the atoms' range.
RETURN_UNIT = 0.1
# In nats. The log-probability of a draw from an n-dimensional Gaussian has a deviation of sqrt(n / 2).
_STRAY_MARGIN = 1.4
#: With more action dimensions than this, a random action hardly ever beats the policy's own.
MOST_DIMS_TO_LEAP = 2
# Times the temperature, which rises while the policy is narrower than it should be, and falls if leaps make it too wide.
_LEAP_WEIGHT = 100.0


class UpdateSettings(NamedTuple):
    gamma: float
    tau: float
    #: The published entropy term's weight and floor. Without them, a temperature is learned for ``target_entropy``.
    ent_coef: float | None
    entropy_floor: tuple[float, ...] | None
    target_entropy: float
    cvar: float
    cut_returns: bool
    leaps: bool
    trains_actor: bool
    moves_targets: bool


def update(
    policy: SDACPolicy, critic_descent: Descent, actor_descent: Descent, settings: UpdateSettings, batch: Batch
) -> tuple[dict[str, th.Tensor], th.Tensor | None, th.Tensor | None]:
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
        actor_metrics, logs = actor_loss(policy, obs, policy.grid.spread(batch.action_masks), settings, batch)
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
    policy: SDACPolicy, obs: PyTorchObs, legal: th.Tensor | None, settings: UpdateSettings, logged: Batch | None = None
) -> tuple[dict[str, th.Tensor], th.Tensor]:
    """The metrics, ``actor_loss`` among them, and the log-probabilities. Entropies are shares of the largest possible."""
    actor, critic = policy.actor, policy.critic
    with th.no_grad():
        features = critic.features_extractor(obs)
    logs = actor(features if policy.share_features_extractor else actor.features_extractor(obs), legal).log_softmax(-1)
    probabilities = logs.exp()
    largest = policy.max_entropy if legal is None else legal.sum(-1).to(logs.dtype).log().sum(-1).clamp(min=1e-6)
    nats = -(probabilities * logs).sum((1, 2))
    entropy = nats / largest
    metrics = {"entropy": entropy.detach().mean()}

    def pmf_of(action: th.Tensor) -> th.Tensor:
        return critic(features, action, which=0).softmax(-1)

    if settings.entropy_floor is None:
        # Raise the mean return and the entropy, at a temperature that keeps the entropy on its target.
        atoms = th.linspace(0, 1 / RETURN_UNIT, policy.n_atoms, dtype=logs.dtype, device=logs.device)

        def value_of(action: th.Tensor) -> th.Tensor:
            return tail_mean(pmf_of(action), atoms, settings.cvar)

        value = value_of(policy.embedding(probabilities))
        metrics["ent_coef"] = temperature = actor.temperature()
        excess = metrics["entropy"] - settings.target_entropy
        loss = -(value + temperature * nats).mean() + (actor.heat - actor.heat.detach()) * excess
        if settings.leaps:
            leap = leap_loss(logs, legal, value, lambda bins: value_of(policy.embedding.of_bins(bins)))
            loss = loss + _LEAP_WEIGHT * temperature * leap
    else:
        # As published: raise the chance of beating every threshold, and keep some entropy where that chance is low.
        cdf = pmf_of(policy.embedding(probabilities))[:, :-1].cumsum(-1) * CDF_CEILING
        floors = th.linspace(*settings.entropy_floor, cdf.shape[1], dtype=cdf.dtype, device=cdf.device).clamp(0, 1)  # type: ignore[call-overload]
        floor = (cdf.detach() * floors).amax(-1)
        if settings.cvar == 1:
            shortfall = -(1 - cdf).log().mean()
        else:
            shortfall = tail_loss(
                logs, legal, settings.cvar, lambda bins: critic(features, policy.embedding.of_bins(bins), which=0)
            )
        loss, metrics["entropy_floor"] = settings.ent_coef * (floor - entropy).relu().mean() + shortfall, floor.mean()

    if logged is not None and logged.imitation is not None:
        loss = loss + imitation_loss(logs, policy.grid.from_stored(logged.actions), logged.imitation, policy.grid.is_box)
    return metrics | {"actor_loss": loss}, logs


def leap_loss(
    logs: th.Tensor, legal: th.Tensor | None, value: th.Tensor, value_of: Callable[[th.Tensor], th.Tensor]
) -> th.Tensor:
    """Makes a random action likelier by as much as it beats the drawn one, since no slope leads across a valley.

    :param logs: The log-probabilities (B, n, m), from which actions with this ``value`` (B,) were drawn.
    :param value_of: From bins (B, n) to their value (B,).
    """
    with th.no_grad():
        bins = among_legal(th.rand_like(logs), legal).argmax(-1)
        gains = (value_of(bins) - value).relu()
    return -(gains * logs.gather(2, bins[..., None]).sum((1, 2))).mean()


def with_terminal_bonus(batch: Batch, bonus: float, gamma: float) -> Batch:
    """The bonus comes with the last reward of an n-step return, and is discounted like it."""
    discounts = batch.discounts / gamma if batch.discounts is not None and gamma else 1.0
    return batch._replace(rewards=batch.rewards + batch.dones * bonus * discounts)
