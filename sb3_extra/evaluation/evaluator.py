"""The callback that evaluates a run as it goes, stops it, and reports on it."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.evaluation import budget, stopping
from sb3_extra.evaluation.arena import TRACKING, UNSEEN, Arena
from sb3_extra.evaluation.baselines import Baseline
from sb3_extra.evaluation.history import Evaluation
from sb3_extra.evaluation.playing import FEW_EPISODES, Episode
from sb3_extra.evaluation.report import Report
from sb3_extra.evaluation.schedule import MOST_EPISODES, Clock, Schedule
from sb3_extra.evaluation.snapshots import Snapshot
from sb3_extra.evaluation.state import Candidate, EvaluationState, Plan
from sb3_extra.evaluation.units import monitor_has_task_units
from sb3_extra.evaluation.verdict import FEWEST_FRESH, Verdict


class Evaluator(BaseCallback):
    """Watches any SB3 model, and leaves its policy as training left it. ``state`` is all that it gathers.

    Every evaluation plays the same episodes, so that two differ by their policies and not by luck. The best policy is
    then chosen on other episodes, and scored on yet others. Only a plan with ``minutes`` depends on the clock.

    :param env: An environment for evaluation alone. Without one, :class:`Arena` finds a place to play.
    :param seed: Of the episodes. By default, the model's.
    :param on_evaluation: Gets each evaluation, its episodes, and whether it has taken the lead.
    """

    keeps_progress = False
    #: Spares the loop a second check of its recordings.
    keeps_the_layers = True

    #: The outcome, and the policy that it is about, once training has ended.
    report: Report | None = None
    best: Snapshot

    def __init__(
        self,
        plan: Plan,
        env: VecEnv | None = None,
        *,
        seed: int | None = None,
        deterministic: bool = True,
        baseline: Baseline | None = None,
        on_evaluation: Callable[[Evaluation, list[Episode], bool], None] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(baseline, BasePolicy) or not isinstance(baseline, BaseAlgorithm | Callable | None):
            raise ValueError(f"`baseline` must be a model, or a function from an observation to an action. Got {baseline!r}.")
        self.plan, self.env, self.seed, self.deterministic, self.baseline = plan, env, seed, deterministic, baseline
        self.on_evaluation, self.state = on_evaluation, EvaluationState(plan)
        #: Starts new training episodes. With it, the model's own environment can be played in between two rollouts.
        self.restart: Callable[[], None] | None = None
        self.clock = Clock(plan.minutes)
        self._is_running = self._is_ending = False

    def set_state(self, state: EvaluationState) -> None:
        """Go on from a checkpoint's state."""
        self.state, self.clock = replace(state, plan=self.plan), Clock(self.plan.minutes, state.elapsed)

    @property
    def time_spent(self) -> float:
        """The share of the training time that has passed, in a plan with ``minutes``."""
        return min(self.state.elapsed / self.clock.training_seconds, 1.0)

    def stop(self, reason: str) -> None:
        self.state.stop_reason = reason

    def _on_training_start(self) -> None:
        model, state, clock = self.model, self.state, self.clock
        seed = self.seed if self.seed is not None else model.seed or 0
        self.arena = arena = Arena(model, state, self.env, seed, self.deterministic, self.baseline, self.restart)
        self.schedule = Schedule(model, state, clock, int(self.locals["total_timesteps"]), arena.limit, arena.goal)
        #: Whether training episodes stand in for evaluations, since there is nowhere to play until training ends.
        self.stands_in = arena.is_shared and self.restart is None
        self._keeps_episodes = self.stands_in and monitor_has_task_units(self.training_env)
        self._is_running, self._is_ending = True, False
        if self.baseline is not None and "baseline" not in state.baselines:
            with self._playing(clock.seconds / 10):  # Now, so that a fault in it costs no training.
                arena.play_baseline("baseline", FEWEST_FRESH, budget.EXTRA_STEPS)

    def _on_step(self) -> bool:
        state, dones = self.state, self.locals.get("dones")
        state.elapsed = self.clock.elapsed()
        if dones is not None and True in dones.tolist():
            ended = self.schedule.note_episodes(dones, self.locals["infos"])
            state.pending += ended if self._keeps_episodes else []
        if state.elapsed >= self.clock.training_seconds:
            state.stop_reason = state.stop_reason or "time"
        if self.num_timesteps >= state.next_evaluation and self._goes_on():
            if len(state.pending) >= stopping.FEWEST_FOR_PROOF:
                self._evaluate_by_training()
            elif not self.arena.is_shared:
                if self.schedule.can_afford():
                    self._evaluate()
                else:
                    self.schedule.postpone()
        return state.stop_reason is None

    def _on_rollout_start(self) -> None:
        """Only here can the model's own environment be played in, since no step is waiting to be stored."""
        is_due = self.model.num_timesteps >= self.state.next_evaluation and self.arena.is_shared and not self.stands_in
        if is_due and self._goes_on() and self.schedule.may_pause() and self.schedule.can_afford():
            self._evaluate()

    def _goes_on(self) -> bool:
        """If it doesn't, the end of the run evaluates, after the last update."""
        return self.model.num_timesteps < self.schedule.total and self.state.stop_reason is None

    @contextlib.contextmanager
    def _playing(self, seconds: float = math.inf) -> Iterator[Snapshot]:
        """Gives the policy of this moment. Playing ends after so many seconds, and in any case within the run's time."""
        began = time.monotonic()
        with self.arena.open(min(began + seconds, self.clock.deadline)) as policy:
            yield policy
        self.schedule.note_playing(time.monotonic() - began)

    def _evaluate(self) -> None:
        state, arena, schedule = self.state, self.arena, self.schedule
        schedule.advance()
        tracked, unseen = schedule.counts()
        # A policy's episodes may be far longer than those of the last.
        max_steps = math.inf if self.plan.episodes else 2 * tracked * schedule.length()
        with self._playing((self.clock.seconds - state.elapsed) / 4) as policy:
            if not (episodes := arena.play(policy, tracked, TRACKING, max_steps)):
                return
            others = arena.play(policy, min(unseen, len(episodes)), UNSEEN + MOST_EPISODES * len(state.history), max_steps)
            if self.plan.reports:
                arena.play_trivial("random", FEW_EPISODES)
            self._record(policy, episodes, others)
            if not self.plan.stops or self._is_ending:
                return
            if (found := stopping.hopeful(arena)) and stopping.proves_itself(arena, found):
                state.stop_reason, state.candidates = "solved", [found]
            elif stopping.has_plateaued(arena, episodes, schedule.n_steps):
                state.stop_reason = "plateau"

    def _evaluate_by_training(self) -> None:
        state = self.state
        self.schedule.advance()
        self._record(Snapshot.of(self.model), state.pending, [])
        state.pending = []
        found = stopping.hopeful(self.arena) if self.plan.stops else None
        if found and stopping.is_solved(found.evaluation, self.arena.threshold or 0):
            state.stop_reason, state.candidates = "solved", [found]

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

    def _on_training_end(self) -> None:
        self._finish(self.state.stop_reason or ("budget" if self.model.num_timesteps >= self.schedule.total else "callback"))

    def interrupt(self) -> None:
        """Report on a run that Ctrl-C has ended, if it had begun. The model's own environment is not stepped again."""
        if self._is_running:
            with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError):  # The signal ends workers too.
                return self._finish("interrupted", plays=not (self.arena.is_shared or self._is_ending))
            self._finish("interrupted", plays=False)

    def _finish(self, reason: str, plays: bool = True) -> None:
        state, now, self._is_ending = self.state, self.model.num_timesteps, True
        if reason in ("budget", "time") and not self.stands_in and all(each.steps < now for each in state.history[-1:]):
            self._evaluate()
        if self.plan.reports:
            verdict = Verdict(self.arena, self.schedule, reason)
            if plays:
                with self._playing() as last:
                    self.best, self.report = verdict.by_playing(last)
            else:
                self.best, self.report = verdict.from_the_run()
        self._is_running = False
        self.arena.close()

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
