"""Collecting and replaying experience, for SDAC and the DQN family."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.base.algorithm import ExtraAlgorithm, copy_settings
from sb3_extra.common.buffers.replay_owner import ReplayOwner
from sb3_extra.common.checks import check_choice, check_flag, check_int, check_number
from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.envs.dict_obs import by_key
from sb3_extra.common.envs.finite import FiniteGuard
from sb3_extra.common.exploration.bursts import Bursts
from sb3_extra.common.fast.optim import FlatParameters
from sb3_extra.common.fast.quick_mlp import QuickMLP
from sb3_extra.common.fast.runtime import wants_threads
from sb3_extra.common.nets.obs_scaler import observe
from sb3_extra.common.rl.support import ClampWatch, Support, updates_until_refit


class ExtraOffPolicyAlgorithm(ExtraAlgorithm, ReplayOwner):
    """SB3's off-policy loop with a lean step, and without its ways of losing or inventing a transition."""

    _evaluation_steps_per_step: ClassVar[float] = 1.5

    #: With ``gradient_steps=None``, one update is made for so many transitions, however many environments there are.
    _steps_per_update: ClassVar[int] = 2

    burst_rate: float
    compile: bool
    normalize_observations: bool | str

    #: The size of the critic's unit of reward in the task's, which is not 1 behind ``VecNormalize``.
    _reward_unit = 1.0
    _updates_until_refit = 0
    _bursts: Bursts | None = None
    _quick: tuple[th.Tensor, QuickMLP | None] | None = None
    #: The widths that the policy was built with, so that a zip doesn't depend on today's default.
    _net_arch: Any = None

    def _check_settings(self) -> None:
        super()._check_settings()
        check_int("buffer_size", self.buffer_size, 1)
        check_int("batch_size", self.batch_size, 1)
        check_number("learning_starts", self.learning_starts, 0)
        check_number("tau", self.tau, 0, 1, above=True)
        check_choice("normalize_observations", self.normalize_observations, (False, True, "standard", "range"))
        check_number("burst_rate", self.burst_rate, 0, 1)
        check_flag("compile", self.compile)
        if self.gradient_steps is not None:
            check_int("gradient_steps", self.gradient_steps, -1)
        if isinstance(self.train_freq, list):
            self.train_freq = tuple(self.train_freq)
        self._convert_train_freq()
        assert isinstance(self.train_freq, TrainFreq)
        check_int("train_freq", self.train_freq.frequency, 1)
        if self.train_freq.unit == TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError("A `train_freq` in episodes needs a single environment. Give it in steps.")
        self._check_replay_settings()

    def _setup_model(self) -> None:
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        arguments = self._network_arguments()
        for name in arguments.keys() & self.policy_kwargs.keys():
            raise ValueError(f"`{name}` is an argument of {type(self).__name__} itself. Move it out of `policy_kwargs`.")
        arguments |= copy_settings(self.policy_kwargs)
        if self._net_arch is not None:
            arguments.setdefault("net_arch", self._net_arch)
        self._clamp_watch = ClampWatch()
        self.policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **arguments)
        self.policy.to(self.device)
        self._net_arch = getattr(self.policy, "net_arch", None)
        if self.env is not None:
            self._on_new_env()

    def _network_arguments(self) -> dict[str, Any]:
        """The model's own settings that its policy must be built with."""
        raise NotImplementedError

    def _on_new_env(self) -> None:
        self._quick = None
        self._fit_buffer_to_env()

    def _wants_threads(self) -> bool:
        return wants_threads(self.policy, self.batch_size)

    def _learn(self, total_timesteps: int, callback: Any, log_interval: int | None, **arguments: Any) -> None:  # type: ignore[override]
        self._check_room(total_timesteps)
        self._quick = None
        total_timesteps, callback = self._setup_learn(total_timesteps, callback, **arguments)
        self._annealing_remaining = 1.0 if arguments["reset_num_timesteps"] else self._annealing_remaining
        callback.on_training_start(locals() | arguments, globals())
        assert self.env is not None and self.replay_buffer is not None and isinstance(self.train_freq, TrainFreq)
        while self.num_timesteps < total_timesteps:
            rollout = self.collect_rollouts(
                self.env, callback, self.train_freq, self.replay_buffer, self.action_noise, self.learning_starts, log_interval
            )
            if not rollout.continue_training:
                break
            if self.num_timesteps > self.learning_starts and self._can_sample():
                n_updates = self._updates_due(rollout.episode_timesteps)
                if n_updates > 0:
                    self.train(gradient_steps=n_updates, batch_size=self.batch_size)
        callback.on_training_end()

    def _updates_due(self, n_collected: int) -> int:
        if self.gradient_steps is None:
            return self.num_timesteps // self._steps_per_update - (self.num_timesteps - n_collected) // self._steps_per_update
        return n_collected if self.gradient_steps < 0 else self.gradient_steps

    def _start_episodes(self) -> None:
        self._cut_episodes()
        super()._start_episodes()

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """As in SB3, whose names the local variables keep because callbacks read them."""
        callback.on_rollout_start()
        guard = FiniteGuard(env, self._vec_normalize_env)
        num_collected_steps, num_collected_episodes, continue_training = 0, 0, True
        seen = []
        while continue_training and should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            seen.append(self._last_obs)
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = guard.step(actions, self.num_timesteps + env.num_envs)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            callback.update_locals(locals())
            # The step has happened, so it is stored even when a callback stops the run.
            continue_training = bool(callback.on_step())
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._annealing_remaining = min(self._annealing_remaining, self._current_progress_remaining)
            self._on_step()
            self._update_info_buffer(infos, dones)
            for index in dones.nonzero()[0].tolist():
                num_collected_episodes += 1
                self._episode_num += 1
                if action_noise is not None:
                    action_noise.reset(**({"indices": [index]} if env.num_envs > 1 else {}))
                if log_interval and self._episode_num % log_interval == 0:
                    self.dump_logs()
        if self.normalize_observations:
            observe(self.policy.preprocess, seen)  # type: ignore[arg-type]
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        normalizer = self._replay_normalizer
        obs, stored_obs = self._last_obs, new_obs
        if normalizer is not None:
            obs, stored_obs, reward = self._last_original_obs, normalizer.get_original_obs(), normalizer.old_reward
        next_obs = stored_obs
        for index in dones.nonzero()[0].tolist():
            if (last := infos[index].get("terminal_observation")) is None:
                continue
            if next_obs is stored_obs:
                next_obs = copy.deepcopy(stored_obs)
            for key, value in by_key(last if normalizer is None else normalizer.unnormalize_obs(last)).items():
                by_key(next_obs)[key][index] = value
        replay_buffer.add(obs, next_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
        self._last_obs, self._last_original_obs = new_obs, stored_obs

    def _with_bursts(
        self, choose: Callable[[], np.ndarray], grid: ActionGrid, warming_up: bool, masks: np.ndarray | None = None
    ) -> np.ndarray:
        """The bins to collect with: those of ``choose``, or a burst's. The warm-up is all bursts."""
        if not self.burst_rate:
            return choose()
        if self._bursts is None or len(self._bursts.left) != self.n_envs:
            self._bursts = Bursts(np.zeros((self.n_envs, grid.n_dims), np.int64), [0] * self.n_envs)
        return self._bursts.interrupt(choose, grid, 1.0 if warming_up else self.burst_rate * self._annealing_remaining, masks)

    def _quick_network(self, weights: FlatParameters) -> QuickMLP | None:
        """The acting network in NumPy, if it can be had, made again whenever the weights have moved."""
        if self._quick is None or self._quick[0] is not weights.data:
            self._quick = weights.data, self._make_quick_network()
        return self._quick[1]

    def _make_quick_network(self) -> QuickMLP | None:
        raise NotImplementedError

    def _as_tensor(self, obs: Any) -> Any:
        """A batch of observations straight from the environment, on the model's device."""
        if isinstance(obs, dict):
            return {key: self._as_tensor(part) for key, part in obs.items()}
        tensor = th.from_numpy(obs)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    def _record_means(self, metrics: dict[str, list[th.Tensor]]) -> dict[str, float]:
        """Log the mean of each metric over the updates of one ``train`` call."""
        means = {name: sum(map(th.Tensor.item, values)) / len(values) for name, values in metrics.items()}
        for name, mean in means.items():
            self.logger.record(f"train/{name}", mean)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        return means

    def _support_is_due(self) -> bool:
        return self._updates_until_refit <= 0

    def _record_support(self, support: Support, clamped_mass: float, n_updates: int, set_by_hand: bool) -> None:
        """Log the atoms' ends in the task's units and what they cut off, and count down to the next fit."""
        if self._support_is_due():
            self._updates_until_refit = updates_until_refit(self.replay_buffer.size() * self.n_envs)
        self._updates_until_refit -= n_updates
        normalizer = self._vec_normalize_env
        self._reward_unit = 1.0 if normalizer is None else float(normalizer.unnormalize_reward(np.ones(())))
        for name, end in zip(("v_min", "v_max"), support.ends.tolist(), strict=True):
            self.logger.record(f"train/{name}", end * self._reward_unit)
        if set_by_hand:
            self._clamp_watch.observe(clamped_mass, n_updates, support)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_clamp_watch", "_quick"]
