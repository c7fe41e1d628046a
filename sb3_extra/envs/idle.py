"""Steps that are no transitions.

A ``VectorEnv`` that resets at the next step spends a step on each reset, while its other environments go on. Such a step
reaches the algorithms as an episode of one step that pays 0, with a mark in its ``info``. Nothing may learn from it.
"""

from typing import Any

import numpy as np

from sb3_extra.envs.dict_obs import by_key, map_obs, take_rows

IDLE_KEY = "idle_step"


class TrueTransitions:
    """Closes the gaps that idle steps leave, for a replay buffer, which takes a transition from every environment at once.

    Each environment's transitions keep their order, and wait in a ring until every other environment has one too.
    """

    def __init__(self) -> None:
        self.rings: list[Any] = []
        self.taken = 0

    def next_row(self, *step: Any) -> tuple[Any, ...] | None:
        """Take the arguments of ``ReplayBuffer.add``, and give those of the call that can now be made, if one can."""
        *arrays, infos = step
        live = np.flatnonzero([IDLE_KEY not in info for info in infos])
        if not self.rings and len(live) == len(infos):
            return step
        arrays.append(np.array(infos, object))
        if not self.rings:
            self.rings = [map_obs(lambda part: np.array(part)[None], array) for array in arrays]
            self.given = np.zeros(len(infos), int)
        if self.given.max() - self.taken == len(self.rings[-1]):
            # A ring laid twice end to end has every item at its position modulo the new length.
            self.rings = [map_obs(lambda part: np.concatenate([part, part]), ring) for ring in self.rings]
        depth = len(self.rings[-1])
        slots = self.given[live] % depth
        for ring, array in zip(self.rings, arrays, strict=True):
            for key, part in by_key(ring).items():
                part[slots, live] = by_key(array)[key][live]
        self.given[live] += 1
        if self.given.min() == self.taken:
            return None
        *arrays, infos = (map_obs(np.copy, take_rows(ring, self.taken % depth)) for ring in self.rings)
        self.taken += 1
        return *arrays, infos.tolist()
