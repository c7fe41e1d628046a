"""A worker turns weights into a gradient. It is the same under both transports."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_extra.a3c.protocol import Job, Orders, Report, Steps
from sb3_extra.a3c.statistics import Statistics
from sb3_extra.a3c.store import Update, pack, saved_buffers
from sb3_extra.base.policy_runner import PolicyRunner, chunks, cut_off_obs, scaling_statistics, views
from sb3_extra.envs.dict_obs import join_obs, map_obs, take_rows
from sb3_extra.envs.finite import FiniteGuard
from sb3_extra.envs.idle import IDLE_KEY
from sb3_extra.envs.layers import games
from sb3_extra.envs.self_play import SelfPlayer
from sb3_extra.nets.memory import Sequences
from sb3_extra.rl.policy_gradient import AdvantageNormalizer, Targets, clip_gradient, generalized_advantages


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
        th.set_flush_denormal(True)
        set_random_seed(job.seed)
        self.job, self.policy = job, job.policy
        parameters: list[th.Tensor] = list(self.policy.parameters())
        self.weights = pack(parameters)
        for parameter, view in zip(parameters, views(self.weights, parameters), strict=True):
            parameter.data = view
        self.buffers, self.scaling = saved_buffers(self.policy), scaling_statistics(self.policy)
        self.steps: list[Steps] = []
        self.monitor_rows: list[tuple[int, dict]] = []
        self.env = job.envs.build(self.monitor_rows)
        for game in games(self.env):
            game.join(SelfPlayer(self.policy, job.adapter.act), game.pool, job.adapter.opponent, to_train=True)
        self.runner = PolicyRunner(self.policy, job.orders.settings.shortcuts)
        self.runner.check()  # Once is enough, since no callback can reach a worker's policy.
        self.state, self.normalize_advantages = self.runner.blank_state(self.env.num_envs), AdvantageNormalizer()
        self.guard = FiniteGuard(self.env, unwrap_vec_normalize(self.env), job.envs.first_index)
        self.statistics = Statistics(self.env)
        self.adopt(job.orders)
        self.env.seed(job.seed)
        self.obs = self.guard.reset(job.orders.num_timesteps)

    @property
    def unreported(self) -> int:
        return sum(len(steps.infos) for steps in self.steps)

    def adopt(self, orders: Orders, unanswered: Report | None = None) -> None:
        """:param unanswered: A report that the parent had not read when it gave these orders."""
        self.settings, self.num_timesteps = orders.settings, orders.num_timesteps
        self.statistics.set(orders.statistics)
        for tensor, values in zip(self.scaling, orders.scaling, strict=True):
            tensor.numpy()[...] = values
        if unanswered is not None:
            self.runner.observe(unanswered.steps.new_obs, unanswered.steps.rewards, self.settings.gamma)
            self.statistics.add(unanswered.statistics)
            self.num_timesteps += len(unanswered.steps.infos)
        self.steps_left = orders.steps_left - (self.num_timesteps - orders.num_timesteps)

    def report(self, staleness: list[int]) -> Report:
        report = Report(Steps.join(self.steps), self.losses, staleness, self.statistics.added(), self.monitor_rows[:])
        self.steps.clear()
        self.monitor_rows.clear()
        return report

    def compute(self, weights: th.Tensor, buffers: th.Tensor, version: int) -> Update:
        """Take these weights, run a rollout, and find its clipped gradient."""
        self.weights.copy_(weights)
        if self.buffers:
            th._foreach_copy_(self.buffers, views(buffers, self.buffers))
        rollout, settings = self._collect(), self.settings
        self.runner.observe(rollout.steps.new_obs, rollout.steps.rewards, settings.gamma)
        inputs, targets = self._inputs(rollout), self._targets(rollout)
        flat, terms = self.runner.gradient(inputs, rollout.steps.actions, rollout.masks, targets, self.state is None)
        self.losses = (terms.numpy() / max(np.count_nonzero(targets.weights), 1)).tolist()
        clip_gradient(flat, settings.max_grad_norm)
        moved = pack(self.buffers, th.float64).numpy()
        return Update(flat.numpy(), moved, version, settings.learning_rate, settings.staleness_tolerance)  # type: ignore[arg-type]

    def _collect(self) -> Rollout:
        """Run a rollout, and append it to ``steps``."""
        runner, settings, n_envs, adapter = self.runner, self.settings, self.env.num_envs, self.job.adapter
        first_obs, states, rows, all_infos, cuts = self.obs, [self.state], [], [], {}
        for step in range(settings.n_steps):
            masks = None if adapter.mask_source is None else adapter.current_masks(self.env)
            if settings.use_sde:
                runner.renew_noise(n_envs, step, settings.sde_sample_freq)
            actions, clipped_actions, self.state = runner.act(self.obs, self.state, masks)
            self.num_timesteps += n_envs
            obs, rewards, dones, infos = self.guard.step(clipped_actions, self.num_timesteps)
            self.obs = map_obs(np.array, obs)
            for index in dones.nonzero()[0].tolist():
                if (last_obs := cut_off_obs(infos[index])) is not None:
                    cuts[step * n_envs + index] = last_obs, None if self.state is None else self.state[[index]]
                if self.state is not None:
                    self.state[index] = 0
            rows.append((actions, clipped_actions, self.obs, rewards, dones, masks))
            states.append(self.state)
            all_infos += infos
        *columns, all_masks = (None if column[0] is None else join_obs(column) for column in zip(*rows, strict=True))
        env_indices = self.job.envs.first_index + np.arange(len(all_infos)) % n_envs
        self.steps.append(steps := Steps(*columns, all_infos, env_indices))  # type: ignore[arg-type, call-arg]
        return Rollout(
            steps,
            join_obs([first_obs, steps.new_obs, *(obs for obs, _ in cuts.values())]),
            None if self.state is None else join_obs([*states, *(state for _, state in cuts.values())]),
            all_masks,
            list(cuts),
        )

    def _values(self, rollout: Rollout) -> np.ndarray:
        """Of each of the rollout's observations, in passes of the size that one without a time limit has."""
        size, parts = len(rollout.steps.infos) + self.env.num_envs, []
        for rows, count in chunks(size + len(rollout.cut_rows), size):
            obs = take_rows(rollout.obs, rows)
            inputs = obs if rollout.states is None else Sequences.step(obs, rollout.states[rows])
            parts.append(self.runner.values(inputs, is_regular=True)[:count])
        return np.concatenate(parts)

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
        size, values = len(steps.infos), self._values(rollout)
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
