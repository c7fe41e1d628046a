"""Open a model's zip, and say what is wrong with one that won't open."""

import base64
import contextlib
import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch as th

from sb3_extra.common.records import NeedsTrust
from sb3_extra.saving.codec import array_bytes, decode, revived
from sb3_extra.saving.environment import SavedEnvironment
from sb3_extra.saving.files import Target, open_to_read
from sb3_extra.saving.known import CLASS_NAMES
from sb3_extra.saving.limits import MAX_SIZE, SizeLimit
from sb3_extra.saving.migrations import FORMAT_VERSION, upgrade
from sb3_extra.saving.pickles import TRUST_ADVICE, unpickle
from sb3_extra.saving.schedules import UnreadSchedule
from sb3_extra.saving.write import MANIFEST, STATE

#: Rebuilt from the settings whenever a model is set up.
DERIVED = {"lr_schedule", "exploration_schedule", "batch_norm_stats", "batch_norm_stats_target"}
# The settings of SB3's and sb3-contrib's algorithms, and of ours, that may be functions.
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std", "_schedule")
_BYTES_PER_JSON_VALUE = 64


def _without_strange_places(data: dict[str, Any]) -> dict[str, Any]:
    """A stranger's zip chooses no cluster, and no new folder outside the working directory."""
    if (log := data.get("tensorboard_log")) is not None and not os.path.isdir(log):
        is_inside = "://" not in str(log) and Path(log).resolve().is_relative_to(Path.cwd().resolve())
        data["tensorboard_log"] = log if is_inside else None
    return data | ({"ray_address": None} if "ray_address" in data else {})


@contextlib.contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        raise ValueError(f"{name} is damaged ({type(error).__name__}: {error}). Copy it again.") from error


def _unpacked_size(archive: zipfile.ZipFile) -> int:
    """``zipfile`` never unpacks more than a member's stated size, so this is a true bound."""
    return sum(member.file_size for member in archive.infolist())


class ModelFile:
    """An open zip whose size and format have been checked. Nothing has been unpickled."""

    def __init__(self, archive: zipfile.ZipFile, name: str, max_size: float) -> None:
        self.archive, self.name, self.limit = archive, name, SizeLimit(name, max_size)
        self.limit.check(_unpacked_size(archive), "unpacks to")
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            raise ValueError(f"{name} is a zip, but not of a model. A file from `policy.save` opens with its policy's `load`.")
        #: Empty where SB3's own functions wrote the zip.
        self.manifest = manifest = self._json(MANIFEST) if MANIFEST in archive.namelist() else {}
        if manifest and (manifest["format_version"] > FORMAT_VERSION or manifest["algorithm"] not in (*CLASS_NAMES, None)):
            raise ValueError(
                f"{name} holds a {manifest['algorithm']} in format {manifest['format_version']}, written by sb3-extra "
                f"{manifest.get('versions', {}).get('sb3-extra')}. This release reads up to format {FORMAT_VERSION}, of "
                f"{', '.join(CLASS_NAMES)}. Upgrade sb3-extra to a newer one."
            )
        # Each attribute is there as SB3 writes it, which is plain JSON or a pickle, and most are also in our tagged JSON.
        self._entries, self._state = self._json("data"), self._json(STATE) if manifest else {}
        self._pickled = manifest["needs_trust"] if manifest else self._entries
        self.limit.check(array_bytes(self._state), "describes")
        #: Those of all the saved attributes.
        self.names = {*self._entries, *self._state}
        #: The format. A zip of SB3's own algorithms counts as the first.
        self.version = int(manifest["format_version"] if manifest else self._entries.get("_format_version", 1))

    def _json(self, member: str) -> Any:
        text = self.archive.read(member)
        self.limit.check(_BYTES_PER_JSON_VALUE * sum(map(text.count, b",[{")), "describes")
        return json.loads(text)

    @property
    def policy_module(self) -> str:
        return str(self._entries.get("policy_class", {}).get("__module__"))

    @property
    def algorithm(self) -> str | None:
        """The registered algorithm that the model is or derives from. Without a manifest, its settings tell."""
        if self.manifest:
            return self.manifest["algorithm"]
        if self.policy_module.startswith("sb3_contrib"):
            return None
        marks = {"exploration_fraction": "DQN", "n_bins": "SDAC", "n_workers": "A3C", "n_episodes": "REINFORCE"}
        return next((name for mark, name in marks.items() if mark in self.names), None)

    def environment(self) -> SavedEnvironment:
        with _naming_damage(self.name):
            saved = decode(self._state.get("_environment"))
        upgrade(saved, self.version)
        saved = revived(saved)
        return saved if isinstance(saved, SavedEnvironment) else SavedEnvironment()

    def attributes(self, allow_pickle: bool, given: Mapping[str, Any]) -> dict[str, Any]:
        """The saved attributes, in the zip's own format.

        :param given: Values that replace saved ones. They are used here only for those that can't be read without trust.
        """
        data, refused = {}, []
        for name in [name for name in self._state | self._pickled if name not in DERIVED]:
            try:
                with _naming_damage(self.name):
                    data[name] = self._attribute(name, allow_pickle and name not in given)
            except (NeedsTrust, pickle.UnpicklingError) as error:
                if name in given:
                    data[name] = given[name]
                elif not isinstance(error, NeedsTrust):
                    raise ValueError(
                        f"`{name}` in {self.name} can't be unpickled here ({error}). Supply your own in `custom_objects`."
                    ) from error
                elif name.endswith(_SCHEDULES):
                    data[name] = UnreadSchedule(name)
                else:
                    refused.append(f"`{name}` ({error})")
        if refused:
            raise NeedsTrust(
                f"{self.name} has parts that are neither standard nor classes that are already imported: "
                f"{', '.join(refused)}. Import them first, or supply your own in `custom_objects`. {TRUST_ADVICE}"
            )
        return data if allow_pickle else _without_strange_places(data)

    def _attribute(self, name: str, is_trusted: bool) -> Any:
        """A pickle is the last resort, since it ages badly. It comes first only where the JSON is a stand-in for code."""
        if name not in self._state:
            return self._unpickle(name, is_trusted)
        if is_trusted and name in self._pickled:
            with contextlib.suppress(pickle.UnpicklingError):
                return self._unpickle(name, is_trusted)
        return decode(self._state[name])

    def _unpickle(self, name: str, is_trusted: bool) -> Any:
        entry = self._entries[name]
        if not isinstance(entry, dict) or ":serialized:" not in entry:
            return entry
        return unpickle(io.BytesIO(base64.b64decode(entry[":serialized:"])), is_trusted)

    def system_info(self) -> str:
        return self.archive.read("system_info.txt").decode() if "system_info.txt" in self.archive.namelist() else "Unknown"

    def tensors(self) -> dict[str, Any]:
        """Each ``state_dict`` by name, and under ``pytorch_variables`` any lone tensors.

        They are on the CPU, since some are float64, which not every device has.
        """
        tensors, n_bytes = {}, 0
        for member in [member for member in self.archive.namelist() if member.endswith(".pth")]:
            with _naming_damage(self.name):
                content = self.archive.read(member)
                # This is a zip again, which may be compressed too. Before torch 1.6 it was a plain stream.
                n_bytes += _unpacked_size(zipfile.ZipFile(io.BytesIO(content))) if content[:2] == b"PK" else len(content)
                self.limit.check(n_bytes, "unpacks to")
                try:
                    tensors[member.removesuffix(".pth")] = th.load(io.BytesIO(content), "cpu", weights_only=True)
                except pickle.UnpicklingError as error:
                    raise ValueError(f"{member} in {self.name} holds more than tensors, so it was not read.") from error
        return tensors


def _open_zip(file: IO[bytes], name: str) -> zipfile.ZipFile:
    with contextlib.suppress(zipfile.BadZipFile):
        archive = zipfile.ZipFile(file)
        # The weights are zips too, so in a file that was cut short it is one of those that is found, further in.
        if "data" in archive.namelist() or any(member.header_offset == 0 for member in archive.infolist()):
            return archive
    file.seek(0)
    cause = "cut short or damaged. Copy it again" if b"PK".startswith(file.read(2)) else "not a zip, so not a saved model"
    raise ValueError(f"{name} is {cause}.")


@contextlib.contextmanager
def open_model(path: Target, max_size: float = MAX_SIZE) -> Iterator[ModelFile]:
    with open_to_read(path, ".zip") as file:
        name = str(getattr(file, "name", "The file"))
        with _naming_damage(name):
            opened = ModelFile(_open_zip(file, name), name, max_size)
        yield opened


def read_environment(path: Target) -> SavedEnvironment:
    """What any SB3 zip records of its environment, which may be nothing. No pickle is read."""
    with open_model(path) as file:
        saved = file.environment()
    if text := saved.named_module():
        raise ValueError(
            f"The environment in {file.name} names {text!r}, and no module is imported on a file's word. Make it yourself."
        )
    return saved
