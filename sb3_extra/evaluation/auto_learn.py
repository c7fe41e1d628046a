"""What ``learn()`` adds to the evaluator: it says what it will do, and ends on the best policy with a report."""

from sb3_extra.evaluation.evaluator import Evaluator
from sb3_extra.evaluation.live import show


class AutoLearn(Evaluator):
    def _on_training_start(self) -> None:
        super()._on_training_start()
        plan, threshold = self.plan, self.arena.threshold
        goal, note = f"for {self.schedule.total - self.model.num_timesteps:,} steps", ""
        if plan.minutes is not None:
            goal = f"for at most {plan.minutes:g} minute{'s' * (plan.minutes != 1)}"
        elif plan.stops and threshold is not None:
            goal = f"until the mean return is clearly above {threshold:g} and has stopped rising, {goal} at most"
        elif plan.stops:
            goal = (
                goal if self.stands_in or self.arena.goal.is_self_play else f"until the score stops improving, {goal} at most"
            )
            note = " The environment states no reward_threshold that applies."
        show(f"{type(self.model).__name__}: training {goal}.{note}")

    def _finish(self, reason: str, plays: bool = True) -> None:
        super()._finish(reason, plays)
        self.best.restore(self.model)
        self.model.report = self.report  # type: ignore[attr-defined]
        show(str(self.report))
