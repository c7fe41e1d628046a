"""What a comparison knows of a run."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from sb3_extra.zoo.run.curves import read_curve
from sb3_extra.zoo.run.runs import Run


@dataclass
class Trace:
    """A run's evaluations, and the score of its final policy."""

    steps: np.ndarray
    seconds: np.ndarray
    scores: np.ndarray
    final: float


#: By task, then by algorithm, with a trace for each seed.
Traces = dict[str, dict[str, list[Trace]]]


def read_traces(runs: list[Run]) -> Traces:
    traces: Traces = defaultdict(dict)
    for run in runs:
        try:
            (steps, scores), (seconds, _) = (read_curve(run, x_axis, "eval", 1) for x_axis in ("steps", "seconds"))
        except ValueError as error:
            raise ValueError(f"{run.folder} can't be compared: {error} Delete the folder, and it is trained again.") from None
        traces[run.env_id].setdefault(run.algo, []).append(Trace(steps, seconds, scores, float(scores[-1])))
    return dict(traces)
