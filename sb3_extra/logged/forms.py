"""The forms in which people hold logs, each turned into tables."""

import bisect
import csv
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np

from sb3_extra.logged.checking import WrongStep, naming_steps
from sb3_extra.logged.tables import Table

_STEP = "(observation, action, reward, next_observation, terminated, truncated)"
_COLUMNS = "observation", "action", "reward", "next_observation", "terminal", "timeout", "info"
SOURCES = (
    "A log is arrays in D4RL's names (a dictionary, a DataFrame, or an .npz, .hdf5 or .csv file), a Minari dataset or its "
    f"id or episodes, a replay buffer or its file, or a list of steps {_STEP}, or of episodes that are such lists."
)


def read_file(path: Path) -> Any:
    """The columns in a file, or None if its name is not that of a table."""
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if suffixes & {".csv", ".tsv", ".txt"}:
        import pandas as pd

        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # It would drop the end of each row.
            try:
                return pd.read_csv(path, sep=None, engine="python", index_col=False)
            except (ValueError, csv.Error, pd.errors.ParserWarning) as error:
                raise ValueError(f"pandas can't read {path} ({error}). Read it with its options, and pass that.") from error
    if ".npz" in suffixes:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    if suffixes & {".hdf5", ".h5"}:
        import h5py

        def arrays(group: Any) -> dict[str, Any]:
            return {name: arrays(part) if isinstance(part, Mapping) else part[()] for name, part in group.items()}

        with h5py.File(path) as file:
            return arrays(file)
    return None


def tables_of(source: Any) -> Iterator[Table]:
    """Tables of steps. No episode runs on from one into the next."""
    if _is_table(source):
        yield _table(source, "")
        return
    if not isinstance(source, Iterable):
        raise TypeError(f"{SOURCES} Got a {type(source).__name__}.")
    rest = iter(source)
    if not (start := list(itertools.islice(rest, 1))):
        return
    head, items = start[0], itertools.chain(start, rest)
    if isinstance(head, Mapping) and np.ndim(head.get("reward", head.get("rewards", ()))) == 0:  # One step, by name.
        steps = list(items)
        yield _table({name: [step.get(name) for step in steps] for name in head}, "")
    elif _is_table(head):
        yield from (_table(episode, f"episode {number}, ") for number, episode in enumerate(items))
    else:
        # The third item of a step is its reward, and that of an episode is a whole step.
        is_step = _is_row(head) and len(head) > 2 and not (isinstance(head[2], Sized) and _length(head[2]) > 1)
        yield from _steps([items] if is_step else items, names_episodes=not is_step)


def _length(value: Any) -> int:
    return value.size if isinstance(value, np.ndarray) else len(value)


def _is_row(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_pandas(value: Any) -> bool:
    """pandas takes long to import, and most runs don't need it."""
    return hasattr(value, "iloc")


def _is_table(source: Any) -> bool:
    return isinstance(source, Mapping) or (_is_pandas(source) and source.ndim == 2) or hasattr(source, "terminations")


def _table(source: Any, episode: str) -> Table:
    if _is_pandas(source):
        rows = np.flatnonzero(source.notna().any(axis=1))  # Spreadsheets save empty rows.
        if source.columns.has_duplicates:
            raise ValueError(f"The log has two columns called `{source.columns[source.columns.duplicated()][0]}`. Keep one.")
        columns = {name: column.iloc[rows].infer_objects().to_numpy() for name, column in source.items()}
        columns = {name: list(column) if column.dtype == object else column for name, column in columns.items()}
        return Table(columns, lambda index: f"{episode}row {rows[index]}")
    if not isinstance(source, Mapping):  # One of Minari's episodes.
        source = {name: _without_tuples(column) for name, column in vars(source).items()}
    columns = {name: column.to_numpy() if _is_pandas(column) else column for name, column in source.items()}
    return Table(columns, lambda index: f"{episode}step {index}")


def _without_tuples(batch: Any) -> Any:
    """Minari's batch of a Tuple space as a dictionary of columns."""
    parts = dict(enumerate(batch)) if isinstance(batch, tuple) else batch
    return {key: _without_tuples(part) for key, part in parts.items()} if isinstance(parts, dict) else parts


def _steps(episodes: Iterable[Any], names_episodes: bool) -> Iterator[Table]:
    steps: list[Any] = []
    starts: list[int] = []
    for episode in episodes:
        starts.append(len(steps))
        steps.extend(episode if isinstance(episode, Iterable) else [episode])

    def locate(index: int) -> str:
        number = bisect.bisect_right(starts, index) - 1
        return f"episode {number}, " * names_episodes + f"step {index - starts[number]}"

    with naming_steps(locate):
        for index, step in enumerate(steps):
            if not _is_row(step) or len(step) != len(steps[0]) or not (len(step) == 6 or _has_info(step)):
                raise WrongStep(index, f"a step must be {_STEP}, with an `info` after that in all steps or none, not {step!r}")
    if steps:
        numbers = np.repeat(np.arange(len(starts)), np.diff([*starts, len(steps)]))
        yield Table(dict(zip(_COLUMNS, zip(*steps, strict=True), strict=False), episode=numbers), locate)


def _has_info(step: Any) -> bool:
    return len(step) == 7 and isinstance(step[6], Mapping)
