"""Put saved attributes back so that an object which is shared, say by an environment and a callback, stays shared.

A *part* is a dictionary, list, array or plain object that an owner holds, a few levels deep. A part that the owner has held
since training began was only ever changed in place, so it is restored in place too, for whoever else holds it.
"""

import copy
import io
import pickle
import types
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.envs.copies import EnvPickler
from sb3_extra.common.saving.pickles import TrustingUnpickler

#: The owner's key, and then the names that lead to a part.
Place = tuple[Hashable, ...]
#: What a run is made of. These hold parts, and are none.
MACHINERY = (gym.Env, gym.vector.VectorEnv, VecEnv, BaseCallback, BaseAlgorithm, Logger, ResultsWriter, types.ModuleType)
_DEEPEST = 4


def dump(value: Any, anchors: Sequence[Any], refused: tuple[type, ...] = ()) -> bytes:
    """Pickle, with each reference to an anchor replaced by its position."""
    positions = {id(anchor): position for position, anchor in enumerate(anchors)}

    class Pickler(EnvPickler):
        def persistent_id(self, obj: Any) -> int | None:
            if isinstance(obj, refused) and id(obj) not in positions:
                raise pickle.PicklingError(f"a {type(obj).__name__} would lose its state")
            return positions.get(id(obj))

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def load(data: bytes, anchors: Sequence[Any]) -> Any:
    class Unpickler(TrustingUnpickler):
        def persistent_load(self, position: int) -> Any:
            return anchors[position]

    return Unpickler(io.BytesIO(data)).load()


def _content(value: Any) -> Any:
    """The container that holds all of a part's state, or None for what is no part."""
    if isinstance(value, dict | list | set | deque) or (isinstance(value, np.ndarray) and value.flags.writeable):
        return value
    kind = type(value)
    has_own_way = (
        hasattr(kind, "__setstate__") or getattr(kind, "__slots__", None) or kind.__reduce_ex__ is not object.__reduce_ex__
    )
    is_plain = not (has_own_way or isinstance(value, (*MACHINERY, type, types.FunctionType, types.MethodType)))
    return getattr(value, "__dict__", None) if is_plain else None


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
