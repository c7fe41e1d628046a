"""The steps of a checkpoint's own files, which held instances of our classes before format 3."""

import pickle
import pickletools
import zipfile
import zlib
from pathlib import Path
from typing import Any

from sb3_extra.saving.migrations.chain import PLAIN, SavedRun, record, step

PLAIN |= {
    "sb3_extra.common.checkpoint.env_state.EnvState",
    "sb3_extra.common.checkpoint.progress.Progress",
    "sb3_extra.common.checkpoint.run_state.RunState",
}


def _is_whole(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            return zipfile.ZipFile(file).testzip() is None if path.suffix == ".zip" else all(pickletools.genops(file))
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


def checksums_of(checkpoint: Path, info: dict[str, Any]) -> dict[str, int]:
    """The CRC-32 of each file that a checkpoint must hold. Format 1 listed none, so there a file must read to its end."""
    if info["format_version"] > 1:
        return info.get("crc32", {})
    paths = [checkpoint / name for name in ("model.zip", "run.pkl", "environment.pkl")]
    paths += checkpoint.glob("replay_buffer.pkl")
    return {path.name: zlib.crc32(path.read_bytes()) if _is_whole(path) else -1 for path in paths}


@step(1, SavedRun)
def _to_format_2(saved: SavedRun) -> None:
    callbacks = saved.run.pop("callbacks")
    values = {owner: {name: pickle.dumps(value) for name, value in held.items()} for owner, held in callbacks.items()}
    saved.run["progress"] = {"values": values, "in_place": [], "shared": []}
    saved.environment["in_place"] = None


@step(2, SavedRun)
def _to_format_3(saved: SavedRun) -> None:
    run, environment = saved.run, saved.environment
    run["progress"].pop("lost", None)
    run["statistics"] = record("sb3_extra.common.saving.statistics.Statistics", vec_normalize=run.pop("normalizer"))
    # The command line kept the evaluator's state in a callback of its own.
    if "run" in (gathered := run["progress"]["values"].pop("_Gathered-1", {})):
        run["auto_run"] = saved.unpickle(gathered["run"])
    # Format 1 stored a simulator as its constructor's arguments, without any change that was made to it later.
    in_place = environment["in_place"]
    environment["can_rebuild"] = environment["attributes"] is not None and (environment["is_exact"] or in_place is not None)
    environment["names"] = [name.replace("TemplateVecEnv", "DummyVecEnv") for name in environment["names"]]
    environment |= {"in_place": in_place or [], "arguments": {}}
