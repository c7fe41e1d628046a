"""How far a default discount looks ahead, which follows the length of the episodes and the way in which they end."""

import math
from dataclasses import dataclass, field

from sb3_extra.buffers import Step
from sb3_extra.common.parts import FieldState

# Each change of the discount costs a new recording of the update, so it takes few values.
_HORIZONS, _USUAL_HORIZON = (20, 30, 50, 70, 100, 150, 200, 250), 100


@dataclass
class Horizon(FieldState):
    """A short horizon, ``1 / (1 - gamma)``, is learned sooner and more precisely. A long episode may need a long one."""

    most: int = _USUAL_HORIZON
    stated_limit: int | None = None
    was_truncated: bool = False
    #: Whether any episode has been truncated, or has ended on its lowest reward.
    is_limited: bool = False
    longest: int = 0
    #: The longest of the episodes that terminated on their highest reward.
    longest_to_prize: int = 0
    #: For each environment's episode so far: its length, and its lowest and highest reward.
    running: list[tuple[int, float, float]] = field(default_factory=list)

    @property
    def limit(self) -> int:
        """The time limit, or where none is stated the longest episode, once they seem limited. It is 0 until then."""
        return self.stated_limit or self.longest * self.is_limited

    def steps(self, wanted: float) -> int:
        """The horizon near ``wanted``, or for 0 the usual one. A prize must be in sight from the start of its episode."""
        wanted = min(max(wanted or _USUAL_HORIZON, self.longest_to_prize), self.most)
        return min(_HORIZONS, key=lambda horizon: abs(horizon - wanted))

    def count(self, step: Step) -> bool:
        """Take in a step, and say whether it ended an episode."""
        fresh, dones = (0, math.inf, -math.inf), step.dones.tolist()
        self.running = self.running or [fresh] * len(dones)
        for index, (reward, done) in enumerate(zip(step.rewards.tolist(), dones, strict=True)):
            length, lowest, highest = self.running[index]
            self.running[index] = fresh if done else (length + 1, min(lowest, reward), max(highest, reward))
            if done and length:
                is_truncated = bool(step.infos[index].get("TimeLimit.truncated"))
                self.longest = max(self.longest, length + 1)
                self.was_truncated |= is_truncated
                self.is_limited |= is_truncated or reward < lowest
                if reward > highest and not is_truncated:
                    self.longest_to_prize = max(self.longest_to_prize, length + 1)
        return True in dones
