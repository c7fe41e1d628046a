"""Whole episodes, their returns and their baselines."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_extra.common.envs.dict_obs import join_obs
from sb3_extra.common.rl.returns import discounted_sums

#: The observation, the action, the reward and the mask or None. All but the reward are batches of one.
Step = tuple[Any, np.ndarray, float, np.ndarray | None]


@dataclass
class Episode:
    """Arrays with one row for each step.

    :param actions: Raw: unclipped, and counted from 0.
    :param cut_off_obs: The observation at which a time limit ended the episode, as a batch of one.
    """

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    cut_off_obs: Any = None
    masks: np.ndarray | None = None

    @classmethod
    def of(cls, steps: list[Step], cut_off_obs: Any) -> "Episode":
        observations, actions, rewards, masks = zip(*steps, strict=True)
        all_masks = None if masks[0] is None else np.concatenate(masks)
        return cls(join_obs(observations), np.concatenate(actions), np.array(rewards), cut_off_obs, all_masks)

    def __len__(self) -> int:
        return len(self.rewards)


def discounted_returns(rewards: np.ndarray, gamma: float, last_value: float = 0.0) -> np.ndarray:
    """The return from each step onward, with ``last_value`` standing for all that follows the last."""
    return discounted_sums(np.append(rewards, last_value), np.full(len(rewards) + 1, gamma))[:-1]


def mean_of_others(returns: list[np.ndarray]) -> list[np.ndarray]:
    """For each step of each episode, the mean return at that step of the other episodes that got so far, or 0."""
    totals, counts = np.zeros((2, max(map(len, returns))))
    for values in returns:
        totals[: len(values)] += values
        counts[: len(values)] += 1
    return [(totals[: len(values)] - values) / np.maximum(counts[: len(values)] - 1, 1) for values in returns]
