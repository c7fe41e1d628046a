"""How a model takes any environment, and answers in that environment's own spaces."""

import functools
import re
import warnings
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_extra.common.checks import check_int
from sb3_extra.common.envs.door import AnyEnv, admit, check_actions, translations, unused_masks
from sb3_extra.common.envs.finite import FiniteGuard
from sb3_extra.common.envs.masks import has_masks
from sb3_extra.common.envs.translation import ARRAYS, Actions, Observations, SpaceError, count_rows, leaves


class AdaptingAlgorithm(BaseAlgorithm):
    """The part of every algorithm that faces the environment."""

    #: Whether an environment's ``action_masks()`` is used without ``action_masks="method"``.
    _masks_unasked: ClassVar[bool] = False

    #: The environment's own spaces, where they differ from ``observation_space`` and ``action_space``.
    _own_observation_space: spaces.Space | None = None
    _own_action_space: spaces.Space | None = None
    _has_hinted_at_masks = False
    #: Whether ``predict`` must be given the environment's action masks.
    _uses_masks = False

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        *args: Any,
        action_masks: str | None = None,
        action_bins: int = 11,
        supported_action_spaces: tuple[type[spaces.Space], ...] = ARRAYS,
        **kwargs: Any,
    ) -> None:
        """Takes the environment as the user gave it. The other arguments are those of SB3's constructor.

        :param action_bins: The choices for each dimension of a Box inside a Dict or Tuple action.
        """
        check_int("n_bins", action_bins, 2)
        self.action_masks, self._action_bins = action_masks, action_bins
        if env is not None:
            env = self._admit(env)
            observations, actions = translations(env)
            self._own_observation_space = observations.own_space if observations else None
            if actions is not None:
                self._own_action_space, self._action_bins = actions.own_space, actions.n_bins
            check_actions(self._own_action_space or env.action_space, supported_action_spaces, type(self).__name__)
            self._uses_masks = self._masks_apply(env)
            if isinstance(env.observation_space, spaces.Dict) and policy in self.policy_aliases:
                policy = re.sub("^(Mlp|Cnn)", "MultiInput", str(policy))
        super().__init__(policy, env, *args, **kwargs)

    def _start_episodes(self) -> None:
        """Reset the environments, leaving any unfinished episodes behind."""
        assert self.env is not None
        self._last_obs = FiniteGuard(self.env, self._vec_normalize_env).reset(self.num_timesteps)  # type: ignore[assignment]
        self._last_episode_starts = np.ones(self.n_envs, dtype=bool)
        if self._vec_normalize_env is not None:
            self._last_original_obs = self._vec_normalize_env.get_original_obs()
        if not self._uses_masks and not self._has_hinted_at_masks and (source := unused_masks(self.env)):
            self._has_hinted_at_masks = True
            warnings.warn(
                f'The environment has action masks, which this model ignores. To obey them, pass `action_masks="{source}"`.',
                stacklevel=2,
            )

    def set_env(self, env: AnyEnv, force_reset: bool = True) -> None:
        """As in SB3, but the number of environments may change. Nothing changes if the spaces don't fit."""
        self._take_env(env, force_reset)
        self._on_new_env()

    def _take_env(self, source: AnyEnv, force_reset: bool) -> None:
        """The part of ``set_env`` that needs no networks, for ``load``."""
        env = self.wrap_env(source)
        if force_reset or env.num_envs != self.n_envs:
            self._last_obs = None
        self.env, self.n_envs, self._vec_normalize_env = env, env.num_envs, unwrap_vec_normalize(env)
        self._uses_masks = self._masks_apply(env)

    def _admit(self, source: AnyEnv) -> VecEnv:
        return admit(source, self.action_masks, self._action_bins, masks_unasked=self._masks_unasked)

    def wrap_env(self, env: AnyEnv) -> VecEnv:
        """Any environment as this model sees its own: a ``VecEnv`` with its spaces and masks, as SB3's evaluation needs."""
        env = self._admit(env)
        check_for_correct_spaces(env, self.observation_space, self.action_space)
        actions = translations(env)[1] or Actions(env.action_space, self._action_bins)
        if list(leaves(actions.own_space)) != list(leaves(self._actions.own_space)):
            raise SpaceError(f"Action spaces do not match: {self._actions.own_space} != {actions.own_space}")
        return env

    def _masks_apply(self, env: VecEnv) -> bool:
        return self.action_masks is not None or (self._masks_unasked and has_masks(env))

    @functools.cached_property
    def _observations(self) -> Observations:
        return Observations(self._own_observation_space or self.observation_space)

    @functools.cached_property
    def _actions(self) -> Actions:
        return Actions(self._own_action_space or self.action_space, self._action_bins)

    def _on_new_env(self) -> None:
        """Fit whatever depends on the environments to the ones that ``set_env`` was given."""

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """As in SB3, with sb3-contrib's ``action_masks``, from the environment's own observations to its own actions.

        A batch has Gymnasium's form, in which a Dict or a Tuple holds a batch of each of its parts.
        """
        observation, action_masks = self._read_with_masks(observation, action_masks)
        actions, state = self._predict(observation, state, episode_start, deterministic, action_masks)
        return self._actions.to_env(actions), state

    def _read_with_masks(self, observation: Any, action_masks: Any) -> tuple[Any, np.ndarray | None]:
        """What a user passes, in the form that ``_predict`` takes."""
        observation = self._observations.read(observation)
        if action_masks is None and self.action_masks == "observation":
            action_masks = self._actions.masks_in(observation)
        if action_masks is not None:
            action_masks = self._actions.masks(action_masks, count_rows(observation, self.observation_space))
        elif self._uses_masks:
            warnings.warn(
                "This model was trained with action masks, but predict() got none and may pick an illegal action. Pass "
                "`action_masks=`, and evaluate with sb3_contrib.common.maskable's evaluate_policy or MaskableEvalCallback.",
                stacklevel=3,
            )
        return observation, action_masks

    def _predict(
        self, observation: Any, state: Any, episode_start: np.ndarray | None, deterministic: bool, masks: np.ndarray | None
    ) -> tuple[np.ndarray, Any]:
        """``predict`` in SB3's spaces. ``masks`` are checked booleans of shape (rows, choices), also for one observation."""
        if masks is not None:
            raise ValueError(f"{type(self).__name__} takes no `action_masks`.")
        return self.policy.predict(observation, state, episode_start, deterministic)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_observations", "_actions"]
