"""The checkpoints in a folder. Each is a subfolder that appears, and disappears, by one rename."""

import contextlib
import json
import re
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sb3_extra.saving.files import PARTIAL, atomic_write, sync_folder
from sb3_extra.saving.migrations import FORMAT_VERSION
from sb3_extra.saving.migrations.checkpoints import checksums_of

INFO, MODEL, BUFFER, RUN, ENVIRONMENT = "checkpoint.json", "model.zip", "replay_buffer.pkl", "run.pkl", "environment.pkl"
DEMONSTRATIONS = "demonstrations.pkl"
_NAME = re.compile(r"checkpoint-(\d+)-step-\d+")


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first. They are numbered because a step count can start again."""
    numbered = [(int(match[1]), path) for path in folder.glob("checkpoint-*") if (match := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(numbered)]


def read_info(checkpoint: Path) -> dict[str, Any] | None:
    """None if it can't be read."""
    try:
        info = json.loads((checkpoint / INFO).read_text())
        version = int(info["format_version"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    if version > FORMAT_VERSION:
        raise ValueError(f"{checkpoint} has format {version}. This release reads up to {FORMAT_VERSION}. Upgrade sb3-extra.")
    return info


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while piece := file.read(2**20):
            checksum = zlib.crc32(piece, checksum)
    return checksum


def _stamps(checkpoint: Path) -> dict[str, list[int]]:
    """The system sets these when a file is written, and neither a copy nor an archive can bring them along."""
    files = {path.name: path.stat() for path in checkpoint.iterdir() if path.name != INFO}
    return {name: [status.st_ino, status.st_ctime_ns] for name, status in files.items()}


def write_info(checkpoint: Path, info: dict[str, Any]) -> None:
    """Last of all, with a checksum of each of the other files."""
    checksums = {path.name: _checksum(path) for path in sorted(checkpoint.iterdir())}
    info = {"format_version": FORMAT_VERSION, **info, "crc32": checksums, "stamps": _stamps(checkpoint)}
    with atomic_write(checkpoint / INFO) as file:
        file.write(json.dumps(info, indent=2, default=float).encode())


def _damage(checkpoint: Path) -> str | None:
    if (info := read_info(checkpoint)) is None:
        return f"{checkpoint / INFO} is missing or damaged"
    for name, checksum in checksums_of(checkpoint, info).items():
        if not (path := checkpoint / name).is_file():
            return f"{path} is missing"
        if _checksum(path) != checksum:
            return f"{path} is cut short or damaged"
    return None


def written_here(folder: Path) -> bool:
    """Whether the checkpoint that ``resume`` would take was written in this very place, and so is no stranger's."""
    whole = next((checkpoint for checkpoint in reversed(checkpoints(folder)) if not _damage(checkpoint)), None)
    return whole is None or (read_info(whole) or {}).get("stamps") == _stamps(whole)


def newest_whole(folder: Path) -> Path:
    """Newer ones that are damaged are named in a warning and set aside, so that they push no whole one out."""
    found, damages = checkpoints(folder), {}
    if not found:
        raise FileNotFoundError(f"{folder} holds no checkpoint. Give the folder that the run's ResumeCallback was given.")
    for checkpoint in reversed(found):
        if damage := _damage(checkpoint):
            damages[checkpoint] = damage
            continue
        for damaged, damage in damages.items():
            aside = Path(tempfile.mkdtemp(prefix="damaged-", dir=folder))
            damaged.rename(aside / damaged.name)
            warnings.warn(
                f"{damage}, so the run goes on from {checkpoint.name}. The damaged one is now in {aside}.", stacklevel=3
            )
        return checkpoint
    raise ValueError(f"No checkpoint is whole: {'; '.join(damages.values())}. A {MODEL} may still open with `load`.")


@contextlib.contextmanager
def new_checkpoint(folder: Path, step: int, keep: int, owner: str) -> Iterator[Path]:
    """A folder to fill. If the block ends well it becomes the newest checkpoint, and only then do the owner's old ones go."""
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
    own = [each for each in earlier if (read_info(each) or {}).get("owner", "") == owner]
    for old in [*own, final][:-keep]:
        shutil.rmtree(old.rename(old.with_suffix(PARTIAL)), ignore_errors=True)
