"""Find the config entry for an algorithm and an environment."""

import difflib
import importlib
import os
import re
import runpy
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager

from sb3_extra.common.base.algorithm import copy_settings
from sb3_extra.common.checks import nearest
from sb3_extra.registry import ALGORITHMS
from sb3_extra.zoo.config.settings import clean_settings, evaluate, setting_types
from sb3_extra.zoo.config.yaml_io import read_yaml

DEFAULT_TIMESTEPS = 100_000
_ATARI = {"env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"], "frame_stack": 4}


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
    """Name the lines that were meant for this run and won't reach it.

    :param missing: The entries that were looked for in vain, before the one that is used.
    """
    for name, entry in entries.items():
        name = str(name)
        is_known = name in gym.registry or name in (env_id, "atari", "default")
        if name in settings or not isinstance(entry, Mapping | None):
            warnings.warn(f"In {source}, `{name}` is not used, since it stands outside the entries. Indent it.", stacklevel=3)
        elif env_id in (entry or {}):
            warnings.warn(f"In {source}, the entry {env_id!r} is not used, since it is indented under {name!r}.", stacklevel=3)
        elif _stem(name) in map(_stem, [env_id, *missing]):
            if missing or not is_known:
                warnings.warn(f"In {source}, the entry {name!r} is not used, since it isn't named {env_id!r}.", stacklevel=3)
        elif missing and not is_known and difflib.SequenceMatcher(None, name.lower(), env_id.lower()).ratio() >= 0.85:
            raise ValueError(f"{source} has an entry {name!r}, and there is no such environment. Did you mean {env_id!r}?")


def replace_settings(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """As in rl-zoo, a change replaces a whole mapping. What that drops is named."""
    for key, new in changes.items():
        old, new = evaluate(key, settings.get(key)), evaluate(key, new)
        if isinstance(old, Mapping) and isinstance(new, Mapping) and (dropped := [name for name in old if name not in new]):
            warnings.warn(f"`{key}` is replaced whole, so it loses {', '.join(dropped)}. Repeat what you need.", stacklevel=3)
    return {**settings, **changes}


def gather_overrides(hyperparams: Mapping[str, Any] | None, **named: Any) -> dict[str, Any]:
    """``hyperparams``, and over them those settings that have an argument of their own and aren't None."""
    named = {key: value for key, value in named.items() if value is not None}
    for key, value in (hyperparams or {}).items():
        if named.get(key, value) != value:
            warnings.warn(f"`{key}` is given twice. {named[key]!r} is used, and not {value!r}.", stacklevel=3)
    return {**(hyperparams or {}), **named}


def load_settings(
    algo: str, env_id: str, conf_file: str | os.PathLike | None = None, overrides: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], str]:
    """Checked settings, and a phrase that says where they came from.

    The entry is the environment's, else ``atari`` for an Atari game, else ``default``. Without a ``policy`` in
    the result, the observation space is to decide it.
    """
    cls: Any = rl_zoo3.ALGOS[algo]
    source = str(conf_file or (packaged_config(algo) if algo in ALGORITHMS else zoo_config(algo)))
    atari = ExperimentManager.is_atari(env_id)
    wanted = [env_id, *["atari"] * atari, "default"]
    entries = read_entries(source, wanted) if conf_file or os.path.exists(source) else {}
    name = next((name for name in wanted if name in entries), None)
    if conf_file:
        _check_other_entries(entries, wanted[: wanted.index(name or "default")], env_id, source, setting_types(cls))
    if conf_file and name is None:
        raise ValueError(f"{source} has no entry for {env_id!r} and no `default`. Its entries are: {', '.join(entries)}.")
    origin = f"the entry {name!r} of {source}" if name else f"{cls.__name__}'s defaults"
    entry = (entries[name] if name else None) or {}
    if not isinstance(entry, Mapping):
        raise ValueError(f"In {source}, the entry {name!r} must hold `key: value` lines, not {entry!r}.")
    entry = copy_settings(dict(entry))
    if not conf_file and name in ("default", None):
        entry.pop("policy", None)
        entry |= _ATARI if atari else {}
    entry.setdefault("n_timesteps", getattr(cls, "default_timesteps", DEFAULT_TIMESTEPS))
    try:
        return clean_settings(cls, replace_settings(entry, overrides or {})), origin
    except ValueError as error:
        raise ValueError(f"{error} (In {origin}{', with the overrides' if overrides else ''}.)") from None
