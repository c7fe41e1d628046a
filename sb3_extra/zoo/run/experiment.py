"""rl-zoo's ``ExperimentManager``, given checked settings and with its evaluation mended."""

import argparse
import contextlib
import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_extra.common.base.algorithm import copy_settings
from sb3_extra.common.envs.door import flat_observations, vectorize, warn_of_text
from sb3_extra.common.envs.layers import normalizer_statistics
from sb3_extra.common.evaluation.playing import MAX_EPISODE_STEPS
from sb3_extra.common.nets.activations import get_activation
from sb3_extra.zoo.config.environments import choose_policy
from sb3_extra.zoo.config.settings import evaluate, without_unset

_EVAL_SEED_OFFSET = 1_000_000
_NORMALIZER_OPTIONS = ("norm_obs", "norm_obs_keys", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")


def _wrap(wrapper: Callable[[gym.Env], gym.Env] | None, env: gym.Env) -> gym.Env:
    try:
        wrapped = wrapper(env) if wrapper else env
        warn_of_text(wrapped.observation_space)
        return flat_observations(wrapped)
    except BaseException:
        env.close()  # Its monitor has a file open.
        raise


class Experiment(ExperimentManager):
    """Builds the environments and the model of one config. It writes no files until ``setup_experiment``.

    :param settings: From ``load_settings``.
    :param normalizer: A saved ``VecNormalize``, from whose statistics and options the environments' own start.
    :param is_vector: Whether the id's entry point makes a vectorised environment, which is then taken as it comes.
    :param options: ``ExperimentManager``'s own.
    """

    def __init__(
        self,
        algo: str,
        env_id: str,
        settings: dict[str, Any],
        normalizer: VecNormalize | None = None,
        is_vector: bool = False,
        **options: Any,
    ) -> None:
        defaults: dict[str, Any] = {"args": argparse.Namespace(), "log_folder": "logs", "verbose": 0, "log_interval": -1}
        super().__init__(algo=algo, env_id=env_id, **defaults | options)
        self.settings, self.normalizer, self.is_vector = without_unset(settings), normalizer, is_vector
        self.opened: list[VecEnv] = []
        self.chosen_policy = settings.get("policy")
        # rl-zoo would evaluate on the seeds that it trains on.
        self.eval_seed = (self.seed + _EVAL_SEED_OFFSET) % 2**31
        # rl-zoo evaluates without a config's env_kwargs, so on another task than it trains on.
        self.eval_env_kwargs = dict(self.eval_env_kwargs or settings.get("env_kwargs") or {})
        if gym.spec(env_id).max_episode_steps is None and not (self._is_atari or is_vector):
            # Otherwise a policy that never loses, or that walks into a wall for ever, would hang its evaluation.
            self.eval_env_kwargs.setdefault("max_episode_steps", MAX_EPISODE_STEPS)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return copy_settings(self.settings), OrderedDict(sorted(self.settings.items()))

    def prepare(self) -> None:
        """Turn the settings into objects, so that ``create_envs`` and ``new_model`` work."""
        self._hyperparams, self.env_wrapper, self.callbacks, self.vec_env_wrapper = self._preprocess_hyperparams(
            copy_settings(self.settings)
        )

    def training_env(self, no_log: bool) -> VecEnv:
        return self.create_envs(1 if self.algo == "ars" else self.n_envs, no_log=no_log)

    def new_model(self, env: VecEnv) -> BaseAlgorithm:
        arguments = self._preprocess_action_noise(dict(self._hyperparams), {}, env)
        return ALGOS[self.algo](env=env, seed=self.seed, verbose=self.verbose, device=self.device, **arguments)

    def learn(self, model: BaseAlgorithm) -> None:
        """As rl-zoo's, but an interruption reaches the caller, and no callback is ended twice."""
        arguments: dict[str, Any] = {"callback": self.callbacks}
        if self.log_interval != -1:
            arguments["log_interval"] = self.log_interval if self.log_interval > 0 else None
        if self.algo == "ars" and self.n_envs > 1:
            twin = copy.copy(self)  # It is pickled, so it must hold no open file.
            vars(twin).update(opened=[], callbacks=[], evaluator=None, report=None)
            arguments["async_eval"] = AsyncEval([lambda: twin.create_envs(1, no_log=True)] * self.n_envs, model.policy)
        model.learn(self.n_timesteps, **arguments)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        stock = self.vec_env_class, self.env_wrapper

        def open_vector(makers: list[Callable[[], gym.Env]]) -> VecEnv:
            make: Any = gym.spec(self.env_name.gym_id).entry_point
            kwargs = self.eval_env_kwargs if eval_env else self.env_kwargs
            self.opened.append(vectorize(make(**kwargs)) if self.is_vector else stock[0](makers))
            return self.opened[-1]

        self.vec_env_class, self.env_wrapper = open_vector, partial(_wrap, self.env_wrapper)  # type: ignore[assignment]
        try:
            env = super().create_envs(n_envs, eval_env, no_log)
        finally:
            self.vec_env_class, self.env_wrapper = stock
        if eval_env:
            env.seed(self.eval_seed)
        return env

    def close(self) -> None:
        """Close every environment that was made."""
        while self.opened:
            with contextlib.suppress(EOFError, OSError):  # A signal may have ended SubprocVecEnv's workers.
                self.opened.pop().close()

    def _preprocess_normalization(self, hyperparams: dict[str, Any]) -> dict[str, Any]:
        own = copy.copy(evaluate("normalize", hyperparams.get("normalize")))
        hyperparams = super()._preprocess_normalization(hyperparams)
        # rl-zoo would overrule a `gamma` under `normalize`.
        self.normalize_kwargs |= own if isinstance(own, dict) else {}
        return hyperparams

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        saved = self.normalizer
        if saved is None and not self.normalize:
            return env
        options = {name: getattr(saved, name) for name in _NORMALIZER_OPTIONS if saved is not None} | self.normalize_kwargs
        options |= {"training": False, "norm_reward": False} if eval_env else {}
        env = VecNormalize(env, **options)
        vars(env).update({} if saved is None else normalizer_statistics(saved))
        return env

    def _preprocess_action_noise(
        self, hyperparams: dict[str, Any], saved_hyperparams: dict[str, Any], env: VecEnv
    ) -> dict[str, Any]:
        # This is rl-zoo's last step before the constructor, and the first that sees the wrapped environment.
        if "policy" not in hyperparams:
            self.chosen_policy = choose_policy(ALGOS[self.algo], env.observation_space)
            hyperparams["policy"] = saved_hyperparams["policy"] = self.chosen_policy
        if env.unwrapped.has_attr("obs_rms"):
            warnings.warn(
                "NormalizeObservation's statistics aren't saved with the model. Use `normalize: true`.", stacklevel=2
            )
        if "activation_fn" in (policy_kwargs := hyperparams.get("policy_kwargs") or {}):
            hyperparams["policy_kwargs"] = policy_kwargs | {"activation_fn": get_activation(policy_kwargs["activation_fn"])}
        hyperparams = super()._preprocess_action_noise(hyperparams, saved_hyperparams, env)
        return {key: value for key, value in hyperparams.items() if key not in ("noise_type", "noise_std")}
