"""The algorithm: collect whole episodes, then take one step up their policy gradient."""

import math
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import LinearSchedule, explained_variance
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.base.algorithm import copy_settings
from sb3_extra.common.base.on_policy import PolicyGradientAlgorithm
from sb3_extra.common.base.policy_runner import cut_off_obs
from sb3_extra.common.checks import check_choice, check_flag, check_int, check_number
from sb3_extra.common.envs.dict_obs import by_key, join_obs, map_obs, take_rows
from sb3_extra.common.envs.door import AnyEnv
from sb3_extra.common.envs.finite import FiniteGuard
from sb3_extra.common.envs.idle import IDLE_KEY
from sb3_extra.common.fast.runtime import wants_threads
from sb3_extra.common.nets.memory import Sequences
from sb3_extra.common.rl.policy_gradient import AdvantageNormalizer, Targets, check_gradient, policy_gradient_loss
from sb3_extra.reinforce.episodes import Episode, Step, discounted_returns, mean_of_others

LEARNING_RATE = LinearSchedule(3e-3, 6e-4, 1.0)
# By default an update takes as many episodes as make this many steps.
STEPS_PER_UPDATE = 100
# By default an episode may last this long, or until the observations of those in progress fill this much memory.
LONGEST_EPISODE, EPISODE_BYTES = 100_000, 2**31


class REINFORCE(PolicyGradientAlgorithm):
    """Monte Carlo policy gradient (Williams, 1992). Arguments that are not listed are those of SB3's A2C.

    :param n_episodes: Whole episodes for each optimizer step. Every environment gives at least one. By default
        enough for about 100 steps.
    :param baseline: ``"value"`` for a learned one, ``"mean"`` for the other episodes' mean return at that step, or None.
    :param episode_weighting: ``"steps"`` weighs all steps alike, which is unbiased. ``"equal"`` weighs all episodes alike.
    :param backward_separately: Accumulate the gradient episode by episode, to save memory.
    :param entropy_decay: The weight of the past in the logged ``train/entropy_average``.
    :param max_episode_length: A longer episode is an error. By default 100,000 steps, or what fits in 2 GiB.
    """

    default_timesteps: ClassVar[int] = 400_000
    _default_log_interval: ClassVar[int] = 10

    rollout_buffer: list[Episode]  # type: ignore[assignment]

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: AnyEnv | None,
        learning_rate: float | Schedule = LEARNING_RATE,
        n_episodes: int | None = None,
        gamma: float = 0.99,
        baseline: Literal["value", "mean"] | None = "value",
        episode_weighting: Literal["steps", "equal"] = "steps",
        backward_separately: bool = False,
        normalize_advantage: bool | Literal["running"] = "running",
        ent_coef: float = 0.02,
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
        *,
        normalize_observations: bool | None = None,
        normalize_returns: bool | None = None,
        normalize_actions: bool | None = None,
        action_masks: str | None = None,
        shortcuts: bool = True,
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
            action_masks=action_masks,
        )
        self.n_episodes = n_episodes
        self.baseline = baseline
        self.episode_weighting = episode_weighting
        self.backward_separately = backward_separately
        self.normalize_advantage = normalize_advantage
        self.normalize_observations = normalize_observations
        self.normalize_returns = normalize_returns
        self.normalize_actions = normalize_actions
        self.shortcuts = shortcuts
        self.entropy_decay = entropy_decay
        self.max_episode_length = max_episode_length
        self.entropy_average: float | None = None
        self._normalize_advantages = AdvantageNormalizer()
        #: The mean length of the last update's episodes.
        self._episode_length = float(STEPS_PER_UPDATE)
        self.rollout_buffer = []
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.n_episodes is not None:
            check_int("n_episodes", self.n_episodes, 1)
        check_choice("baseline", self.baseline, ("value", "mean", None))
        check_choice("episode_weighting", self.episode_weighting, ("steps", "equal"))
        check_flag("backward_separately", self.backward_separately)
        check_number("entropy_decay", self.entropy_decay, 0, 1)
        if self.max_episode_length is not None:
            check_int("max_episode_length", self.max_episode_length, 1)
        if self.baseline == "mean" and self.n_episodes == 1:
            raise ValueError('`baseline="mean"` compares episodes with each other, so `n_episodes` must be at least 2.')

    def _setup_model(self) -> None:
        super()._setup_model()
        self._maybe_recommend_cpu()

    def _wants_threads(self) -> bool:
        return wants_threads(self.policy, self.n_envs)

    def _count_episodes(self) -> int:
        return self.n_episodes or max(math.ceil(STEPS_PER_UPDATE / self._episode_length), 2 if self.baseline == "mean" else 1)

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
        runner, guard, n_envs = self._runner, FiniteGuard(env, self._vec_normalize_env), env.num_envs
        runner.begin_rollout()
        state = runner.blank_state(n_envs)
        running: dict[int, list[Step]] = {index: [] for index in range(n_envs)}
        to_start, longest, n_steps = self._count_episodes() - n_envs, self._longest_episode(), 0
        while running:
            obs = map_obs(np.array, self._last_obs)
            masks = self._actions.masks(env.env_method("action_masks"), n_envs).copy() if self._uses_masks else None
            runner.renew_noise(n_envs, n_steps, self.sde_sample_freq)
            actions, clipped_actions, state = runner.act(obs, state, masks)
            new_obs, rewards, dones, infos = guard.step(clipped_actions, self.num_timesteps + n_envs)
            self.num_timesteps += n_envs
            n_steps += 1
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            if state is not None:
                state[dones] = 0
            callback.update_locals(locals())
            go_on = callback.on_step()
            for index, steps in list(running.items()):
                if IDLE_KEY in infos[index]:
                    continue
                row = slice(index, index + 1)
                steps.append((take_rows(obs, row), actions[row], rewards[index], None if masks is None else masks[row]))
                if dones[index]:
                    self._update_info_buffer(infos[row], dones[row])
                    rollout_buffer.append(Episode.of(running.pop(index), cut_off_obs(infos[index])))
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
        episodes = self.rollout_buffer
        rewards = np.concatenate([episode.rewards for episode in episodes])
        self._episode_length = len(rewards) / len(episodes)
        self._runner.observe(join_obs([episode.observations for episode in episodes]), rewards, self.gamma)
        policy_loss, value_loss, entropy = self._backward(episodes)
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
        runner, unit = self._runner, self._runner.return_unit()
        self.policy.set_training_mode(False)
        returns, advantages = self._returns_and_advantages(episodes)
        advantages = self._normalize_advantages(advantages, self.normalize_advantage, unit)
        lengths = np.array([len(episode) for episode in episodes])
        weights = np.repeat(1 / lengths if self.episode_weighting == "equal" else np.ones(len(episodes)), lengths)
        vf_coef = self.vf_coef if self.baseline == "value" else None
        self.policy.optimizer.zero_grad()
        totals, rows = th.zeros(3, device=self.device), slice(0)
        for group in self._groups(episodes):
            rows = slice(rows.stop, rows.stop + sum(map(len, group)))
            self.policy.set_training_mode(rows.stop - rows.start > 1)  # BatchNorm has no statistics for a single step.
            scores = runner.call(runner.score, is_regular=False)(
                self._inputs([episode.observations for episode in group]),
                np.concatenate([episode.actions for episode in group]),
                join_obs([episode.masks for episode in group]) if self._uses_masks else None,
            )
            targets = Targets.of(advantages[rows], returns[rows], weights[rows] / len(episodes), self.ent_coef, vf_coef, unit)
            loss, terms = runner.call(partial(policy_gradient_loss, scores), is_regular=False)(targets)
            loss.backward()
            totals += terms
        self.policy.set_training_mode(False)
        return (totals / len(returns)).tolist()

    def _groups(self, episodes: list[Episode]) -> list[list[Episode]]:
        """Those that go through the network together."""
        return [[episode] for episode in episodes] if self.backward_separately else [episodes]

    def _inputs(self, observations: list[Any]) -> Any:
        """The policy's input, from the observations of each episode."""
        joined, state = join_obs(observations), self._runner.blank_state(len(observations))
        if state is None:
            return joined
        ends = np.cumsum([len(next(iter(by_key(part).values()))) for part in observations])
        return Sequences.pad(joined, np.split(np.arange(ends[-1]), ends[:-1]), state)

    def _values(self, episodes: list[Episode]) -> list[np.ndarray]:
        """For each episode, the value before each step and after the last."""
        values = []
        for group in self._groups(episodes):
            seen = [join_obs([e.observations, *([] if e.cut_off_obs is None else [e.cut_off_obs])]) for e in group]
            ends = np.cumsum([len(episode) + (episode.cut_off_obs is not None) for episode in group])
            values += np.split(self._runner.values(self._inputs(seen)), ends[:-1])
        return [np.append(part, 0.0)[: len(episode) + 1] for part, episode in zip(values, episodes, strict=True)]

    def _returns_and_advantages(self, episodes: list[Episode]) -> tuple[np.ndarray, np.ndarray]:
        """Both for all steps, episode after episode."""
        values = self._values(episodes) if self.baseline == "value" else [np.zeros(len(episode) + 1) for episode in episodes]
        by_episode = [discounted_returns(e.rewards, self.gamma, part[-1]) for e, part in zip(episodes, values, strict=True)]
        returns = np.concatenate(by_episode)
        baselines = np.concatenate(mean_of_others(by_episode) if self.baseline == "mean" else [part[:-1] for part in values])
        if self.baseline == "value":
            self.logger.record("train/explained_variance", explained_variance(baselines, returns))
        return returns, returns - baselines
