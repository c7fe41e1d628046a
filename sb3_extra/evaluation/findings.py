"""The ways in which learning fails, each in words that say what was seen and what to try."""

from collections.abc import Sequence

import numpy as np

from sb3_extra.evaluation.history import Evaluation, late_rise, number
from sb3_extra.evaluation.playing import Episode
from sb3_extra.evaluation.report import Report
from sb3_extra.evaluation.state import EvaluationState

_NO_REWARD = (
    "No reward was ever seen: every episode scored {score}, whatever the agent did, so it had nothing to learn from. "
    "Check that the reward depends on the actions. If success is rare, reward progress towards it, or start some episodes "
    "near the goal."
)
_NO_BETTER = "It {verb} no better than {name}, at {score} against {theirs}. {advice}"
_CHECK_THE_TASK = (
    "Check that the observation holds what a good decision needs, and that the reward pays for what you want. Then try more "
    "steps, or `sb3_extra.tune`."
)
_BASELINES = {
    "random": ("a random policy", _CHECK_THE_TASK),
    "idle": ("doing nothing", _CHECK_THE_TASK),
    "baseline": ("the baseline", "Train for longer, or start from the baseline's episodes with `add_demonstrations`."),
}
_RISING = (
    "The score was still rising at the end, by {rise} over the last evaluations. Train for longer: call `learn()` "
    "again, or give `sb3-extra train` a larger -n."
)
_COLLAPSED = (
    "The score collapsed after its best, from {score} at step {step:,} to {late} at the end. The best policy is kept. "
    "For a steadier run, lower `learning_rate` or raise `batch_size`."
)
_PENALTY = (
    "It ends {share:.0%} of its episodes early on a penalty: after {length:.0f} of {full:,} steps, with a last reward of "
    "{penalty}. Where every step costs something, failing at once can be cheaper than going on. Make the penalty larger than "
    "what the rest of an episode could cost, or add a constant that makes a step's reward positive. Or train for longer."
)
_OVER_LIMIT = (
    "No policy met the cost limit of {limit}. The one of the lowest cost is kept, at {cost}. Train for longer, and check that "
    "the limit can be met: it is on the sum of an episode's costs."
)
_SHORTEST_FULL_EPISODE, _PENALTY_SHARE = 20, 0.25


def ends_on_penalty(episodes: Sequence[Episode], limit: int | None = None, others: Sequence[Episode] = ()) -> str | None:
    """What to say if a quarter of the episodes end early, on a loss of several usual steps, having earned little or nothing.

    :param limit: The length of a full episode, if it is known.
    :param others: Episodes of other policies, which show what a usual step pays and how long an episode can be.
    """
    seen = [*episodes, *others]
    full = max(limit or 0, *(each.length for each in seen))
    usual = sum(abs(each.score - each.last_reward) for each in seen) / max(sum(each.length - 1 for each in seen), 1)

    def fails(episode: Episode) -> bool:
        earned, penalty = episode.score - episode.last_reward, -episode.last_reward
        is_early = episode.length < 0.75 * full if earned <= 0 else episode.length < full / 5 and earned < 2 * penalty
        return episode.terminated and not episode.success and penalty > 3 * usual and is_early

    failed = [*filter(fails, episodes)]
    if full < _SHORTEST_FULL_EPISODE or len(failed) < _PENALTY_SHARE * len(episodes):
        return None
    length, penalty = np.mean([(each.length, each.last_reward) for each in failed], axis=0)
    return _PENALTY.format(share=len(failed) / len(episodes), length=length, full=full, penalty=number(penalty))


def penalty_in(state: EvaluationState, episodes: Sequence[Episode], limit: int | None) -> str | None:
    """:func:`ends_on_penalty`, by all that a run has seen. To lose a game of several players is no such penalty."""
    if any(name.startswith("losses_vs_") for episode in episodes for name in episode.info):
        return None
    return ends_on_penalty(episodes, max(limit or 0, state.longest), state.baseline_episodes())


def over_limit(report: Report) -> dict[str, str]:
    if report.cost is None or report.cost_limit is None or report.cost <= report.cost_limit:
        return {}
    return {"over_limit": _OVER_LIMIT.format(limit=number(report.cost_limit), cost=number(report.cost))}


def _has_collapsed(report: Report, trivial: float) -> bool:
    """Whether the last two evaluations came after the kept policy, and have clearly lost half of what it had gained."""
    late, floor = report.history[-2:], (report.score + trivial) / 2
    has_fallen = (each.steps > report.best_step and each.score < min(floor, report.low - 2 * each.error) for each in late)
    return len(late) == 2 and report.low > trivial and report.tail is None and all(has_fallen)


def find(
    report: Report, state: EvaluationState, episodes: list[Episode], unbeaten: dict[str, Evaluation], limit: int | None
) -> dict[str, str]:
    """The findings of a run.

    :param episodes: Those of the kept policy's score.
    :param unbeaten: Each baseline that the kept policy isn't clearly better than.
    """
    ours, history = report.score if report.tail is None else report.tail, report.history
    returns = {each.score for each in [*episodes, *state.baseline_episodes()]} | {each.score for each in history}
    if unbeaten and len(returns) == 1 and not state.varied and not any(each.spread for each in history):
        return {"no_reward": _NO_REWARD.format(score=number(ours))}
    found = over_limit(report)
    is_good = report.threshold is not None and report.score >= report.threshold
    if not is_good and (words := penalty_in(state, episodes, limit)):
        found["penalty"] = words
    for kind, baseline in unbeaten.items():
        theirs, (name, advice) = baseline.wanted().score, _BASELINES[kind]
        verb = "may be" if ours > theirs else "is"
        found[kind] = _NO_BETTER.format(verb=verb, name=name, score=number(ours), theirs=number(theirs), advice=advice)
    if not history:
        return found
    trivial = history[0].score if report.random_score is None else report.random_score
    rise = late_rise([each.wanted() for each in history], state.start or 0, trivial)
    if not unbeaten.keys() - {"baseline"} and _has_collapsed(report, trivial):
        found["collapsed"] = _COLLAPSED.format(score=number(ours), step=report.best_step, late=number(history[-1].score))
    elif rise and report.stop_reason in ("budget", "time"):
        found["rising"] = _RISING.format(rise=number(rise))
    return found
