"""How a model takes any environment, and answers in that environment's own spaces."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_extra.common.checks import check_choice, check_int
from sb3_extra.common.settings import Configurable, copy_nested
from sb3_extra.envs.adapter import Adapter, AnyEnv, check_actions, vectorize
from sb3_extra.envs.atari import warn_of_raw_screens
from sb3_extra.envs.finite import FiniteGuard
from sb3_extra.envs.games import Opponent
from sb3_extra.envs.images import ImageSize, Pictures
from sb3_extra.envs.layers import find_layer, games
from sb3_extra.envs.mask_sources import find_masks
from sb3_extra.envs.masks import MASK_KEY, MASK_SOURCES, WAY_OUT, MaskSetting
from sb3_extra.envs.self_play import Pool, SelfPlayer
from sb3_extra.envs.translated import VecTranslated
from sb3_extra.envs.translation import ARRAYS, Actions, Observations, with_wide_counts
from sb3_extra.nets.extractors import with_pooled_cnn


class _SetOnce:
    """An argument that can't change on a built model. With no ``__get__``, a read finds the value as in any attribute."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, model: "AdaptingAlgorithm", value: Any) -> None:
        if vars(model).setdefault(self.name, value) != value:
            raise ValueError(f"`{self.name}` decides how the environment is wrapped. Pass it to the constructor or to `load`.")


class AdaptingAlgorithm(Configurable):
    """The part of every algorithm that faces the environment."""

    action_masks: Any = _SetOnce()
    image_size: Any = _SetOnce()
    opponent: Any = _SetOnce()

    #: Whether the default network for images is a ``PooledCNN``.
    _pools_images: ClassVar[bool] = True

    # What a zip stores of the adapter. An own space is None where it is the same as the model's.
    _own_observation_space: spaces.Space | None = None
    _own_picture_space: spaces.Space | None = None
    _own_action_space: spaces.Space | None = None
    _preprocesses_atari = False
    #: Where masks were found, with ``action_masks=None``.
    _found_masks: str | None = None
    #: The width of the default ``PooledCNN``, which follows the device that the model was made on.
    _cnn_width: int | None = None
    _agents: Sequence[str] = ()

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        *args: Any,
        action_masks: MaskSetting = None,
        image_size: ImageSize = None,
        opponent: Opponent = None,
        action_bins: int = 11,
        supported_action_spaces: tuple[type[spaces.Space], ...] = ARRAYS,
        **kwargs: Any,
    ) -> None:
        """Takes the environment as the user gave it. The other arguments are those of SB3's constructor.

        :param action_bins: The choices for each dimension of a Box inside a Dict or Tuple action.
        """
        check_int("n_bins", action_bins, 2)
        self.action_masks, self.image_size, self._action_bins = action_masks, image_size, action_bins
        self.opponent = opponent
        if env is not None:
            env = self._adapt_first(env, supported_action_spaces)
            if isinstance(env.observation_space, spaces.Dict) and policy in self.policy_aliases:
                policy = re.sub("^(Mlp|Cnn)", "MultiInput", str(policy))
        super().__init__(policy, env, *args, **kwargs)
        if env is not None:
            self._widen_counts()
            if self._pools_images:
                self._cnn_width = 16 if self.device.type == "cpu" else 32

    def _adapt_first(self, source: AnyEnv, supported_action_spaces: tuple[type[spaces.Space], ...]) -> VecEnv:
        """Settle how this model sees environments."""
        warn_of_raw_screens(source)
        env = vectorize(source, self.image_size, opponent=self.opponent)
        if self.opponent is not None and not games(env):
            raise ValueError("`opponent` plays the other agents of a PettingZoo environment, which `env` isn't. Leave it out.")
        adapter = Adapter.fit(env, self._action_bins, self.image_size)
        observations, actions = adapter.observations, adapter.actions
        check_actions(actions.own_space, supported_action_spaces, type(self).__name__)
        self._own_observation_space = observations.own_space if observations.is_needed else None
        self._own_picture_space = None if adapter.pictures is None else adapter.pictures.own_space
        self._own_action_space = actions.own_space if actions.is_needed else None
        self._action_bins, self._preprocesses_atari, self._agents = actions.n_bins, adapter.preprocesses_atari, adapter.agents
        env = adapter.translate(env)
        if self.action_masks is None:
            # An environment that the user holds is not reset before she asks for it, since it may be a real device.
            self._found_masks = find_masks(env, actions, may_reset=isinstance(source, str) and not self._preprocesses_atari)
        return dataclasses.replace(adapter, mask_source=self._mask_source()).add_masks(env)

    def _mask_source(self) -> str | None:
        check_choice("action_masks", self.action_masks, (None, False, *MASK_SOURCES))
        return self._found_masks if self.action_masks is None else self.action_masks or None

    @functools.cached_property
    def adapter(self) -> Adapter:
        """What turns the environment's observations into the policy's, and the policy's actions into the environment's."""
        flat_space = self._own_picture_space or self.observation_space
        if self.image_size is not None and not (self.image_size is False and self._own_picture_space is None):
            fitted = Pictures.fit(flat_space, self.image_size)
            if (flat_space if fitted is None else fitted.space) != self.observation_space:
                raise ValueError("`image_size` shapes the network, so it can't change on a model that is built.")
        return Adapter(
            self.observation_space,
            Observations(self._own_observation_space or flat_space),
            None if self._own_picture_space is None else Pictures(flat_space, self.observation_space),
            Actions(self._own_action_space or self.action_space, self._action_bins),
            self._mask_source(),
            self._preprocesses_atari,
            tuple(self._agents),
            self.opponent,
        )

    def _widen_counts(self) -> None:
        self.observation_space, self.action_space = map(with_wide_counts, (self.observation_space, self.action_space))

    def _resolve_settings(self) -> None:
        self._widen_counts()
        self.adapter = self.adapter  # Building it checks `action_masks` and `image_size`, which `load` may have changed.
        super()._resolve_settings()

    def _policy_arguments(self) -> dict[str, Any]:
        """A copy of ``policy_kwargs``, with the default network for images."""
        default = getattr(self.policy_class, "default_extractor", None)
        return with_pooled_cnn(copy_nested(self.policy_kwargs), default, self._cnn_width)

    def _start_episodes(self) -> None:
        """Reset the environments, leaving any unfinished episodes behind."""
        assert self.env is not None
        self._join_games()
        self._last_obs = FiniteGuard(self.env, self._vec_normalize_env).reset(self.num_timesteps)  # type: ignore[assignment]
        self._last_episode_starts = np.ones(self.n_envs, dtype=bool)
        if self._vec_normalize_env is not None:
            self._last_original_obs = self._vec_normalize_env.get_original_obs()
        if self._look_for_masks(may_reset=False) and (layer := find_layer(self.env, VecTranslated)) is not None:
            layer.keep_masks(self._last_obs, self.env.unwrapped.reset_infos)

    def _join_games(self, env: VecEnv | None = None) -> None:
        """Give this model's opponents to the games that it trains in, or to those of another environment to evaluate in."""
        own = [] if self.env is None else games(self.env)
        for game in own if env is None else games(env):
            game.join(self._self_player, own[0].pool if own else Pool(), self.opponent, to_train=env is None)

    @functools.cached_property
    def _self_player(self) -> SelfPlayer:
        return SelfPlayer(self.policy, self.adapter.act)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        self._join_games()
        return super()._setup_learn(*args, **kwargs)

    def _look_for_masks(self, may_reset: bool = True) -> bool:
        """Obey from now on any masks that the environment shows, and return whether they are new."""
        assert self.env is not None
        if self.action_masks is not None or self.adapter.uses_masks:
            return False
        if (found := find_masks(self.env, self.adapter.actions, may_reset)) is None:
            return False
        adapter = dataclasses.replace(self.adapter, mask_source=found)
        self.env, self.adapter, self._found_masks = adapter.add_masks(self.env), adapter, found
        self._on_new_env()
        return True

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        """Every algorithm's steps pass here, so this is where masks are noticed that the reset did not show."""
        is_unseen = MASK_KEY in infos[0] and self.action_masks is None and not self.adapter.uses_masks
        # Where the reset did show them, the episodes began before this model had the environment.
        if is_unseen and self.env and not (self.adapter.actions.ordered.all() or find_masks(self.env, self.adapter.actions)):
            raise ValueError(f'The environment gives info["{MASK_KEY}"] from step(), and must from reset() too. {WAY_OUT}')
        super()._update_info_buffer(infos, dones)

    def set_env(self, env: AnyEnv, force_reset: bool = True) -> None:
        """As in SB3, but the number of environments may change. Nothing changes if the spaces don't fit."""
        self._take_env(env, force_reset)
        self._on_new_env()

    def _take_env(self, source: AnyEnv, force_reset: bool) -> None:
        """The part of ``set_env`` that needs no networks, for ``load``."""
        env = self._adapt(source)
        if force_reset or env.num_envs != self.n_envs:
            self._last_obs = None
        self.env, self.n_envs, self._vec_normalize_env = env, env.num_envs, unwrap_vec_normalize(env)

    def _adapt(self, source: AnyEnv) -> VecEnv:
        """The way of every environment after the constructor's."""
        env = self.adapter.translate(self.adapter.vectorize(source))
        check_for_correct_spaces(env, self.observation_space, self.action_space)
        return self.adapter.add_masks(env)

    def wrap_env(self, env: AnyEnv) -> VecEnv:
        """Any environment as this model sees its own: a ``VecEnv`` with its spaces and masks, as SB3's evaluation needs."""
        self._join_games(venv := self._adapt(env))
        if self.action_masks is None and not self.adapter.uses_masks and not self.num_timesteps:
            # The model has yet to see an `info` of its own environment, which may hold masks.
            found = find_masks(venv, self.adapter.actions, may_reset=not self._preprocesses_atari)
            return dataclasses.replace(self.adapter, mask_source=found).add_masks(venv)
        return venv

    def _on_new_env(self) -> None:
        """Fit whatever depends on the environments to the ones that ``set_env`` was given."""

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
        agent: Any = None,
    ) -> tuple[Any, Any]:
        """As in SB3, with sb3-contrib's ``action_masks``, from the environment's own observations to its own actions.

        A batch has Gymnasium's form, in which a Dict or a Tuple holds a batch of each of its parts.

        :param agent: In a team, the name of the agent whose observation this is.
        """
        adapter = self.adapter
        if agent is not None:
            observation = adapter.with_agent(observation, agent)
        observation, action_masks = adapter.read(observation, action_masks)
        actions, state = self._predict(observation, state, episode_start, deterministic, action_masks)
        return adapter.actions.to_env(actions), state

    def _predict(
        self, observation: Any, state: Any, episode_start: np.ndarray | None, deterministic: bool, masks: np.ndarray | None
    ) -> tuple[np.ndarray, Any]:
        """``predict`` in SB3's spaces. ``masks`` are checked booleans of shape (rows, choices), also for one observation."""
        if masks is not None:
            raise ValueError(f"{type(self.policy).__name__} takes no `action_masks`.")
        return self.policy.predict(observation, state, episode_start, deterministic)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "adapter", "opponent", "_self_player"]
