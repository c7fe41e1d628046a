"""DQN with other defaults, which depend on what it observes. Every preset takes all of DQN's arguments."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_extra.common.settings import own_arguments
from sb3_extra.dqn.dqn import DQN
from sb3_extra.dqn.policies import DQNPolicy, builds_our_network
from sb3_extra.dqn.settings import names_an_optimizer
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.envs.adapter import AnyEnv
from sb3_extra.envs.dict_obs import space_parts
from sb3_extra.envs.games import Opponent
from sb3_extra.envs.images import LARGE_SIDE, ImageSize, image_side, is_image
from sb3_extra.envs.layers import is_self_play
from sb3_extra.envs.masks import MaskSetting
from sb3_extra.training.schedules import LinearDecay

# SB3's defaults suit ten million Atari frames. These suit tasks that are learned in minutes.
_VECTORS: dict[str, Any] = {
    "learning_rate": LinearDecay(2e-3, 1e-4),
    "learning_starts": 1000,
    "batch_size": 64,
    "n_steps": 10,
    "tau": 0.4,
    "target_update_interval": 32,
    "exploration_initial_eps": 0.5,
    "burst_rate": 0.005,
    "untried_bonus": 1.5,
    "cut_returns": True,
    "advantage_learning": 0.7,
    "layer_norm": True,
    "normalize_observations": "all",
    "weight_decay": 0.05,
}
_IMAGES = _VECTORS | {
    "learning_rate": LinearDecay(1.5e-3, 7.5e-5),
    "batch_size": 32,
    "tau": 0.2,
    "exploration_initial_eps": 1.0,
    "advantage_learning": 0.9,
}
# The opponent keeps changing, so returns have one step, and no action is held to what it once seemed worth.
_SELF_PLAY = {
    "learning_rate": LinearDecay(3e-3, 7.5e-5),
    "learning_starts": 2000,
    "batch_size": 64,
    "n_steps": 1,
    "advantage_learning": 0.0,
}
# A smaller board would lose too much of its meaning.
_LEAST_SIDE_TO_SHIFT = 10
_STEPS_PER_ROLLOUT = 32


def _has_large_image(space: spaces.Space) -> bool:
    return any(image_side(part) >= LARGE_SIDE for part in space_parts(space).values())


def _for_space(space: spaces.Space) -> tuple[dict[str, Any], int]:
    """The defaults, and the steps of ``learn()``."""
    if _has_large_image(space):
        return _IMAGES | {"normalize_observations": "recent"}, 2_000_000
    return (_IMAGES, 500_000) if any(map(is_image, space_parts(space).values())) else (_VECTORS, DQN.default_timesteps)


class _BudgetBySpace:
    """The steps of ``learn()``, unless a subclass or a model has its own. The class shows those for vectors."""

    def __get__(self, model: "Preset | None", _: type) -> int:
        return DQN.default_timesteps if model is None else _for_space(model.observation_space)[1]


class Preset(DQN):
    """:class:`DQN` with defaults for quick learning. An argument that is None takes its value from the task.

    docs/dqn.md has those values, and a model's attributes show its own.

    :param gamma: None is 0.99, and down to 0.95 where episodes are truncated, or games are won, within 100 steps.
    :param distribution: "auto" is "categorical" for Rainbow, and None for the other presets.
    """

    default_timesteps: ClassVar[Any] = _BudgetBySpace()
    _pools_images = True
    #: What tells one preset from another.
    _switches: ClassVar[dict[str, Any]] = {}
    _distribution: ClassVar[Literal["categorical"] | None] = None

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 200_000,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float | None = None,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float = 0.03,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float = 0.01,
        max_grad_norm: float | None = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool | None = None,
        dueling: bool | None = None,
        prioritized_replay: bool | None = None,
        priority_alpha: float | None = None,
        priority_beta: float | None = None,
        noisy: bool = False,
        noisy_std: float | None = None,
        distribution: Literal["auto", "categorical", "quantile"] | None = "auto",
        n_atoms: int | None = None,
        v_min: float | None = None,
        v_max: float | None = None,
        munchausen: bool = False,
        munchausen_alpha: float | None = None,
        munchausen_tau: float | None = None,
        loss: Literal["huber", "mse"] | None = None,
        exploration_decay: Literal["linear", "exponential"] = "linear",
        exploration_eval_eps: float | None = None,
        burst_rate: float | None = None,
        untried_bonus: float | None = None,
        min_anneal_steps: int = 20_000,
        cut_returns: bool | None = None,
        advantage_learning: float | None = None,
        layer_norm: bool | None = None,
        image_shift: int | None = None,
        weight_decay: float | None = None,
        max_grad_value: float | None = None,
        normalize_observations: bool | Literal["standard", "recent", "range", "all"] | None = None,
        normalize_returns: bool | None = None,
        sequence_length: int | None = None,
        burn_in: int | None = None,
        action_masks: MaskSetting = None,
        image_size: ImageSize = None,
        opponent: Opponent = None,
        cvar: float = 1.0,
        cost_limit: float | None = None,
        compile: bool = False,
        shortcuts: bool = True,
    ) -> None:
        if distribution == "auto":
            distribution = self._distribution
        super().__init__(**own_arguments(locals()))
        if gamma is None and env is not None:  # A loaded model has this from its zip.
            self._following = ["gamma"]

    @property
    def _plays_itself(self) -> bool:
        return is_self_play(self.env) and not _has_large_image(self.observation_space)

    def _default_width(self) -> int:
        return 256 if self._plays_itself else 128

    def _horizon_defaults(self) -> dict[str, Any]:
        """To look far beyond a time limit, or beyond the longest win in a game, only adds errors to the values."""
        horizon = self._horizon
        wanted = horizon.longest_to_prize * self._plays_itself or horizon.longest * horizon.was_truncated
        return {"gamma": 1 - 1 / horizon.steps(wanted)}

    def _task_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        distribution, side = given.get("distribution"), image_side(self.observation_space)
        defaults = _for_space(self.observation_space)[0] | {"double_q": False, "dueling": False} | self._switches
        defaults |= self._horizon_defaults() | (_SELF_PLAY if self._plays_itself else {})
        defaults["train_freq"] = max(_STEPS_PER_ROLLOUT // self.n_envs, 1)
        # The Huber loss would learn something between the mean and the median.
        defaults |= {"loss": None if distribution else "mse", "normalize_returns": distribution != "categorical"}
        # With as many choices as the image has cells along a side, an action may name a cell, which a shift would blur.
        is_map = self._can_shift() and side >= _LEAST_SIDE_TO_SHIFT and side > ActionGrid(self.action_space).width
        # A shift would move a large picture against the background that is subtracted from it.
        defaults["image_shift"] = int(is_map and side < LARGE_SIDE)
        # A policy class of the user's may build an optimizer of its own.
        if self.policy_class not in self.policy_aliases.values() or names_an_optimizer(given.get("policy_kwargs", {})):
            defaults["weight_decay"] = 0.0
        if given.get("munchausen"):  # It widens the gaps too, and the two shares together would exceed 1.
            defaults["advantage_learning"] = 0.0
        if not issubclass(self.policy_class, DQNPolicy):
            defaults["normalize_observations"] = False
        if not builds_our_network(self.policy_class):
            defaults |= {"layer_norm": False, "normalize_returns": False}
        return defaults


class DoubleDQN(Preset):
    """:class:`DQN` with ``double_q``, and defaults for quick learning."""

    _switches: ClassVar[dict[str, Any]] = {"double_q": True}


class DuelingDQN(Preset):
    """:class:`DQN` with ``dueling``, and defaults for quick learning."""

    _switches: ClassVar[dict[str, Any]] = {"dueling": True}


class DuelingDoubleDQN(Preset):
    """:class:`DQN` with ``dueling`` and ``double_q``, and defaults for quick learning."""

    _switches: ClassVar[dict[str, Any]] = {"double_q": True, "dueling": True}


class Rainbow(Preset):
    """Double, dueling, prioritized, n-step and categorical DQN (arXiv 1710.02298), with nothing to tune.

    It explores by random actions that it holds, and by what is untried. The paper's weight noise is ``noisy=True``.
    """

    _switches: ClassVar[dict[str, Any]] = {"double_q": True, "dueling": True, "prioritized_replay": True}
    _distribution = "categorical"
