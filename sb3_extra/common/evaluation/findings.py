"""The ways in which learning fails, each in words that say what was seen and what to try."""

from collections.abc import Sequence

from sb3_extra.common.evaluation.history import Evaluation, late_rise
from sb3_extra.common.evaluation.report import Report, number

NO_EPISODES = (
    "Nothing could be scored, because no episode was seen to end with a return in the task's own units. Give the "
    "environment a time limit, and put a Monitor or a VecMonitor inside any wrapper that changes the reward."
)
_NO_REWARD = (
    "No reward was ever seen: every episode scored {score}, whatever the agent did, so it had nothing to learn from. "
    "Check that the reward depends on the actions. If success is rare, reward progress towards it, or start some episodes "
    "near the goal."
)
_NO_BETTER = (
    "It {verb} no better than {rival}, at {score} against {theirs}. Check that the observation holds what a good decision "
    "needs, and that the reward pays for what you want. Then try more steps, or `sb3_extra.tune`."
)
_RISING = (
    "The score was still rising at the budget, by {rise} over the last evaluations. Train for longer: call `learn()` "
    "again, or give `sb3-extra train` a larger -n."
)
_COLLAPSED = (
    "The score collapsed after its best, from {score} at step {step:,} to {late} at the end. The best policy is kept. "
    "For a steadier run, lower `learning_rate` or raise `batch_size`."
)
#: What a policy must beat, by the kind of the finding if it doesn't.
RIVALS = {"random": "a random policy", "idle": "doing nothing", "start": "its first episodes"}


def has_collapsed(history: Sequence[Evaluation], step: int, score: float, low: float, baseline: float) -> bool:
    """Whether the last two evaluations came after ``step``, and have clearly lost half of what it had gained."""
    late, halfway = history[-2:], (score + baseline) / 2
    return low > baseline and all(each.steps > step and each.score < min(halfway, low - 2 * each.error) for each in late)


def find(report: Report, start: int, baseline: float, varied: bool, unbeaten: dict[str, float]) -> dict[str, str]:
    """The findings of a run that began at step ``start``.

    :param baseline: The score of having learned nothing.
    :param varied: Whether any two episodes differed in their returns.
    :param unbeaten: The score of each of ``RIVALS`` that the kept policy isn't clearly better than.
    """
    score, history = number(report.score), report.history
    if unbeaten and not varied:
        return {"no_reward": _NO_REWARD.format(score=score)}
    found = {}
    for kind, theirs in unbeaten.items():
        verb = "may be" if report.score > theirs else "is"
        found[kind] = _NO_BETTER.format(verb=verb, rival=RIVALS[kind], score=score, theirs=number(theirs))
    if not unbeaten and has_collapsed(history, report.best_step, report.score, report.low, baseline):
        found["collapsed"] = _COLLAPSED.format(score=score, step=report.best_step, late=number(history[-1].score))
    elif report.stop_reason == "budget" and (rise := late_rise(history, start, baseline)) is not None:
        found["rising"] = _RISING.format(rise=number(rise))
    return found
