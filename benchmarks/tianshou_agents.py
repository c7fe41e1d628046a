"""Tianshou's SAC, DQN and Rainbow with rl-zoo's settings, behind the few methods of an SB3 model that we measure by."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import FloatSchedule, set_random_seed, update_learning_rate
from tianshou.algorithm import DQN, SAC, RainbowDQN
from tianshou.algorithm.modelfree.c51 import C51Policy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import NoisyLinear
from tianshou.utils.torch_utils import policy_within_training_step, torch_train_mode

#: The rl-zoo algorithm whose settings each takes.
SETTINGS_OF = {"sac": "sac", "dqn": "dqn", "rainbow": "dqn"}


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


def _dqn(like: Any, adam: Callable[[], AdamOptimizerFactory], ends: tuple[float, float] | None) -> DQN | RainbowDQN:
    """:param ends: Of Rainbow's atoms, or None for DQN."""
    actions, steps = like.action_space, like.train_freq.frequency
    updates = steps if like.gradient_steps < 0 else like.gradient_steps
    # Tianshou counts this interval in updates, and SB3 in steps.
    interval = max(like.target_update_interval, steps) * updates // steps
    common = {"optim": adam(), "gamma": like.gamma, "target_update_freq": interval}
    body = partial(Net, state_shape=like.observation_space.shape, action_shape=actions.n, hidden_sizes=like.policy.net_arch)
    if ends is None:
        return DQN(policy=DiscreteQLearningPolicy(model=body(), action_space=actions), huber_loss_delta=1.0, **common)
    head = {"linear_layer": lambda n_in, n_out: NoisyLinear(n_in, n_out, 0.1)}
    model = body(softmax=True, num_atoms=51, dueling_param=(head, head))
    policy = C51Policy(model=model, action_space=actions, num_atoms=51, v_min=ends[0], v_max=ends[1])
    return RainbowDQN(policy=policy, n_step_return_horizon=3, **common)


class TianshouModel:
    """Collects and updates as Tianshou's trainer does, without its logging.

    :param like: An SB3 model that rl-zoo has configured. Only its settings are used.
    :param ends: The range of Rainbow's atoms, which Tianshou needs for each task.
    """

    def __init__(self, name: str, like: Any, make_env: Callable[[], gym.Env], ends: tuple[float, float] | None) -> None:
        if (name == "rainbow") != (ends is not None):
            raise ValueError("Tianshou's Rainbow, and only it, needs the range of its atoms. Use --set 'ends=(-300,300)'.")
        set_random_seed(like.seed)
        self.like, self.num_timesteps, self.rate = like, 0, FloatSchedule(like.learning_rate)
        adam = partial(AdamOptimizerFactory, lr=self.rate(1))
        self.algorithm = _sac(like, adam) if name == "sac" else _dqn(like, adam, ends)
        self.buffer = (
            VectorReplayBuffer(like.buffer_size, 1)
            if ends is None
            else PrioritizedVectorReplayBuffer(like.buffer_size, 1, alpha=0.5, beta=0.4)
        )
        envs = DummyVectorEnv([make_env])
        envs.seed(like.seed)
        self.collector = Collector(self.algorithm, envs, self.buffer, exploration_noise=name != "sac")
        self.collector.reset()

    def learn(self, total_timesteps: int, callback: BaseCallback, reset_num_timesteps: bool = True) -> None:
        like, algorithm, steps = self.like, self.algorithm, self.like.train_freq.frequency
        callback.model = self
        end = self.num_timesteps + total_timesteps
        while self.num_timesteps < end:
            remaining = 1 - self.num_timesteps / end
            if hasattr(like, "exploration_schedule"):
                algorithm.policy.set_eps_training(like.exploration_schedule(remaining))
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
