"""When a run is evaluated, and on how many episodes. Only a plan with ``minutes`` decides by the clock."""

import math
import time
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_extra.envs.idle import IDLE_KEY
from sb3_extra.evaluation import budget
from sb3_extra.evaluation.goal import Goal
from sb3_extra.evaluation.playing import MAX_EPISODE_STEPS, RESET_STEPS, Episode, own_numbers
from sb3_extra.evaluation.state import EvaluationState

_EVALUATIONS_PER_RUN, MOST_EPISODES = 100, 100
#: An evaluation waits for all environments to end an episode together, but only for so many episodes, and so many of each.
_PATIENCE, _PATIENCE_PER_ENV = 8, 4
#: For a run that is given minutes: a guess at its speed, and the time that is kept for what follows the last episode.
_STEPS_PER_SECOND, _SPARE_SECONDS = 2000, 0.1


class Clock:
    """A run's time, which is endless unless it was given minutes."""

    def __init__(self, minutes: float | None, elapsed: float = 0.0) -> None:
        self.seconds = math.inf if minutes is None else 60 * minutes
        self.zero, self.training_seconds = time.monotonic() - elapsed, 0.9 * self.seconds
        #: The ``time.monotonic()`` after which nothing is played.
        self.deadline = self.zero + self.seconds - _SPARE_SECONDS

    def elapsed(self) -> float:
        return time.monotonic() - self.zero

    def reserve(self, seconds: float) -> None:
        """End training so long before the end, but leave it four fifths of the time."""
        self.training_seconds = self.seconds * (1 - np.clip((seconds + _SPARE_SECONDS) / self.seconds, 0.02, 0.2))


class Schedule:
    """Keeps the evaluations of a run within their share of its steps.

    :param total: The step count at which training ends.
    :param limit: The task's time limit, if it states one.
    """

    def __init__(
        self, model: BaseAlgorithm, state: EvaluationState, clock: Clock, total: int, limit: int | None, goal: Goal
    ) -> None:
        self.model, self.state, self.plan, self.clock = model, state, state.plan, clock
        self.total, self.limit, self.goal = total, limit, goal
        self.start = state.start = model.num_timesteps if state.start is None else state.start
        #: The steps of the whole run, or a guess at them.
        self.n_steps = int(min(total - self.start, _STEPS_PER_SECOND * clock.seconds))
        # With minutes the step count is only a guess, so the clock is asked more often.
        chances = 10 * _EVALUATIONS_PER_RUN if self.plan.minutes else _EVALUATIONS_PER_RUN
        self.interval = self.plan.interval or max(self.n_steps // chances, 1)
        self.cost = budget.relative_cost(model)
        state.next_evaluation = state.next_evaluation or model.num_timesteps + self.interval
        state.horizon = state.horizon or int(np.clip(self.n_steps / 50, budget.SHORTEST_HORIZON, MAX_EPISODE_STEPS))

    @property
    def trained(self) -> int:
        return self.model.num_timesteps - self.start

    def note_episodes(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> list[Episode]:
        """Take a training step that ended episodes, and give those of them that a monitor has reported."""
        state, now, ended = self.state, self.model.num_timesteps, list[Episode]()
        for info in (info for info, done in zip(infos, dones, strict=True) if done and IDLE_KEY not in info):
            state.n_episodes += 1
            state.n_waited += now >= state.next_evaluation
            if "episode" not in info:
                continue
            score, length = float(info["episode"]["r"]), int(info["episode"]["l"])
            terminated = not info.get("TimeLimit.truncated")
            own = own_numbers(info, self.plan.info_keywords)
            ended.append(Episode(score, length, terminated, success=info.get("is_success"), info=own))
            state.varied |= score != state.last_return and not math.isnan(state.last_return)
            state.last_return, state.longest = score, max(state.longest, length)
            state.horizon = max(state.horizon, 0 if terminated else length)
        state.last_end, state.boundary = now, now if dones.all() else state.boundary
        # Where a task states no time limit, an evaluation's episode gets the time of three of training's.
        state.horizon = max(state.horizon, 3 * self.trained // max(state.n_episodes, len(dones)))
        return ended

    def length(self) -> float:
        """What an episode is expected to cost, in steps."""
        state, longest = self.state, self.limit or self.state.horizon
        if state.history and (length := state.history[-1].episode_length):
            return RESET_STEPS + length
        return RESET_STEPS + (min(self.trained / state.n_episodes, longest) if state.n_episodes else longest)

    def counts(self) -> tuple[int, int]:
        """The episodes of the next evaluation: on the seeds that all play, and on new ones for the live line."""
        affordable = min(int(budget.RUNNING_SHARE * self.cost * self.interval / self.length()), MOST_EPISODES)
        tracked = self.plan.episodes or max(affordable, self.goal.fewest_episodes(self.length()))
        return tracked, max(tracked // 4, 1) if self.plan.reports else 0

    def final_steps(self) -> float:
        return budget.final_allowance(self.trained, self.cost)

    def can_afford(self) -> bool:
        state = self.state
        if self.plan.interval is not None:
            return True
        if not (self.limit or state.n_episodes or self.trained >= MAX_EPISODE_STEPS * self.model.n_envs):
            return False  # Until an episode has ended, there is no telling a long one from one that never ends.
        if self.plan.minutes is None:
            needed = state.spent + sum(self.counts()) * self.length()
            return needed <= budget.allowance(self.trained, self.cost, self.plan.stops)
        is_early = state.elapsed < len(state.history) * self.clock.seconds / _EVALUATIONS_PER_RUN
        return not is_early and state.evaluation_seconds <= budget.RUNNING_SHARE * state.elapsed

    def may_pause(self) -> bool:
        """Whether the training environments are between episodes, or there is no more point in waiting for that."""
        state, now, n_envs = self.state, self.model.num_timesteps, self.model.n_envs
        is_endless = now - max(state.last_end, self.start) >= n_envs * max(state.horizon, self.limit or 0)
        return now == state.boundary or is_endless or state.n_waited >= max(_PATIENCE, _PATIENCE_PER_ENV * n_envs)

    def postpone(self) -> None:
        self.state.next_evaluation = self.model.num_timesteps + max(self.interval // 10, 1)

    def advance(self) -> None:
        """An evaluation has begun."""
        state, now = self.state, self.model.num_timesteps
        state.next_evaluation = now + self.interval - (self.trained % self.interval if self.plan.interval else 0)
        state.n_waited, state.last_end = 0, now

    def note_playing(self, seconds: float) -> None:
        state = self.state
        state.elapsed, state.evaluation_seconds = self.clock.elapsed(), state.evaluation_seconds + seconds
        if self.plan.minutes is not None and state.spent:
            self.clock.reserve(2 * (self.final_steps() + 15 * self.length()) * state.evaluation_seconds / state.spent)
