"""Write a run's files whole or not at all, and without letting a full disk end the run."""

import os
import pickle
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_extra.common.saving.files import atomic_write


def write_or_warn(path: Path, content: bytes | Callable[[Any], Any]) -> bool:
    """Whether it was written. If not, an earlier file stays as it was."""
    try:
        with atomic_write(path) as file:
            file.write(content) if isinstance(content, bytes) else content(file)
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
