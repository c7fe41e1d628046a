"""The suite's own tasks with images. Importing this module registers them, and MinAtar's games."""

from typing import Any

import gymnasium as gym
import minatar.gym
import numpy as np

from benchmarks.suite.envs import Transition


class Catch(gym.Env):
    """Move a paddle under a ball that falls down a board of 8 by 8, drawn in 84 by 84 pixels. A catch pays 1, a miss -1."""

    SIDE, CELL = 8, 10
    observation_space = gym.spaces.Box(0, 255, (84, 84, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def _picture(self) -> np.ndarray:
        board = np.zeros((self.SIDE, self.SIDE), np.uint8)
        board[-1, self.paddle] = 128
        board[self.height, self.ball] = 255
        return np.pad(board.repeat(self.CELL, 0).repeat(self.CELL, 1), (0, 4))[..., None]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.height, self.ball, self.paddle = 0, self.np_random.integers(self.SIDE), self.SIDE // 2
        return self._picture(), {}

    def step(self, action: int) -> Transition:
        self.height, self.paddle = self.height + 1, min(max(self.paddle + action - 1, 0), self.SIDE - 1)
        has_landed = self.height == self.SIDE - 1
        return self._picture(), has_landed * (1.0 if self.paddle == self.ball else -1.0), has_landed, False, {}


class Forage(gym.Env):
    """Walk a map of 10 by 10, seen from above, with a channel for the agent and one for five pieces of food.

    Each piece pays 1, and grows again in another place. An episode has 50 steps.
    """

    SIDE, PIECES, STEPS = 10, 5, 50
    MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
    observation_space = gym.spaces.Box(0, 1, (SIDE, SIDE, 2), np.float32)
    action_space = gym.spaces.Discrete(len(MOVES))

    def _grow(self) -> None:
        self.map[(*self.np_random.choice(np.argwhere(~self.map.any(-1))), 1)] = 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.map, self.n_steps = np.zeros((self.SIDE, self.SIDE, 2), np.float32), 0
        self.place = self.np_random.integers(self.SIDE, size=2)
        self.map[(*self.place, 0)] = 1
        for _ in range(self.PIECES):
            self._grow()
        return self.map.copy(), {}

    def step(self, action: int) -> Transition:
        self.map[(*self.place, 0)] = 0
        self.place, self.n_steps = (self.place + self.MOVES[action]).clip(0, self.SIDE - 1), self.n_steps + 1
        reward = float(self.map[(*self.place, 1)])
        self.map[tuple(self.place)] = 1, 0
        if reward:
            self._grow()
        return self.map.copy(), reward, False, self.n_steps == self.STEPS, {}


gym.register("Catch-v0", Catch)  # type: ignore[arg-type]
gym.register("Forage-v0", Forage)  # type: ignore[arg-type]
minatar.gym.register_envs()
