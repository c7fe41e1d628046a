"""SDAC's own settings, and their checks. One that would have no effect is an error."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from stable_baselines3.common.type_aliases import Schedule

from sb3_extra.common.checks import check_number
from sb3_extra.common.settings import FIXED, SCHEDULE, Rule, integer, number
from sb3_extra.rl.support import check_ends
from sb3_extra.training.settings import OffPolicySettings

_FIRST_TEMPERATURE = 0.01


def _numbers(count: int, low: float) -> Rule:
    """The rule for a tuple, which YAML and JSON give as a list."""

    def apply(name: str, values: Any) -> tuple[float, ...]:
        if not isinstance(values, tuple | list | np.ndarray) or len(values) != count:
            raise ValueError(f"`{name}` must be a tuple of {count} numbers, not {values!r}.")
        return tuple(float(number(low)(name, value)) for value in values)

    return apply


def _reward_scale(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        check_number(name, value, 0, above=True)
    elif value not in ("auto", "max_reward"):
        raise ValueError(f'`{name}` must be a number, "auto" or "max_reward", not {value!r}.')
    return value


def first_temperature(ent_coef: float | str) -> float | None:
    """Where a learned temperature starts, given in SAC's notation. A number, which fixes it, gives None."""
    if not isinstance(ent_coef, str):
        check_number("ent_coef", ent_coef, 0)
        return None
    found = re.fullmatch(r"auto(?:_(\d*\.?\d+(?:e-?\d+)?))?", ent_coef)
    if found is None or not (start := float(found[1] or _FIRST_TEMPERATURE)):
        raise ValueError(f'`ent_coef` must be a number, "auto", or "auto_0.1" to start from 0.1. Got {ent_coef!r}.')
    return start


@dataclass(frozen=True, kw_only=True)
class SDACSettings(OffPolicySettings):
    update: Annotated[Literal["pathwise", "published"], FIXED]
    actor_learning_rate: Annotated[float | Schedule | None, SCHEDULE]
    policy_delay: Annotated[int, integer(1)]
    target_update_interval: Annotated[int, integer(1)]
    ent_coef: float | str
    target_entropy: Annotated[float | None, number()]

    n_bins: Annotated[int, integer(2), FIXED]
    n_atoms: Annotated[int, integer(2), FIXED]
    v_min: Annotated[float | None, number()]
    v_max: Annotated[float | None, number()]
    reward_scale: Annotated[float | str, _reward_scale]
    terminal_bonus: Annotated[float, number()]
    novelty_bonus: Annotated[float, number(0)]
    layer_norm: Annotated[bool, FIXED]
    bfloat16: bool | None

    # Those of the published update.
    action_embedding: Annotated[Literal["one_hot", "square_wave"] | None, FIXED]
    entropy_floor: Annotated[tuple[float, ...] | None, _numbers(2, -math.inf)]
    exploration_modes: Annotated[tuple[float, ...] | None, _numbers(3, 0)]
    exploration_interval: Annotated[int | None, integer(1)]
    novelty_rate: Annotated[float | None, number(0, 1)]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ends(*((self.v_min, self.v_max) if self.reward_scale == "auto" else self.fixed_ends))
        is_published, learns_temperature = self.update == "published", first_temperature(self.ent_coef) is not None
        names = "action_embedding", "entropy_floor", "exploration_modes", "exploration_interval", "novelty_rate"
        self.refuse_unused(is_published, '`update="published"`', *names)
        self.refuse_unused(learns_temperature, '`ent_coef="auto"`', "target_entropy")
        if is_published and learns_temperature:
            raise ValueError('The published update learns no `ent_coef`. Give it a number, or pass `update="pathwise"`.')
        if self.exploration_modes and not math.isclose(sum(self.exploration_modes), 1, abs_tol=1e-6):
            raise ValueError(f"`exploration_modes` are probabilities and must add up to 1, not {self.exploration_modes}.")

    @property
    def fixed_ends(self) -> tuple[float, float]:
        """``v_min`` and ``v_max`` in units of a ``reward_scale`` that isn't automatic."""
        end = 200.0 if self.reward_scale == "max_reward" else 1.0
        return -end if self.v_min is None else self.v_min, end if self.v_max is None else self.v_max
