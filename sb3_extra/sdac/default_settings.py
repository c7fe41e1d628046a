"""What SDAC's arguments are when they are left out. They follow the spaces and the length of the episodes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim

from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.envs.dict_obs import space_parts
from sb3_extra.envs.images import is_image
from sb3_extra.envs.translation import leaves
from sb3_extra.training.schedules import LinearDecay

#: For a Box whose actions are the bins themselves, as under the published update or inside a mixed action, and for one whose
#: actions also lie between them.
FIXED_BINS, _INTERPOLATED_BINS = 31, 16
_PUBLISHED: dict[str, Any] = {
    "n_bins": FIXED_BINS,
    "learning_rate": 1e-3,
    "batch_size": 64,
    "tau": 0.02,
    "gamma": 0.99,
    "n_steps": 5,
    "ent_coef": 0.5,
    "layer_norm": False,
    "normalize_observations": "all",
    "novelty_bonus": 0.0,
    "entropy_floor": (0.5, 0.0),
    "exploration_modes": (0.5, 0.3, 0.2),
    "exploration_interval": 100,
    "novelty_rate": 0.05,
}
_NARROWEST, _WIDEST, _WIDEST_ACTOR = 64, 256, 128
# Between fewer integers than this, no action is ever tried, so a critic can't follow the slope there.
_FEW_INTEGERS = 10
# The spread of the Gaussian whose entropy a learned temperature aims at, with actions from -1 to 1.
_TARGET_STD = 0.15


def _has_slope(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and (
        np.dtype(space.dtype).kind == "f" or bool((space.high.astype(float) - space.low >= _FEW_INTEGERS).all())
    )


def ordered_dimensions(action_space: spaces.Space) -> list[bool]:
    """For each dimension of an action, mixed or not, whether a critic can follow the slope from bin to bin."""
    return [_has_slope(part) for _, part in leaves(action_space) for _ in range(math.prod(part.shape or ()))]


def _in_sixteens(size: float) -> int:
    return min(max(16 * round(size / 16), _NARROWEST), _WIDEST)


def _count_numbers(observation_space: spaces.Space, action_space: spaces.Space) -> int:
    return get_flattened_obs_dim(observation_space) + math.prod(action_space.shape or ())


def _width(observation_space: spaces.Space, action_space: spaces.Space) -> int:
    """Of the critics. It makes their arithmetic grow in proportion to the numbers in an observation and an action."""
    return _in_sixteens(32 * math.sqrt(_count_numbers(observation_space, action_space)))


def default_budget(observation_space: spaces.Space, action_space: spaces.Space) -> int:
    """The most steps of ``learn()``."""
    return min(max(20_000 * _count_numbers(observation_space, action_space), 100_000), 1_000_000)


def default_net_arch(update: str, observation_space: spaces.Space, action_space: spaces.Space) -> Any:
    width = _width(observation_space, action_space)
    return [128, 128] if update == "published" else {"pi": [min(width, _WIDEST_ACTOR)] * 2, "qf": [width] * 2}


def default_n_critics(update: str, observation_space: spaces.Space, action_space: spaces.Space) -> int:
    """A task that a wider critic would serve gets a second one, against the errors that the actor would exploit."""
    return 2 if update == "published" or _width(observation_space, action_space) == _WIDEST else 1


def default_warm_up(observation_space: spaces.Space, action_space: spaces.Space, time_limit: int | None) -> int:
    """Up to four random episodes. From one alone, a body with many joints learns the posture that it happened to fall into."""
    return max(min(200 * _count_numbers(observation_space, action_space) - 500, 4 * min(time_limit or 0, 1000)), 500)


def longest_horizon(observation_space: spaces.Space, action_space: spaces.Space) -> int:
    """A critic's errors add up over its horizon, and they are larger on a larger task."""
    return 24_000 // _width(observation_space, action_space)


def task_defaults(update: str, observation_space: spaces.Space, action_space: spaces.Space) -> dict[str, Any]:
    """The defaults that follow the spaces. The pathwise update has its ``gamma`` and ``n_steps`` from the horizon."""
    if update == "published":
        return _PUBLISHED | {"action_embedding": "square_wave" if isinstance(action_space, spaces.Box) else "one_hot"}
    width, has_images = _width(observation_space, action_space), any(map(is_image, space_parts(observation_space).values()))
    return {
        "n_bins": _INTERPOLATED_BINS if isinstance(action_space, spaces.Box) else FIXED_BINS,
        "learning_rate": LinearDecay(0.24 / width, 0.024 / width),
        "batch_size": _NARROWEST if has_images else _in_sixteens(0.75 * width),
        "tau": 6.4 / width,
        "ent_coef": "auto",
        "layer_norm": True,
        "normalize_observations": "recent",
        "novelty_bonus": 10.0,
        "favor_recent": True,
    }


def entropy_share(grid: ActionGrid, ordered: Sequence[bool], target_entropy: float | None) -> float:
    """The entropy that a learned temperature aims at, as a share of the largest possible.

    :param target_entropy: As in SAC, the differential entropy in nats with each ordered dimension running from -1 to 1. None
        takes that of a narrow Gaussian, and at least a quarter of the largest where bins are few or unordered.
    """
    largest, per_unit = np.log(grid.sizes), np.log(np.maximum(grid.sizes - 1, 1) / 2)
    gaussian = math.log(_TARGET_STD * math.sqrt(2 * math.pi * math.e))
    if target_entropy is None:
        nats = np.maximum((gaussian + per_unit) * ordered, largest / 4).sum()
    else:
        nats = target_entropy + (per_unit * ordered).sum()
    return float(nats / (largest.sum() or 1))
