"""Find the config entry for an algorithm and an environment."""

import difflib
import importlib
import os
import re
import runpy
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import rl_zoo3

from sb3_extra.common.checks import nearest
from sb3_extra.common.settings import copy_nested
from sb3_extra.envs.atari import is_atari
from sb3_extra.registry import ALGORITHMS
from sb3_extra.saving.migrations.zoo import upgrade_config
from sb3_extra.saving.secrets import HIDDEN
from sb3_extra.zoo.config.environments import whole_factory
from sb3_extra.zoo.config.settings import clean_settings, evaluate, setting_types, wrappers_in
from sb3_extra.zoo.config.yaml_io import read_yaml

ATARI_WRAPPERS: dict[str, Any] = {"env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"], "frame_stack": 4}


def packaged_config(algo: str) -> Path:
    """The YAML file of one of our algorithms: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    folder = package / "zoo_configs"
    return (folder if folder.is_dir() else package.parent / "zoo_configs") / f"{algo}.yml"


def zoo_config(algo: str) -> Path:
    """Where rl-zoo looks for an algorithm's file."""
    package = Path(rl_zoo3.__file__).parent
    return (package if (package / "hyperparams").is_dir() else package.parent) / "hyperparams" / f"{algo}.yml"


def read_entries(source: str, wanted: Sequence[str] = ()) -> Mapping[str, Any]:
    """The entries of a YAML file, or the ``hyperparams`` of a Python file or module."""
    path = Path(source).expanduser()
    if path.is_file():
        entries = runpy.run_path(str(path)).get("hyperparams") if path.suffix == ".py" else read_yaml(path, wanted=wanted)
    elif path.suffix.lower() in (".yml", ".yaml", ".py") or not re.fullmatch(r"\w[\w.]*", source):
        raise ValueError(f"There is no config file {source}.{nearest(path.name, (p.name for p in path.parent.glob('*')))}")
    else:
        try:
            entries = getattr(importlib.import_module(source), "hyperparams", None)
        except ImportError as error:
            raise ValueError(f"The config {source!r} is neither a file nor a module that imports: {error}.") from None
    if not isinstance(entries, Mapping) or not any(isinstance(entry, Mapping | None) for entry in entries.values()):
        raise ValueError(f"{source} holds no entries. Put the settings under an environment's id, or under `default:`.")
    return entries


def _stem(env_id: str) -> str:
    """``breakout`` for ``minatar:MinAtar/Breakout-v1``."""
    return re.sub(r"^.*[:/]|[-_ ]?v\d+$", "", env_id.strip().lower())


def _check_other_entries(
    entries: Mapping[str, Any], missing: Sequence[str], env_id: str, source: str, settings: Collection[str]
) -> None:
    """Refuse the lines that were meant for this run and wouldn't reach it.

    :param missing: The entries that were looked for in vain, before the one that is used.
    """
    for name, entry in entries.items():
        name = str(name)
        is_other = name in gym.registry or name in (env_id, "atari", "default")
        is_misspelt = bool(missing) and difflib.SequenceMatcher(None, name.lower(), env_id.lower()).ratio() >= 0.85
        is_alike = is_misspelt or _stem(name) in map(_stem, [env_id, *missing])
        if name in settings or not isinstance(entry, Mapping | None):
            raise ValueError(f"In {source}, `{name}` stands outside the entries, where it has no effect. Indent it.")
        if env_id in (entry or {}):
            raise ValueError(f"In {source}, the entry {env_id!r} is indented under {name!r}. Move it to the margin.")
        # An entry that the one in use is made from, as with `<<`, has its effect.
        is_merged = entry and not missing and entry.keys() <= (entries.get(env_id) or {}).keys()
        if is_alike and not is_other and not is_merged:
            raise ValueError(f"{source} has an entry {name!r}, and there is no such environment. Did you mean {env_id!r}?")
        if missing and name != env_id and _stem(name) == _stem(env_id):
            raise ValueError(f"{source} has an entry {name!r}, and none for {env_id!r}. Rename it, or add one.")


def merge_settings(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change to a mapping, such as ``env_kwargs``, keeps the names that it doesn't mention."""
    merged = {**settings, **changes}
    for key in changes.keys() & settings.keys():
        old, new = evaluate(key, settings[key]), evaluate(key, changes[key])
        if isinstance(old, Mapping) and isinstance(new, Mapping) and old.keys() - new.keys() and not key.endswith("wrapper"):
            merged[key] = {**old, **new}
    return merged


def gather_overrides(hyperparams: Mapping[str, Any] | None, **named: Any) -> dict[str, Any]:
    """``hyperparams``, with those settings that have an argument of their own and aren't None."""
    named = {key: value for key, value in named.items() if value is not None}
    for key, value in (hyperparams or {}).items():
        if named.get(key, value) != value:
            raise ValueError(f"`{key}` is given twice, by its own argument and among the hyperparameters. Keep one.")
    return {**(hyperparams or {}), **named}


def check_secrets(settings: Mapping[str, Any]) -> None:
    """Refuse settings that were read back from a file which holds ``***`` in place of a secret."""
    for key, value in settings.items():
        if key.endswith("env_kwargs") and (names := [name for name in value or {} if HIDDEN in repr(value[name])]):
            words = " ".join(f"{name}:VALUE" for name in names)
            raise ValueError(f"A secret was not stored. Give it again with --{key.replace('_', '-')} {words}.")
        if key in ("env_wrapper", "vec_env_wrapper", "callback") and HIDDEN in repr(value):
            raise ValueError(f"A secret in `{key}` was not stored. Write it into the file, or pass -params {key}:VALUE.")


def _skip_frames_once(settings: dict[str, Any], env_id: str) -> None:
    """Where a config's own wrapper skips an Atari game's frames, the game must not do so too."""
    for wrapper, arguments in wrappers_in(settings, "env_wrapper"):
        if re.search("AtariWrapper|AtariPreprocessing|Skip", str(wrapper)) and (arguments or {}).get("frame_skip") != 1:
            given = settings.get("env_kwargs") or {}
            if given.get("frameskip", 1) != 1:
                raise ValueError(f"Both `frameskip` and {wrapper} skip frames. Leave the first out, and set the wrapper's.")
            if gym.spec(env_id).kwargs.get("frameskip") != 1:
                settings["env_kwargs"] = given | {"frameskip": 1}


def refuse_member_settings(env_id: str, keys: Collection[str]) -> None:
    for key in ("n_envs", "env_wrapper", "monitor_kwargs"):
        if key in keys and whole_factory(env_id):
            raise ValueError(f"`{key}` can't apply, since the environment comes vectorised. Do that where it is made.")


def is_ram(env_id: str, settings: Mapping[str, Any]) -> bool:
    return (gym.spec(env_id).kwargs | (settings.get("env_kwargs") or {})).get("obs_type") == "ram"


def load_settings(
    algo: str, env_id: str, conf_file: str | os.PathLike | None = None, overrides: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], str]:
    """Checked settings, and a phrase that says where they came from.

    The entry is the environment's, else ``atari`` for an Atari game, else ``default``. Without a ``policy`` in the result,
    the observation space is to decide it. Without ``n_timesteps``, the run is to stop by itself.
    """
    cls, overrides, atari = rl_zoo3.ALGOS[algo], overrides or {}, is_atari(env_id)
    source = str(conf_file or (packaged_config(algo) if algo in ALGORITHMS else zoo_config(algo)))
    has_screen = atari and not is_ram(env_id, overrides)
    # A packaged `atari` entry is for the screen, while a user's own may be for the RAM.
    wanted = [env_id, "atari", "default"] if has_screen or (atari and conf_file) else [env_id, "default"]
    entries = read_entries(source, wanted) if conf_file or os.path.exists(source) else {}
    name = next((name for name in wanted if name in entries), None)
    if conf_file:
        _check_other_entries(entries, wanted[: wanted.index(name or "default")], env_id, source, setting_types(cls))
    if conf_file and name is None:
        raise ValueError(f"{source} has no entry for {env_id!r} and no `default`. Its entries are: {', '.join(entries)}.")
    origin = f"the entry {name!r} of {source}" if name else f"{cls.__name__}'s defaults"
    entry = copy_nested(entries[name] if name else None)
    if not conf_file and name in ("default", None):
        entry.pop("policy", None)
        if algo in ALGORITHMS:
            entry.pop("n_timesteps", None)
        elif has_screen:
            entry |= ATARI_WRAPPERS
    try:
        settings = clean_settings(cls, merge_settings(upgrade_config(algo, entry), overrides))
        check_secrets(settings)
        refuse_member_settings(env_id, settings if conf_file else overrides)
        if atari:
            _skip_frames_once(settings, env_id)
    except ValueError as error:
        raise ValueError(f"{error} (In {origin}{', with the overrides' if overrides else ''}.)") from None
    return settings, origin
