"""What a comparison knows of a run."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from sb3_extra.zoo.run.curves import read_curve
from sb3_extra.zoo.run.runs import Run


@dataclass
class Trace:
    """A run's evaluations, and the score of the policy that it kept.

    :param measures: What else that policy's episodes showed, by name.
    :param is_over_limit: Whether no policy of the run met its ``cost_limit``.
    """

    steps: np.ndarray
    seconds: np.ndarray
    scores: np.ndarray
    final: float
    measures: dict[str, float] = field(default_factory=dict)
    is_over_limit: bool = False


#: By task, then by algorithm, with a trace for each seed.
Traces = dict[str, dict[str, list[Trace]]]


def read_traces(runs: list[Run]) -> Traces:
    traces: Traces = defaultdict(dict)
    for run in runs:
        try:
            (steps, scores), (seconds, _) = (read_curve(run, x_axis, "eval", 1) for x_axis in ("steps", "seconds"))
            report = json.loads(run.report.read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"{run.folder} can't be compared: {error} Delete the folder, and it is trained again.") from None
        if np.isnan(report["score"]):
            raise ValueError(f"{run.folder} ended before an episode could be scored. Give the runs more time.")
        trace = Trace(steps, seconds, scores, report["score"], report["measures"], report["is_over_limit"])
        traces[run.env_id].setdefault(run.algo, []).append(trace)
    return dict(traces)
