"""How many steps evaluation may take. Steps are counted and not seconds, so that a seeded run repeats."""

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_extra.evaluation.goal import Goal

#: The steps of evaluation for each step of training: during the run, and for choosing and scoring the policy at its end.
RUNNING_SHARE, FINAL_SHARE = 0.13, 0.12
#: What either may take in a run whose share is too small to judge it by. It is a third of a second on a small task.
EXTRA_STEPS = 3000
_FIRST_STEPS = 500
#: No episode is cut before this step.
SHORTEST_HORIZON = 1000


def relative_cost(model: BaseAlgorithm) -> float:
    """Roughly what a training step costs, beside one with replay in a single environment.

    A cost limit doubles it, since a policy swings around its limit and it takes more tries to catch a good one within it.
    """
    cost = (1.0 if isinstance(model, OffPolicyAlgorithm) else 0.5) / model.n_envs**0.25
    return cost if Goal.of(model).cost_limit is None else 2 * cost


def allowance(trained: int, cost: float, stops: bool = False) -> float:
    """The steps that all evaluations together may have taken after so many steps of training, at this relative cost.

    :param stops: Whether the run stops by itself. Early evaluations then save training, so it gets more of them.
    """
    return RUNNING_SHARE * cost * trained + min(_FIRST_STEPS + trained / 2, 2 * EXTRA_STEPS if stops else EXTRA_STEPS)


def final_allowance(trained: int, cost: float) -> float:
    """The steps for choosing the best policy and scoring it."""
    return max(FINAL_SHARE * cost * trained, min(_FIRST_STEPS + trained / 2, EXTRA_STEPS))
