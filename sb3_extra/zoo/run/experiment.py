"""rl-zoo's ``ExperimentManager``, given checked settings and with its evaluation mended."""

import argparse
import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

import gymnasium as gym
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_extra.common.base.algorithm import copy_settings
from sb3_extra.common.evaluation.playing import MAX_EPISODE_STEPS
from sb3_extra.common.nets.activations import get_activation
from sb3_extra.zoo.config.environments import choose_policy
from sb3_extra.zoo.config.settings import without_unset

_EVAL_SEED_OFFSET = 1_000_000


class Experiment(ExperimentManager):
    """Builds the environments and the model of one config. It writes no files until ``setup_experiment``.

    :param settings: From ``load_settings``.
    :param statistics: A saved ``VecNormalize`` for evaluation environments to use.
    :param options: ``ExperimentManager``'s own.
    """

    def __init__(
        self, algo: str, env_id: str, settings: dict[str, Any], statistics: Path | None = None, **options: Any
    ) -> None:
        defaults: dict[str, Any] = {"args": argparse.Namespace(), "log_folder": "logs", "verbose": 0, "log_interval": -1}
        super().__init__(algo=algo, env_id=env_id, **defaults | options)
        self.settings, self.statistics = without_unset(settings), statistics
        self.chosen_policy = settings.get("policy")
        # rl-zoo would evaluate on the seeds that it trains on.
        self.eval_seed = (self.seed + _EVAL_SEED_OFFSET) % 2**31
        # rl-zoo evaluates without a config's env_kwargs, so on another task than it trains on.
        self.eval_env_kwargs = dict(self.eval_env_kwargs or settings.get("env_kwargs") or {})
        if gym.spec(env_id).max_episode_steps is None and not self._is_atari:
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
            arguments["async_eval"] = AsyncEval([lambda: self.create_envs(1, no_log=True)] * self.n_envs, model.policy)
        model.learn(self.n_timesteps, **arguments)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        env = super().create_envs(n_envs, eval_env, no_log)
        if eval_env:
            env.seed(self.eval_seed)
        return env

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        if self.statistics is None:
            return super()._maybe_normalize(env, eval_env)
        env = VecNormalize.load(os.fspath(self.statistics), env)
        env.training = env.norm_reward = False
        return env

    def _preprocess_action_noise(
        self, hyperparams: dict[str, Any], saved_hyperparams: dict[str, Any], env: VecEnv
    ) -> dict[str, Any]:
        # This is rl-zoo's last step before the constructor, and the first that sees the wrapped environment.
        if "policy" not in hyperparams:
            self.chosen_policy = choose_policy(ALGOS[self.algo], env.observation_space)
            hyperparams["policy"] = saved_hyperparams["policy"] = self.chosen_policy
        if "activation_fn" in (policy_kwargs := hyperparams.get("policy_kwargs") or {}):
            hyperparams["policy_kwargs"] = policy_kwargs | {"activation_fn": get_activation(policy_kwargs["activation_fn"])}
        hyperparams = super()._preprocess_action_noise(hyperparams, saved_hyperparams, env)
        return {key: value for key, value in hyperparams.items() if key not in ("noise_type", "noise_std")}
