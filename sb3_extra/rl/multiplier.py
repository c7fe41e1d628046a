"""The Lagrange multiplier that holds a policy's mean episode cost within a limit."""

import math
from dataclasses import dataclass

from sb3_extra.common.parts import FieldState

# The multiplier is this share of the ratio of rewards to costs, times expm1 of the controller's output.
_FIRST_SHARE, _HIGHEST_OUTPUT = 0.05, 10.0
_PROPORTIONAL_GAIN = 0.25
# The weights of the newest episode in the running mean of the cost, and in its running variance.
_MEAN_RATE, _VARIANCE_RATE = 0.1, 0.03
# An error of 1 adds 1 to the integral in this share of the steps so far: slowly, or quickly if the error is beyond chance.
_SLOW_SHARE, _QUICK_SHARE, _FEWEST_STEPS = 0.2, 0.04, 500
_STANDARD_ERRORS_BEYOND_CHANCE = 2.5
# The most that one episode of each environment adds, for an error of 1.
_LARGEST_RATE = 0.4
# The controller aims below the limit by this many times the deviation that chance gives its policy's mean cost.
_MARGIN = 1.5


@dataclass
class Multiplier(FieldState):
    """The weight λ in the reward ``r - λ * cost`` (arXiv 1805.11074), set by PID control (arXiv 2007.03964).

    The error is the episode cost's excess as a share of its size, and the controller sets the logarithm of λ relative to
    the ratio of rewards to costs. So no gain depends on the units of either. There is no derivative term, which would
    only pass on the noise of single episodes.
    """

    integral: float = math.log1p(0.5 / _FIRST_SHARE)
    error: float = 0.0
    n_steps: int = 0
    reward_squares: float = 0.0
    cost_squares: float = 0.0
    #: Of the episodes that were measured.
    n_episodes: int = 0
    mean_length: float = 0.0
    mean_cost: float = 0.0
    last_cost: float = 0.0
    variance: float = 0.0

    @property
    def weight(self) -> float:
        """λ, in units of reward for each unit of cost. It is 0 while the cost stays well within the limit."""
        output = min(max(self.integral + _PROPORTIONAL_GAIN * self.error, 0), _HIGHEST_OUTPUT)
        ratio = math.sqrt(self.reward_squares / self.cost_squares) if self.cost_squares else 0.0
        return ratio * _FIRST_SHARE * math.expm1(output)

    def see_steps(self, rewards: list[float], costs: list[float]) -> None:
        self.n_steps += len(rewards)
        self.reward_squares += sum(reward * reward for reward in rewards)
        self.cost_squares += sum(cost * cost for cost in costs)

    def see_episode(self, cost: float, length: int, limit: float, n_envs: int) -> None:
        """Take in an episode of the policy that is to meet the limit. Every other episode is taken to be one."""
        self.n_episodes += 1
        rate = max(1 / self.n_episodes, _MEAN_RATE)
        self.mean_cost += rate * (cost - self.mean_cost)
        self.mean_length += rate * (length - self.mean_length)
        if self.n_episodes > 1:  # From successive episodes, so that the policy's progress doesn't count as chance.
            self.variance += max(1 / self.n_episodes, _VARIANCE_RATE) * ((cost - self.last_cost) ** 2 / 2 - self.variance)
        self.last_cost = cost

        slow, quick = (
            min(2 * self.mean_length / max(share * self.n_steps, _FEWEST_STEPS), _LARGEST_RATE / n_envs)
            for share in (_SLOW_SHARE, _QUICK_SHARE)
        )
        aim = limit - min(_MARGIN * math.sqrt(self.variance * slow), abs(limit) / 4)
        size = max(abs(self.mean_cost), abs(limit))
        if not size:
            return
        standard_error = math.sqrt(self.variance * rate / (2 - rate))
        is_clear = abs(self.mean_cost - aim) > _STANDARD_ERRORS_BEYOND_CHANCE * standard_error
        self.error = (self.mean_cost - aim) / size
        self.integral = min(max(self.integral + (quick if is_clear else slow) * (cost - aim) / size, 0), _HIGHEST_OUTPUT)
