"""Choose a run's best policy in a way that noise doesn't fool, and score it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_extra.common.evaluation import findings
from sb3_extra.common.evaluation.baselines import IdlePolicy, RandomPolicy
from sb3_extra.common.evaluation.history import Evaluation
from sb3_extra.common.evaluation.intervals import margin
from sb3_extra.common.evaluation.progress import AutoRun
from sb3_extra.common.evaluation.report import Report
from sb3_extra.common.evaluation.snapshots import Snapshot

#: Given a model or a baseline, a number of episodes and a seed, it gives the episodes' returns and lengths.
Play = Callable[[Any, int, int], tuple[list[float], list[int]]]

BASELINES = {"random": RandomPolicy, "idle": IdlePolicy}
FEW_EPISODES = 3
#: Between the seeds of two sets of episodes, so that no two environments of a ``VecEnv`` get the same.
SEED_GAP = 10_007


def summarize(returns: list[float], steps: int, seconds: float) -> Evaluation:
    spread = float(np.std(returns, ddof=1)) if len(set(returns)) > 1 else 0.0
    return Evaluation(int(steps), seconds, float(np.mean(returns)), spread, len(returns))


def _beats(returns: list[float], others: list[float]) -> bool:
    """Episode by episode, so that luck which both had from the same seeds drops out."""
    leads = [ours - theirs for ours, theirs in zip(returns, others, strict=False)]
    return bool(np.mean(leads) > margin(leads, 0.9))


class Verdict:
    """The end of a watched run. The model is left with any of the candidates' weights.

    :param play: None where training episodes must stand in.
    :param episodes: For the score. The play-off takes half as many again.
    """

    def __init__(
        self, model: BaseAlgorithm, run: AutoRun, play: Play | None, episodes: int, seed: int, threshold: float | None
    ) -> None:
        self.model, self.run, self.play, self.episodes, self.seed, self.threshold = model, run, play, episodes, seed, threshold

    def reach(self, last: Snapshot, stop_reason: str) -> tuple[Snapshot, Report]:
        run = self.run
        if self.play is None:
            best, evaluation, unbeaten = self._from_training(last)
        else:
            best = self._play_off(last)
            returns = self._returns(best, self.episodes, self.seed)
            evaluation, unbeaten = summarize(returns, best.steps, 0.0), self._unbeaten(returns)
        report = Report(
            algorithm=type(self.model).__name__,
            stop_reason=stop_reason,
            steps=int(self.model.num_timesteps),
            best_step=int(best.steps),
            score=evaluation.score,
            low=evaluation.score - evaluation.margin,
            high=evaluation.score + evaluation.margin,
            episodes=evaluation.episodes,
            fresh=self.play is not None,
            random_score=float(np.mean(run.rivals["random"])) if "random" in run.rivals else None,
            threshold=self.threshold,
            history=list(run.history),
        )
        if not run.history:
            report.findings = {"no_episodes": findings.NO_EPISODES}
        elif stop_reason != "solved":
            varied = run.varied or evaluation.spread > 0 or any(set(each) != {report.score} for each in run.rivals.values())
            report.findings = findings.find(report, run.start or 0, self._baseline(), varied, unbeaten)
        return best, report

    def _baseline(self) -> float:
        rivals = self.run.rivals
        return float(np.mean(rivals.get("random") or rivals.get("start") or self.run.history[0].score))

    def _returns(self, policy: Snapshot, episodes: int, seed: int) -> list[float]:
        assert self.play is not None
        policy.restore(self.model)
        return self.play(self.model, episodes, seed)[0]

    def _play_off(self, last: Snapshot) -> Snapshot:
        """The candidates and the last policy play the same new episodes, and the better half plays on."""
        if self.run.stop_reason is not None:
            return self.run.candidates[0].policy
        policies = {each.steps: each for each in [*(candidate.policy for candidate in self.run.candidates), last]}
        totals, seed = dict.fromkeys(sorted(policies, reverse=True), 0.0), self.seed
        while len(totals) > 1:
            seed += SEED_GAP
            for step in totals:
                totals[step] += sum(self._returns(policies[step], max(self.episodes // 4, FEW_EPISODES), seed))
            totals = dict(sorted(totals.items(), key=lambda item: -item[1])[: (len(totals) + 1) // 2])
        return policies[next(iter(totals))]

    def _is_good_enough(self, returns: list[float]) -> bool:
        return self.run.stop_reason == "solved" or (self.threshold is not None and bool(np.mean(returns) >= self.threshold))

    def _unbeaten(self, returns: list[float]) -> dict[str, float]:
        """The first baseline that these returns don't clearly beat. It plays as many episodes only if a few leave doubt."""
        assert self.play is not None and self.model.env is not None
        space, rivals = self.model.env.action_space, self.run.rivals
        # The first of some discrete actions may well be the best, unless the task says that more can be had.
        kinds = ["random", "idle"] if isinstance(space, spaces.Box) or self.threshold is not None else ["random"]
        for kind in [] if self._is_good_enough(returns) else kinds:
            for episodes in (FEW_EPISODES, self.episodes):
                if len(rivals.get(kind, ())) < episodes:
                    rivals[kind] = self.play(BASELINES[kind](space, self.seed), episodes, self.seed)[0]
                if _beats(returns, rivals[kind]):
                    break
            else:
                return {kind: float(np.mean(rivals[kind]))}
        return {}

    def _from_training(self, last: Snapshot) -> tuple[Snapshot, Evaluation, dict[str, float]]:
        """With no new episodes to tell luck from skill, the last policy stays unless the run has collapsed."""
        run, returns = self.run, list(self.run.recent)
        if not run.history:
            return last, Evaluation(last.steps, 0.0, math.nan, math.nan, 0), {}
        leader, policy = run.candidates[0]
        if findings.has_collapsed(run.history, leader.steps, leader.score, leader.score - leader.margin, self._baseline()):
            return policy, leader, {}
        is_stuck = (
            "start" in run.rivals and not self._is_good_enough(returns) and not _beats(returns[::-1], run.rivals["start"])
        )
        return last, summarize(returns, last.steps, 0.0), {"start": self._baseline()} if is_stuck else {}
