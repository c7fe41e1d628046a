"""Open a model's zip, and say what is wrong with one that won't open."""

import base64
import contextlib
import functools
import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch as th

from sb3_extra.common.records import NeedsTrust
from sb3_extra.saving.codec import array_bytes, decode, revived
from sb3_extra.saving.environment import SavedEnvironment
from sb3_extra.saving.files import Target, open_to_read
from sb3_extra.saving.known import CLASS_NAMES
from sb3_extra.saving.limits import Allowance
from sb3_extra.saving.migrations import FORMAT_VERSION, upgrade
from sb3_extra.saving.pickles import TRUST_ADVICE, unpickle
from sb3_extra.saving.schedules import UnreadSchedule
from sb3_extra.saving.write import MANIFEST, STATE

#: Bytes that a zip may make ``load`` take, unless that is given another ``max_size``.
MAX_SIZE = 4 * 2**30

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


class ModelFile:
    """An open zip whose size and format have been checked. Nothing has been unpickled."""

    def __init__(self, archive: zipfile.ZipFile, name: str, max_size: float) -> None:
        self.archive, self.name, self.allowance = archive, name, Allowance(name, max_size)
        self._count(archive)
        members = archive.namelist()
        if "data" not in members or "policy.pth" not in members:
            raise ValueError(f"{name} is a zip, but not of a model. A file from `policy.save` opens with its policy's `load`.")
        #: None where SB3's own functions wrote the zip.
        self.manifest: dict[str, Any] | None = self._json(MANIFEST) if MANIFEST in members else None
        manifest = self.manifest
        if manifest and (manifest["format_version"] > FORMAT_VERSION or manifest["algorithm"] not in (*CLASS_NAMES, None)):
            raise ValueError(
                f"{name} holds a {manifest['algorithm']} in format {manifest['format_version']}, written by sb3-extra "
                f"{manifest.get('versions', {}).get('sb3-extra')}. This release reads up to format {FORMAT_VERSION}, of "
                f"{', '.join(CLASS_NAMES)}. Upgrade sb3-extra to a newer one."
            )

    def _count(self, archive: zipfile.ZipFile) -> None:
        """``zipfile`` never unpacks more than a member's stated size, so the stated sizes are a true bound."""
        self.allowance.spend(sum(member.file_size for member in archive.infolist()), "unpacks to")

    def _json(self, member: str) -> Any:
        with _naming_damage(self.name):
            text = self.archive.read(member)
            self.allowance.check(_BYTES_PER_JSON_VALUE * sum(map(text.count, b",[{")), "describes")
            return json.loads(text)

    def _decode(self, name: str) -> Any:
        with _naming_damage(self.name):
            return decode(self._state.get(name), self.version)

    @functools.cached_property
    def _entries(self) -> dict[str, Any]:
        """The attributes as SB3 writes them: plain, or pickled with a description."""
        return self._json("data")

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        state = self._json(STATE) if self.manifest else {}
        self.allowance.spend(array_bytes(state), "describes")
        return state

    @property
    def version(self) -> int:
        """The format. A zip of SB3's own algorithms counts as the first."""
        return int(self.manifest["format_version"] if self.manifest else self._entries.get("_format_version", 1))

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
        return next((name for mark, name in marks.items() if mark in self._entries), None)

    def environment(self) -> SavedEnvironment:
        upgrade(saved := self._decode("_environment"), self.version)
        saved = revived(saved)
        if not isinstance(saved, SavedEnvironment):
            return SavedEnvironment()
        if text := saved.named_module():
            raise ValueError(
                f"The environment in {self.name} names {text!r}, and no module is imported on a file's word. Make it yourself."
            )
        return saved

    def attributes(self, allow_pickle: bool, given: Mapping[str, Any]) -> dict[str, Any]:
        """The saved attributes in the zip's own format. Pickles are a last resort even when allowed, since they age badly.

        :param given: Values that replace saved ones. They are used here only for those that can't be read without trust.
        """
        pickled, data, refused = self.manifest["needs_trust"] if self.manifest else self._entries, {}, []
        for name in [name for name in self._state | pickled if name not in DERIVED]:
            if name in self._state:
                data[name] = self._decode(name)
            if name in pickled and (name not in data or (allow_pickle and name not in given)):
                try:
                    data[name] = self._unpickle(name, allow_pickle and name not in given)
                except NeedsTrust as part:
                    if name in given:
                        data[name] = given[name]
                    elif name.endswith(_SCHEDULES):
                        data[name] = UnreadSchedule(name)
                    else:
                        refused.append(f"`{name}` ({part})")
                except (ImportError, RuntimeError, pickle.UnpicklingError) as error:
                    if name in given:
                        data[name] = given[name]
                    elif name not in data:
                        raise ValueError(
                            f"`{name}` in {self.name} can't be unpickled here ({error}). Supply your own in `custom_objects`."
                        ) from error
        if refused:
            raise NeedsTrust(
                f"{self.name} has parts that are neither standard nor classes that are already imported: "
                f"{', '.join(refused)}. Import them first, or supply your own in `custom_objects`. {TRUST_ADVICE}"
            )
        return data if allow_pickle else _without_strange_places(data)

    def _unpickle(self, name: str, allow_pickle: bool) -> Any:
        with _naming_damage(self.name):
            entry = self._entries[name]
        if not isinstance(entry, dict) or ":serialized:" not in entry:
            return entry
        return unpickle(io.BytesIO(base64.b64decode(entry[":serialized:"])), allow_pickle, self.version)

    def system_info(self) -> str:
        return self.archive.read("system_info.txt").decode() if "system_info.txt" in self.archive.namelist() else "Unknown"

    def names(self) -> set[str]:
        """Those of all the saved attributes."""
        return {*self._entries, *self._state}

    def tensors(self) -> dict[str, Any]:
        """Each ``state_dict`` by name, and under ``pytorch_variables`` any lone tensors.

        They are on the CPU, since some are float64, which not every device has.
        """
        members = [member for member in self.archive.infolist() if member.filename.endswith(".pth")]
        with _naming_damage(self.name):
            return {member.filename.removesuffix(".pth"): self._tensors_in(member) for member in members}

    def _tensors_in(self, member: zipfile.ZipInfo) -> Any:
        content = io.BytesIO(self.archive.read(member))
        # This is a zip again, which may be compressed too. Before torch 1.6 it was a plain stream.
        if zipfile.is_zipfile(content) or self.manifest:
            with zipfile.ZipFile(content) as inner:
                self.allowance.spent -= member.file_size
                self._count(inner)
        content.seek(0)
        try:
            return th.load(content, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError(f"{member.filename} in {self.name} holds more than tensors, so it was not read.") from error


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
        with archive:
            with _naming_damage(name):
                opened = ModelFile(archive, name, max_size)
            yield opened


def read_environment(path: Target) -> SavedEnvironment:
    """What any SB3 zip records of its environment, which may be nothing. No pickle is read."""
    with open_model(path, MAX_SIZE) as file:
        return file.environment()
