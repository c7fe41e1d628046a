"""A worker turns weights into a gradient. It is the same under both transports."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import unwrap_vec_normalize
from threadpoolctl import threadpool_limits

from sb3_extra.a3c.protocol import Job, Report, Steps, WorkerSettings
from sb3_extra.a3c.statistics import Statistics, added_since
from sb3_extra.a3c.store import Update, pack, saved_buffers, views
from sb3_extra.common.base.policy_runner import PolicyRunner, cut_off_obs, scaling_statistics
from sb3_extra.common.envs.dict_obs import join_obs, map_obs, take_rows
from sb3_extra.common.envs.finite import FiniteGuard
from sb3_extra.common.envs.idle import IDLE_KEY
from sb3_extra.common.nets.memory import Sequences
from sb3_extra.common.rl.policy_gradient import (
    AdvantageNormalizer,
    Targets,
    check_gradient,
    generalized_advantages,
    policy_gradient_loss,
)


class Rollout(NamedTuple):
    """With T steps of E environments, row t * E + e of each part belongs to step t of environment e.

    :param obs: Before each step, then after the last, and then those at which a time limit ended an episode.
    :param states: The memory before each of ``obs``, if the policy has one.
    :param cut_rows: The steps that met those time limits.
    """

    steps: Steps
    obs: Any
    states: Any
    masks: np.ndarray | None
    cut_rows: list[int]


class GradientWorker:
    def __init__(self, job: Job) -> None:
        # One thread also keeps a forked process out of the parent's OpenMP pool, whose threads it doesn't have.
        th.set_num_threads(1)
        threadpool_limits(1, "blas")
        th.set_flush_denormal(True)
        set_random_seed(job.seed)
        self.job = job
        self.policy = job.policy
        parameters: list[th.Tensor] = list(self.policy.parameters())
        self.weights = pack(parameters)
        for parameter, view in zip(parameters, views(self.weights, parameters), strict=True):
            parameter.data = view
        self.trained = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        self.buffers, self.scaling = saved_buffers(self.policy), scaling_statistics(self.policy)
        self.steps: list[Steps] = []
        self.monitor_rows: list[tuple[int, dict]] = []
        self.env = job.envs.build(self.monitor_rows)
        self.runner = PolicyRunner(self.policy, job.shortcuts)
        self.state, self.normalize_advantages = self.runner.blank_state(self.env.num_envs), AdvantageNormalizer()
        self.env_indices = job.envs.first_index + np.arange(self.env.num_envs)
        self.guard = FiniteGuard(self.env, unwrap_vec_normalize(self.env), job.envs.first_index)
        self.statistics = Statistics(self.env)
        self.adopt(job.settings)
        self.env.seed(job.seed)
        self.obs = map_obs(np.array, self.guard.reset(job.settings.num_timesteps))

    @property
    def unreported(self) -> int:
        return len(self.steps) * self.env.num_envs

    def adopt(self, settings: WorkerSettings, unanswered: Report | None = None) -> None:
        """:param unanswered: A report that the parent had not read when it gave these settings."""
        self.settings, self.num_timesteps = settings, settings.num_timesteps
        self.statistics.set(settings.statistics)
        for tensor, values in zip(self.scaling, settings.scaling, strict=True):
            tensor.numpy()[...] = values
        if unanswered is not None:
            self.runner.observe(unanswered.steps.new_obs, unanswered.steps.rewards, settings.gamma)
            self.statistics.add(unanswered.statistics)
            self.num_timesteps += len(unanswered.steps.infos)
        self.steps_left = settings.steps_left - (self.num_timesteps - settings.num_timesteps)
        self.reported_statistics = self.statistics.get()

    def report(self, staleness: list[int]) -> Report:
        added = list(map(added_since, self.reported_statistics, self.statistics.get()))
        report = Report(Steps.join(self.steps), self.losses, staleness, added, self.monitor_rows[:])
        self.steps.clear()
        self.monitor_rows.clear()
        return report

    def compute(self, weights: th.Tensor, buffers: th.Tensor, version: int) -> Update:
        """Take these weights, run a rollout, and find its clipped gradient."""
        self.weights.copy_(weights)
        if self.buffers:
            th._foreach_copy_(self.buffers, views(buffers, self.buffers))
        rollout = self._collect()
        self.runner.observe(rollout.steps.new_obs, rollout.steps.rewards, self.settings.gamma)
        inputs, targets = self._inputs(rollout), self._targets(rollout)
        self.policy.set_training_mode(len(targets.weights) > 1)  # BatchNorm has no statistics for a single step.
        flat, terms = self.runner.call(self._gradient, self.state is None)(
            inputs, rollout.steps.actions, rollout.masks, targets
        )
        self.losses, gradient = (terms.numpy() / len(targets.weights)).tolist(), flat.numpy()
        norm, settings = math.sqrt(th.dot(flat, flat).item()), self.settings
        check_gradient(norm)
        if settings.max_grad_norm is not None and norm > settings.max_grad_norm:
            gradient *= settings.max_grad_norm / (norm + 1e-6)
        buffers = pack(self.buffers, th.float64)
        return Update(gradient, buffers.numpy(), version, settings.learning_rate, settings.staleness_tolerance)

    def _gradient(
        self, obs: Any, actions: th.Tensor, masks: th.Tensor | None, targets: Targets
    ) -> tuple[th.Tensor, th.Tensor]:
        loss, terms = policy_gradient_loss(self.runner.score(obs, actions, masks), targets)
        parts = th.autograd.grad(loss, self.trained, allow_unused=True, materialize_grads=True)
        return th.cat([part.reshape(-1) for part in parts]), terms

    def _collect(self) -> Rollout:
        """Run a rollout, and append it to ``steps``."""
        job, n_envs, first_obs = self.job, self.env.num_envs, self.obs
        self.runner.begin_rollout()
        states, all_masks, cuts = [self.state], [], {}
        for step in range(job.n_steps):
            masks = None
            if job.masked_actions is not None:
                masks = job.masked_actions.masks(self.env.env_method("action_masks"), n_envs).copy()
            self.runner.renew_noise(n_envs, step, job.sde_sample_freq)
            actions, clipped_actions, self.state = self.runner.act(self.obs, self.state, masks)
            self.num_timesteps += n_envs
            obs, rewards, dones, infos = self.guard.step(clipped_actions, self.num_timesteps)
            self.obs = map_obs(np.array, obs)
            for index in dones.nonzero()[0].tolist():
                if (last_obs := cut_off_obs(infos[index])) is not None:
                    cuts[step * n_envs + index] = last_obs, None if self.state is None else self.state[[index]]
                if self.state is not None:
                    self.state[index] = 0
            self.steps.append(Steps(actions, clipped_actions, self.obs, rewards.copy(), dones.copy(), infos, self.env_indices))
            states.append(self.state)
            all_masks.append(masks)
        steps = Steps.join(self.steps[-job.n_steps :])
        return Rollout(
            steps,
            join_obs([first_obs, steps.new_obs, *(obs for obs, _ in cuts.values())]),
            None if self.state is None else join_obs([*states, *(state for _, state in cuts.values())]),
            None if job.masked_actions is None else join_obs(all_masks),
            list(cuts),
        )

    def _inputs(self, rollout: Rollout) -> Any:
        """The policy's input for the steps. A memory goes through each stretch of an episode from its stored state."""
        dones = rollout.steps.dones
        obs = take_rows(rollout.obs, slice(len(dones)))
        if rollout.states is None:
            return obs
        by_env = np.arange(len(dones)).reshape(-1, self.env.num_envs).T
        columns = [column for rows in by_env for column in np.split(rows, dones[rows[:-1]].nonzero()[0] + 1)]
        return Sequences.pad(obs, columns, rollout.states[[column[0] for column in columns]])

    def _targets(self, rollout: Rollout) -> Targets:
        """As in SB3's A2C: GAE, with the value at a time limit added to that step's reward."""
        settings, steps, n_envs, unit = self.settings, rollout.steps, self.env.num_envs, self.runner.return_unit()
        size, values = len(steps.infos), self.runner.values(self.runner.one_step(rollout.obs, rollout.states), is_regular=True)
        rewards = steps.rewards.astype(np.float64)
        rewards[rollout.cut_rows] += settings.gamma * values[size + n_envs :]
        by_step = (part.reshape(-1, n_envs) for part in (rewards, values[: size + n_envs], steps.dones))
        advantages = generalized_advantages(*by_step, settings.gamma, settings.gae_lambda).ravel()  # type: ignore[call-arg, arg-type]
        returns, is_real = advantages + values[:size], np.array([IDLE_KEY not in info for info in steps.infos])
        if is_real.any():
            advantages[is_real] = self.normalize_advantages(advantages[is_real], settings.normalize_advantage, unit)
        return Targets.of(advantages, returns, is_real / max(is_real.sum(), 1), settings.ent_coef, settings.vf_coef, unit)

    def close(self) -> None:
        """Close the environment if this worker made it. An inherited one may share a simulator with the parent's."""
        if self.job.envs.factory is not None:
            self.env.close()
