"""DQN with other defaults, which depend on what it observes. Every preset takes all of DQN's arguments."""

import inspect
from collections.abc import Callable
from typing import Any

from gymnasium import spaces

from sb3_extra.common.buffers.settings import can_cut_returns
from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.envs.dict_obs import space_parts
from sb3_extra.dqn.dqn import DQN
from sb3_extra.dqn.settings import can_shift, chooses_optimizer

# SB3's defaults suit ten million Atari frames. These suit tasks that are learned in minutes.
_VECTORS: dict[str, Any] = {
    "learning_rate": 2e-3,
    "learning_rate_decay": 0.95,
    "buffer_size": 200_000,
    "learning_starts": 1000,
    "batch_size": 64,
    "train_freq": 32,
    "gradient_steps": None,
    "n_steps": None,
    "tau": 0.4,
    "target_update_interval": 32,
    "exploration_initial_eps": 0.5,
    "exploration_final_eps": 0.01,
    "exploration_fraction": 0.03,
    "burst_rate": 0.005,
    "burst_when_stuck": True,
    "untried_bonus": 1.5,
    "min_anneal_steps": 20_000,
    "cut_returns": True,
    "advantage_learning": 0.7,
    "layer_norm": True,
    "normalize_observations": "standard",
}
_SMALL_IMAGES: dict[str, Any] = {
    "learning_rate": 1.5e-3,
    "learning_starts": 2000,
    "tau": 0.2,
    "exploration_initial_eps": 1.0,
    "advantage_learning": 0.9,
    "normalize_observations": "all",
    "image_shift": 1,
    "weight_decay": 0.2,
    "default_timesteps": 500_000,
}
_LARGE_IMAGES: dict[str, Any] = {
    "learning_rate": 1e-4,
    "learning_rate_decay": 0.0,
    "learning_starts": 10000,
    "batch_size": 32,
    "tau": 1.0,
    "target_update_interval": 2000,
    "exploration_initial_eps": 1.0,
    "burst_rate": 0.0,
    "burst_when_stuck": False,
    "untried_bonus": 0.0,
    "cut_returns": False,
    "advantage_learning": 0.0,
    "layer_norm": False,
    "default_timesteps": 2_000_000,
}
_LARGE_SIDE = 36
# A smaller board would lose too much of its meaning.
_LEAST_SIDE_TO_SHIFT = 10
# ``load`` builds a model without an environment, and a zip from before these switches must find them off.
_OFF_WITHOUT_ENV = (
    "learning_rate_decay",
    "min_anneal_steps",
    "burst_when_stuck",
    "untried_bonus",
    "cut_returns",
    "advantage_learning",
    "layer_norm",
)
# An argument that is given must mean what it says, so these stay off, or as they are for one environment of vectors.
HELD_BY = {
    "learning_rate": ["learning_rate_decay"],
    "exploration_fraction": ["min_anneal_steps"],
    "burst_rate": ["min_anneal_steps", "burst_when_stuck", "untried_bonus"],
    "tau": ["target_update_interval"],
    "target_update_interval": ["tau"],
    "gradient_steps": ["train_freq"],
    "munchausen": ["advantage_learning"],
}


def _side(space: spaces.Space) -> int:
    """An image's shorter side, which is its second longest axis. A vector has none."""
    return sorted((0, 0, *(space.shape or ())))[-2]


def _for_space(space: spaces.Space) -> dict[str, Any]:
    parts = space_parts(space).values()
    if any(_side(part) >= _LARGE_SIDE for part in parts):
        return _LARGE_IMAGES
    return _SMALL_IMAGES if any(len(part.shape or ()) > 2 for part in parts) else {}


def _gains_from_a_shift(model: DQN) -> bool:
    """With as many choices as the image has cells along a side, an action may name a cell, which a shift would blur."""
    side = _side(model.observation_space)
    return can_shift(model) and side >= _LEAST_SIDE_TO_SHIFT and side > ActionGrid(model.action_space).width


def _fitted_defaults(model: DQN, given: set[str]) -> dict[str, Any]:
    """The defaults for the model's environments, without the settings that the user has decided."""
    fitted = _for_space(model.observation_space) | {"train_freq": max(_VECTORS["train_freq"] // model.n_envs, 1)}
    given = given.union(*(HELD_BY.get(name, ()) for name in given))
    if model.default_timesteps is not DQN.default_timesteps:
        given.add("default_timesteps")
    if not model.policy_class.__module__.startswith(("sb3_extra.", "stable_baselines3.")):
        given |= {"layer_norm", "weight_decay"}  # A policy of the user's may build its own network and optimizer.
    if not _gains_from_a_shift(model):
        given |= {"image_shift", "weight_decay"}
    if chooses_optimizer(model):
        given.add("weight_decay")
    if not can_cut_returns(model.replay_buffer_class):
        given.add("cut_returns")
    return {name: value for name, value in (_VECTORS | fitted).items() if name not in given}


def _init_with(**switches: Any) -> Callable[..., None]:
    """``DQN.__init__`` with other defaults. ``help`` and ``inspect.signature`` show those for vectors."""
    signature, defaults = inspect.signature(DQN.__init__), _VECTORS | switches
    parameters = [part.replace(default=defaults.get(name, part.default)) for name, part in signature.parameters.items()]
    shared = {name: value for name, value in defaults.items() if name not in _OFF_WITHOUT_ENV}

    def __init__(self: DQN, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        arguments: dict[str, Any] = shared | given | {"_init_setup_model": False}
        DQN.__init__(**arguments)
        if self.env is not None:
            vars(self).update(_fitted_defaults(self, set(given)))
        if given.get("_init_setup_model", True):
            self._setup_model()

    __init__.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return __init__


class DoubleDQN(DQN):
    """:class:`DQN` with ``double_q``, and defaults for quick learning."""

    _default_n_steps, _default_width = 10, 128
    __init__ = _init_with(double_q=True)


class DuelingDQN(DQN):
    """:class:`DQN` with ``dueling``, and defaults for quick learning."""

    _default_n_steps, _default_width = 10, 128
    __init__ = _init_with(dueling=True)


class DuelingDoubleDQN(DQN):
    """:class:`DQN` with ``dueling`` and ``double_q``, and defaults for quick learning."""

    _default_n_steps, _default_width = 10, 128
    __init__ = _init_with(dueling=True, double_q=True)


class Rainbow(DQN):
    """Double, dueling, prioritized, n-step and categorical DQN (arXiv 1710.02298), with nothing to tune.

    It explores by bursts and by what is untried. The paper's weight noise is ``noisy=True``: docs/dqn.md says why it is off.
    """

    _default_prioritized_replay = True
    _default_n_steps, _default_width = 10, 128
    __init__ = _init_with(double_q=True, dueling=True, distribution="categorical")
