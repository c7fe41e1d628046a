"""The suite's environments that no package registers. Importing this module registers them."""

from typing import Any

import gymnasium as gym
import numpy as np

Transition = tuple[np.ndarray, float, bool, bool, dict]


class ControlSuite(gym.Env):
    """A task of DeepMind Control, from states. Each action is held for two frames, whose rewards add up."""

    def __init__(self, domain: str, task: str) -> None:
        from dm_control import suite

        self.inner = suite.load(domain, task)
        actions, parts = self.inner.action_spec(), self.inner.observation_spec().values()
        self.action_space = gym.spaces.Box(np.float32(actions.minimum), np.float32(actions.maximum), actions.shape)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (sum(int(np.prod(part.shape)) for part in parts),))

    @staticmethod
    def _flatten(frame: Any) -> np.ndarray:
        return np.concatenate([np.ravel(part) for part in frame.observation.values()], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.inner.task.random.seed(self.np_random.integers(2**32))
        return self._flatten(self.inner.reset()), {}

    def step(self, action: np.ndarray) -> Transition:
        first, second = self.inner.step(action), self.inner.step(action)
        return self._flatten(second), float(first.reward + second.reward), False, second.last(), {}


class Fuse(gym.Env):
    """Steer a current, a complex number, to a set-point. The action pushes it along axes that turn once in 200 steps.

    Each step costs the mean error of the two parts. A current larger than 1 blows the fuse, which costs 10 and ends the
    episode. That is cheaper than playing on badly, so a learner is tempted to end the cost. The best return is near -0.24.
    """

    STEPS, PUSH = 200, 0.15
    observation_space = gym.spaces.Box(-2, 2, (5,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def _half_turns(self) -> float:
        return (2 * self.n_steps / self.STEPS + 1) % 2 - 1

    def _observation(self) -> np.ndarray:
        return np.array([self.current.real, self.current.imag, self.aim.real, self.aim.imag, self._half_turns()], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.n_steps, self.current, self.aim = 0, 0j, complex(*self.np_random.uniform(-0.6, 0.6, 2))
        return self._observation(), {}

    def step(self, action: np.ndarray) -> Transition:
        self.current += self.PUSH * complex(*action) * 1j ** (2 * self._half_turns())
        self.n_steps += 1
        error, is_blown = self.current - self.aim, abs(self.current) > 1
        cost = 10.0 if is_blown else (abs(error.real) + abs(error.imag)) / 2
        return self._observation(), -cost, is_blown, self.n_steps == self.STEPS, {}


gym.register("ControlSuite-v0", ControlSuite)  # type: ignore[arg-type]
gym.register("Fuse-v0", Fuse)  # type: ignore[arg-type]
