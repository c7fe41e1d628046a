"""How many steps evaluation may take. Steps are counted and not seconds, so that a seeded run repeats."""

#: The steps of evaluation for each step of training: during the run, and for choosing and scoring the policy at its end.
RUNNING_SHARE, FINAL_SHARE = 0.13, 0.12
#: Either may take so many more, which is under a second on a small task, so that a short run can be judged at all.
EXTRA_STEPS = 6000
_FIRST_STEPS = 500
#: No episode is cut before this step.
SHORTEST_HORIZON = 1000


def allowance(trained: int, cost: float = 1.0) -> float:
    """The steps that all evaluations together may have taken after so many steps of training.

    :param cost: What a training step costs, beside one with replay in a single environment.
    """
    return RUNNING_SHARE * cost * trained + min(_FIRST_STEPS + trained / 2, EXTRA_STEPS)


def final_allowance(trained: int, cost: float = 1.0) -> float:
    return FINAL_SHARE * cost * trained + min(_FIRST_STEPS + trained / 2, EXTRA_STEPS)
