"""The checks of SDAC's own arguments."""

import math
import re
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_extra.common.checks import check_choice, check_flag, check_int, check_number, check_schedule
from sb3_extra.common.rl.support import check_support
from sb3_extra.sdac.embedding import EMBEDDINGS


def _numbers(name: str, values: Any, count: int, low: float) -> tuple[float, ...]:
    if not isinstance(values, tuple | list | np.ndarray) or len(values) != count:
        raise ValueError(f"`{name}` must be a tuple of {count} numbers, not {values!r}.")
    for value in values:
        check_number(name, value, low)
    return tuple(map(float, values))


def first_temperature(ent_coef: Any) -> float | None:
    """Where a learned temperature starts, in SAC's notation. None for a number."""
    if not isinstance(ent_coef, str):
        check_number("ent_coef", ent_coef, 0)
        return None
    found = re.fullmatch(r"auto(?:_(\d*\.?\d+(?:e-?\d+)?))?", ent_coef)
    if found is None or not (start := float(found[1] or 0.01)):
        raise ValueError(f'`ent_coef` must be a number, "auto", or "auto_0.1" to start from 0.1. Got {ent_coef!r}.')
    return start


def check_settings(model: Any) -> None:
    """Also turns lists, which YAML and JSON give, into tuples."""
    check_int("n_bins", model.n_bins, 2)
    check_support(model.n_atoms, model.v_min, model.v_max)
    check_choice("action_embedding", model.action_embedding, ("auto", "value", *EMBEDDINGS))
    if model.action_embedding == "value" and not model._actions.ordered.any():
        raise ValueError(f'`action_embedding="value"` needs Box actions, not {model.action_space}. Leave it out.')
    if isinstance(model.reward_scale, str):
        check_choice("reward_scale", model.reward_scale, ("auto", "max_reward"))
    else:
        check_number("reward_scale", model.reward_scale, 0, above=True)
    if model.reward_scale != "auto":
        check_support(model.n_atoms, *fixed_ends(model))
    check_number("terminal_bonus", model.terminal_bonus)
    if first_temperature(model.ent_coef) is None:
        model.entropy_floor = _numbers("entropy_floor", model.entropy_floor, 2, -math.inf)
    elif model.entropy_floor is not None:
        raise ValueError('`entropy_floor` has no effect with `ent_coef="auto"`. Leave one of them out.')
    check_number("novelty_rate", model.novelty_rate, 0, 1)
    for name in ("policy_delay", "target_update_interval", "exploration_interval"):
        check_int(name, getattr(model, name), 1)
    check_flag("layer_norm", model.layer_norm)
    check_flag("batch_norm", model.batch_norm)
    if model.layer_norm and model.batch_norm:
        raise ValueError("`layer_norm` and `batch_norm` both normalise the critics' hidden layers. Leave one of them out.")
    if model.bfloat16 is not None:
        check_flag("bfloat16", model.bfloat16)
    if model.bfloat16 and not model.batch_norm:
        raise ValueError("`bfloat16` has no effect without `batch_norm=True`. Leave it out.")
    if model.actor_learning_rate is not None:
        check_schedule("actor_learning_rate", model.actor_learning_rate)
    model.exploration_modes = _numbers("exploration_modes", model.exploration_modes, 3, 0)
    if not math.isclose(sum(model.exploration_modes), 1, abs_tol=1e-6):
        raise ValueError(f"`exploration_modes` are probabilities and must add up to 1, not {model.exploration_modes}.")
    if model.use_sde:
        raise ValueError("`use_sde` needs a Gaussian policy, and SDAC's is categorical. Use `exploration_modes` instead.")
    if model.action_noise is not None and not isinstance(model.action_space, spaces.Box):
        raise ValueError(f"`action_noise` needs Box actions, not {model.action_space}. Use `exploration_modes` instead.")


def fixed_ends(model: Any) -> tuple[float, float]:
    """``v_min`` and ``v_max`` in units of a ``reward_scale`` that isn't automatic."""
    end = 200.0 if model.reward_scale == "max_reward" else 1.0
    return -end if model.v_min is None else model.v_min, end if model.v_max is None else model.v_max
