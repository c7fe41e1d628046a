"""The checkpoints in a folder. Each is a subfolder that appears, and disappears, by one rename."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sb3_extra.common.saving.files import PARTIAL, sync_folder

FORMAT_VERSION = 1
INFO, MODEL, BUFFER, RUN, ENVIRONMENT = "checkpoint.json", "model.zip", "replay_buffer.pkl", "run.pkl", "environment.pkl"
_NAME = re.compile(r"checkpoint-(\d+)-step-\d+")


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first. They are numbered because a step count can start again."""
    numbered = [(int(match[1]), path) for path in folder.glob("checkpoint-*") if (match := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(numbered)]


def read_info(checkpoint: Path) -> dict[str, Any]:
    info = json.loads((checkpoint / INFO).read_text())
    if info["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{checkpoint} has format {info['format_version']}. This release reads up to {FORMAT_VERSION}. Upgrade sb3-extra."
        )
    return info


@contextlib.contextmanager
def new_checkpoint(folder: Path, step: int, keep: int) -> Iterator[Path]:
    """A folder to fill. If the block ends well it becomes the newest checkpoint, and only then do old ones go."""
    for leftover in folder.glob(f"checkpoint-*{PARTIAL}"):
        shutil.rmtree(leftover)
    earlier = checkpoints(folder)
    number = int(earlier[-1].name.split("-")[1]) + 1 if earlier else 1
    final = folder / f"checkpoint-{number:04}-step-{step}"
    partial = final.with_suffix(PARTIAL)
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    sync_folder(folder)
    for old in [*earlier, final][:-keep]:
        shutil.rmtree(old.rename(old.with_suffix(PARTIAL)))
