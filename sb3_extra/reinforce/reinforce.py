"""The algorithm: collect whole episodes, then take one step up their policy gradient."""

import math
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.base.algorithm import copy_settings
from sb3_extra.common.base.on_policy import (
    ACTION_SPACES,
    PolicyGradientAlgorithm,
    PolicyRunner,
    check_gradient,
    cut_off_obs,
    standardize,
)
from sb3_extra.common.checks import check_choice, check_flag, check_int, check_number
from sb3_extra.common.envs.dict_obs import join_obs, map_obs, take_rows
from sb3_extra.common.envs.finite import FiniteGuard
from sb3_extra.common.fast.runtime import wants_threads
from sb3_extra.reinforce.episodes import Episode, discounted_returns, mean_of_others

# By default an episode may last this long, or until the observations of those in progress fill this much memory.
LONGEST_EPISODE, EPISODE_BYTES = 100_000, 2**31


class REINFORCE(PolicyGradientAlgorithm):
    """Monte Carlo policy gradient (Williams, 1992). Arguments that are not listed are those of SB3's A2C.

    :param n_episodes: Whole episodes for each optimizer step. Every environment gives at least one.
    :param baseline: ``"value"`` for a learned one, ``"mean"`` for the other episodes' mean return at that step, or None.
    :param episode_weighting: ``"steps"`` weighs all steps alike, which is unbiased. ``"equal"`` weighs all episodes alike.
    :param backward_separately: Accumulate the gradient episode by episode, to save memory.
    :param entropy_decay: The weight of the past in the logged ``train/entropy_average``.
    :param max_episode_length: A longer episode is an error. By default 100,000 steps, or what fits in 2 GiB.
    """

    default_timesteps: ClassVar[int] = 200_000
    _default_log_interval: ClassVar[int] = 10

    rollout_buffer: list[Episode]  # type: ignore[assignment]

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 3e-3,
        n_episodes: int = 2,
        gamma: float = 0.99,
        baseline: Literal["value", "mean"] | None = "value",
        episode_weighting: Literal["steps", "equal"] = "steps",
        backward_separately: bool = False,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float | None = None,
        entropy_decay: float = 0.9,
        max_episode_length: int | None = None,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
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
            learning_rate=learning_rate,
            n_steps=0,
            gamma=gamma,
            gae_lambda=1.0,
            ent_coef=ent_coef,
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,  # type: ignore[arg-type]
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=copy_settings(policy_kwargs),
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
            supported_action_spaces=ACTION_SPACES,
        )
        self.n_episodes = n_episodes
        self.baseline = baseline
        self.episode_weighting = episode_weighting
        self.backward_separately = backward_separately
        self.normalize_advantage = normalize_advantage
        self.entropy_decay = entropy_decay
        self.max_episode_length = max_episode_length
        self.entropy_average: float | None = None
        self.rollout_buffer = []
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        super()._check_settings()
        check_int("n_episodes", self.n_episodes, 1)
        check_choice("baseline", self.baseline, ("value", "mean", None))
        check_choice("episode_weighting", self.episode_weighting, ("steps", "equal"))
        check_flag("backward_separately", self.backward_separately)
        check_number("entropy_decay", self.entropy_decay, 0, 1)
        if self.max_episode_length is not None:
            check_int("max_episode_length", self.max_episode_length, 1)
        if self.baseline == "mean" and self.n_episodes < 2:
            raise ValueError('`baseline="mean"` compares episodes with each other, so `n_episodes` must be at least 2.')

    def _setup_model(self) -> None:
        super()._setup_model()
        self._maybe_recommend_cpu()

    def _wants_threads(self) -> bool:
        return wants_threads(self.policy, self.n_envs)

    def _longest_episode(self) -> int:
        if self.max_episode_length is not None:
            return self.max_episode_length
        parts = self._last_obs.values() if isinstance(self._last_obs, dict) else [self._last_obs]
        return min(LONGEST_EPISODE, EPISODE_BYTES // sum(np.asarray(part).nbytes for part in parts))

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: list[Episode], n_rollout_steps: int = 0
    ) -> bool:
        """Fill ``rollout_buffer`` with the first ``n_episodes`` episodes to *start*, so that length plays no part.

        Environments that are not needed any more step on beside the others, and are reset before the next rollout.
        """
        rollout_buffer.clear()
        self.policy.set_training_mode(False)
        callback.on_rollout_start()
        if self._last_episode_starts is None or not self._last_episode_starts.all():
            self._start_episodes()
        runner, guard = (
            PolicyRunner(self.policy, env.num_envs, self.sde_sample_freq),
            FiniteGuard(env, self._vec_normalize_env),
        )
        running: dict[int, list[tuple[Any, np.ndarray, float]]] = {index: [] for index in range(env.num_envs)}
        to_start, longest, n_steps = self.n_episodes - env.num_envs, self._longest_episode(), 0
        while running:
            obs = map_obs(np.array, self._last_obs)
            actions, clipped_actions = runner.act(obs, n_steps)
            new_obs, rewards, dones, infos = guard.step(clipped_actions, self.num_timesteps + env.num_envs)
            self.num_timesteps += env.num_envs
            n_steps += 1
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            callback.update_locals(locals())
            go_on = callback.on_step()
            for index, steps in list(running.items()):
                row = slice(index, index + 1)
                steps.append((take_rows(obs, row), actions[row], rewards[index]))
                if dones[index]:
                    self._update_info_buffer(infos[row], dones[row])
                    seen, done, earned = zip(*running.pop(index), strict=True)
                    rollout_buffer.append(Episode(join_obs(seen), join_obs(done), np.array(earned), cut_off_obs(infos[index])))
                    self._episode_num += 1
                    if to_start > 0:
                        running[index], to_start = [], to_start - 1
                elif len(steps) >= longest:
                    raise ValueError(
                        f"An episode of environment {index} has not ended after {longest:,} steps, and REINFORCE learns from "
                        "whole episodes. Wrap the environment in gymnasium.wrappers.TimeLimit, or raise `max_episode_length`."
                    )
            if not go_on:
                return False
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        """One optimizer step on the episodes in ``rollout_buffer``."""
        self._update_learning_rate(self.policy.optimizer)
        policy_loss, value_loss, entropy = self._backward(self.rollout_buffer)
        norm = th.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm or math.inf)
        check_gradient(norm.item())
        self.policy.optimizer.step()
        self._n_updates += 1
        past = entropy if self.entropy_average is None else self.entropy_average
        self.entropy_average = self.entropy_decay * past + (1 - self.entropy_decay) * entropy
        self._record_losses(policy_loss, value_loss if self.baseline == "value" else None, entropy)
        self.logger.record("train/entropy_average", self.entropy_average)

    def _backward(self, episodes: list[Episode]) -> list[float]:
        """Leave the loss's gradient in the parameters. Returns its three terms as means over the steps."""
        runner = PolicyRunner(self.policy, self.n_envs)
        self.policy.set_training_mode(False)
        returns, advantages = self._returns_and_advantages(runner, episodes)
        lengths = np.array([len(episode) for episode in episodes])
        weights = np.repeat(1 / lengths if self.episode_weighting == "equal" else np.ones(len(episodes)), lengths)
        targets = runner.tensor(np.stack([returns, advantages, weights / len(episodes)]).astype(np.float32))
        groups = [[episode] for episode in episodes] if self.backward_separately else [episodes]
        sizes = [sum(map(len, group)) for group in groups]
        self.policy.optimizer.zero_grad()
        totals = th.zeros(3, device=self.device)
        for group, (step_returns, step_advantages, step_weights) in zip(groups, targets.split(sizes, 1), strict=True):
            self.policy.set_training_mode(len(step_returns) > 1)  # BatchNorm has no statistics for a single step.
            values, log_probs, entropies = runner.evaluate(
                join_obs([episode.observations for episode in group]), join_obs([episode.actions for episode in group])
            )
            policy_losses, value_losses = -step_advantages * log_probs, (values - step_returns).square()
            losses = policy_losses - self.ent_coef * entropies
            if self.baseline == "value":
                losses = losses + self.vf_coef * value_losses
            (step_weights * losses).sum().backward()
            totals += th.stack([policy_losses, value_losses, entropies]).detach().sum(1)
        self.policy.set_training_mode(False)
        return (totals / len(returns)).tolist()

    def _returns_and_advantages(self, runner: PolicyRunner, episodes: list[Episode]) -> tuple[np.ndarray, np.ndarray]:
        """Both for all steps, episode after episode."""
        by_episode = []
        for episode in episodes:
            bootstraps = self.baseline == "value" and episode.cut_off_obs is not None
            last_value = runner.values(episode.cut_off_obs).item() if bootstraps else 0.0
            by_episode.append(discounted_returns(episode.rewards, self.gamma, last_value))
        advantages = returns = np.concatenate(by_episode)
        if self.baseline == "mean":
            advantages = returns - np.concatenate(mean_of_others(by_episode))
        elif self.baseline == "value":
            values = np.concatenate([runner.values(episode.observations) for episode in episodes])
            advantages = returns - values
            self.logger.record("train/explained_variance", explained_variance(values, returns))
        return returns, standardize(advantages) if self.normalize_advantage else advantages
