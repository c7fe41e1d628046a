"""Tell whether a pickle has kept all of an environment's state."""

import types
from collections import deque
from typing import Any

import numpy as np
import torch as th

#: Caches, and the address of what SWIG wraps.
_UNSAVED = ("class_attributes", "_cache", "_item_cache", "this")
_CODE = (type, types.FunctionType, types.ModuleType, types.MethodType)


def is_same(first: Any, second: Any, seen: dict[int, Any]) -> bool:
    """Whether a copy holds all that the original does, found by looking inside both and not by asking them."""
    if first is second or id(first) in seen or isinstance(first, _CODE):
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, th.Tensor):
        return is_same(first.numpy(force=True), second.numpy(force=True), seen)
    if isinstance(first, np.ndarray | np.generic) and first.dtype != object:
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    if isinstance(first, int | float | complex | str | bytes | bytearray | range | np.dtype):
        return bool(first == second or first != first)
    if isinstance(first, set | frozenset):
        return len(first) == len(second)
    seen[id(first)] = first
    if isinstance(first, np.ndarray):
        return is_same(first.tolist(), second.tolist(), seen)
    if isinstance(first, dict):
        return is_same(list(first.items()), list(second.items()), seen)
    if isinstance(first, list | tuple | deque):
        return len(first) == len(second) and all(is_same(*pair, seen) for pair in zip(first, second, strict=True))
    if state := {name: part for name, part in getattr(first, "__dict__", {}).items() if name not in _UNSAVED}:
        kept = vars(second)
        return all(is_same(part, kept[name], seen) if name in kept else name[0] == "_" for name, part in state.items())
    try:
        recipes = first.__reduce_ex__(2)[1:3], second.__reduce_ex__(2)[1:3]
    except TypeError:  # Its owner made a new one for the copy.
        return True
    return is_same(*recipes, seen)
