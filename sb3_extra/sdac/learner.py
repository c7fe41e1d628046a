"""The three parts of an SDAC update, on flat tensors."""

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_extra.common.buffers import Batch
from sb3_extra.common.optim import FlatOptimizer, TargetTracker
from sb3_extra.common.runtime import maybe_compile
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
        self.may_use_numpy = not compile and NumpySteps.can_run(policy)
        self.numpy: NumpySteps | None = None
        self._viewed: list[th.Tensor] = []

    def prepare(self, entropy_floor: tuple[float, ...]) -> None:
        """Call before a run of updates."""
        self.policy.set_training_mode(True)
        self.critic.link()
        self.actor.link()
        atoms = self.policy.support.atoms
        low, high = entropy_floor
        self.floor_weights = th.linspace(low, high, len(atoms) - 1, dtype=atoms.dtype, device=atoms.device).clamp_(0, 1)
        self._link_numpy()

    def _link_numpy(self) -> None:
        optimizers, atoms = (self.critic, self.actor), self.policy.support.atoms
        all_trained = all(len(optimizer.grad) == len(optimizer.weights.data) for optimizer in optimizers)
        if not (self.may_use_numpy and all_trained and atoms.is_cpu and th.get_num_threads() == 1):
            self.numpy = None
            return
        for tracker in self.trackers:
            tracker.target.link()
        # An optimizer makes a new `grad` whenever its weights have moved.
        viewed = [atoms, *(optimizer.grad for optimizer in optimizers), *(tracker.target.data for tracker in self.trackers)]
        if self.numpy is None or any(new is not old for new, old in zip(viewed, self._viewed, strict=True)):
            self.numpy, self._viewed = NumpySteps(self.policy), viewed

    def update_critics(self, obs: PyTorchObs, batch: Batch, rewards: th.Tensor, discounts: th.Tensor) -> CriticStep:
        policy = self.policy
        bins, next_obs = policy.grid.from_stored(batch.actions), policy.preprocess(batch.next_observations)
        if self.numpy is None:
            step = self.critic_step(policy, obs, bins, next_obs, rewards, discounts, batch.weights)
            self.critic.minimize(step.loss)
        else:
            step = self.numpy.critic_step(obs, bins, next_obs, rewards, discounts, batch.weights)
            self.critic.step()
        return step

    def update_actor(self, obs: PyTorchObs, ent_coef: float) -> ActorStep:
        if self.numpy is None:
            step = self.actor_step(self.policy, obs, self.floor_weights, ent_coef, self.max_entropy)
            self.actor.minimize(step.loss)
        else:
            step = self.numpy.actor_step(obs, self.floor_weights, ent_coef, self.max_entropy)
            self.actor.step()
        return step

    def update_targets(self, tau: float) -> None:
        for tracker in self.trackers:
            tracker.update(tau)
