"""Put saved attributes back so that an object which is shared, say by an environment and a callback, stays shared.

A *part* is a dictionary, list, array or plain object that an owner holds, a few levels deep. A part that the owner has held
since training began was only ever changed in place, so it is restored in place too, for whoever else holds it.
"""

import copy
import io
import pickle
import re
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.envs.agents import has_agents
from sb3_extra.envs.copies import EnvPickler
from sb3_extra.saving.pickles import TrustingUnpickler
from sb3_extra.saving.secrets import replace_secret

#: The owner's key, and then the names that lead to a part.
Place = tuple[Any, ...]
#: What a run is made of. These hold parts, and are none.
MACHINERY = (gym.Env, gym.vector.VectorEnv, VecEnv, BaseCallback, BaseAlgorithm, Logger, ResultsWriter, types.ModuleType)
_DEEPEST = 4
#: What can hold a secret.
_TEXTS: tuple[type, ...] = (str, bytes, int)


def dump(
    value: Any, anchors: Sequence[Any], refused: tuple[type, ...] = (), secrets: Mapping[str, str] | None = None
) -> bytes:
    """Pickle, with each reference to an anchor replaced by its position, and each secret by its name."""
    positions = {id(anchor): position for position, anchor in enumerate(anchors)}

    class Pickler(EnvPickler):
        def persistent_id(self, obj: Any) -> Any:
            if isinstance(obj, refused) and id(obj) not in positions:
                raise pickle.PicklingError(f"a {type(obj).__name__} would lose its state")
            if secrets and type(obj) in _TEXTS and (type(obj) is not int or obj >= 1000):
                plain = obj.decode("latin1") if isinstance(obj, bytes) else str(obj)
                if (masked := _masked(plain, secrets)) != plain:
                    # As small numbers, since pickle asks about each part of this too.
                    return _TEXTS.index(type(obj)), list(masked.encode())
            return positions.get(id(obj))

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _masked(text: str, secrets: Mapping[str, str]) -> str:
    for name, secret in sorted(secrets.items(), key=lambda item: -len(item[1])):
        text = replace_secret(text, secret, f"<secret {name.encode().hex()}>") if secret in text else text
    return text


def load(data: bytes, anchors: Sequence[Any] = (), secrets: Mapping[str, str] | None = None) -> Any:
    def secret(match: re.Match[str]) -> str:
        if (name := bytes.fromhex(match[1]).decode()) not in (secrets or {}):
            raise ValueError(f"`env` lacks the secret that the run's had at {name}. Make it as it was.")
        return (secrets or {})[name]

    class Unpickler(TrustingUnpickler):
        def persistent_load(self, key: Any) -> Any:
            if isinstance(key, int):
                return anchors[key]
            kind, text = _TEXTS[key[0]], re.sub("<secret ([0-9a-f]+)>", secret, bytes(key[1]).decode())
            return text.encode("latin1") if kind is bytes else kind(text)

    return Unpickler(io.BytesIO(data)).load()


def is_plain_object(value: Any) -> bool:
    """Whether it is nothing but its attributes, and no piece of the run."""
    kind = type(value)
    has_own_way = (
        hasattr(kind, "__setstate__") or getattr(kind, "__slots__", None) or kind.__reduce_ex__ is not object.__reduce_ex__
    )
    is_code = isinstance(value, (*MACHINERY, type, types.FunctionType, types.MethodType))
    return hasattr(value, "__dict__") and not (has_own_way or is_code or has_agents(value))


def _content(value: Any) -> Any:
    """The container that holds all of a part's state, or None for what is no part."""
    if isinstance(value, dict | list | set | deque) or (isinstance(value, np.ndarray) and value.flags.writeable):
        return value
    return vars(value) if is_plain_object(value) else None


def _walk(attributes: Mapping[Any, Any], place: Place) -> Iterator[tuple[Place, Any]]:
    for name, value in attributes.items():
        if isinstance(name, str) and (content := _content(value)) is not None:
            yield (*place, name), value
            if isinstance(content, dict) and len(place) < _DEEPEST:
                yield from _walk(content, (*place, name))


def parts(states: Mapping[Any, Mapping[str, Any]]) -> dict[Place, Any]:
    """:param states: The attributes of each owner."""
    return {place: part for owner, attributes in states.items() for place, part in _walk(attributes, (owner,))}


def lasting(first_parts: dict[Place, Any], states: Mapping[Any, Mapping[str, Any]]) -> list[Place]:
    """The places that hold the same object as they did at first."""
    return [place for place, part in parts(states).items() if first_parts.get(place) is part]


def _overwrite(part: Any, source: Any) -> None:
    part, source = _content(part), _content(source)
    if isinstance(part, np.ndarray):
        part[...] = source
        return
    part.clear()
    (part.extend if isinstance(part, list | deque) else part.update)(source)


def _is_like(first: Any, second: Any) -> bool:
    # A class of the main script is unpickled as another class of the same name.
    kinds = [
        (type(part).__qualname__, (part.shape, part.dtype) if isinstance(part, np.ndarray) else ()) for part in (first, second)
    ]
    return kinds[0] == kinds[1]


def restore(
    owners: Mapping[Any, Any], states: dict[Any, dict[str, Any]], in_place: Sequence[Place], anchors: Sequence[Any] = ()
) -> None:
    """Give each owner its saved attributes.

    :param anchors: Objects that ``states`` refers to, and that are not to be copied.
    """
    saved, live = parts(states), parts({key: vars(owner) for key, owner in owners.items()})
    places = [place for place in in_place if place in saved and place in live and _is_like(saved[place], live[place])]
    if places:
        # One more trip through pickle turns every reference to a saved part into one to the live part.
        data = dump((states, [copy.copy(saved[place]) for place in places]), [*anchors, *map(saved.get, places)])
        states, sources = load(data, [*anchors, *map(live.get, places)])
        for place, source in zip(places, sources, strict=True):
            _overwrite(live[place], source)
    for key, attributes in states.items():
        vars(owners[key]).update(attributes)
