"""Replay ``learn()``'s plateau rule on the recorded curves of our algorithms, as if no task stated a threshold.

python -m benchmarks.studies.stopping
"""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.agents import build
from benchmarks.records import RESULTS, read_runs
from benchmarks.tasks import TASKS
from sb3_extra.evaluation.baselines import IdlePolicy, RandomPolicy
from sb3_extra.evaluation.history import Evaluation, has_levelled_off
from sb3_extra.evaluation.playing import Player
from sb3_extra.evaluation.stopping import LEAST_SHARE_OF_BUDGET
from sb3_extra.zoo.compare.summary import markdown


@functools.cache
def facts(agent: str, task: str) -> tuple[int, list[Evaluation]]:
    """The default budget, and the scores of the baselines."""
    with tempfile.TemporaryDirectory() as scratch:
        model = build(agent, task, TASKS[task], 0, {}, scratch).model
    actors = [cls(model.env.action_space, 0) for cls in (RandomPolicy, IdlePolicy)]
    return model.default_timesteps, [Evaluation.of(Player(model, model.env).play(5, 0, actor)) for actor in actors]


def replay(run: dict, least_share: float) -> tuple[int, float] | None:
    """The step at which it would have stopped, and what its best three evaluations in a row then added, over its gain."""
    budget, baselines = facts(run["spec"]["agent"], run["spec"]["task"])
    points = zip(run["curve"], run["curve_details"], strict=True)
    history = [Evaluation(*point, spread, run["spec"]["eval_episodes"]) for point, (_, spread) in points]
    for end, last in enumerate(history, 1):
        if last.steps >= least_share * budget and all(has_levelled_off(history[:end], 0, each) for each in baselines):
            smoothed = np.convolve([each.score for each in history], np.ones(3) / 3, "valid")
            level = smoothed[: end - 2].max()
            return last.steps, (smoothed.max() - level) / (level - baselines[0].score)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, default=[RESULTS])
    rows = []
    for folder in parser.parse_args().folders:
        for task, agents in read_runs(folder).items():
            for name, runs in agents.items():
                runs = [run for run in runs if run["spec"]["agent"].startswith("sb3_extra.") and run["spec"]["keep_going"]]
                stops = [[replay(run, share) for run in runs if run["curve"]] for share in (LEAST_SHARE_OF_BUDGET, 0)]
                cells = [", ".join(f"{step:,} ({lost:.1%})" for step, lost in filter(None, each)) or "-" for each in stops]
                rows += [[task, name, len(stops[0]), *cells]] if stops[0] else []
    print(markdown(["Task", "Agent", "Runs", "Stops (gain forgone)", "Without the least share of the budget"], rows))


if __name__ == "__main__":
    main()
