"""Write files whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

#: A path, or a binary file object.
Target = str | os.PathLike | Any
PARTIAL = ".partial"


def sync_folder(folder: Path) -> None:
    """Make a rename inside the folder survive a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _with_suffix(path: str | os.PathLike, suffix: str) -> Path:
    """``run_0.5`` and ``run.v2`` get the suffix, while ``run.zip`` and ``run.bak`` are taken at their word, as in SB3."""
    path = Path(path)
    return path if path.suffix[1:].isalpha() and len(path.suffix) <= 7 else path.with_name(path.name + suffix)


@contextlib.contextmanager
def atomic_write(target: Target, suffix: str = "") -> Iterator[IO[bytes]]:
    """A file that replaces ``target`` once the block has ended well. A file object is passed through."""
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    path = _with_suffix(target, suffix).resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(6)}{PARTIAL}")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(path, partial)
        partial.replace(path)
        sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def open_to_read(source: Target, suffix: str) -> Iterator[IO[bytes]]:
    """Open what ``atomic_write`` or SB3 wrote under this name."""
    if not isinstance(source, str | os.PathLike):
        yield source
        return
    names = (_with_suffix(source, suffix), Path(source), Path(f"{os.fspath(source)}{suffix}"))
    path = next((name for name in names if name.is_file()), None)
    if path is None:
        raise FileNotFoundError(f"There is no file {' or '.join(dict.fromkeys(map(str, names)))}.")
    with open(path, "rb") as file:
        yield file
