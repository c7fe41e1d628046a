"""When a run without a step count has done enough."""

from sb3_extra.evaluation.arena import PROOF, Arena
from sb3_extra.evaluation.baselines import TRIVIAL
from sb3_extra.evaluation.findings import penalty_in
from sb3_extra.evaluation.history import Evaluation, has_levelled_off, is_still_rising
from sb3_extra.evaluation.playing import Episode
from sb3_extra.evaluation.state import Candidate

#: Many tasks stall for a while early on, so no plateau counts before this share of the budget.
_LEAST_SHARE_OF_BUDGET = 0.1
FEWEST_FOR_PROOF, _MOST_FOR_PROOF, _AT_ONCE = 20, 50, 5
_FEWEST_FOR_BASELINE = 5


def is_solved(evaluation: Evaluation, threshold: float) -> bool:
    return evaluation.episodes >= FEWEST_FOR_PROOF and evaluation.score - 2 * evaluation.error >= threshold


def hopeful(arena: Arena) -> Candidate | None:
    """The best policy that may be above the threshold, unless the score is still rising."""
    state = arena.state
    if arena.threshold is None or is_still_rising(state.history, state.start or 0):
        return None
    untried = (each for each in state.candidates if not each.is_refuted)
    return next((each for each in untried if each.evaluation.score + each.evaluation.error / 2 >= arena.threshold), None)


def proves_itself(arena: Arena, candidate: Candidate) -> bool:
    """Play new episodes, a few at a time, for as long as their mean is above the threshold, until it clearly is."""
    assert arena.threshold is not None
    episodes: list[Episode] = []
    seeds = PROOF + _MOST_FOR_PROOF * len(arena.state.history)
    while True:
        episodes += arena.play(candidate.policy, _AT_ONCE, seeds + len(episodes))
        evaluation = arena.judge(episodes, candidate.policy.steps)
        if is_solved(evaluation, arena.threshold):
            return True
        if evaluation.score < arena.threshold or len(episodes) >= _MOST_FOR_PROOF:
            arena.state.enter(Candidate(evaluation, candidate.policy, is_refuted=True), arena.goal)
            return False


def has_plateaued(arena: Arena, episodes: list[Episode], budget: int) -> bool:
    """Whether the score stands still above a random policy's, and above that of doing nothing, which is often learned first.

    A baseline whose cost is over the limit is no measure, and a policy whose cost is over it has more to learn. So has one
    that ends its episodes on a penalty.

    :param episodes: Those of the last evaluation.
    """
    state, goal, latest = arena.state, arena.goal, arena.state.history[-1]
    start = state.start or 0
    if arena.threshold is not None or goal.is_self_play or latest.steps - start < _LEAST_SHARE_OF_BUDGET * budget:
        return False
    if goal.excess(latest, -1) or goal.excess(state.candidates[0].evaluation):
        return False
    history, has_measure = [each.wanted() for each in state.history], False
    for kind in TRIVIAL:
        baseline = arena.judge(arena.play_trivial(kind, _FEWEST_FOR_BASELINE))
        if not goal.excess(baseline):
            if not has_levelled_off(history, start, baseline.wanted()):
                return False
            has_measure = True
    return has_measure and not penalty_in(state, episodes, arena.limit)
