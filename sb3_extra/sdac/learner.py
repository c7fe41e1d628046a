"""The three parts of an SDAC update, on flat tensors."""

from functools import partial

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_extra.common.buffers import Batch
from sb3_extra.common.fast.numpy_backprop import NumpyPath
from sb3_extra.common.fast.optim import FlatOptimizer, TargetTracker
from sb3_extra.common.fast.runtime import maybe_compile
from sb3_extra.sdac.losses import ActorStep, CriticStep, actor_step, critic_step
from sb3_extra.sdac.numpy_steps import NumpySteps
from sb3_extra.sdac.policies import SDACPolicy


class Learner:
    """Holds nothing that must be saved: all of it is rebuilt from the policy."""

    def __init__(self, policy: SDACPolicy, compile: bool) -> None:
        self.policy = policy
        self.critic, self.actor = FlatOptimizer(policy.critic_optimizer), FlatOptimizer(policy.actor_optimizer)
        self.trackers = [
            TargetTracker(optimizer.weights, policy.own_parameters(target), (online, target))
            for optimizer, online, target in (
                (self.critic, policy.critic, policy.critic_target),
                (self.actor, policy.actor, policy.actor_target),
            )
        ]
        self.critic_step = maybe_compile(critic_step, compile, policy.device)
        self.actor_step = maybe_compile(actor_step, compile, policy.device)
        self.max_entropy = float(np.log(policy.grid.sizes).sum()) or 1.0
        make = partial(NumpySteps, policy) if not compile and NumpySteps.can_train(policy) else None
        self.numpy = NumpyPath(make, (self.critic, self.actor), self.trackers)

    def prepare(self, entropy_floor: tuple[float, ...]) -> None:
        """Call before a run of updates."""
        self.policy.set_training_mode(True)
        self.critic.link()
        self.actor.link()
        atoms = self.policy.support.atoms
        low, high = entropy_floor
        self.floor_weights = th.linspace(low, high, len(atoms) - 1, dtype=atoms.dtype, device=atoms.device).clamp_(0, 1)
        self.numpy.link(atoms.device)

    def update_critics(self, obs: PyTorchObs, batch: Batch, rewards: th.Tensor, discounts: th.Tensor) -> CriticStep:
        policy = self.policy
        bins, next_obs = policy.grid.from_stored(batch.actions), policy.preprocess(batch.next_observations)
        if self.numpy.steps is None:
            step = self.critic_step(policy, obs, bins, next_obs, rewards, discounts, batch.weights)
            self.critic.minimize(step.loss)
        else:
            step = self.numpy.steps.critic_step(obs, bins, next_obs, rewards, discounts, batch.weights)
            self.critic.step()
        return step

    def update_actor(self, obs: PyTorchObs, ent_coef: float) -> ActorStep:
        if self.numpy.steps is None:
            step = self.actor_step(self.policy, obs, self.floor_weights, ent_coef, self.max_entropy)
            self.actor.minimize(step.loss)
        else:
            step = self.numpy.steps.actor_step(obs, self.floor_weights, ent_coef, self.max_entropy)
            self.actor.step()
        return step

    def update_targets(self, tau: float) -> None:
        for tracker in self.trackers:
            tracker.update(tau)
