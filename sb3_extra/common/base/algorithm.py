"""The behaviour that every algorithm here adds to SB3's."""

import contextlib
import copy
import functools
import re
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import check_for_correct_spaces, configure_logger
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_extra.common.checks import check_choice, check_int, check_number, check_schedule
from sb3_extra.common.envs.door import AnyEnv, admit, check_actions, translations, unused_masks
from sb3_extra.common.envs.finite import FiniteGuard
from sb3_extra.common.envs.masks import MASK_SOURCES, has_masks
from sb3_extra.common.envs.translation import ARRAYS, Actions, Observations, SpaceError, count_rows, leaves
from sb3_extra.common.evaluation.auto_learn import EVALUATIONS_PER_BUDGET, AutoLearnCallback
from sb3_extra.common.evaluation.progress import AutoRun
from sb3_extra.common.evaluation.report import Report
from sb3_extra.common.fast.runtime import training_runtime
from sb3_extra.common.saving.environment import SavedEnvironment
from sb3_extra.common.saving.files import Target
from sb3_extra.common.saving.load import load_as
from sb3_extra.common.saving.read import MAX_SIZE
from sb3_extra.common.saving.write import FORMAT_VERSION, save_model

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="ExtraAlgorithm")


def copy_settings(settings: dict[str, Any] | None) -> dict[str, Any]:
    """Copy nested keyword arguments, which SB3's constructors would change in place."""
    return {key: copy_settings(value) if type(value) is dict else value for key, value in (settings or {}).items()}


def callback_list(callback: MaybeCallback) -> list[BaseCallback]:
    if isinstance(callback, list):
        return list(callback)
    return [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]


def _without_numpy_scalars(value: Any) -> Any:
    if isinstance(value, dict):
        value = copy.copy(value)  # Keeps the versions that torch attaches to a state_dict.
        value.update({key: _without_numpy_scalars(item) for key, item in value.items()})
    elif type(value) in (list, tuple):
        value = type(value)(map(_without_numpy_scalars, value))
    return value.item() if isinstance(value, np.generic) else value


class ExtraAlgorithm(BaseAlgorithm):
    """List this before ``OffPolicyAlgorithm`` or ``OnPolicyAlgorithm`` among an algorithm's bases.

    A subclass stores each constructor argument under its own name, and calls ``_check_settings`` first in
    ``_setup_model``, because ``load`` skips the constructor's arguments.
    """

    #: The step budget of ``learn()``.
    default_timesteps: ClassVar[int] = 100_000
    _default_log_interval: ClassVar[int] = 4

    #: Whether an environment's ``action_masks()`` is used without ``action_masks="method"``.
    _masks_unasked: ClassVar[bool] = False

    #: The outcome of the last ``learn()``, if it had no step count.
    report: Report | None = None
    gamma: float
    #: The environment's own spaces, where they differ from ``observation_space`` and ``action_space``.
    _own_observation_space: spaces.Space | None = None
    _own_action_space: spaces.Space | None = None
    _has_hinted_at_masks = False
    #: Whether ``predict`` must be given the environment's action masks.
    _uses_masks = False
    #: Set while ``learn()`` runs without a step count.
    _auto_run: AutoRun | None = None
    #: What must be undone when ``learn`` ends, however it ends.
    _cleanup: contextlib.ExitStack
    _learn_arguments: dict[str, Any]
    #: The checkpoints that this model goes on from.
    _checkpoint_ids: tuple[str, ...] = ()
    #: What the last ``save`` recorded, or the zip that was loaded.
    _environment = SavedEnvironment()
    #: Whether ``self.env`` is where the episodes run, so that its state is worth restoring.
    _resumes_mid_episode: ClassVar[bool] = True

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
        self._format_version = FORMAT_VERSION  # For a zip that SB3's own functions write, which has no manifest.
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

    def learn(  # type: ignore[override]
        self: SelfAlgorithm,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | Literal["auto"] | None = "auto",
        tb_log_name: str | None = None,
        reset_num_timesteps: bool | None = None,
        progress_bar: bool | None = None,
    ) -> SelfAlgorithm:
        """Train, and return the model. With ``total_timesteps``, everything is as in SB3.

        Without it, train until the environment's ``reward_threshold`` is clearly reached or, where it has none, until
        the score stops improving, and for at most ``default_timesteps`` more steps. The model ends on its best policy,
        and has a ``report``. The step count goes on by default, and ``progress_bar=False`` hides the live line.
        """
        if self.env is None:
            raise ValueError("This model has no environment. Call `set_env(env)`, or pass `env=` to `load`.")
        automatic, run = total_timesteps is None, None
        if reset_num_timesteps is None:
            reset_num_timesteps = not automatic
        if total_timesteps is None:
            total_timesteps = self.default_timesteps
            check_number("default_timesteps", total_timesteps, 1)
            run = AutoRun(max(int(total_timesteps) // EVALUATIONS_PER_BUDGET, 1))
        check_number("total_timesteps", total_timesteps, 0)
        arguments = {
            "log_interval": self._default_log_interval if log_interval == "auto" else log_interval,
            "tb_log_name": tb_log_name or type(self).__name__,
            "progress_bar": progress_bar if automatic else bool(progress_bar),
        }
        return self._run(run, callback, total_timesteps, reset_num_timesteps, arguments)

    def _run(
        self: SelfAlgorithm, run: AutoRun | None, callback: MaybeCallback, steps: int, reset: bool, arguments: dict[str, Any]
    ) -> SelfAlgorithm:
        """``learn`` with its defaults settled, which is also where a resumed run comes in."""
        self._auto_run, self._learn_arguments, self.report = run, arguments, None
        try:
            with training_runtime(self._wants_threads()), contextlib.ExitStack() as self._cleanup:
                if run is not None:
                    watcher = AutoLearnCallback(run, self._uses_masks, arguments["progress_bar"])
                    self._cleanup.callback(watcher.close)
                    callback, arguments = [watcher, *callback_list(callback)], arguments | {"progress_bar": False}
                self._learn(total_timesteps=steps, callback=callback, reset_num_timesteps=reset, **arguments)
        except BaseException:
            # The environment may be a step ahead of what was stored, so the next call starts new episodes.
            self._last_obs = None
            raise
        finally:
            self._auto_run = None
        return self

    def _learn(self, **arguments: Any) -> None:
        """The training loop, with all the arguments of SB3's ``learn``."""
        super().learn(**arguments)  # type: ignore[safe-super]

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps:
            self.num_timesteps, self._episode_num, self.ep_info_buffer = 0, 0, None
            self._current_progress_remaining = 1.0
        if reset_num_timesteps or self._last_obs is None:
            self._start_episodes()
        # SB3 names TensorBoard's folder by the same flag that resets the environment, which has been done above.
        custom_logger = self._custom_logger
        if not custom_logger:
            is_first = self._auto_run is not None and self._auto_run.start is None and not hasattr(self, "_logger")
            self.set_logger(configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps or is_first))
        try:
            return super()._setup_learn(total_timesteps, callback, False, tb_log_name, progress_bar)
        finally:
            self._custom_logger = custom_logger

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
        if self.env is None:
            self._environment.give_statistics(env)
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

    def _check_settings(self) -> None:
        """Raise an error that names the argument and the fix for any setting that can't work."""
        check_schedule("learning_rate", self.learning_rate)
        check_number("gamma", self.gamma, 0, 1)
        check_choice("action_masks", self.action_masks, (None, *MASK_SOURCES))

    def _wants_threads(self) -> bool:
        return False

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        check_choice("policy", policy_name, self.policy_aliases)
        return self.policy_aliases[policy_name]

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # A rollout can overshoot, and a linear learning rate must not follow it below zero.
        self._current_progress_remaining = max(1.0 - num_timesteps / total_timesteps, 0.0)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_auto_run", "_learn_arguments", "_cleanup", "_observations", "_actions"]

    def get_parameters(self) -> dict[str, dict]:
        # A NumPy scalar, say in optimizer_kwargs, would stop torch's weights-only loader.
        return {name: _without_numpy_scalars(state) for name, state in super().get_parameters().items()}

    def save(self, path: Target, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write an SB3 zip with a manifest. An earlier file stays whole unless this succeeds."""
        save_model(self, path, exclude, include)

    def _on_load(self, changed: Iterable[str]) -> None:
        """The last step of ``load``, with the names of the settings that it was given."""

    @classmethod
    def _upgrade(cls, data: dict[str, Any], tensors: dict[str, Any]) -> None:
        """Turn what a zip of format 1 holds into what today's code would have saved, in place.

        A setting that the zip lacks gets today's default, so give it here the value that keeps the old behaviour.

        :param data: The saved attributes.
        :param tensors: Each ``state_dict`` by its attribute's name, and lone tensors under ``pytorch_variables``.
        """

    @classmethod
    def load(  # type: ignore[override]
        cls: type[SelfAlgorithm],
        path: Target,
        env: AnyEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        allow_pickle: bool = True,
        max_size: float = MAX_SIZE,
        **kwargs: Any,
    ) -> SelfAlgorithm:
        """:func:`sb3_extra.load`, for a zip of this algorithm."""
        return load_as(cls, path, env, device, custom_objects, print_system_info, force_reset, allow_pickle, max_size, kwargs)
