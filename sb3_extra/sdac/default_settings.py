"""What SDAC's arguments are when they are left out, by the spaces and by the arguments that were given."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim

from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.envs.dict_obs import space_parts
from sb3_extra.common.envs.images import is_image
from sb3_extra.common.envs.translation import leaves
from sb3_extra.common.training.schedules import LinearDecay

_PUBLISHED: dict[str, Any] = {
    "learning_rate": 1e-3,
    "learning_starts": 500,
    "batch_size": 64,
    "tau": 0.02,
    "target_update_interval": 2,
    "ent_coef": 0.5,
    "batch_norm": False,
    "layer_norm": False,
    "normalize_observations": "all",
    "cut_returns": False,
    "burst_rate": 0.0,
    "n_steps": 5,
    "net_arch": [128, 128],
    "n_critics": 2,
}
_PUBLISHED_ONLY = {
    "entropy_floor": (0.5, 0.0),
    "exploration_modes": (0.5, 0.3, 0.2),
    "exploration_interval": 100,
    "novelty_rate": 0.05,
}
_LARGE = _PUBLISHED | {
    "learning_rate": LinearDecay(1.2e-3, 2e-4),
    "learning_starts": 1000,
    "batch_size": 128,
    "ent_coef": "auto",
    "batch_norm": True,
    "normalize_observations": "recent",
    "n_steps": 3,
    "net_arch": {"pi": [128, 128], "qf": [256, 256]},
}
_SMALL = _LARGE | {
    # Such a task is learned in a few thousand steps. Kept this high for longer, the rate wrecks the policy now and then.
    "learning_rate": LinearDecay(3e-3, 3e-4, 20_000),
    "learning_starts": 500,
    "batch_size": 64,
    "tau": 0.1,
    "cut_returns": True,
    "n_steps": 5,
    "net_arch": {"pi": [64, 64], "qf": [96, 96]},
    "n_critics": 1,
}
# With many dimensions, the logged actions of a longer return are hardly ever those of today's policy.
_HUGE = _LARGE | {"batch_size": 256, "n_steps": 1}
#: A task is small, large or huge by the numbers that an observation and an action have between them.
_FEW_NUMBERS, _MANY_NUMBERS = 8, 50
#: Between fewer integers than this, no action is ever tried, so a critic can't follow the slope there.
_FEW_INTEGERS = 10
#: The spread of the Gaussian whose entropy a learned temperature aims at, with actions from -1 to 1.
_TARGET_STD = 0.15


def _has_slope(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and (
        np.dtype(space.dtype).kind == "f" or bool((space.high.astype(float) - space.low >= _FEW_INTEGERS).all())
    )


def ordered_dimensions(action_space: spaces.Space) -> list[bool]:
    """For each dimension of an action, mixed or not, whether a critic can follow the slope from bin to bin."""
    return [_has_slope(part) for _, part in leaves(action_space) for _ in range(math.prod(part.shape or ()))]


def size_class(observation_space: spaces.Space, action_space: spaces.Space) -> int:
    """0 for a small task, 1 for a large one and 2 for a huge one."""
    n_numbers = get_flattened_obs_dim(observation_space) + math.prod(action_space.shape or ())
    return (n_numbers > _FEW_NUMBERS) + (n_numbers > _MANY_NUMBERS)


def task_defaults(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    ordered: list[bool],
    has_memory: bool,
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """The defaults of the settings, with the policy's ``net_arch`` and ``n_critics``."""
    update = given.get("update", "pathwise" if any(ordered) else "published")
    if update == "published":
        embedding = "square_wave" if isinstance(action_space, spaces.Box) else "one_hot"
        defaults = _PUBLISHED | _PUBLISHED_ONLY | {"action_embedding": embedding}
    elif any(map(is_image, space_parts(observation_space).values())):
        defaults = _LARGE | {"batch_size": 64}
    else:
        defaults = (_SMALL, _LARGE, _HUGE)[size_class(observation_space, action_space)]
    if defaults["batch_norm"] and not given.get("batch_norm") and (given.get("layer_norm") or has_memory):
        # The steps of a few replayed sequences are too alike for a batch's statistics.
        defaults = defaults | {"batch_norm": False, "layer_norm": True}
    return defaults | {"update": update} | ({} if given.get("batch_norm", defaults["batch_norm"]) else {"n_critics": 2})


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
