"""Open a model's zip, and say what is wrong with one that won't open."""

import contextlib
import functools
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

from sb3_extra.common.saving.codec import array_bytes, decode
from sb3_extra.common.saving.environment import SavedEnvironment
from sb3_extra.common.saving.files import Target, open_to_read
from sb3_extra.common.saving.known import CLASS_NAMES
from sb3_extra.common.saving.limits import Allowance
from sb3_extra.common.saving.write import FORMAT_VERSION, MANIFEST, STATE

#: Bytes that a zip may make ``load`` take, unless that is given another ``max_size``.
MAX_SIZE = 4 * 2**30

#: Rebuilt from the settings whenever a model is set up.
DERIVED = {"lr_schedule", "exploration_schedule", "batch_norm_stats", "batch_norm_stats_target"}
# Where the saving machine wrote logs or found its workers. A stranger's zip doesn't get to choose those.
_PLACES = ("tensorboard_log", "ray_address")
# No model can be built without these.
_ESSENTIAL = {"policy_class", "policy_kwargs", "observation_space", "action_space"}
_BYTES_PER_JSON_VALUE = 64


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
        text = self.archive.read(member)
        self.allowance.check(_BYTES_PER_JSON_VALUE * sum(map(text.count, b",[{")), "describes")
        return json.loads(text)

    @functools.cached_property
    def _entries(self) -> dict[str, Any]:
        """The attributes as SB3 writes them: plain, or pickled with a description."""
        return self._json("data")

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        state = self._json(STATE)
        self.allowance.spend(array_bytes(state), "describes")
        return state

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
        saved = decode(self._state.get("_environment")) if self.manifest else None
        if not isinstance(saved, SavedEnvironment):
            return SavedEnvironment()
        if text := saved.named_module():
            raise ValueError(
                f"The environment in {self.name} names {text!r}, and no module is imported on a file's word. Make it yourself."
            )
        return saved

    def attributes(self, allow_pickle: bool, custom_objects: dict[str, Any]) -> dict[str, Any]:
        """The model's saved attributes. Pickles are a last resort even when they are allowed, since they age badly."""
        if self.manifest is None:
            if not allow_pickle:
                raise ValueError(
                    f"{self.name} was saved by SB3, which pickles its spaces and classes, so all of it needs trust. "
                    "If you trust it, load it with `allow_pickle=True` and save it again."
                )
            return self._unpickle(set(self._entries), custom_objects)
        data = {name: custom_objects[name] if name in custom_objects else decode(value) for name, value in self._state.items()}
        untrusted = {name: part for name, part in self.manifest["needs_trust"].items() if name not in DERIVED}
        data |= {name: custom_objects[name] for name in untrusted if name in custom_objects}
        missing, schedules = [name for name in untrusted if name not in data], self.manifest["schedules"]
        if allow_pickle:
            data |= self._unpickle(set(missing), {})
        elif refused := [f"`{name}` ({untrusted[name]})" for name in missing if name not in schedules]:
            raise ValueError(
                f"{self.name} has parts that aren't standard, and only a pickle holds them: {', '.join(refused)}. Supply your "
                "own in `custom_objects`, by name, or pass `allow_pickle=True` if you trust the file."
            )
        for name in (set(missing) - data.keys()) & schedules.keys():
            data[name] = float(schedules[name])
            warnings.warn(
                f"`{name}` was a function that wasn't unpickled. It is now its last value, {data[name]:g}.", stacklevel=2
            )
        return data if allow_pickle else data | {name: custom_objects.get(name) for name in _PLACES if name in data}

    def _unpickle(self, names: set[str], custom_objects: dict[str, Any]) -> dict[str, Any]:
        """As in SB3, a part that won't unpickle is left out with a warning."""
        names -= DERIVED
        entries = {name: entry for name, entry in self._entries.items() if name in names} if names else {}
        try:
            data = json_to_data(json.dumps(entries), custom_objects)
        except ImportError as error:
            raise ImportError(f"{self.name} has a custom part that can't be imported here: {error}.") from error
        if lost := sorted(_ESSENTIAL & names - data.keys()):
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
                # Each of these is a zip again, which may be compressed too. Before torch 1.6 it was a plain stream.
                if zipfile.is_zipfile(content) or self.manifest:
                    with zipfile.ZipFile(content) as inner:
                        self.allowance.spent -= member.file_size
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


def read_environment(path: Target) -> SavedEnvironment:
    """What any SB3 zip records of its environment, which may be nothing. No pickle is read."""
    with open_model(path, MAX_SIZE) as file:
        return file.environment()
