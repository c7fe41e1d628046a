"""Tasks that a policy without memory can't solve. Importing this module registers them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Hiding(gym.Env):
    """A registered environment, of whose observation only some entries are shown."""

    def __init__(self, env_id: str, shown: list[int]) -> None:
        self.inner: Any = gym.make(env_id).unwrapped
        self.shown, self.action_space = shown, self.inner.action_space
        self.observation_space = spaces.Box(self.inner.observation_space.low[shown], self.inner.observation_space.high[shown])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        obs, info = self.inner.reset(seed=seed, options=options)
        return obs[self.shown], info

    def step(self, action: Any) -> Any:
        obs, *rest = self.inner.step(action)
        return obs[self.shown], *rest


class Recall(gym.Env):
    """The first observation shows one of two cues, and ``delay`` steps later the action must name it, for a reward of 1.

    An observation holds the cue (-1 or 1, and then 0), whether the answer is due, and noise. The mean return is the share
    of right answers, which is 0.5 without memory.
    """

    observation_space = spaces.Box(-1, 1, (3,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, delay: int = 30) -> None:
        self.delay = delay

    def _observe(self) -> np.ndarray:
        return np.array([(2 * self.cue - 1) * (self.t == 0), self.t == self.delay, self.np_random.uniform(-1, 1)], np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        is_due = self.t == self.delay
        self.t += 1
        return self._observe(), float(is_due and action == self.cue), is_due, False, {}


_HIDING = f"{__name__}:Hiding"
gym.register("CartPoleNoVelocity-v0", _HIDING, 475, max_episode_steps=500, kwargs={"env_id": "CartPole-v1", "shown": [0, 2]})
gym.register("PendulumNoVelocity-v0", _HIDING, max_episode_steps=200, kwargs={"env_id": "Pendulum-v1", "shown": [0, 1]})
gym.register("Recall-v0", f"{__name__}:Recall", 0.95)
