"""The callback that evaluates a run as it goes, shows how it is doing, and reports on it."""

import contextlib
import time
from collections.abc import Callable, Iterator

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_extra.common.evaluation.history import Evaluation
from sb3_extra.common.evaluation.live import LiveLine
from sb3_extra.common.evaluation.progress import RECENT_EPISODES, AutoRun
from sb3_extra.common.evaluation.report import Report, number
from sb3_extra.common.evaluation.snapshots import Snapshot
from sb3_extra.common.evaluation.units import monitor_has_task_units
from sb3_extra.common.evaluation.verdict import BASELINES, SEED_GAP, Play, Verdict, summarize

MOST_EPISODES = 100
_RIVAL_EPISODES, _FEWEST_TRAINING_EPISODES, _MOST_FRESH_EPISODES = 5, 10, 1000
#: Of the run's steps, how many the final score may take.
_FRESH_SHARE = 0.05


class Watcher(BaseCallback):
    """Watches any SB3 model, and leaves it as training left it. ``run`` is all the state that it gathers.

    Every evaluation plays the same episodes, so that two differ by their policies and not by luck. The best policy is
    then chosen on other episodes, and scored on yet others.

    :param play: None where training episodes must stand in for evaluation.
    :param interval: Steps between evaluations.
    :param episodes: For each evaluation.
    :param threshold: The score that is good enough, if there is one.
    :param on_evaluation: Gets each evaluation, its returns and lengths, and whether it has taken the lead.
    :param live: Whether the line is redrawn. By default, it is if the output allows it and has no SB3 tables.
    :param quiet: Show no line.
    """

    #: The outcome, and the policy that it is about, once training has ended.
    report: Report
    best: Snapshot
    #: The scores as the line shows them.
    scores = ""

    def __init__(
        self,
        play: Play | None,
        interval: int,
        episodes: int = 5,
        threshold: float | None = None,
        seed: int = 0,
        on_evaluation: Callable[[Evaluation, list[float], list[int], bool], None] | None = None,
        live: bool | None = None,
        quiet: bool = False,
    ) -> None:
        super().__init__()
        self.play, self.episodes, self.threshold, self.seed = play, episodes, threshold, seed
        self.on_evaluation, self.live, self.quiet = on_evaluation, live, quiet
        self.run = AutoRun(interval)
        self._line: LiveLine | None = None

    def _on_training_start(self) -> None:
        run, now, self._total = self.run, self.model.num_timesteps, int(self.locals["total_timesteps"])
        if run.start is None:
            run.start, run.next_evaluation = now, run.next_evaluation or now + run.interval
        self._reads_episodes = self.play is not None or monitor_has_task_units(self.training_env)
        live = False if self.live is None and self.model.verbose else self.live
        self._line = None if self.quiet else LiveLine(type(self.model).__name__, self._total, now, live=live)
        self.scores, self._clock = self._describe(), time.monotonic()

    def _on_step(self) -> bool:
        run = self.run
        for info in self.locals.get("infos", ()) if self._reads_episodes else ():
            if "episode" in info:
                run.add_episode(float(info["episode"]["r"]))
        # A rollout may go on past the budget, with a policy that the end of the run will evaluate.
        is_due = run.next_evaluation <= min(self.num_timesteps, self._total)
        if is_due and (self.play or len(run.pending) >= _FEWEST_TRAINING_EPISODES):
            self._evaluate()
        if self._line is not None:
            self._line.update(self.num_timesteps, self.scores)
        return run.stop_reason is None

    def _evaluate(self) -> None:
        run, now = self.run, self.model.num_timesteps
        run.seconds += time.monotonic() - self._clock
        if self.play is None:
            returns, lengths = run.pending, list[int]()
            if not run.history and run.start == 0:
                run.rivals["start"] = returns
        else:
            self._rival("random")
            returns, lengths = self.play(self.model, self._episodes_due(), self.seed)
            run.length = float(np.mean(lengths))
        evaluation = summarize(returns, now, run.seconds)
        leads = run.add_evaluation(evaluation, Snapshot.of(self.model))
        run.next_evaluation += run.interval * max((now - run.next_evaluation) // run.interval + 1, 0)
        self.logger.record("eval/mean_reward", evaluation.score)
        if self.on_evaluation is not None:
            self.on_evaluation(evaluation, returns, lengths, leads)
        self.scores, self._clock = self._describe(), time.monotonic()
        if self._line is not None and len(run.history) == 1:
            self._line.update(now, self.scores, force=True)

    def _episodes_due(self) -> int:
        return self.episodes

    def _rival(self, kind: str) -> Evaluation:
        """A baseline plays once: a few episodes, or an interval's worth of steps if that is more."""
        assert self.play is not None
        if kind not in self.run.rivals:
            baseline = BASELINES[kind](self.training_env.action_space, self.seed)
            returns, lengths = self.play(baseline, _RIVAL_EPISODES, self.seed)
            more = min(int(self.run.interval / np.mean(lengths)), MOST_EPISODES) - len(returns)
            self.run.rivals[kind] = returns + (self.play(baseline, more, self.seed + SEED_GAP // 2)[0] if more > 0 else [])
        return summarize(self.run.rivals[kind], 0, 0.0)

    def _describe(self) -> str:
        run = self.run
        if not run.history:
            return ""
        scores = {"score": run.history[-1].score, "best": max(each.score for each in run.history)}
        scores |= {"random": self._rival("random").score} if self.play else {}
        return ", ".join(f"{name} {number(score)}" for name, score in scores.items())

    def _on_training_end(self) -> None:
        run, now = self.run, self.model.num_timesteps
        is_stale = not run.history or now - run.history[-1].steps >= run.interval
        if is_stale and (self.play or run.pending):
            self._evaluate()
        if self._line is not None and self._line.live:
            self._line.update(now, "scoring the best policy", force=True)
        # Short episodes are cheap, and a task that has them is often noisy. A very short run gets very few.
        worth = (now - (run.start or 0)) / run.length
        episodes = round(
            np.clip(_FRESH_SHARE * worth, np.clip(worth / 2, _RIVAL_EPISODES, RECENT_EPISODES), _MOST_FRESH_EPISODES)
        )
        last = Snapshot.of(self.model)
        try:
            verdict = Verdict(self.model, run, self.play, episodes, self.seed + SEED_GAP, self.threshold)
            self.best, self.report = verdict.reach(last, run.stop_reason or ("budget" if now >= self._total else "callback"))
        finally:
            last.restore(self.model)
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
        vars(self.model)["report"] = self.report
        try:
            yield
        finally:
            del vars(self.model)["report"]
            last.restore(self.model)
