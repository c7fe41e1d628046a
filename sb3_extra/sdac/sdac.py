"""SDAC: a distributional actor-critic over binned actions."""

from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate

from sb3_extra.common.base.algorithm import copy_settings
from sb3_extra.common.base.off_policy import ExtraOffPolicyAlgorithm
from sb3_extra.common.buffers import Batch, PrioritizedReplayBuffer
from sb3_extra.common.fast.quick_mlp import QuickMLP
from sb3_extra.common.rl.returns import divergence
from sb3_extra.common.rl.support import buffer_range
from sb3_extra.sdac import inspection
from sb3_extra.sdac.exploration import Explorer
from sb3_extra.sdac.learner import Learner
from sb3_extra.sdac.losses import ActorStep, CriticStep
from sb3_extra.sdac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, SDACPolicy
from sb3_extra.sdac.settings import check_settings, fixed_ends

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SDAC(ExtraOffPolicyAlgorithm):
    """A distributional actor-critic that bins each action dimension, so that its policy can have several modes.

    The method of arXiv 2510.17212. Arguments that SB3's SAC has too mean the same. See docs/sdac.md for the rest.

    :param gradient_steps: None makes one update for every two transitions, with any number of environments.
    :param n_steps: The length of the returns. None is 5, or 1 with a buffer that can't do more.
    :param actor_learning_rate: None is ``learning_rate``.
    :param n_bins: Bins for each dimension of a Box action.
    :param n_atoms: Atoms of the return distribution.
    :param v_min: The lowest atom, in units of ``reward_scale``. None follows the returns seen.
    :param v_max: The highest atom, likewise.
    :param reward_scale: "auto" keeps the task's units and moves the atoms. A number fixes the scale, and
        "max_reward" is the published rule: the largest reward seen, and at least 1.
    :param terminal_bonus: Added to the scaled reward at a termination.
    :param action_embedding: "square_wave" for ordered bins, "one_hot" for unordered ones, "auto" by the space.
    :param ent_coef: The weight of the entropy term.
    :param entropy_floor: The share of the largest entropy that is kept at the lowest and at the highest return.
    :param policy_delay: Critic updates for each actor update.
    :param target_update_interval: Critic updates for each move of the targets.
    :param layer_norm: Normalise the critics' hidden layers.
    :param normalize_observations: Scale vector observations by statistics that are saved with the policy: by their
        deviation ("standard"), or by their extremes as published for SDAC ("range" or True).
    :param exploration_modes: The probabilities of sampling with novelty, of sampling, and of the argmax.
    :param exploration_interval: Steps for which an environment keeps its mode.
    :param novelty_rate: The chance per step that a dimension takes its least recently used bin.
    :param burst_rate: The chance per step of holding a random action for a few steps. It falls to 0 over the run.
    :param prioritized_replay: Replay transitions by the critics' error, with ``priority_alpha`` and ``priority_beta``.
    :param compile: Run the losses through ``torch.compile``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _default_n_steps = 5
    policy: SDACPolicy

    def __init__(
        self,
        policy: str | type[SDACPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = 300_000,
        learning_starts: int = 500,
        batch_size: int = 64,
        tau: float = 0.02,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 8,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        *,
        actor_learning_rate: float | Schedule | None = None,
        n_bins: int = 31,
        n_atoms: int = 64,
        v_min: float | None = None,
        v_max: float | None = None,
        reward_scale: float | Literal["auto", "max_reward"] = "auto",
        terminal_bonus: float = 0.0,
        action_embedding: Literal["auto", "one_hot", "square_wave"] = "auto",
        ent_coef: float = 0.5,
        entropy_floor: tuple[float, ...] = (0.5, 0.0),
        policy_delay: int = 2,
        target_update_interval: int = 2,
        layer_norm: bool = False,
        normalize_observations: bool | Literal["standard", "range"] = "standard",
        exploration_modes: tuple[float, ...] = (0.5, 0.3, 0.2),
        exploration_interval: int = 100,
        novelty_rate: float = 0.05,
        burst_rate: float = 0.0,
        prioritized_replay: bool | None = None,
        priority_alpha: float | None = None,
        priority_beta: float | None = None,
        compile: bool = False,
        use_sde: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            train_freq,
            gradient_steps,  # type: ignore[arg-type]
            action_noise,
            replay_buffer_class,
            copy_settings(replay_buffer_kwargs),
            optimize_memory_usage,
            n_steps,  # type: ignore[arg-type]
            policy_kwargs=copy_settings(policy_kwargs),
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            support_multi_env=True,
            sde_support=False,
            action_bins=n_bins,
        )
        self.actor_learning_rate = actor_learning_rate
        self.n_bins, self.action_embedding = n_bins, action_embedding
        self.n_atoms, self.v_min, self.v_max = n_atoms, v_min, v_max
        self.reward_scale, self.terminal_bonus = reward_scale, terminal_bonus
        self.ent_coef, self.entropy_floor = ent_coef, entropy_floor
        self.policy_delay, self.target_update_interval = policy_delay, target_update_interval
        self.layer_norm, self.normalize_observations = layer_norm, normalize_observations
        self.exploration_modes, self.exploration_interval = exploration_modes, exploration_interval
        self.novelty_rate, self.burst_rate, self.use_sde, self.compile = novelty_rate, burst_rate, use_sde, compile
        self.prioritized_replay, self.priority_alpha, self.priority_beta = prioritized_replay, priority_alpha, priority_beta
        self._explorer: Explorer | None = None
        #: The size of one unit of ``v_min``, ``v_max`` and ``terminal_bonus``.
        self._unit = 1.0
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        super()._check_settings()
        check_settings(self)

    def _network_arguments(self) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in ("n_bins", "n_atoms", "layer_norm", "normalize_observations")}
        by_space = "square_wave" if isinstance(self.action_space, spaces.Box) else "one_hot"
        return arguments | {"action_embedding": by_space if self.action_embedding == "auto" else self.action_embedding}

    def _setup_model(self) -> None:
        super()._setup_model()
        self._learner = Learner(self.policy, self.compile)

    def _stored_action_space(self) -> spaces.Space:
        return self.policy.grid.stored_space

    def _make_quick_network(self) -> QuickMLP | None:
        policy, actor = self.policy, self.policy.actor
        if type(policy) is not SDACPolicy or not policy.grid.is_even:
            return None
        layers = [part for layer in actor.layers for part in (actor.activation, layer)][1:]
        return QuickMLP.of(policy.preprocess, actor.features_extractor, layers, self.n_envs)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        grid, warming_up = self.policy.grid, self.num_timesteps < learning_starts
        if self._explorer is None or len(self._explorer.modes) != n_envs:
            self._explorer = Explorer.new(n_envs, grid.sizes)
        bins = self._with_bursts(partial(grid.random, n_envs) if warming_up else self._explore, grid, warming_up)
        if action_noise is not None:
            noise = np.reshape(action_noise(), bins.shape) * grid.per_unit
            bins = np.clip(np.rint(bins + noise), 0, grid.sizes - 1).astype(np.int64)
        self._explorer.note(bins)
        return grid.to_env(bins), grid.to_stored(bins)

    def _explore(self) -> np.ndarray:
        policy = self.policy
        if (quick := self._quick_network(self._learner.actor.weights)) is not None:
            logits = quick(self._last_obs).reshape(policy.actor.shape)  # type: ignore[arg-type]
        else:
            policy.set_training_mode(False)
            with th.inference_mode():
                logits = policy.logits(policy.actor, self._as_tensor(self._last_obs)).cpu().numpy()
        assert self._explorer is not None
        return self._explorer.choose(logits, self.exploration_modes, self.exploration_interval, self.novelty_rate)

    def _fit_support(self) -> None:
        buffer, normalizer, support = self.replay_buffer, self._replay_normalizer, self.policy.support
        if self.reward_scale == "auto":
            low, high = buffer_range(buffer, normalizer, self.gamma, self.terminal_bonus)
            support.fit(low, high, self.v_min, self.v_max, self.policy.heads())
            return
        if self.reward_scale == "max_reward":
            self._unit = max(self._unit, float(buffer._normalize_reward(buffer.rewards[: buffer.size()], normalizer).max()))
        else:
            self._unit = float(self.reward_scale)
        low, high = fixed_ends(self)
        # As published, the critics are left to find out that the scale has changed.
        support.move(low * self._unit, high * self._unit, [])

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        policy, learner = self.policy, self._learner
        if self._support_is_due():
            self._fit_support()
        self._update_learning_rate([policy.critic_optimizer, policy.actor_optimizer])
        if self.actor_learning_rate is not None:
            update_learning_rate(
                policy.actor_optimizer, FloatSchedule(self.actor_learning_rate)(self._current_progress_remaining)
            )
        learner.prepare(self.entropy_floor)
        metrics = defaultdict(list)
        for batch in self._batches(gradient_steps, batch_size):
            critic, actor = self._update(batch)
            metrics["critic_loss"].append(critic.loss.detach())
            metrics["clamped_mass"].append(critic.clamped_mass)
            if actor is not None:
                metrics["actor_loss"].append(actor.loss.detach())
                metrics["entropy"].append(actor.entropy.mean())
                metrics["entropy_floor"].append(actor.entropy_floor.mean())
        means = self._record_means(metrics)
        by_hand = (self.v_min, self.v_max, self.reward_scale) != (None, None, "auto")
        self._record_support(policy.support, means["clamped_mass"], gradient_steps, by_hand)

    def _update(self, batch: Batch) -> tuple[CriticStep, ActorStep | None]:
        policy, learner = self.policy, self._learner
        obs = policy.preprocess(batch.observations)
        rewards = batch.rewards
        if self.terminal_bonus:
            discounts = self.gamma if batch.discounts is None else batch.discounts
            # The bonus comes with the last reward of an n-step return, and is discounted like it.
            rewards = rewards + batch.dones * (self.terminal_bonus * self._unit) * (
                discounts / self.gamma if self.gamma else 1
            )
        critic = learner.update_critics(obs, batch, rewards, batch.bootstrap_discounts(self.gamma))
        if batch.indices is not None:
            assert isinstance(self.replay_buffer, PrioritizedReplayBuffer)
            self.replay_buffer.update_priorities(batch.indices, divergence(critic.cross_entropies.mean(0), critic.target_pmf))
        actor = learner.update_actor(obs, self.ent_coef) if self._n_updates % self.policy_delay == 0 else None
        if self._n_updates % self.target_update_interval == 0:
            learner.update_targets(self.tau)
        self._n_updates += 1
        return critic, actor

    def action_probabilities(self, observation: Any) -> tuple[np.ndarray, np.ndarray]:
        """The value of each bin, of shape (n, m), and the chance that ``predict`` samples it, (n, m) or (batch, n, m).

        A dimension with fewer than m bins repeats its last value, with probability zero.
        """
        return inspection.action_probabilities(self.policy, observation)

    def return_distribution(self, observation: Any, action: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The discounted returns (K,) in the task's own units, and their probabilities, (K,) or (batch, K).

        :param action: The first action, as the environment takes it. By default, that of ``predict(deterministic=True)``.
        """
        atoms, probabilities = inspection.return_distribution(self.policy, observation, action)
        return atoms * self._reward_unit, probabilities

    def plot_distributions(self, observation: Any, path: Any = None) -> "Figure":
        """Draw both distributions at one observation, and save the figure if there is a ``path``."""
        figure = inspection.plot(self.return_distribution(observation), self.action_probabilities(observation))
        if path is not None:
            figure.savefig(path)
        return figure

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_learner"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.actor_optimizer", "policy.critic_optimizer"], []
