"""Keep SB3's logger from ending a run."""

import warnings
from functools import partial
from typing import Any

from stable_baselines3.common.logger import KVWriter, Logger


def _write_or_give_up(writer: KVWriter, *arguments: Any) -> None:
    try:
        type(writer).write(writer, *arguments)
    except OSError as error:
        writer.write = lambda *_: None  # type: ignore[method-assign,assignment]
        warnings.warn(f"Training goes on without its {type(writer).__name__}, which can't write: {error}", stacklevel=2)


def forgive_full_disk(logger: Logger) -> None:
    """From now on, an output that can't be written is given up. Each keeps its class, by which callbacks find it."""
    for writer in logger.output_formats:
        if isinstance(writer, KVWriter) and "write" not in vars(writer):
            writer.write = partial(_write_or_give_up, writer)  # type: ignore[method-assign]
