"""One DQN with a switch for each of its well-known improvements."""

import math
from collections import defaultdict
from functools import partial
from typing import Any, ClassVar, Literal

import torch as th
from gymnasium import spaces
from stable_baselines3 import dqn as sb3_dqn
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule, get_parameters_by_name

from sb3_extra.common.base.algorithm import copy_settings
from sb3_extra.common.buffers import Batch, PrioritizedReplayBuffer
from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.fast.numpy_backprop import NumpyPath
from sb3_extra.common.fast.optim import FlatOptimizer, TargetTracker
from sb3_extra.common.fast.runtime import maybe_compile
from sb3_extra.common.rl.support import buffer_range
from sb3_extra.dqn import settings
from sb3_extra.dqn.acting import EpsilonGreedy
from sb3_extra.dqn.losses import LOWEST_LOG_POLICY, Recipe, Step, dqn_step
from sb3_extra.dqn.numpy_step import NumpyStep
from sb3_extra.dqn.policies import CnnPolicy, DQNPolicy, MlpPolicy, MultiInputPolicy

_OUR_POLICIES = {sb3_dqn.MlpPolicy: MlpPolicy, sb3_dqn.CnnPolicy: CnnPolicy, sb3_dqn.MultiInputPolicy: MultiInputPolicy}


class DQN(EpsilonGreedy):
    """With no switch set, this is SB3's DQN, with the same arguments, defaults and attributes. See docs/dqn.md.

    :param gradient_steps: None makes one update for every four transitions, with any number of environments.
    :param max_grad_norm: Clip the gradient's norm. None doesn't.
    :param double_q: The online network picks the next action, and the target network values it.
    :param dueling: Q = V + A - mean(A).
    :param prioritized_replay: Replay transitions by their error, with exponents ``priority_alpha`` (0.5) and
        ``priority_beta`` (0.4, annealed to 1).
    :param noisy: Explore by noise on the weights, which starts at ``noisy_std`` (0.25).
    :param distribution: Learn the return's distribution, over ``n_atoms`` (32) atoms or quantiles.
    :param v_min: The lowest categorical atom, in the task's units. None follows the returns seen.
    :param v_max: The highest, likewise.
    :param munchausen: Use the Munchausen target, with scale ``munchausen_alpha`` (0.9) and temperature
        ``munchausen_tau`` (0.03).
    :param loss: For a scalar value. None is "huber".
    :param exploration_decay: How epsilon falls.
    :param exploration_eval_eps: The epsilon of ``predict(deterministic=False)``. None is the training one.
    :param burst_rate: The chance per step of holding a random action for a few steps. It falls to 0 over the run.
    :param max_grad_value: Clip each element of the gradient, before its norm.
    :param normalize_observations: Scale vector observations by statistics that are saved with the policy: by their
        deviation ("standard"), or by their extremes as published for SDAC ("range" or True).
    :param compile: Run the loss through ``torch.compile``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    default_timesteps = 200_000
    _evaluation_steps_per_step = 0.5
    _steps_per_update = 4
    _masks_unasked = True
    _default_width: ClassVar[int] = 64
    policy: DQNPolicy
    exploration_schedule: Schedule

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int | None = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = 1,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float | None = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool = False,
        dueling: bool = False,
        prioritized_replay: bool | None = None,
        priority_alpha: float | None = None,
        priority_beta: float | None = None,
        noisy: bool = False,
        noisy_std: float | None = None,
        distribution: Literal["categorical", "quantile"] | None = None,
        n_atoms: int | None = None,
        v_min: float | None = None,
        v_max: float | None = None,
        munchausen: bool = False,
        munchausen_alpha: float | None = None,
        munchausen_tau: float | None = None,
        loss: Literal["huber", "mse"] | None = None,
        exploration_decay: Literal["linear", "exponential"] = "linear",
        exploration_eval_eps: float | None = None,
        burst_rate: float = 0.0,
        max_grad_value: float | None = None,
        normalize_observations: bool | Literal["standard", "range"] = False,
        compile: bool = False,
    ) -> None:
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            train_freq,
            gradient_steps,  # type: ignore[arg-type]
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=copy_settings(replay_buffer_kwargs),
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,  # type: ignore[arg-type]
            policy_kwargs=copy_settings(policy_kwargs),
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            sde_support=False,
            support_multi_env=True,
            supported_action_spaces=(spaces.Discrete, spaces.MultiDiscrete),
        )
        self.target_update_interval = target_update_interval
        self.exploration_initial_eps, self.exploration_final_eps = exploration_initial_eps, exploration_final_eps
        self.exploration_fraction, self.exploration_decay = exploration_fraction, exploration_decay
        self.exploration_eval_eps, self.exploration_rate = exploration_eval_eps, 0.0
        self.burst_rate = burst_rate
        self.max_grad_norm, self.max_grad_value = max_grad_norm, max_grad_value
        self.double_q, self.dueling, self.loss = double_q, dueling, loss
        self.prioritized_replay, self.priority_alpha, self.priority_beta = prioritized_replay, priority_alpha, priority_beta
        self.noisy, self.noisy_std = noisy, noisy_std
        self.distribution, self.n_atoms, self.v_min, self.v_max = distribution, n_atoms, v_min, v_max
        self.munchausen, self.munchausen_alpha, self.munchausen_tau = munchausen, munchausen_alpha, munchausen_tau
        self.normalize_observations, self.compile = normalize_observations, compile
        self._n_calls = 0
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        super()._check_settings()
        settings.check_settings(self)

    def _network_arguments(self) -> dict[str, Any]:
        if not issubclass(self.policy_class, DQNPolicy):
            for name in ("dueling", "noisy", "distribution", "normalize_observations"):
                if getattr(self, name):
                    raise ValueError(f"`{name}` needs a policy that derives from sb3_extra.dqn.MlpPolicy, not from SB3's.")
            return {}
        return {
            "dueling": self.dueling,
            "noisy_std": (self.noisy_std or settings.NOISY_STD) if self.noisy else None,
            "distribution": self.distribution,
            "n_atoms": (self.n_atoms or settings.N_ATOMS) if self.distribution else 1,
            "normalize_observations": self.normalize_observations,
            "default_width": self._default_width,
        }

    def _setup_model(self) -> None:
        self.policy_class = _OUR_POLICIES.get(self.policy_class, self.policy_class)  # type: ignore[arg-type]
        super()._setup_model()
        self.q_net, self.q_net_target = self.policy.q_net, self.policy.q_net_target
        self.batch_norm_stats = get_parameters_by_name(self.q_net, ["running_"])
        self.batch_norm_stats_target = get_parameters_by_name(self.q_net_target, ["running_"])
        self._grid, self._support = ActionGrid(self.action_space).to(self.device), getattr(self.policy, "support", None)
        schedule = LinearSchedule if self.exploration_decay == "linear" else settings.ExponentialSchedule
        fraction = max(self.exploration_fraction, 1e-12)
        self.exploration_schedule = schedule(self.exploration_initial_eps, self.exploration_final_eps, fraction)
        self._optimizer = FlatOptimizer(self.policy.optimizer)
        self._tracker = TargetTracker(self._optimizer.weights, self.q_net_target.parameters(), (self.q_net, self.q_net_target))
        self._dqn_step = maybe_compile(dqn_step, self.compile, self.device)
        make = (
            partial(NumpyStep, self.q_net, self.q_net_target) if not self.compile and NumpyStep.can_train(self.q_net) else None
        )
        self._numpy = NumpyPath(make, [self._optimizer], [self._tracker])

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._tracker.update(self.tau)
        self.exploration_rate = self.exploration_schedule(self._annealing_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _recipe(self) -> Recipe:
        scale = settings.MUNCHAUSEN_ALPHA if self.munchausen_alpha is None else self.munchausen_alpha
        munchausen = (scale, self.munchausen_tau or settings.MUNCHAUSEN_TAU) if self.munchausen else None
        loss = self.distribution or self.loss or "huber"
        return Recipe(self.q_net, self.q_net_target, self._grid, self._support, loss, self.gamma, self.double_q, munchausen)

    def _fit_support(self, recipe: Recipe) -> None:
        assert self._support is not None
        low, high = buffer_range(self.replay_buffer, self._replay_normalizer, self.gamma)
        if recipe.munchausen is not None:
            # The bonus lowers the worse actions' values, and the entropy that it doesn't cancel raises all.
            scale, temperature = recipe.munchausen
            low += scale * LOWEST_LOG_POLICY
            high += (1 - scale) * temperature * math.log(self._grid.width) / max(1 - self.gamma, 1e-3)
        self._support.fit(low, high, self.v_min, self.v_max, self.q_net.heads() + self.q_net_target.heads())

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        recipe = self._recipe()
        if self._support is not None and self._support_is_due():
            self._fit_support(recipe)
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        self._optimizer.link()
        self._numpy.link(self.device)
        metrics = defaultdict(list)
        for batch in self._batches(gradient_steps, batch_size):
            step = self._update(recipe, batch)
            metrics["loss"].append(step.loss.detach())
            if step.clamped_mass is not None:
                metrics["clamped_mass"].append(step.clamped_mass)
        self._n_updates += gradient_steps
        means = self._record_means(metrics)
        if self._support is not None:
            self._record_support(
                self._support, means["clamped_mass"], gradient_steps, (self.v_min, self.v_max) != (None, None)
            )

    def _update(self, recipe: Recipe, batch: Batch) -> Step:
        in_numpy = self._numpy.steps if NumpyStep.can_follow(recipe, batch) else None
        step = (in_numpy or self._dqn_step)(recipe, batch._replace(indices=None) if self.compile else batch)
        # First, because it refuses errors that aren't finite while the weights are still whole.
        if batch.indices is not None:
            assert isinstance(self.replay_buffer, PrioritizedReplayBuffer) and step.errors is not None
            self.replay_buffer.update_priorities(batch.indices, step.errors)
        if in_numpy is None:
            self._optimizer.minimize(step.loss, self.max_grad_norm, self.max_grad_value)
        else:
            self._optimizer.step(self.max_grad_norm, self.max_grad_value)
        return step

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["q_net", "q_net_target", "batch_norm_stats", "batch_norm_stats_target", "exploration_schedule"]
        return [*super()._excluded_save_params(), *rebuilt, "_optimizer", "_tracker", "_dqn_step", "_numpy"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
