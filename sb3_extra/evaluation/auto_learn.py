"""What ``learn()`` adds to the evaluator: it says what it will do, and ends on the best policy with a report."""

from sb3_extra.evaluation.baselines import Baseline
from sb3_extra.evaluation.evaluator import Evaluator
from sb3_extra.evaluation.live import show
from sb3_extra.evaluation.progress import Progress
from sb3_extra.evaluation.state import Plan


class AutoLearn(Evaluator):
    def __init__(self, plan: Plan, baseline: Baseline | None, live: bool | None) -> None:
        super().__init__(plan, baseline=baseline)
        self.progress = Progress(self, live)

    def _on_training_start(self) -> None:
        super()._on_training_start()
        show(f"{type(self.model).__name__}: training {self._aim()}")

    def _aim(self) -> str:
        minutes, threshold = self.plan.minutes, self.arena.threshold
        steps = f"for {self.schedule.total - self.model.num_timesteps:,} steps"
        if minutes is not None:
            return f"for at most {minutes:g} {'minute' if minutes == 1 else 'minutes'}."
        if not self.plan.stops:
            return f"{steps}."
        if threshold is not None:
            return f"until the mean return is clearly above {threshold:g} and has stopped rising, {steps} at most."
        if not (self.stands_in or self.arena.goal.is_self_play):
            steps = f"until the score stops improving, {steps} at most"
        return f"{steps}. The environment states no reward_threshold that applies."

    def _finish(self, reason: str, plays: bool = True) -> None:
        super()._finish(reason, plays)
        self.best.restore(self.model)
        self.model.report = self.report  # type: ignore[attr-defined]
        self.progress.line.say(str(self.report))
