"""A worker turns weights into a gradient. It is the same under both transports."""

import math

import numpy as np
import torch as th
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import unwrap_vec_normalize
from threadpoolctl import threadpool_limits

from sb3_extra.a3c.protocol import Job, Report, Steps, WorkerSettings
from sb3_extra.a3c.statistics import Statistics, added_since
from sb3_extra.a3c.store import pack, saved_buffers, views
from sb3_extra.common.base.on_policy import PolicyRunner, check_gradient, cut_off_obs, standardize
from sb3_extra.common.envs.dict_obs import join_obs, map_obs
from sb3_extra.common.envs.finite import FiniteGuard


def generalized_advantages(
    rewards: np.ndarray, values: np.ndarray, dones: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """GAE, for ``rewards`` and ``dones`` of shape (steps, envs) and ``values`` of shape (steps + 1, envs)."""
    discounts = gamma * ~dones
    advantages = rewards + discounts * values[1:] - values[:-1]
    traces = gae_lambda * discounts
    for step in range(len(rewards) - 2, -1, -1):
        advantages[step] += traces[step] * advantages[step + 1]
    return advantages


class GradientWorker:
    def __init__(self, job: Job) -> None:
        # One thread also keeps a forked process out of the parent's OpenMP pool, whose threads it doesn't have.
        th.set_num_threads(1)
        threadpool_limits(1, "blas")
        th.set_flush_denormal(True)
        set_random_seed(job.seed)
        self.job = job
        self.policy = job.policy.build()
        parameters: list[th.Tensor] = list(self.policy.parameters())
        self.weights = pack(parameters)
        for parameter, view in zip(parameters, views(self.weights, parameters), strict=True):
            parameter.data = view
        self.trained = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        self.buffers = saved_buffers(self.policy)
        self.steps: list[Steps] = []
        self.monitor_rows: list[tuple[int, dict]] = []
        self.env = job.envs.build(self.monitor_rows)
        self.runner = PolicyRunner(self.policy, self.env.num_envs, job.sde_sample_freq)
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
        if unanswered is not None:
            self.statistics.add(unanswered.statistics)
            self.num_timesteps += len(unanswered.steps.infos)
        self.steps_left = settings.steps_left - (self.num_timesteps - settings.num_timesteps)
        self.reported_statistics = self.statistics.get()

    def report(self, staleness: list[int]) -> Report:
        added = list(map(added_since, self.reported_statistics, self.statistics.get()))
        report = Report(Steps.join(self.steps), [term.item() for term in self.losses], staleness, added, self.monitor_rows[:])
        self.steps.clear()
        self.monitor_rows.clear()
        return report

    def compute(self, weights: th.Tensor, buffers: th.Tensor) -> tuple[th.Tensor, th.Tensor | None]:
        """Take these weights, run a rollout, and return the clipped flat gradient and the policy's buffers after it."""
        self.weights.copy_(weights)
        if self.buffers:
            th._foreach_copy_(self.buffers, views(buffers, self.buffers))
        loss = self._loss(self._collect(), Steps.join(self.steps[-self.job.n_steps :]))
        grads = th.autograd.grad(loss, self.trained, allow_unused=True, materialize_grads=True)
        gradient = th.cat([grad.reshape(-1) for grad in grads])
        norm, limit = math.sqrt(th.dot(gradient, gradient).item()), self.settings.max_grad_norm
        check_gradient(norm)
        if limit is not None and norm > limit:
            gradient.mul_(limit / (norm + 1e-6))
        return gradient, pack(self.buffers, th.float64) if self.buffers else None

    def _collect(self) -> np.ndarray:
        """Append a rollout to ``steps``, and return the observation that it started from."""
        self.policy.set_training_mode(False)
        first_obs, n_envs = self.obs, self.env.num_envs
        for step in range(self.job.n_steps):
            actions, clipped_actions = self.runner.act(self.obs, step)
            self.num_timesteps += n_envs
            obs, rewards, dones, infos = self.guard.step(clipped_actions, self.num_timesteps)
            self.obs = map_obs(np.array, obs)
            self.steps.append(Steps(actions, clipped_actions, self.obs, rewards, dones, infos, self.env_indices))
        return first_obs

    def _loss(self, first_obs: np.ndarray, rollout: Steps) -> th.Tensor:
        """SB3's A2C loss. One forward pass also values the observations that the returns are bootstrapped from."""
        settings, n_envs, size = self.settings, self.env.num_envs, len(rollout.infos)
        cut = {row: obs for row in rollout.dones.nonzero()[0] if (obs := cut_off_obs(rollout.infos[row])) is not None}
        padding = np.zeros((n_envs + len(cut), *rollout.actions.shape[1:]), rollout.actions.dtype)
        self.policy.set_training_mode(True)
        values, log_probs, entropies = self.runner.evaluate(
            join_obs([first_obs, rollout.new_obs, *cut.values()]), np.concatenate([rollout.actions, padding])
        )
        estimates, rewards = values.detach().numpy(), rollout.rewards.astype(np.float64)
        rewards[list(cut)] += settings.gamma * estimates[size + n_envs :]
        rewards, known, dones = (part.reshape(-1, n_envs) for part in (rewards, estimates[: size + n_envs], rollout.dones))
        advantages = (
            generalized_advantages(rewards, known, dones, settings.gamma, settings.gae_lambda).ravel().astype(np.float32)
        )
        returns = th.from_numpy(advantages + estimates[:size])
        if settings.normalize_advantage:
            advantages = standardize(advantages)
        policy_loss = th.dot(th.from_numpy(advantages / -size), log_probs[:size])
        value_loss, entropy = th.nn.functional.mse_loss(values[:size], returns), entropies[:size].mean()
        self.losses = policy_loss, value_loss, entropy
        loss = policy_loss.add(value_loss, alpha=settings.vf_coef)
        return loss.sub(entropy, alpha=settings.ent_coef) if settings.ent_coef else loss

    def close(self) -> None:
        """Close the environment if this worker made it. An inherited one may share a simulator with the parent's."""
        if self.job.envs.factory is not None:
            self.env.close()
