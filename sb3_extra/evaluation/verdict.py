"""Choose a run's best policy in a way that noise doesn't fool, and score it."""

import math
import time
from dataclasses import fields, replace

from gymnasium import spaces

from sb3_extra.evaluation import budget, findings
from sb3_extra.evaluation.arena import FINAL, PLAY_OFF, Arena
from sb3_extra.evaluation.history import Behaviour, Evaluation, merits, summarize
from sb3_extra.evaluation.intervals import half_width, is_clearly_positive
from sb3_extra.evaluation.playing import Episode
from sb3_extra.evaluation.report import Report
from sb3_extra.evaluation.schedule import Schedule
from sb3_extra.evaluation.snapshots import Snapshot

FEWEST_FRESH, _MOST_FRESH = 5, 1000
#: The shares of the final steps for the play-off, and for that and the score together. The rest is for the baselines.
_PLAY_OFF_SHARE, _POLICY_SHARE = 0.3, 0.9


class Verdict:
    """The end of a watched run. One that was stopped from outside ends soon."""

    def __init__(self, arena: Arena, schedule: Schedule, stop_reason: str) -> None:
        self.arena, self.state, self.goal, self.stop_reason = arena, arena.state, arena.goal, stop_reason
        self.trained, self.length = schedule.trained, schedule.length()
        self.is_hurried = stop_reason in ("callback", "interrupted")
        self.steps = min(schedule.final_steps(), budget.EXTRA_STEPS if self.is_hurried else math.inf)

    def by_playing(self, last: Snapshot) -> tuple[Snapshot, Report]:
        """Call inside ``arena.open()``. With a cost limit, the first of the play-off to meet it on fresh episodes is kept."""
        arena, player, end = self.arena, self.arena.player, self.arena.player.deadline
        if self.is_hurried:
            player.horizon = min(player.horizon, max(self.trained, budget.SHORTEST_HORIZON))
        # With `minutes`, the play-off gets a third of the time that is left, and each scoring half.
        player.deadline = (2 * time.monotonic() + end) / 3
        ranking = self._play_off(last)
        affordable = min(int((_POLICY_SHARE * self.steps - player.n_steps) / self.length), _MOST_FRESH)
        count = max(affordable, FEWEST_FRESH, self.goal.fewest_episodes(self.length))
        tried: list[tuple[Evaluation, Snapshot, list[Episode]]] = []
        for policy in ranking:
            player.deadline = (time.monotonic() + end) / 2
            if episodes := arena.play(policy, count, FINAL, 2 * self.steps):
                tried.append((arena.judge(episodes, policy.steps), policy, episodes))
            if not episodes or not self.goal.excess(tried[-1][0]):
                break
        if not tried:
            return self.from_the_run()
        evaluation, best, episodes = min(tried, key=lambda each: self.goal.excess(each[0]))
        player.deadline = end
        unbeaten = self._unbeaten(episodes)
        report = self._report(evaluation, fresh=True)
        report.cut_at = max((each.length for each in episodes if each.cut), default=None)
        report.findings = findings.find(report, self.state, episodes, unbeaten, arena.limit)
        return best, report

    def from_the_run(self) -> tuple[Snapshot, Report]:
        """With no new episodes, the leader is kept, and the run's own evaluations give its score."""
        state = self.state
        if not state.candidates:
            last = Snapshot.of(self.arena.model)
            return last, self._report(Evaluation(last.steps, 0.0, math.nan, math.nan, 0), fresh=False)
        evaluation, policy, _ = state.candidates[0]
        if evaluation in state.history and (returns := state.returns_like(state.history.index(evaluation))):
            pooled = summarize(returns)
            evaluation = replace(evaluation, score=pooled.score, spread=pooled.spread, episodes=pooled.episodes)
        report = self._report(evaluation, fresh=False)
        report.findings = findings.over_limit(report)
        return policy, report

    def _play_off(self, last: Snapshot) -> list[Snapshot]:
        """The policies that are worth scoring, the best first, after they have played the same new episodes."""
        goal, candidates = self.goal, self.state.candidates
        has_limit = goal.cost_limit is not None
        if self.stop_reason in ("solved", "plateau") and not has_limit:
            return [candidates[0].policy]
        scores = [each.evaluation.wanted() for each in candidates]
        floor = max((each.score - each.margin for each in scores), default=0)
        if has_limit or goal.is_self_play:
            floor = -math.inf
        close = [each.policy for each, score in zip(candidates, scores, strict=True) if score.score >= floor]
        leader = [each.policy for each in candidates[:1]]
        policies = list({each.steps: each for each in [*leader, last, *close]}.values())
        affordable = int(_PLAY_OFF_SHARE * self.steps / self.length)
        policies = policies if has_limit else policies[: max(affordable // 2, 2)]
        if len(policies) == 1:
            return policies
        count = max(min(affordable // len(policies), _MOST_FRESH), 2 if goal.cvar == 1 else goal.fewest_episodes(self.length))
        played = [self.arena.play(policy, count, PLAY_OFF, self.steps / len(policies)) for policy in policies]
        if not (count := min(map(len, played))):
            return policies
        results = [self.arena.judge(episodes[:count], each.steps) for episodes, each in zip(played, policies, strict=True)]
        # They share their luck, so their scores are compared as they are. A cost gets the benefit of the doubt.
        results.sort(key=lambda each: (goal.excess(each, -2), -each.wanted().score, -each.steps))
        within_limit = [each for each in results if not goal.excess(each, -2)]
        by_step = {each.steps: each for each in policies}
        return [by_step[each.steps] for each in within_limit or results[:1]]

    def _beats(self, ours: list[Episode], theirs: list[Episode]) -> bool:
        """Episode by episode, so that luck which both had from the same seeds drops out."""
        count = min(len(ours), len(theirs))
        return is_clearly_positive(merits(ours[:count], self.goal.cvar) - merits(theirs[:count], self.goal.cvar))

    def _unbeaten(self, episodes: list[Episode]) -> dict[str, Evaluation]:
        """The baselines within the cost limit that these episodes don't clearly beat. Of the trivial ones, only the first."""
        arena, found = self.arena, {}
        threshold, few = arena.threshold, min(self.goal.fewest_episodes(self.length), len(episodes))

        def is_beaten(kind: str, count: int) -> bool:
            theirs = arena.play_baseline(kind, count, self.steps)
            if len(theirs) < 2 or self.goal.excess(arena.judge(theirs)) or self._beats(episodes, theirs):
                return True
            if count == len(episodes):
                found[kind] = arena.judge(theirs[:count])
            return False

        is_beaten("baseline", len(episodes))
        arena.play_baseline("random", few, self.steps)
        if self.stop_reason == "solved" or (threshold is not None and arena.judge(episodes).score >= threshold):
            return found
        # The first of some discrete actions may well be the best, unless the task says that more can be had.
        tries_idle = isinstance(arena.player.envs[0].action_space, spaces.Box) or threshold is not None
        for kind in ("random", "idle") if tries_idle else ("random",):
            if not (is_beaten(kind, few) or is_beaten(kind, len(episodes))):
                break
        return found

    def _report(self, evaluation: Evaluation, fresh: bool) -> Report:
        model, goal = self.arena.model, self.goal
        baselines = self.state.baseline_scores()
        if fresh and "baseline" in baselines:
            baselines["baseline"] = self.arena.judge(self.state.baselines["baseline"][: evaluation.episodes]).score
        cost, cost_doubt = evaluation.cost, float(half_width(evaluation.cost_spread, evaluation.episodes))
        return Report(
            algorithm=type(model).__name__,
            stop_reason=self.stop_reason,
            steps=int(model.num_timesteps),
            best_step=evaluation.steps,
            score=evaluation.score,
            low=evaluation.score - evaluation.margin,
            high=evaluation.score + evaluation.margin,
            episodes=evaluation.episodes,
            fresh=fresh,
            random_score=baselines.get("random"),
            threshold=self.arena.threshold,
            history=list(self.state.history),
            baseline=baselines.get("baseline"),
            cvar=goal.cvar,
            cost_limit=goal.cost_limit,
            cost_low=None if cost is None else cost - cost_doubt,
            cost_high=None if cost is None else cost + cost_doubt,
            **{each.name: getattr(evaluation, each.name) for each in fields(Behaviour)},
        )
