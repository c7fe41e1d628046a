"""What SDAC's actor is trained for, by default and as published. B is the batch, K the atoms, n by m the bins."""

from collections.abc import Callable
from typing import NamedTuple

import torch as th

from sb3_extra.rl.legal import among_legal
from sb3_extra.rl.risk import tail_loss, tail_mean
from sb3_extra.sdac.policies import SDACPolicy

#: With more action dimensions than this, a random action hardly ever beats the policy's own.
MOST_DIMS_TO_LEAP = 2
# Times the temperature, which rises while the policy is narrower than it should be, and falls if leaps make it too wide.
_LEAP_WEIGHT = 100.0
#: The temperature weighs the entropy, in nats, against the return in this share of the atoms' range.
RETURN_UNIT = 0.1
#: Where only a few bins are safe, the target entropy can't be had at any price. This is the most that a nat may cost.
HIGHEST_TEMPERATURE = 0.1
# Keeps -log(1 - F) finite where the critic is sure.
_CDF_CEILING = 1 - 1e-4

Metrics = dict[str, th.Tensor]


class Choice:
    """The actor's choice for a batch, and the first critic to judge it.

    :param features: The critic's, of the batch's observations.
    :param logs: The log-probabilities (B, n, m) of the bins, among which ``legal`` says which may be chosen.
    """

    def __init__(self, policy: SDACPolicy, features: th.Tensor, logs: th.Tensor, legal: th.Tensor | None) -> None:
        self.policy, self.features, self.logs, self.legal = policy, features, logs, legal
        self.probabilities = logs.exp()
        largest = policy.max_entropy if legal is None else legal.sum(-1).to(logs.dtype).log().sum(-1).clamp(min=1e-6)
        self.nats = -(self.probabilities * logs).sum((1, 2))
        #: (B,), as shares of the largest possible.
        self.entropy = self.nats / largest

    def judge(self, bins: th.Tensor | None = None) -> th.Tensor:
        """The logits (B, K) of the return, after these bins (B, n) or else after the actor's own choice."""
        embedding = self.policy.embedding
        action = embedding(self.probabilities) if bins is None else embedding.of_bins(bins)
        return self.policy.critic(self.features, action, which=0)


class MeanReturn(NamedTuple):
    """Raise the mean return and the entropy, at a temperature that keeps the entropy on its target."""

    #: As a share of the largest possible. None leaves the temperature as it is.
    target_entropy: float | None
    highest_temperature: float
    cvar: float
    leaps: bool

    def loss(self, choice: Choice) -> tuple[th.Tensor, Metrics]:
        actor, logs = choice.policy.actor, choice.logs
        atoms = th.linspace(0, 1 / RETURN_UNIT, choice.policy.n_atoms, dtype=logs.dtype, device=logs.device)

        def value_of(bins: th.Tensor | None = None) -> th.Tensor:
            return tail_mean(choice.judge(bins).softmax(-1), atoms, self.cvar)

        value, log_temperature = value_of(), actor.log_temperature()
        temperature = log_temperature.detach().exp()
        loss = -(value + temperature * choice.nats).mean()
        if self.target_entropy is not None:
            loss = loss + (log_temperature - log_temperature.detach()) * (choice.entropy.detach().mean() - self.target_entropy)
        if self.leaps:
            loss = loss + _LEAP_WEIGHT * temperature * leap_loss(logs, choice.legal, value, value_of)
        return loss, {"ent_coef": temperature}


class Published(NamedTuple):
    """Raise the chance of beating every threshold, and keep some entropy where that chance is low."""

    ent_coef: float
    #: The entropy to keep at the lowest atom and at the highest.
    first_floor: float
    last_floor: float
    cvar: float

    def loss(self, choice: Choice) -> tuple[th.Tensor, Metrics]:
        cdf = choice.judge().softmax(-1)[:, :-1].cumsum(-1) * _CDF_CEILING
        floors = th.linspace(self.first_floor, self.last_floor, cdf.shape[1], dtype=cdf.dtype, device=cdf.device).clamp(0, 1)
        floor = (cdf.detach() * floors).amax(-1)
        if self.cvar == 1:
            shortfall = -(1 - cdf).log().mean()
        else:
            shortfall = tail_loss(choice.logs, choice.legal, self.cvar, choice.judge)
        return self.ent_coef * (floor - choice.entropy).relu().mean() + shortfall, {"entropy_floor": floor.mean()}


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
