"""DQN's own settings, and their checks. One that would have no effect is an error."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import LinearSchedule

from sb3_extra.common.checks import check_number
from sb3_extra.common.settings import FIXED, Share, integer, number
from sb3_extra.rl.support import check_ends
from sb3_extra.training.settings import OffPolicySettings


def _limit(name: str, value: Any) -> Any:
    if value != math.inf:
        check_number(name, value, 0, above=True)
    return value


@dataclass(frozen=True, kw_only=True)
class DQNSettings(OffPolicySettings):
    target_update_interval: Annotated[int, integer(1)]
    max_grad_norm: Annotated[float | None, _limit]
    max_grad_value: Annotated[float | None, _limit]
    weight_decay: Annotated[float, number(0), FIXED]

    exploration_fraction: Annotated[float, number(0)]
    exploration_initial_eps: Share
    exploration_final_eps: Share
    exploration_decay: Literal["linear", "exponential"]
    exploration_eval_eps: Annotated[float | None, number(0, 1)]
    untried_bonus: Annotated[float, number(0)]
    min_anneal_steps: Annotated[int, integer(0)]

    dueling: Annotated[bool, FIXED]
    layer_norm: Annotated[bool, FIXED]
    noisy: Annotated[bool, FIXED]
    noisy_std: Annotated[float | None, number(0, above=True), FIXED]
    distribution: Annotated[Literal["categorical", "quantile"] | None, FIXED]
    n_atoms: Annotated[int | None, integer(2), FIXED]
    v_min: Annotated[float | None, number()]
    v_max: Annotated[float | None, number()]
    normalize_returns: Annotated[bool, FIXED]

    loss: Literal["huber", "mse"] | None
    double_q: bool
    munchausen: bool
    munchausen_alpha: Annotated[float | None, number(0, 1)]
    munchausen_tau: Annotated[float | None, number(0, above=True)]
    advantage_learning: Annotated[float, number(0, 0.99)]
    image_shift: Annotated[int, integer(0)]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ends(self.v_min, self.v_max)
        if self.exploration_decay == "exponential":
            check_number("exploration_initial_eps", self.exploration_initial_eps, 0, 1, above=True)
            check_number("exploration_final_eps", self.exploration_final_eps, 0, 1, above=True)
        if self.munchausen and self.double_q:
            raise ValueError("`munchausen` averages over next actions, so `double_q` has none to pick. Pass `double_q=False`.")
        if self.cvar != 1 and self.distribution is None:
            raise ValueError('`cvar` needs the distribution of returns. Use Rainbow, or pass `distribution="categorical"`.')
        if self.loss is not None and self.distribution is not None:
            raise ValueError(f"`distribution={self.distribution!r}` has a loss of its own. Leave `loss` out.")
        if self.normalize_returns and self.distribution == "categorical":
            raise ValueError("The categorical atoms follow the returns already. Leave `normalize_returns` out.")
        self.refuse_unused(self.distribution is not None, "a `distribution`", "n_atoms")
        self.refuse_unused(self.distribution == "categorical", '`distribution="categorical"`', "v_min", "v_max")
        self.refuse_unused(self.noisy, "`noisy=True`", "noisy_std")
        self.refuse_unused(self.munchausen, "`munchausen=True`", "munchausen_alpha", "munchausen_tau")


@dataclass
class ExponentialSchedule:
    """Like SB3's ``LinearSchedule``, but the value falls by the same factor at each step."""

    start: float
    end: float
    end_fraction: float

    def __call__(self, progress_remaining: float) -> float:
        return self.start * (self.end / self.start) ** min((1 - progress_remaining) / self.end_fraction, 1)


def epsilon_schedule(settings: DQNSettings) -> Schedule:
    schedule = LinearSchedule if settings.exploration_decay == "linear" else ExponentialSchedule
    return schedule(settings.exploration_initial_eps, settings.exploration_final_eps, settings.exploration_fraction or 1e-12)


def names_an_optimizer(policy_kwargs: Mapping[str, Any]) -> bool:
    """Whether these name another optimizer than the stock Adam, or a weight decay."""
    is_adam = policy_kwargs.get("optimizer_class", th.optim.Adam) is th.optim.Adam
    return not is_adam or "weight_decay" in (policy_kwargs.get("optimizer_kwargs") or {})
