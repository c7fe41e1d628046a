"""One DQN with a switch for each of its well-known improvements."""

import math
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.utils import LinearSchedule, get_parameters_by_name

from sb3_extra.common.base.algorithm import copy_settings
from sb3_extra.common.base.beliefs import DistributionalAlgorithm
from sb3_extra.common.buffers import Batch
from sb3_extra.common.envs.door import AnyEnv
from sb3_extra.common.exploration.counts import Counts
from sb3_extra.common.exploration.epsilon import epsilon_greedy
from sb3_extra.common.exploration.stuck import Stuck
from sb3_extra.common.fast.descent import Descent, move_target
from sb3_extra.common.nets.extractors import has_channels_last
from sb3_extra.common.nets.grid_policy import to_batch
from sb3_extra.common.rl.legal import among_legal
from sb3_extra.common.rl.returns import project
from sb3_extra.common.rl.shifts import Shift
from sb3_extra.dqn import settings
from sb3_extra.dqn.networks import action_values, best_bins, outputs_of
from sb3_extra.dqn.policies import (
    CnnLstmPolicy,
    CnnPolicy,
    DQNPolicy,
    MlpLstmPolicy,
    MlpPolicy,
    MultiInputLstmPolicy,
    MultiInputPolicy,
    our_policy,
)
from sb3_extra.dqn.update import LOWEST_LOG_POLICY, UpdateSettings, action_gaps, gap_penalties, pick, update


class DQN(DistributionalAlgorithm):
    """With no switch set, this is SB3's DQN, with the same arguments, defaults and attributes. See docs/dqn.md.

    :param gradient_steps: None makes one update for every four transitions, with any number of environments, and the
        target then moves between those updates.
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
    :param burst_when_stuck: After an episode whose return equals the worst so far, the next is all bursts. The chance of
        that falls from 1 likewise.
    :param untried_bonus: While collecting, favour the actions that have been tried least in this very observation. It
        falls likewise.
    :param min_anneal_steps: Exploration and the priorities' exponent follow a run of at least so many steps, so that a
        short first ``learn`` doesn't use them up.
    :param learning_rate_decay: The share of the learning rate that is lost, linearly, over each call of ``learn``.
    :param cut_returns: End an n-step return before the first action that wasn't the greedy one when it was last replayed.
    :param advantage_learning: Lower an action's target by this share of its gap to the best action, which widens the gaps.
    :param layer_norm: Put a LayerNorm in each hidden layer.
    :param image_shift: With ``CnnPolicy``, move every other replayed image by up to so many cells.
    :param weight_decay: Each update takes this share, times the learning rate, from every weight, as AdamW does.
    :param max_grad_value: Clip each element of the gradient, before its norm.
    :param normalize_observations: Scale vector observations by statistics that are saved with the policy: by their
        deviation ("standard"), or by their extremes as published for SDAC ("range" or True). "all" is "standard", and also
        scales each cell of a byte image that is under 16 cells a side.
    :param sequence_length: With an LSTM policy, the steps of a replayed stretch (32). Half of them go into the batch.
    :param burn_in: The steps before a stretch that the LSTM runs through first (16).
    :param action_masks: Where the legal actions come from: "method", "info" or "observation". None uses the
        environment's ``action_masks()`` if it has one.
    :param cvar: Train and act for the mean of this worst share of the returns from each state on. 1 is the mean.
    :param compile: Run the whole update through ``torch.compile``.
    :param shortcuts: False calls every module and optimizer at every step, in place of replaying a recording of them.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        "MlpLstmPolicy": MlpLstmPolicy,
        "CnnLstmPolicy": CnnLstmPolicy,
        "MultiInputLstmPolicy": MultiInputLstmPolicy,
    }
    default_timesteps = 200_000
    _steps_per_update = 4
    _masks_unasked = True
    _default_width: ClassVar[int] = 64
    policy: DQNPolicy
    exploration_schedule: Schedule
    _counts: Counts | None = None
    #: The remaining progress when the current call of ``learn`` began.
    _remaining_at_start = 1.0

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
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
        burst_when_stuck: bool = False,
        untried_bonus: float = 0.0,
        min_anneal_steps: int = 0,
        learning_rate_decay: float = 0.0,
        cut_returns: bool = False,
        advantage_learning: float = 0.0,
        layer_norm: bool = False,
        image_shift: int = 0,
        weight_decay: float = 0.0,
        max_grad_value: float | None = None,
        normalize_observations: bool | Literal["standard", "range", "all"] = False,
        sequence_length: int | None = None,
        burn_in: int | None = None,
        action_masks: Literal["method", "info", "observation"] | None = None,
        cvar: float = 1.0,
        compile: bool = False,
        shortcuts: bool = True,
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
            sequence_length=sequence_length,
            burn_in=burn_in,
            action_masks=action_masks,
            support_multi_env=True,
            supported_action_spaces=(spaces.Discrete, spaces.MultiDiscrete),
        )
        self.target_update_interval = target_update_interval
        self.exploration_initial_eps, self.exploration_final_eps = exploration_initial_eps, exploration_final_eps
        self.exploration_fraction, self.exploration_decay = exploration_fraction, exploration_decay
        self.exploration_eval_eps, self.exploration_rate = exploration_eval_eps, 0.0
        self.burst_rate, self.untried_bonus, self.min_anneal_steps = burst_rate, untried_bonus, min_anneal_steps
        self.burst_when_stuck, self._stuck, self.learning_rate_decay = burst_when_stuck, Stuck(), learning_rate_decay
        self.cut_returns, self.advantage_learning, self.layer_norm = cut_returns, advantage_learning, layer_norm
        self.image_shift, self.weight_decay = image_shift, weight_decay
        self.max_grad_norm, self.max_grad_value = max_grad_norm, max_grad_value
        self.double_q, self.dueling, self.loss = double_q, dueling, loss
        self.prioritized_replay, self.priority_alpha, self.priority_beta = prioritized_replay, priority_alpha, priority_beta
        self.noisy, self.noisy_std = noisy, noisy_std
        self.distribution, self.n_atoms, self.v_min, self.v_max = distribution, n_atoms, v_min, v_max
        self.munchausen, self.munchausen_alpha, self.munchausen_tau = munchausen, munchausen_alpha, munchausen_tau
        self.normalize_observations, self.compile, self.shortcuts = normalize_observations, compile, shortcuts
        self._n_calls = 0
        self.cvar = cvar
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        super()._check_settings()
        settings.check_settings(self)

    def _network_arguments(self) -> dict[str, Any]:
        if not issubclass(self.policy_class, DQNPolicy):
            for name in ("dueling", "noisy", "distribution", "normalize_observations", "layer_norm"):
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
            **({} if self.cvar == 1 else {"cvar": self.cvar}),
            **({"layer_norm": True} if self.layer_norm else {}),
        }

    def _setup_model(self) -> None:
        self.policy_class = our_policy(self.policy_class)
        super()._setup_model()
        if self.weight_decay:
            settings.add_weight_decay(self)
        self.q_net, self.q_net_target = self.policy.q_net, self.policy.q_net_target
        self.batch_norm_stats = get_parameters_by_name(self.q_net, ["running_"])
        self.batch_norm_stats_target = get_parameters_by_name(self.q_net_target, ["running_"])
        schedule = LinearSchedule if self.exploration_decay == "linear" else settings.ExponentialSchedule
        fraction = max(self.exploration_fraction, 1e-12)
        self.exploration_schedule = schedule(self.exploration_initial_eps, self.exploration_final_eps, fraction)
        self._counts = (self._counts or Counts.none(self._grid)) if self.untried_bonus else None
        if not self.burst_when_stuck:
            self._stuck = Stuck()

    def _start_episodes(self) -> None:
        super()._start_episodes()
        self._stuck = Stuck(self._stuck.worst)

    def _store_transition(
        self, replay_buffer: ReplayBuffer, buffer_action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any
    ) -> None:
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        if self.burst_when_stuck:
            normalizer = self._vec_normalize_env
            self._stuck.step(reward if normalizer is None else normalizer.old_reward, dones, self._annealing_remaining)

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        planned = self._total_timesteps
        total_timesteps, callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        # A resumed run keeps its plan.
        if (reset_num_timesteps or total_timesteps != planned) and total_timesteps > self.num_timesteps:
            self._remaining_at_start = 1 - self.num_timesteps / total_timesteps
        return total_timesteps, callback

    def _rate_now(self) -> float:
        share_done = max(1 - self._current_progress_remaining / self._remaining_at_start, 0)
        return super()._rate_now() * (1 - self.learning_rate_decay * share_done)

    def _best_bins(self, bonus: np.ndarray | None) -> np.ndarray:
        choose = self._shortcuts.forward(best_bins, self.policy, self.policy.q_net, self._grid, True)
        return choose(self._network_input, self._last_masks, bonus).cpu().numpy()

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        warming_up = self.num_timesteps < learning_starts
        epsilon = 1.0 if warming_up else self.exploration_rate
        counts, bonus = self._counts, None
        if counts is not None:
            slots = counts.find(self._last_obs)
            bonus = counts.bonus(slots, self.untried_bonus * self._annealing_remaining)
        choose = partial(epsilon_greedy, partial(self._best_bins, bonus), self._grid, n_envs, epsilon, self._last_masks)
        bins = self._with_bursts(choose, self.burst_rate, warming_up, self._stuck.is_exploring)
        if counts is not None:
            counts.add(slots, bins)
        actions = self._grid.to_env(bins)
        return actions, actions

    @th.inference_mode()
    def _predict(
        self, observation: Any, state: Any, episode_start: np.ndarray | None, deterministic: bool, masks: np.ndarray | None
    ) -> tuple[np.ndarray, Any]:
        """Each row of a batch draws its own epsilon."""
        obs, several = to_batch(self.policy, observation)
        if isinstance(self.policy, DQNPolicy):
            obs, state = self.policy.in_context(obs, state, episode_start)
        legal = None if masks is None else th.as_tensor(masks, device=self.device)
        best = best_bins(self.policy, self.policy.q_net, self._grid, not deterministic, obs, legal).cpu().numpy()
        epsilon = self.exploration_rate if self.exploration_eval_eps is None else self.exploration_eval_eps
        actions = self._grid.to_env(
            epsilon_greedy(lambda: best, self._grid, len(best), 0 if deterministic else epsilon, masks)
        )
        return actions if several else actions.squeeze(axis=0), state

    def _on_step(self) -> None:
        self._n_calls += 1
        if self.gradient_steps is not None and self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._move_target()
        self.exploration_rate = self.exploration_schedule(self._annealing_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _move_target(self) -> None:
        self._shortcuts.forward(move_target, self.policy.q_net, self.policy.q_net_target, self.tau)()

    def _optimizers(self) -> list[th.optim.Optimizer]:
        return [self.policy.optimizer]

    def _munchausen(self) -> tuple[float, float] | None:
        scale = settings.MUNCHAUSEN_ALPHA if self.munchausen_alpha is None else self.munchausen_alpha
        return (scale, self.munchausen_tau or settings.MUNCHAUSEN_TAU) if self.munchausen else None

    def _has_ends_by_hand(self) -> bool:
        return (self.v_min, self.v_max) != (None, None)

    def _fit_support(self) -> None:
        assert self._support is not None
        low, high = self._replay.return_range(self.gamma)
        if (munchausen := self._munchausen()) is not None:
            # The bonus lowers the worse actions' values, and the entropy that it doesn't cancel raises all.
            scale, temperature = munchausen
            low += scale * LOWEST_LOG_POLICY
            high += (1 - scale) * temperature * math.log(self._grid.width) / max(1 - self.gamma, 1e-3)
        self._support.fit(low, high, self.v_min, self.v_max, self.q_net.atom_weights() + self.q_net_target.atom_weights())

    def _update_settings(self) -> UpdateSettings:
        loss, clipping = self.distribution or self.loss or "huber", (self.max_grad_norm, self.max_grad_value)
        target = self.gamma, self.double_q, self._munchausen()
        cuts = self.cut_returns and self.n_steps > 1
        shift = Shift(self.image_shift, has_channels_last(self.observation_space)) if self.image_shift else None
        return UpdateSettings(self._grid, self._support, loss, *target, *clipping, cuts, self.advantage_learning, shift)

    def _update(self, descents: list[Descent], batch: Batch) -> tuple[Any, ...]:
        if self.gradient_steps is None:
            steps, interval = self._n_updates * self._steps_per_update, self.target_update_interval
            for _ in range(steps // interval - (steps - self._steps_per_update) // interval):
                self._move_target()
        return self._shortcuts.update(update, self.policy, *descents, self._update_settings())(batch)

    def _beliefs(self, obs: Any, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """The network's outputs (B, n, m, K), their values (B, n, m), and what advantage learning has taken from those."""
        outputs = outputs_of(self.q_net, obs, False)
        values = action_values(outputs, self._support, self.cvar)
        gaps = action_gaps(values, self._grid.spread(masks))
        return outputs, values, gap_penalties(gaps, self.advantage_learning, self._support)

    def _choices(self, obs: Any, masks: th.Tensor | None) -> tuple[str, th.Tensor]:
        _, values, penalties = self._beliefs(obs, masks)
        values = (values + penalties) * self._return_scale.reward_unit
        return "mean return" if self.cvar == 1 else "mean of the tail", among_legal(values, self._grid.spread(masks), math.nan)

    def _critic_outputs(self, obs: Any, bins: th.Tensor, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        if self.distribution is None:
            raise ValueError(f'This {type(self).__name__} learns only the mean. Use Rainbow, or `distribution="categorical"`.')
        outputs, _, penalties = self._beliefs(obs, masks)
        outputs, shifts = pick(outputs, bins), pick(penalties[..., None], bins)
        features = self.q_net.features_extractor(self.policy.preprocess(obs))
        if self._support is None:
            return (outputs + shifts).mean(1), features
        shifts = shifts.flatten(0, 1)
        pmfs, _ = project(outputs.softmax(-1).flatten(0, 1), shifts, th.ones_like(shifts), self._support.atoms)
        return pmfs.view_as(outputs).mean(1), features

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["q_net", "q_net_target", "batch_norm_stats", "batch_norm_stats_target", "exploration_schedule"]
        return [*super()._excluded_save_params(), *rebuilt]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
