"""The algorithm: collect whole episodes, then take one step up their policy gradient."""

import math
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.base.on_policy import PolicyGradientAlgorithm
from sb3_extra.base.policy_runner import cut_off_obs
from sb3_extra.common.settings import own_arguments
from sb3_extra.envs.adapter import AnyEnv
from sb3_extra.envs.dict_obs import by_key, join_obs, map_obs
from sb3_extra.envs.finite import FiniteGuard
from sb3_extra.envs.games import Opponent
from sb3_extra.envs.idle import IDLE_KEY
from sb3_extra.envs.images import ImageSize
from sb3_extra.envs.masks import MaskSetting
from sb3_extra.fast.runtime import wants_threads
from sb3_extra.reinforce.episodes import Episode, Tape
from sb3_extra.reinforce.settings import ReinforceSettings
from sb3_extra.reinforce.update import policy_gradient
from sb3_extra.rl.policy_gradient import AdvantageNormalizer, clip_gradient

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
    :param image_size: The side, or (height, width), to which pictures are shrunk. None is 84 for large ones, and False
        leaves them.
    :param opponent: In a PettingZoo game, a model or a function from an observation to an action, in place of self-play.
    :param cost_limit: Refused. SDAC and the DQN family take one.
    """

    default_timesteps: ClassVar[int] = 400_000
    _default_log_interval: ClassVar[int] = 10

    settings_class = ReinforceSettings
    settings: ReinforceSettings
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
        normalize_observations: bool | str | None = None,
        normalize_returns: bool | None = None,
        normalize_actions: bool | None = None,
        action_masks: MaskSetting = None,
        image_size: ImageSize = None,
        opponent: Opponent = None,
        shortcuts: bool = True,
        cost_limit: None = None,
    ) -> None:
        super().__init__(own_arguments(locals()), n_steps=0, gae_lambda=1.0)
        self.entropy_average: float | None = None
        self._normalize_advantages = AdvantageNormalizer()
        #: The mean length of the last update's episodes.
        self._episode_length = float(STEPS_PER_UPDATE)
        self.rollout_buffer = []
        if _init_setup_model:
            self._setup_model()

    def _wants_threads(self) -> bool:
        return wants_threads(self.policy, self.n_envs)

    def _count_episodes(self) -> int:
        fewest = 2 if self.settings.baseline == "mean" else 1
        return self.settings.n_episodes or max(math.ceil(STEPS_PER_UPDATE / self._episode_length), fewest)

    def _longest_episode(self) -> int:
        size = sum(np.asarray(part).nbytes for part in by_key(self._last_obs).values())
        return self.settings.max_episode_length or min(LONGEST_EPISODE, EPISODE_BYTES // size)

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: list[Episode], n_rollout_steps: int = 0
    ) -> bool:
        """Fill ``rollout_buffer`` with whole episodes. The local variables keep SB3's names, because callbacks read them.

        Environments that are not needed any more step on beside the others, and are reset before the next rollout.
        """
        rollout_buffer.clear()
        callback.on_rollout_start()
        if self._last_episode_starts is None or not self._last_episode_starts.all():
            self._start_episodes()
        runner, adapter, guard, n_envs = self._runner, self.adapter, FiniteGuard(env, self._vec_normalize_env), env.num_envs
        runner.check(self.policy.optimizer)
        state, tape, longest = runner.blank_state(n_envs), Tape(n_envs, self._count_episodes()), self._longest_episode()
        while tape.starts:
            obs = map_obs(np.array, self._last_obs)
            masks = None if adapter.mask_source is None else adapter.current_masks(env)
            if self.use_sde:
                runner.renew_noise(n_envs, len(tape.steps), self.sde_sample_freq)
            actions, clipped_actions, state = runner.act(obs, state, masks)
            new_obs, rewards, dones, infos = guard.step(clipped_actions, self.num_timesteps + n_envs)
            self.num_timesteps += n_envs
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            callback.update_locals(locals())
            go_on = callback.on_step()
            tape.steps.append((obs, actions, rewards, masks))
            if True in dones.tolist():
                self._end_episodes(tape, state, dones, infos)
            if len(tape.steps) >= longest and len(tape.steps) - min(tape.starts.values(), default=math.inf) >= longest:
                raise ValueError(
                    f"An episode has not ended after {longest:,} steps, and REINFORCE learns from whole episodes. Wrap the "
                    "environment in gymnasium.wrappers.TimeLimit, or raise `max_episode_length`."
                )
            if not go_on:
                return False
        rollout_buffer += tape.episodes()
        callback.on_rollout_end()
        return True

    def _end_episodes(self, tape: Tape, state: np.ndarray | None, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        if state is not None:
            state[dones] = 0
        for index in [index for index in tape.starts if dones[index]]:
            if IDLE_KEY in infos[index]:
                tape.skip(index)
            else:
                tape.end(index, cut_off_obs(infos[index]))
                self._update_info_buffer(infos[index : index + 1], dones[index : index + 1])
                self._episode_num += 1

    def train(self) -> None:
        """One optimizer step on the episodes in ``rollout_buffer``."""
        self._update_learning_rate(self.policy.optimizer)
        runner, episodes, settings = self._runner, self.rollout_buffer, self.settings
        runner.check(self.policy.optimizer)
        rewards = np.concatenate([episode.rewards for episode in episodes])
        self._episode_length = len(rewards) / len(episodes)
        runner.observe(join_obs([episode.observations for episode in episodes]), rewards, settings.gamma)
        gradient = policy_gradient(runner, episodes, settings, self._normalize_advantages)
        clip_gradient(gradient.flat, settings.max_grad_norm)
        runner.step(gradient.flat)
        self._n_updates += 1
        policy_loss, value_loss, entropy = gradient.losses
        past = entropy if self.entropy_average is None else self.entropy_average
        self.entropy_average = settings.entropy_decay * past + (1 - settings.entropy_decay) * entropy
        self._record_losses(policy_loss, value_loss if settings.baseline == "value" else None, entropy)
        self.logger.record("train/entropy_average", self.entropy_average)
        if settings.baseline == "value":
            self.logger.record("train/explained_variance", gradient.explained_variance)
