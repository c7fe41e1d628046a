"""Write a run's files whole or not at all, and without letting a full disk end the run."""

import contextlib
import os
import pickle
import warnings
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_extra.evaluation.history import Evaluation
from sb3_extra.evaluation.playing import Episode
from sb3_extra.saving.files import atomic_write


def write_or_warn(path: Path, content: bytes | Callable[[Any], Any]) -> bool:
    """Whether it was written. If not, an earlier file stays as it was."""
    write = (lambda file: file.write(content)) if isinstance(content, bytes) else content
    try:
        with atomic_write(path) as file:
            write(file)
    except OSError as error:
        warnings.warn(f"Can't write {path}: {os.strerror(error.errno) if error.errno else error}.", stacklevel=2)
        return False
    return True


def save_or_warn(model: BaseAlgorithm, path: Path, *statistics: Path) -> bool:
    """Save a model, and its ``VecNormalize`` of this moment if it has one. Whether all was written."""
    normalizer = model.get_vec_normalize_env()
    return write_or_warn(path, model.save) and (
        normalizer is None or all(write_or_warn(each, partial(pickle.dump, normalizer)) for each in statistics)
    )


class EvaluationLog:
    """A run's ``evaluations.npz``: SB3's arrays, the seconds of training, and the mean of each further measure."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: list[dict[str, Any]] = []
        with contextlib.suppress(OSError, EOFError, BadZipFile, ValueError), np.load(path) as log:
            self.rows = [dict(zip(log, row, strict=True)) for row in zip(*log.values(), strict=False)]

    def add(self, evaluation: Evaluation, episodes: list[Episode]) -> None:
        """Any evaluations from this step on are replaced, since a resumed run makes them again."""
        row: dict[str, Any] = evaluation.behaviour() | {"timesteps": evaluation.steps, "seconds": evaluation.seconds}
        row |= {"results": [each.score for each in episodes], "ep_lengths": [each.length for each in episodes]}
        if evaluation.success_rate is not None:
            row["successes"] = [bool(each.success) for each in episodes]
        self.rows = [*(each for each in self.rows if each["timesteps"] < evaluation.steps), row]
        names = dict.fromkeys(name for each in self.rows for name in each)
        write_or_warn(self.path, partial(np.savez, **{name: _column(self.rows, name) for name in names}))


def _column(rows: list[dict[str, Any]], name: str) -> Any:
    """NaN stands for what wasn't measured, and for the episodes that an evaluation had no time left to play."""
    values = [row.get(name, np.nan) for row in rows]
    if not any(map(np.ndim, values)):
        return values
    return np.transpose([*zip_longest(*map(np.atleast_1d, values), fillvalue=np.nan)])
