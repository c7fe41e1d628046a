"""Save an environment's state, check that the copy is true, and put it back into a newly made environment.

Each layer (wrapper or environment) is saved as its attributes. That gets around ``EzPickle``, which would save the
constructor's arguments and lose the state, and it leaves the new monitors their own open files.
"""

import io
import pickle
import types
import warnings
from collections import deque
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.envs.layers import all_layers, members

# Attributes that belong to the process, not to the run.
_LOCAL = ("results_writer", "class_attributes")


def _dump(value: Any, layers: list[Any]) -> bytes:
    """Pickle, with each reference to a layer replaced by its position."""
    positions = {id(layer): position for position, layer in enumerate(layers)}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return positions.get(id(obj))

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _load(data: bytes, layers: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> Any:
            return layers[position]

    return Unpickler(io.BytesIO(data)).load()


def _same(first: Any, second: Any, seen: dict[int, Any]) -> bool:
    """Whether a copy holds all that the original does, found by looking inside both and not by asking them."""
    if first is second or id(first) in seen or isinstance(first, types.FunctionType | types.MethodType | type):
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray | np.generic) and first.dtype != object:
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    if isinstance(first, int | float | complex | str | bytes | bytearray | range | set | frozenset | np.dtype):
        return bool(first == second or first != first)
    seen[id(first)] = first
    if isinstance(first, np.ndarray):
        return _same(first.tolist(), second.tolist(), seen)
    if isinstance(first, dict):
        return _same(list(first.items()), list(second.items()), seen)
    if isinstance(first, list | tuple | deque):
        return len(first) == len(second) and all(_same(*pair, seen) for pair in zip(first, second, strict=True))
    if getattr(first, "__dict__", None):
        return _same(dict(sorted(vars(first).items())), dict(sorted(vars(second).items())), seen)
    return _same(first.__reduce_ex__(2)[1:3], second.__reduce_ex__(2)[1:3], seen)


@dataclass
class EnvState:
    """
    :param attributes: Those of each layer, pickled. None if the environment can't be pickled at all.
    :param is_exact: Otherwise the innermost environments were pickled whole, and are good only for starting anew.
    """

    names: list[str]
    classes: bytes = b""
    attributes: bytes | None = None
    is_exact: bool = False

    @classmethod
    def of(cls, env: VecEnv) -> "EnvState":
        layers = all_layers(env)
        names = [type(layer).__qualname__ for layer in layers]
        cores = [member.unwrapped for member in members(env)]
        for is_exact in (True, False) if cores else ():
            kept = layers if is_exact else [layer for layer in layers if all(layer is not core for core in cores)]
            states = [{name: value for name, value in vars(layer).items() if name not in _LOCAL} for layer in kept]
            try:
                attributes = _dump(states, kept)
                if not is_exact or _same(states, _load(attributes, kept), {}):
                    blanks = [(type(layer), [name for name in _LOCAL if name in vars(layer)]) for layer in kept]
                    return cls(names, cloudpickle.dumps(blanks), attributes, is_exact)
            except Exception:  # A simulator's handle can refuse to be pickled in any way that it likes.
                continue
        return cls(names)

    def rebuild(self) -> VecEnv:
        """The environment, from nothing but this. Its monitors write no files."""
        if self.attributes is None:
            raise ValueError("The checkpoint's environment could not be saved. Make it as before, and pass it as `env=`.")
        layers = []
        for cls, local_names in pickle.loads(self.classes):
            layers.append(object.__new__(cls))
            vars(layers[-1]).update({name: {} if name == "class_attributes" else None for name in local_names})
        self._fill(layers)
        return layers[0]

    def restore(self, env: VecEnv) -> bool:
        """Put the state into an environment made like the saved one, and return whether that could be done."""
        layers = all_layers(env)
        names = [type(layer).__qualname__ for layer in layers]
        if self.is_exact and names != self.names:
            warnings.warn(
                f"New episodes start, because `env` is made of {names} and the saved one of {self.names}.", stacklevel=3
            )
        elif self.is_exact:
            self._fill(layers)
            return True
        return False

    def _fill(self, layers: list[Any]) -> None:
        assert self.attributes is not None
        for layer, state in zip(layers, _load(self.attributes, layers), strict=True):
            vars(layer).update(state)
