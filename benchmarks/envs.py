"""Small tasks that isolate one property of an algorithm."""

from typing import Any

import gymnasium as gym
import numpy as np


class TrapCheese(gym.Env):
    """One step. An action with |a| >= 0.9 pays 1 or 0 with equal chance, and any other pays -1.

    :param exact: Pay the expected reward, so that a score has no sampling noise.
    """

    def __init__(self, exact: bool = False) -> None:
        self.observation_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float32)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float32)
        self.exact = exact

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        cheese = 0.5 if self.exact else float(self.np_random.integers(2))
        return np.zeros(1, np.float32), cheese if abs(action[0]) >= 0.9 else -1.0, True, False, {}


class TrapRoad(TrapCheese):
    """Trap cheese at every step along a road that runs from -1 to 1 across. The observation is the position.

    An action moves it by a / 2. The trap and leaving the road each pay -1 and end the episode. So the policy must jump
    right near the left edge and left near the right one, and nowhere pass through the actions in between.
    """

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, moved = super().step(action)[1], self.position + np.float32(action[0] / 2)
        failed = bool(reward < 0 or abs(moved[0]) > 1)
        self.position = moved.clip(-1, 1)
        return self.position, -1.0 if failed else reward, failed, False, {}


class Inventory(gym.Env):
    """A noisy task in real units: a year of weekly orders for three items, which take two weeks to arrive.

    Each unit left on the shelf costs money, and so does each that a customer didn't get. Topping up to 3.6 weeks of mean
    demand scores about -101,000.
    """

    WEEKS = 52
    #: For each item, the mean weekly demand, the cost of a unit on the shelf, and the cost of a lost sale.
    DEMAND, SHELF_COST, MISS_COST = np.array([[200.0, 4, 30], [80, 8, 60], [30, 20, 180]]).T

    def __init__(self) -> None:
        limits = {"on_hand": (np.inf, (3,)), "pipeline": (np.inf, (2, 3)), "week": (self.WEEKS, (1,))}
        self.observation_space = gym.spaces.Dict({name: gym.spaces.Box(0, *limit) for name, limit in limits.items()})
        self.action_space = gym.spaces.Box(0, (3 * self.DEMAND).astype(np.float32))

    def _observation(self) -> dict[str, np.ndarray]:
        parts = {"on_hand": self.shelf, "pipeline": self.orders, "week": [self.week]}
        return {name: np.array(part, np.float32) for name, part in parts.items()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.shelf, self.orders, self.week = 1.5 * self.DEMAND, [self.DEMAND] * 2, 0
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.orders.append(np.array(action))
        surplus = self.shelf + self.orders.pop(0) - self.np_random.gamma(9, self.DEMAND / 9)
        self.shelf, missed = surplus.clip(0), (-surplus).clip(0)
        self.week += 1
        reward = -float(self.SHELF_COST @ self.shelf + self.MISS_COST @ missed)
        return self._observation(), reward, self.week == self.WEEKS, False, {}


gym.register("Inventory-v0", Inventory)  # type: ignore[arg-type]
gym.register("TrapCheese-v0", TrapCheese)  # type: ignore[arg-type]
gym.register("TrapRoad-v0", TrapRoad, max_episode_steps=20)  # type: ignore[arg-type]
