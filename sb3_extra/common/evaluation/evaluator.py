"""The callback that evaluates a run as it goes, shows how it is doing, stops it, and reports on it."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.envs.idle import IDLE_KEY
from sb3_extra.common.evaluation import budget, stopping
from sb3_extra.common.evaluation.arena import TRACKING, UNSEEN, Arena
from sb3_extra.common.evaluation.baselines import Baseline
from sb3_extra.common.evaluation.history import Evaluation, number
from sb3_extra.common.evaluation.intervals import margin
from sb3_extra.common.evaluation.live import LiveLine
from sb3_extra.common.evaluation.playing import FEW_EPISODES, MAX_EPISODE_STEPS, RESET_STEPS, Episode, own_numbers
from sb3_extra.common.evaluation.report import Report
from sb3_extra.common.evaluation.snapshots import Snapshot
from sb3_extra.common.evaluation.state import Candidate, EvaluationState, Plan
from sb3_extra.common.evaluation.units import monitor_has_task_units
from sb3_extra.common.evaluation.verdict import FEWEST_FRESH, Verdict

_EVALUATIONS_PER_RUN, _MOST_EPISODES = 100, 100
#: An evaluation waits for all environments to end an episode together, but only for so many episodes, and so many of each.
_PATIENCE, _PATIENCE_PER_ENV = 8, 4


class Evaluator(BaseCallback):
    """Watches any SB3 model, and leaves its policy as training left it. ``state`` is all that it gathers.

    Every evaluation plays the same episodes, so that two differ by their policies and not by luck. The best policy is
    then chosen on other episodes, and scored on yet others. Only a plan with ``minutes`` depends on the clock.

    :param env: An environment for evaluation alone. Without one, :class:`Arena` finds a place to play.
    :param seed: Of the episodes. By default, the model's.
    :param on_evaluation: Gets each evaluation, its episodes, and whether it has taken the lead.
    :param live: Whether the line is redrawn. By default, it is if the output allows it and has no SB3 tables.
    :param quiet: Show no line.
    """

    keeps_progress = False

    #: The outcome, and the policy that it is about, once training has ended.
    report: Report | None = None
    best: Snapshot
    #: The scores as the line shows them.
    scores = ""

    def __init__(
        self,
        plan: Plan,
        env: VecEnv | None = None,
        *,
        seed: int | None = None,
        deterministic: bool = True,
        baseline: Baseline | None = None,
        on_evaluation: Callable[[Evaluation, list[Episode], bool], None] | None = None,
        live: bool | None = None,
        quiet: bool = False,
    ) -> None:
        super().__init__()
        if baseline is not None and not (callable(baseline) or isinstance(baseline, BaseAlgorithm)):
            raise ValueError(f"`baseline` must be a model, or a function from an observation to an action. Got {baseline!r}.")
        self.plan, self.env, self.seed, self.deterministic, self.baseline = plan, env, seed, deterministic, baseline
        self.on_evaluation, self.live, self.quiet = on_evaluation, live, quiet or not plan.reports
        self.state = EvaluationState(plan)
        #: Starts new training episodes. With it, the model's own environment can be played in between two rollouts.
        self.restart: Callable[[], None] | None = None
        self._seconds = math.inf if plan.minutes is None else 60 * plan.minutes
        self._zero, self._training_seconds = time.monotonic(), 0.9 * self._seconds
        self._line: LiveLine | None = None
        self._is_running = self._is_ending = False

    def set_state(self, state: EvaluationState) -> None:
        """Go on from a checkpoint's state."""
        self.state, self._zero = replace(state, plan=self.plan), time.monotonic() - state.elapsed

    @property
    def time_spent(self) -> float:
        """The share of the training time that has passed, in a plan with ``minutes``."""
        return min(self.state.elapsed / self._training_seconds, 1.0)

    def stop(self, reason: str) -> None:
        self.state.stop_reason = reason

    def _on_training_start(self) -> None:
        model, state, plan = self.model, self.state, self.plan
        now, self._total = model.num_timesteps, int(self.locals["total_timesteps"])
        seed = self.seed if self.seed is not None else model.seed or 0
        self.arena = arena = Arena(model, state, self.env, seed, self.deterministic, self.baseline, self.restart)
        self._stands_in = arena.is_shared and self.restart is None
        self._reads_returns = monitor_has_task_units(self.training_env)
        self._cost = budget.relative_cost(model)
        self._start = state.start = now if state.start is None else state.start
        self._budget = min(self._total - self._start, budget.STEPS_PER_SECOND * self._seconds)
        self._interval = plan.interval or max(int(self._budget // _EVALUATIONS_PER_RUN), 1)
        if plan.interval is None and plan.minutes is not None:
            self._interval = max(self._interval // 10, 1)  # The clock spaces them.
        state.next_evaluation = state.next_evaluation or now + self._interval
        state.horizon = state.horizon or int(np.clip(self._budget / 50, budget.SHORTEST_HORIZON, MAX_EPISODE_STEPS))
        self._is_running, self._is_ending = True, False
        if self.baseline is not None and "baseline" not in state.rivals:
            with self._playing(self._seconds / 10):  # Now, so that a fault in it costs no training.
                arena.rival("baseline", FEWEST_FRESH, budget.EXTRA_STEPS)
        if not self.quiet:
            live = False if self.live is None and model.verbose else self.live
            deadline = None if plan.minutes is None else self._zero + self._seconds
            self._line = LiveLine(type(model).__name__, self._total, now, live, deadline)
        self._describe()

    def _on_step(self) -> bool:
        state, dones = self.state, self.locals.get("dones")
        state.elapsed = time.monotonic() - self._zero
        if dones is not None and True in dones.tolist():
            self._note_episodes(dones, self.locals["infos"])
        if state.elapsed >= self._training_seconds:
            state.stop_reason = state.stop_reason or "time"
        if self.num_timesteps >= state.next_evaluation and (self._stands_in or not self.arena.is_shared) and self._is_due():
            self._evaluate()
        if self._line is not None:
            self._line.update(self.num_timesteps, self.scores)
        return state.stop_reason is None

    def _on_rollout_start(self) -> None:
        """The model's own environment is played in here, between training episodes unless they never end together."""
        state, now = self.state, self.model.num_timesteps
        if now < state.next_evaluation or self._stands_in or not self.arena.is_shared:
            return
        n_envs = self.training_env.num_envs
        has_waited = state.n_waited >= max(_PATIENCE, _PATIENCE_PER_ENV * n_envs)
        is_endless = now - max(state.last_end, self._start) >= n_envs * max(state.horizon, self.arena.limit or 0)
        if (now == state.boundary or has_waited or is_endless) and self._is_due():
            state.n_waited, state.last_end = 0, now
            self._evaluate()

    def _note_episodes(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        state, now = self.state, self.num_timesteps
        for info in (info for info, done in zip(infos, dones, strict=True) if done and IDLE_KEY not in info):
            own = own_numbers(info, self.plan.info_keywords)
            state.n_episodes += 1
            state.n_waited += now >= state.next_evaluation
            if "episode" not in info:
                continue
            score, length, is_truncated = (
                float(info["episode"]["r"]),
                int(info["episode"]["l"]),
                info.get("TimeLimit.truncated"),
            )
            state.varied |= score != state.last_return and not math.isnan(state.last_return)
            state.last_return, state.longest = score, max(state.longest, length)
            state.horizon = max(state.horizon, length if is_truncated else 0)
            if self._stands_in and self._reads_returns:
                state.pending.append(Episode(score, length, not is_truncated, success=info.get("is_success"), info=own))
        state.last_end, state.boundary = now, now if dones.all() else state.boundary
        # The episodes of a task without a time limit are given room for three of those that training has seen.
        state.horizon = max(state.horizon, 3 * (now - self._start) // max(state.n_episodes, len(dones)))

    def _length(self) -> float:
        """What an episode is expected to cost."""
        state, longest = self.state, self.arena.limit or self.state.horizon
        length = state.history[-1].episode_length if state.history else None
        if length is None:
            length = min((self.model.num_timesteps - self._start) / state.n_episodes, longest) if state.n_episodes else longest
        return length + RESET_STEPS

    def _counts(self) -> tuple[int, int]:
        """The episodes of the next evaluation: on the seeds that all play, and on new ones for the live line."""
        length = self._length()
        affordable = min(int(budget.RUNNING_SHARE * self._cost * self._interval / length), _MOST_EPISODES)
        tracked = self.plan.episodes or max(affordable, self.arena.goal.fewest_episodes(length))
        return tracked, max(tracked // 4, 1) if self.plan.reports else 0

    def _is_due(self) -> bool:
        state, now = self.state, self.model.num_timesteps
        if now >= self._total or state.stop_reason is not None:
            return False  # The end of the run evaluates, after the last update.
        if self._stands_in:
            return len(state.pending) >= stopping.FEWEST_FOR_PROOF
        if self.plan.interval is not None:
            return True
        trained = now - self._start
        if self.plan.minutes is not None:
            is_early = state.elapsed < len(state.history) * self._seconds / _EVALUATIONS_PER_RUN
            is_due = not is_early and state.evaluation_seconds <= budget.RUNNING_SHARE * state.elapsed
        else:
            is_due = state.spent + sum(self._counts()) * self._length() <= budget.allowance(trained, self._cost)
        # Until an episode has ended, there is no telling a long one from one that never ends.
        is_due &= bool(self.arena.limit or state.n_episodes or trained >= MAX_EPISODE_STEPS * self.training_env.num_envs)
        if not is_due and not self.arena.is_shared:
            state.next_evaluation = now + max(self._interval // 10, 1)
        return is_due

    @contextlib.contextmanager
    def _playing(self, seconds: float = math.inf) -> Iterator[Snapshot]:
        """Gives the policy of this moment. Playing ends after so many seconds, and in any case within the run's time."""
        began, state = time.monotonic(), self.state
        with self.arena.open(min(began + seconds, self._zero + self._seconds - budget.SPARE_SECONDS)) as policy:
            yield policy
        state.elapsed = time.monotonic() - self._zero
        state.evaluation_seconds += time.monotonic() - began
        if self.plan.minutes is not None and state.spent:
            steps = budget.final_allowance(self.model.num_timesteps - self._start, self._cost) + 15 * self._length()
            needed = 2 * steps * state.evaluation_seconds / state.spent + budget.SPARE_SECONDS
            self._training_seconds = self._seconds - np.clip(needed, self._seconds / 50, self._seconds / 5)

    def _evaluate(self) -> None:
        state, arena, now = self.state, self.arena, self.model.num_timesteps
        state.next_evaluation = now + self._interval - (now - self._start) % self._interval * bool(self.plan.interval)
        if self._stands_in:
            self._record(Snapshot.of(self.model), state.pending, [])
            state.pending = []
            if (
                self.plan.stops
                and (found := stopping.hopeful(arena))
                and stopping.is_solved(found.evaluation, arena.threshold or 0)
            ):
                state.stop_reason, state.candidates = "solved", [found]
            return
        tracked, unseen = self._counts()
        # A policy's episodes may be far longer than those of the last.
        max_steps = math.inf if self.plan.episodes else 2 * tracked * self._length()
        with self._playing((self._seconds - state.elapsed) / 4) as policy:
            if not (episodes := arena.play(policy, tracked, TRACKING, max_steps)):
                return
            others = arena.play(policy, min(unseen, len(episodes)), UNSEEN + _MOST_EPISODES * len(state.history), max_steps)
            if self.plan.reports:
                arena.untaught("random", FEW_EPISODES)
            self._record(policy, episodes, others)
            if self.plan.stops and not self._is_ending:
                if (found := stopping.hopeful(arena)) and stopping.proves_itself(arena, found):
                    state.stop_reason, state.candidates = "solved", [found]
                elif stopping.has_plateaued(arena, episodes, int(self._budget)):
                    state.stop_reason = "plateau"

    def _record(self, policy: Snapshot, episodes: list[Episode], unseen: list[Episode]) -> None:
        state = self.state
        evaluation = self.arena.judge(episodes, policy.steps, state.elapsed - state.evaluation_seconds)
        state.history.append(evaluation)
        state.returns.append(([each.score for each in episodes], [each.score for each in unseen]))
        state.enter(Candidate(evaluation, policy), self.arena.goal)
        for name, value in ({"mean_reward": evaluation.score} | evaluation.behaviour()).items():
            self.logger.record(f"eval/{name.replace('episode_length', 'mean_ep_length')}", value)
        if self.on_evaluation is not None:
            self.on_evaluation(evaluation, episodes, state.candidates[0].evaluation is evaluation)
        self._describe()
        if self._line is not None and len(state.history) == 1:
            self._line.update(policy.steps, self.scores, force=True)

    def _describe(self) -> None:
        """The score is the lower end of a one-sided 95% interval, so that the report seldom has to take it back."""
        state = self.state
        if not state.history:
            return
        returns = state.returns_like(len(state.history) - 1) or [state.history[-1].score]
        doubt = margin(returns, 0.9) if len(set(returns)) > 1 else 0
        rivals = {kind: np.mean([each.score for each in played]) for kind, played in state.rivals.items() if kind != "idle"}
        parts = [f"score {number(np.mean(returns) - doubt)}{' or more' * bool(doubt)}", state.history[-1].describe()]
        self.scores = ", ".join(filter(None, [*parts, *(f"{kind} {number(score)}" for kind, score in rivals.items())]))

    def _on_training_end(self) -> None:
        self._finish(self.state.stop_reason or ("budget" if self.model.num_timesteps >= self._total else "callback"))

    def interrupt(self) -> None:
        """Report on a run that Ctrl-C has ended, if it had begun. The model's own environment is not stepped again."""
        if self._is_running:
            with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError):  # The signal ends workers too.
                return self._finish("interrupted", plays=not (self.arena.is_shared or self._is_ending))
            self._finish("interrupted", plays=False)

    def _finish(self, reason: str, plays: bool = True) -> None:
        state, now, self._is_ending = self.state, self.model.num_timesteps, True
        if reason in ("budget", "time") and not self._stands_in and all(each.steps < now for each in state.history[-1:]):
            self._evaluate()
        if self.plan.reports:
            if self._line is not None and self._line.live:
                self._line.update(now, "scoring the best policy", force=True)
            verdict = Verdict(self.arena, reason, self._length(), self._cost)
            if plays:
                with self._playing() as last:
                    self.best, self.report = verdict.by_playing(last)
            else:
                self.best, self.report = verdict.from_the_run()
        self._is_running = False
        self.arena.close()
        self.close()

    def close(self) -> None:
        """Erase the line. Call this if training ends in an error."""
        if self._line is not None:
            self._line.close()

    @contextlib.contextmanager
    def best_policy(self) -> Iterator[None]:
        """Inside the block, the model has the best policy, its statistics and its ``report``, ready to be saved."""
        last = Snapshot.of(self.model)
        self.best.restore(self.model)
        self.model.report = self.report  # type: ignore[attr-defined]
        try:
            yield
        finally:
            del self.model.report  # type: ignore[attr-defined]
            last.restore(self.model)
