"""What SDAC's arguments are when they are left out, by the spaces and by the arguments that were given."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.utils import LinearSchedule

from sb3_extra.common.buffers.settings import can_cut_returns
from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.envs.dict_obs import space_parts
from sb3_extra.common.envs.translation import leaves
from sb3_extra.common.fast.runtime import wants_threads
from sb3_extra.common.nets.recurrent import WithMemory
from sb3_extra.common.saving.records import record


@record
class EarlyFall(LinearSchedule):
    """A learning rate that SDAC takes to its end over the run, or over the first ``most_steps`` of a longer one."""

    def __init__(self, start: float, end: float, most_steps: int) -> None:
        super().__init__(start, end, 1.0)
        self.most_steps = most_steps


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
    "exploration_modes": (0.5, 0.3, 0.2),
    "exploration_interval": 100,
    "novelty_rate": 0.05,
    "burst_rate": 0.0,
    "_default_n_steps": 5,
    "_net_arch": [128, 128],
    "_n_critics": 2,
}
_PUBLISHED_ONLY = "entropy_floor", "exploration_modes", "exploration_interval", "novelty_rate"
_LARGE = _PUBLISHED | {
    "learning_rate": LinearSchedule(1.2e-3, 2e-4, 1.0),
    "learning_starts": 1000,
    "batch_size": 128,
    "ent_coef": "auto",
    "batch_norm": True,
    "normalize_observations": "recent",
    "exploration_modes": (0.0, 1.0, 0.0),
    "_default_n_steps": 3,
    "_net_arch": {"pi": [128, 128], "qf": [256, 256]},
}
_SMALL = _LARGE | {
    # Such a task is learned in a few thousand steps. Kept this high for longer, the rate wrecks the policy now and then.
    "learning_rate": EarlyFall(3e-3, 3e-4, 20_000),
    "learning_starts": 500,
    "batch_size": 64,
    "tau": 0.1,
    "cut_returns": True,
    "_default_n_steps": 5,
    "_net_arch": {"pi": [64, 64], "qf": [96, 96]},
    "_n_critics": 1,
}
# With many dimensions, the logged actions of a longer return are hardly ever those of today's policy.
_HUGE = _LARGE | {"batch_size": 256, "_default_n_steps": 1}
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


def ordered_dimensions(model: Any) -> list[bool]:
    """For each dimension of an action, mixed or not, whether a critic can follow the slope from bin to bin."""
    return [_has_slope(part) for _, part in leaves(model._actions.own_space) for _ in range(math.prod(part.shape or ()))]


def _wants_published(model: Any) -> bool:
    return (
        not any(ordered_dimensions(model))
        or model.action_embedding in ("one_hot", "square_wave")
        or any(getattr(model, name) is not None for name in _PUBLISHED_ONLY)
        or not isinstance(model.ent_coef, str | None)
    )


def _size(model: Any) -> int:
    """0 for a small task, 1 for a large one and 2 for a huge one."""
    n_numbers = get_flattened_obs_dim(model.observation_space) + math.prod(model.action_space.shape)
    return (n_numbers > _FEW_NUMBERS) + (n_numbers > _MANY_NUMBERS)


def _has_images(model: Any) -> bool:
    return any(len(part.shape or ()) > 2 for part in space_parts(model.observation_space).values())


def settle_defaults(model: Any) -> None:
    """Give each argument that is None its default. A saved model has none left, so a later release can't change them."""
    is_published = _wants_published(model)
    defaults = _PUBLISHED if is_published else (_SMALL, _LARGE, _HUGE)[_size(model)]
    if not is_published and _has_images(model):
        defaults = _LARGE | {"batch_size": 64}
    if (
        model.batch_norm is None
        and defaults["batch_norm"]
        and (model.layer_norm or issubclass(model.policy_class, WithMemory))
    ):
        # The steps of a few replayed sequences are too alike for a batch's statistics.
        defaults = defaults | {"batch_norm": False, "layer_norm": True}
    if not (defaults["batch_norm"] if model.batch_norm is None else model.batch_norm):
        defaults = defaults | {"_n_critics": 2}
    if not can_cut_returns(model.replay_buffer_class):
        defaults = defaults | {"cut_returns": False}
    if model.action_embedding == "auto":
        is_box = isinstance(model.action_space, spaces.Box)
        model.action_embedding = "value" if not is_published else "square_wave" if is_box else "one_hot"
    if model.burst_rate is None:
        model._may_search = not is_published
    vars(model).update({name: value for name, value in defaults.items() if vars(model).get(name) is None})
    if model.entropy_floor is None and not isinstance(model.ent_coef, str):
        model.entropy_floor = (0.5, 0.0)


class BudgetBySize:
    """The steps of ``learn()``, unless a subclass or a model has its own: more for more numbers to look at and to choose."""

    def __get__(self, model: Any, _: type) -> int:
        return (100_000, 300_000, 1_000_000)[_size(model) if hasattr(model, "action_space") else 0]


def target_entropy(grid: ActionGrid, ordered: Sequence[bool]) -> float:
    """As a share of the largest possible. Few bins, or unordered ones, keep a quarter."""
    largest = np.log(grid.sizes)
    n_bins_covered = _TARGET_STD * math.sqrt(2 * math.pi * math.e) * (grid.sizes - 1) / 2
    nats = np.maximum(np.log(np.maximum(n_bins_covered, 1)) * ordered, largest / 4)
    return float(nats.sum() / (largest.sum() or 1))


def gains_from_bfloat16(model: Any) -> bool:
    """Small layers lose more to the casts than they gain, and so do all where the processor only emulates it."""
    return (
        model.device.type == "cpu"
        and th.cpu._is_avx512_bf16_supported()
        and wants_threads(model.critic.bodies, model.batch_size)
    )
