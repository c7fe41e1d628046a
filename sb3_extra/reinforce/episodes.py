"""Cut the steps of a ``VecEnv`` into whole episodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_extra.envs.dict_obs import join_obs, take_rows


@dataclass
class Episode:
    """Arrays with one row for each step.

    :param actions: Raw: unclipped, and counted from 0.
    :param cut_off_obs: The observation at which a time limit ended the episode, as a batch of one.
    """

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    masks: np.ndarray | None = None
    cut_off_obs: Any = None

    def __len__(self) -> int:
        return len(self.rewards)


class Tape:
    """Keeps the first ``n_episodes`` episodes to *start*, and one of each environment, so that length plays no part."""

    def __init__(self, n_envs: int, n_episodes: int) -> None:
        #: The observations, actions, rewards and masks (or None) of all environments, for each step.
        self.steps: list[tuple[Any, ...]] = []
        #: The first step of each episode that is wanted and still going on, by its environment.
        self.starts = dict.fromkeys(range(n_envs), 0)
        self._n_envs, self._to_start = n_envs, n_episodes - n_envs
        self._ended: list[tuple[int, slice, Any]] = []

    def skip(self, index: int) -> None:
        """This environment's last step was no transition."""
        self.starts[index] = len(self.steps)

    def end(self, index: int, cut_off_obs: Any) -> None:
        """This environment's last step ended its episode."""
        self._ended.append((index, slice(self.starts.pop(index), len(self.steps)), cut_off_obs))
        if self._to_start > 0:
            self.starts[index], self._to_start = len(self.steps), self._to_start - 1

    def episodes(self) -> list[Episode]:
        columns = [None if column[0] is None else join_obs(column) for column in zip(*self.steps, strict=True)]

        episodes = []
        for index, steps, cut_off_obs in self._ended:
            rows = slice(steps.start * self._n_envs + index, steps.stop * self._n_envs, self._n_envs)
            parts: list[Any] = [None if column is None else take_rows(column, rows) for column in columns]
            episodes.append(Episode(*parts, cut_off_obs=cut_off_obs))  # type: ignore[misc]
        return episodes
