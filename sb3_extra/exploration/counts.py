"""Explore by trying what hasn't been tried in this very observation."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_extra.common.parts import FieldState
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.envs.dict_obs import by_key

_MOST_SLOTS, _MOST_BYTES, _MOST_TRIES = 2**14, 2**20, 255
_NOVELTY = 1 / np.sqrt(np.arange(_MOST_TRIES + 1, dtype=np.float32) + 0.1)


@dataclass
class Counts(FieldState):
    """How often each bin was chosen in each observation, in a table of fixed size where a newcomer takes over a slot.

    Only equal bytes are the same observation. Where none ever recurs, all actions are equally new and none is favoured.
    Counting nearby observations together would make the actions take turns, which undoes a long push.
    """

    checksums: np.ndarray
    tries: np.ndarray

    @classmethod
    def none(cls, grid: ActionGrid) -> "Counts":
        n_slots = min(_MOST_SLOTS, _MOST_BYTES // (grid.n_dims * grid.width) + 1)
        return cls(np.zeros(n_slots, np.uint32), np.zeros((n_slots, grid.n_dims, grid.width), np.uint8))

    def find(self, obs: Any) -> list[int]:
        """The slot of each observation in a batch."""
        slots, parts = [], by_key(obs).values()
        for row in range(len(next(iter(parts)))):
            checksum = 0
            for part in parts:
                checksum = zlib.crc32(part[row].tobytes(), checksum)
            slots.append(slot := checksum % len(self.checksums))
            if self.checksums[slot] != checksum:
                self.checksums[slot], self.tries[slot] = checksum, 0
        return slots

    def bonus(self, slots: list[int], weight: float) -> np.ndarray | None:
        """(batch, n, m): ``weight / sqrt(tries + 0.1)``. None if every observation is new."""
        tries = self.tries.take(slots, axis=0)
        return weight * _NOVELTY.take(tries) if np.count_nonzero(tries) else None

    def add(self, slots: list[int], bins: np.ndarray) -> None:
        for slot, row in zip(slots, bins.tolist(), strict=True):
            for dimension, choice in enumerate(row):
                if self.tries[slot, dimension, choice] < _MOST_TRIES:
                    self.tries[slot, dimension, choice] += 1
