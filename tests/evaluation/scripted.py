"""A model whose skill follows a script, so that the watching of a run is tested against known scores."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.policies import BasePolicy

from sb3_extra.base.algorithm import ExtraAlgorithm


class Pays(gym.Env):
    """One step, which pays the action plus noise and costs the action. A random policy scores -50, and doing nothing 0."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Box(-200, 100, (1,), np.float32)

    def __init__(self, noise=0.0, threshold=None, factor=1.0):
        self.noise, self.factor, self.spec = noise, factor, EnvSpec("Pays-v0", reward_threshold=threshold)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=1).astype(np.float32), {}

    def step(self, action):
        # The noise follows from the action too, so that two policies don't share their luck on a seed.
        luck = np.random.default_rng([self.np_random.integers(2**31), abs(hash(float(action[0])))]).normal()
        info = {"cost": float(action[0]) + self.noise * self.np_random.normal(), "is_success": action[0] > 50}
        return np.zeros(1, np.float32), self.factor * float(action[0]) + self.noise * luck, True, False, info


class Skill(BasePolicy):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.skill = th.nn.Parameter(th.zeros(1), requires_grad=False)

    def _predict(self, observation, deterministic=False):
        return self.skill.expand(len(observation), 1)

    def predict(self, observation, *_):
        return np.full((len(observation), 1), self.skill.item(), np.float32), None


class Scripted(ExtraAlgorithm):
    """Its action is ``script`` of the share of the budget that is spent. Each real step counts as ``stride``."""

    default_timesteps = 2000
    gamma = 1.0

    def __init__(self, script, env, seed=0, stride=20, **kwargs):
        super().__init__(Skill, env, 1e-3, seed=seed, device="cpu", support_multi_env=True, **kwargs)
        self.script, self.stride = script, stride
        self.set_random_seed(seed)
        self.policy = Skill(self.observation_space, self.action_space)

    def _setup_model(self):
        pass

    def _learn(self, total_timesteps, callback, log_interval, **arguments):
        total_timesteps, callback = self._setup_learn(total_timesteps, callback, **arguments)
        callback.on_training_start(locals(), globals())
        while self.num_timesteps < total_timesteps:
            callback.on_rollout_start()
            self.num_timesteps += self.stride
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
            self.policy.skill.fill_(self.script(1 - self._current_progress_remaining))
            self._last_obs, _, dones, infos = self.env.step(self.predict(self._last_obs)[0])
            callback.update_locals({"infos": infos, "dones": dones})
            if not callback.on_step():
                break
        callback.on_training_end()

    @property
    def skill(self):
        return self.policy.skill.item()


class Busy(Scripted):
    """Like A3C, it can't lend its environment while it trains."""

    resumes_mid_episode = False


def course(*points):
    """A script that goes through (share, skill) points in straight lines."""
    return lambda share: float(np.interp(share, *zip(*points, strict=True)))
