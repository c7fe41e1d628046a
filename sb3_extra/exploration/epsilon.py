"""Explore by a random action now and then."""

from collections.abc import Callable

import numpy as np

from sb3_extra.envs.action_grid import ActionGrid


def epsilon_greedy(
    best: Callable[[], np.ndarray], grid: ActionGrid, n_rows: int, epsilon: float, masks: np.ndarray | None
) -> np.ndarray:
    """Bins that are random with chance ``epsilon`` in each row, and otherwise the ``best``."""
    explore = [np.random.random() < epsilon for _ in range(n_rows)] if epsilon > 0 else [False]
    if all(explore):
        return grid.random(n_rows, masks)
    return np.where(np.array(explore)[:, None], grid.random(n_rows, masks), best()) if any(explore) else best()
