"""What SDAC's defaults need to know of a task beyond its spaces: how its episodes end, and whether it has goals."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.buffers import Step
from sb3_extra.common.parts import FieldState

# Each change of the discount costs a new recording of the update, so it takes few values.
_HORIZONS, _USUAL_HORIZON = (20, 30, 50, 70, 100, 150, 200, 250), 100
_GOALS = "achieved_goal", "desired_goal"


@dataclass
class Horizon(FieldState):
    """How many steps the default discount looks ahead, which is ``1 / (1 - gamma)``.

    A short horizon is learned sooner and more precisely, and a long episode is more likely to need a long one. A time limit
    of T steps gives ``T ** 1.25 / 25``. Where none is stated, the longest episode stands for it, once one has been truncated
    or has ended on its lowest reward. An episode that ends on its highest reward must be in sight from its start.
    """

    most: int = _USUAL_HORIZON
    stated_limit: int | None = None
    is_limited: bool = False
    longest: int = 0
    longest_to_prize: int = 0
    #: For each environment's episode so far: its length, and its lowest and highest reward.
    running: list[tuple[int, float, float]] = field(default_factory=list)

    @property
    def steps(self) -> int:
        limit = self.stated_limit or self.longest * self.is_limited
        wanted = max(limit**1.25 / 25 if limit else _USUAL_HORIZON, self.longest_to_prize)
        return min(_HORIZONS, key=lambda horizon: abs(horizon - min(wanted, self.most)))

    def defaults(self) -> dict[str, Any]:
        """The settings that follow it. A longer horizon takes longer returns to cross it in as few updates."""
        return {"gamma": 1 - 1 / self.steps, "n_steps": max(round(self.steps / 50), 1)}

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
                self.is_limited |= is_truncated or reward < lowest
                if reward > highest and not is_truncated:
                    self.longest_to_prize = max(self.longest_to_prize, length + 1)
        return True in dones


def _rewards_for(env: VecEnv, observations: dict[str, np.ndarray]) -> np.ndarray:
    goals = [observations[key] for key in _GOALS]
    return np.asarray(env.env_method("compute_reward", *goals, [{} for _ in goals[0]], indices=[0])[0])


def has_goals(env: VecEnv) -> bool:
    """Whether the environment can say what a batch of steps would have paid for other goals, as hindsight replay needs."""
    space = env.observation_space
    if not isinstance(space, spaces.Dict) or not set(_GOALS) <= set(space) or not env.has_attr("compute_reward"):
        return False
    goals = {key: np.zeros((3, *(space[key].shape or ())), space[key].dtype) for key in _GOALS}
    try:
        return _rewards_for(env, goals).shape == (3,)
    except (KeyError, TypeError, ValueError, IndexError, NotImplementedError):  # It takes no batch, or needs the infos.
        return False


def check_goal_rewards(env: VecEnv, buffer: DictReplayBuffer) -> None:
    """Raise if the rewards that were paid aren't those that hindsight replay would compute."""
    rows = slice(min(buffer.size(), 1000))
    computed = _rewards_for(env, {key: buffer.next_observations[key][rows, 0] for key in _GOALS})
    if np.isclose(computed, buffer.rewards[rows, 0], 1e-3, 1e-6).mean() < 0.9:
        raise ValueError(
            "The environment has goals, but its rewards are not those of its `compute_reward`, so hindsight replay would "
            "learn another task. Make the two agree, or pass `replay_buffer_class=DictReplayBuffer` to do without it."
        )
