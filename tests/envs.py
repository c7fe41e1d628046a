"""Tiny environments for tests."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (12, 12, 3), np.uint8)
DICT = spaces.Dict(vector=VECTOR, image=IMAGE, choice=spaces.Discrete(3, start=2))


def policy_for(observation_space):
    if isinstance(observation_space, spaces.Dict | spaces.Tuple):
        return "MultiInputPolicy"
    return "CnnPolicy" if len(observation_space.shape) == 3 else "MlpPolicy"


class RandomEnv(gym.Env):
    """Random observations and rewards in any spaces. It refuses an illegal action, and ends episodes in both ways."""

    def __init__(self, observation_space=VECTOR, action_space=None, length=9):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(spaces.Discrete(3) if action_space is None else action_space)
        self.length = length
        self.actions = []

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.actions.append(np.array(action))
        self.t += 1
        return self._observe(), float(self.np_random.normal()), bool(self.np_random.random() < 0.1), self.t >= self.length, {}


class Counter(gym.Env):
    """The observation counts all steps and resets ever made, so a true transition goes from k to k + 1."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)

    def __init__(self, action_space=None, length=7):
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.length, self.count = length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.count = 0, self.count + 1
        return np.array([self.count], np.float32), {}

    def step(self, action):
        self.t, self.count = self.t + 1, self.count + 1
        return np.array([self.count], np.float32), 1.0, False, self.t >= self.length, {}


class Poisoned(gym.Wrapper):
    """Returns ``value`` as the reward or in the observation, once, at the given step."""

    def __init__(self, env, step, what, value=np.nan):
        super().__init__(env)
        self.left, self.what, self.value = step, what, value

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.left -= 1
        if self.left == 0 and self.what == "reward":
            reward = self.value
        elif self.left == 0:
            obs = np.full_like(obs, self.value)
        return obs, reward, terminated, truncated, info


def tiny(cls, env, **settings):
    """A small model of any of our algorithms, which learns from its first few steps on."""
    defaults = {"seed": 0, "device": "cpu"}
    if issubclass(cls, OffPolicyAlgorithm):
        defaults |= {"buffer_size": 500, "learning_starts": 16, "batch_size": 8, "train_freq": 8, "gradient_steps": 2}
    else:
        defaults |= {"n_episodes": 1} if cls.__name__ == "REINFORCE" else {"n_steps": 8}
    settings["policy_kwargs"] = {"net_arch": [8, 8]} | settings.get("policy_kwargs", {})
    return cls(policy_for(env.observation_space), env, **defaults | settings)


def weights(model):
    return {name: value.clone() for name, value in model.policy.state_dict().items()}


def parameters(model):
    """What updates change. The observation scaler's statistics move without any."""
    return {name: value.detach().clone() for name, value in model.policy.named_parameters()}


def has_trained(model, before):
    """Whether every network that isn't a target has moved since ``before``, which may be ``weights`` or ``parameters``."""
    moved = {}
    for name, value in parameters(model).items():
        if "target" not in (network := name.split(".")[0]) and name in before:
            moved[network] = moved.get(network, False) or not value.equal(before[name])
    return bool(moved) and all(moved.values())


def same_weights(first, second):
    first, second = (side if isinstance(side, dict) else weights(side) for side in (first, second))
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)
