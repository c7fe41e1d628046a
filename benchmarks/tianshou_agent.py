"""Tianshou's SAC with rl-zoo's settings, behind the few methods of an SB3 model that we measure by."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import FloatSchedule, set_random_seed, update_learning_rate
from tianshou.algorithm import SAC
from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.torch_utils import policy_within_training_step, torch_train_mode


def _sac(like: Any, adam: Callable[[], AdamOptimizerFactory]) -> SAC:
    actions = like.action_space
    body = partial(Net, state_shape=like.observation_space.shape, hidden_sizes=like.policy.net_arch)
    actor = ContinuousActorProbabilistic(
        preprocess_net=body(), action_shape=actions.shape, unbounded=True, conditioned_sigma=True
    )
    first, second = (ContinuousCritic(preprocess_net=body(action_shape=actions.shape, concat=True)) for _ in range(2))
    return SAC(
        policy=SACPolicy(actor=actor, action_space=actions),
        policy_optim=adam(),
        critic=first,
        critic_optim=adam(),
        critic2=second,
        critic2_optim=adam(),
        tau=like.tau,
        gamma=like.gamma,
        alpha=AutoAlpha(-actions.shape[0], 0.0, adam()) if like.ent_coef == "auto" else like.ent_coef,
    )


class TianshouModel:
    """Collects and updates as Tianshou's trainer does, without its logging.

    :param like: An SB3 model that rl-zoo has configured. Only its settings are used.
    """

    def __init__(self, like: Any, make_env: Callable[[], gym.Env]) -> None:
        set_random_seed(like.seed)
        self.like, self.num_timesteps, self.rate = like, 0, FloatSchedule(like.learning_rate)
        self.algorithm = _sac(like, partial(AdamOptimizerFactory, lr=self.rate(1)))
        self.buffer = VectorReplayBuffer(like.buffer_size, 1)
        envs = DummyVectorEnv([make_env])
        envs.seed(like.seed)
        self.collector = Collector(self.algorithm, envs, self.buffer)
        self.collector.reset()

    def learn(self, total_timesteps: int, callback: BaseCallback, reset_num_timesteps: bool = True) -> None:
        like, algorithm, steps = self.like, self.algorithm, self.like.train_freq.frequency
        callback.model = self
        end = self.num_timesteps + total_timesteps
        while self.num_timesteps < end:
            remaining = 1 - self.num_timesteps / end
            for optimizer in algorithm._optimizers:
                update_learning_rate(getattr(optimizer, "_optim", optimizer), self.rate(remaining))
            with policy_within_training_step(algorithm.policy):
                self.collector.collect(n_step=steps, random=self.num_timesteps < like.learning_starts)
                self.num_timesteps += steps
                if self.num_timesteps > like.learning_starts:
                    for _ in range(steps if like.gradient_steps < 0 else like.gradient_steps):
                        algorithm.update(self.buffer, like.batch_size)
            if not callback.on_step():
                return

    def predict(self, observations: np.ndarray, state: None = None, deterministic: bool = True) -> tuple[np.ndarray, None]:
        policy = self.algorithm.policy
        with th.no_grad(), torch_train_mode(policy, False):
            return policy.map_action(np.asarray(policy(Batch(obs=observations, info={})).act)), None

    def get_vec_normalize_env(self) -> None:
        return None
