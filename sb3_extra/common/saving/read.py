"""Open a model's zip, and say what is wrong with one that won't open."""

import contextlib
import io
import json
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import torch as th
from stable_baselines3.common.save_util import json_to_data

from sb3_extra.common.saving.codec import decode
from sb3_extra.common.saving.files import Target, open_to_read
from sb3_extra.common.saving.known import CLASS_NAMES
from sb3_extra.common.saving.write import FORMAT_VERSION, MANIFEST, STATE

#: Bytes to which a zip may unpack, unless ``load`` is given another ``max_size``.
MAX_SIZE = 4 * 2**30

# Rebuilt from the settings whenever a model is set up.
_DERIVED = {"lr_schedule", "exploration_schedule", "batch_norm_stats", "batch_norm_stats_target"}
# Where the saving machine wrote logs or found its workers. A stranger's zip doesn't get to choose those.
_PLACES = ("tensorboard_log", "ray_address")


class ModelFile:
    """An open zip whose size and format have been checked. Nothing has been unpickled."""

    def __init__(self, archive: zipfile.ZipFile, name: str, max_size: float) -> None:
        self.archive, self.name, self.max_size, self.unpacked = archive, name, max_size, 0
        self._count(archive)
        members = archive.namelist()
        if "data" not in members or "policy.pth" not in members:
            raise ValueError(f"{name} is a zip, but not of a model. A file from `policy.save` opens with its policy's `load`.")
        self.manifest: dict[str, Any] | None = None
        self.algorithm: str | None
        if MANIFEST not in members:
            self.algorithm = self._sb3_algorithm()
            return
        self.manifest = manifest = json.loads(archive.read(MANIFEST))
        self.algorithm = manifest["algorithm"]
        if manifest["format_version"] > FORMAT_VERSION or self.algorithm not in (*CLASS_NAMES, None):
            raise ValueError(
                f"{name} holds a {self.algorithm} in format {manifest['format_version']}, written by sb3-extra "
                f"{manifest.get('versions', {}).get('sb3-extra')}. This release reads up to format {FORMAT_VERSION}, of "
                f"{', '.join(CLASS_NAMES)}. Upgrade sb3-extra to a newer one."
            )

    def _count(self, archive: zipfile.ZipFile) -> None:
        """``zipfile`` never unpacks more than a member's stated size, so the stated sizes are a true bound."""
        self.unpacked += sum(member.file_size for member in archive.infolist())
        if self.unpacked > self.max_size:
            raise ValueError(
                f"{self.name} unpacks to {self.unpacked:,} bytes or more, and the limit is {self.max_size:,.0f}. "
                "If you expect a model that large, raise `max_size`."
            )

    def _sb3_algorithm(self) -> str:
        """Of the zips that other libraries write, we open those of SB3's DQN."""
        data = json.loads(self.archive.read("data"))
        module = str(data.get("policy_class", {}).get("__module__"))
        if "exploration_fraction" in data and "n_quantiles" not in data and not module.startswith("sb3_contrib"):
            return "DQN"
        raise ValueError(
            f"{self.name} was saved by another library's algorithm (its policy is from {module}). Open it with that class."
        )

    def attributes(self, allow_pickle: bool, custom_objects: dict[str, Any]) -> dict[str, Any]:
        """The model's saved attributes. Pickles are a last resort even when they are allowed, since they age badly."""
        if self.manifest is None:
            if not allow_pickle:
                raise ValueError(
                    f"{self.name} was saved by SB3, which pickles its spaces and classes, so all of it needs trust. "
                    "If you trust it, load it with `allow_pickle=True` and save it again."
                )
            return self._unpickle(set(json.loads(self.archive.read("data"))), custom_objects)
        state = json.loads(self.archive.read(STATE))
        data = {name: custom_objects[name] if name in custom_objects else decode(value) for name, value in state.items()}
        untrusted = {name: part for name, part in self.manifest["needs_trust"].items() if name not in _DERIVED}
        data |= {name: custom_objects[name] for name in untrusted if name in custom_objects}
        missing = [name for name in untrusted if name not in data]
        if allow_pickle:
            return data | self._unpickle(set(missing), {})
        if refused := [f"`{name}` ({untrusted[name]})" for name in missing if name not in self.manifest["schedules"]]:
            raise ValueError(
                f"{self.name} has parts that aren't standard, and only a pickle holds them: {', '.join(refused)}. Supply your "
                "own in `custom_objects`, by name, or pass `allow_pickle=True` if you trust the file."
            )
        for name in missing:
            data[name] = float(self.manifest["schedules"][name])
            warnings.warn(
                f"`{name}` was a function, which needs trust. It is now its last value, {data[name]:g}.", stacklevel=2
            )
        return data | {name: custom_objects.get(name) for name in _PLACES if name in data}

    def _unpickle(self, names: set[str], custom_objects: dict[str, Any]) -> dict[str, Any]:
        names -= _DERIVED
        entries = {name: entry for name, entry in json.loads(self.archive.read("data")).items() if name in names}
        try:
            data = json_to_data(json.dumps(entries), custom_objects)
        except ImportError as error:
            raise ImportError(f"{self.name} has a custom part that can't be imported here: {error}.") from error
        if lost := sorted(names - data.keys()):
            raise ValueError(f"{', '.join(lost)} in {self.name} can't be unpickled here. Supply your own in `custom_objects`.")
        return data

    def tensors(self) -> dict[str, Any]:
        """Each ``state_dict`` by name, and under ``pytorch_variables`` any lone tensors.

        They are on the CPU, since some are float64, which not every device has.
        """
        found = {}
        for member in self.archive.infolist():
            if member.filename.endswith(".pth"):
                content = io.BytesIO(self.archive.read(member))
                # Each of these is a zip again, which may be compressed too.
                with zipfile.ZipFile(content) as inner:
                    self.unpacked -= member.file_size
                    self._count(inner)
                content.seek(0)
                try:
                    found[member.filename.removesuffix(".pth")] = th.load(content, map_location="cpu", weights_only=True)
                except pickle.UnpicklingError as error:
                    raise ValueError(
                        f"{member.filename} in {self.name} holds more than tensors, so it was not read."
                    ) from error
        return found


@contextlib.contextmanager
def open_model(path: Target, max_size: float) -> Iterator[ModelFile]:
    with open_to_read(path, ".zip") as file:
        name = str(getattr(file, "name", "The file"))
        file = file if file.seekable() else io.BytesIO(file.read())
        try:
            archive = zipfile.ZipFile(file)
            # The weights are zips too, so in a file that was cut short it is one of those that is found.
            if (
                min((member.header_offset for member in archive.infolist()), default=0) > 0
                and "data" not in archive.namelist()
            ):
                raise zipfile.BadZipFile
        except zipfile.BadZipFile as error:
            file.seek(0)
            start = file.read(2)
            cause = "cut short or damaged. Copy it again" if start in (b"PK", b"P", b"") else "not a zip, so not a saved model"
            raise ValueError(f"{name} is {cause}.") from error
        try:
            with archive:
                yield ModelFile(archive, name, max_size)
        except (zipfile.BadZipFile, zlib.error, EOFError, json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
            raise ValueError(f"{name} is damaged ({type(error).__name__}: {error}). Copy it again.") from error
