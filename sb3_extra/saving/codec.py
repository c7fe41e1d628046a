"""Settings and training state as JSON that can be read back without running anything that the file chooses.

A JSON object is always a tag and its content, such as ``{"tuple": [1, 2]}``, so no value can pose as another.
"""

import base64
import enum
import math
from collections import OrderedDict, deque
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_extra.common.records import NeedsTrust
from sb3_extra.common.trees import flatten
from sb3_extra.saving.known import VALUE_TYPES, check_attributes, class_name, is_record, is_standard, known
from sb3_extra.saving.migrations.chain import Record, plain_class, record, upgrade_attributes

_NUMBER_KINDS = "biuf"


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    if array.dtype.kind not in _NUMBER_KINDS:
        raise NeedsTrust(f"an array of {array.dtype}")
    header = {"dtype": array.dtype.name, "shape": list(array.shape)}
    if array.size and (array == array.flat[0]).all():
        return header | {"all": encode(array.flat[0].item())}
    if array.size <= 64:
        return header | {"values": encode(array.ravel().tolist())}
    return header | {"base64": base64.b64encode(array.astype(array.dtype.newbyteorder("<")).tobytes()).decode()}


def _dtype(name: str) -> np.dtype:
    dtype = np.dtype(name)
    if dtype.kind not in _NUMBER_KINDS:
        raise ValueError(f"{name!r} is not a type of number")
    return dtype


def _decode_array(content: dict[str, Any]) -> np.ndarray:
    dtype = _dtype(content["dtype"])
    if "all" in content:
        return np.full(content["shape"], decode(content["all"]), dtype)
    if "values" in content:
        return np.array(decode(content["values"]), dtype).reshape(content["shape"])
    return np.frombuffer(base64.b64decode(content["base64"]), dtype.newbyteorder("<")).astype(dtype).reshape(content["shape"])


def _encode_space(space: spaces.Space) -> dict[str, Any]:
    if type(space) is spaces.Dict:
        return {"Dict": encode(list(space.spaces.items()))}
    if type(space) is spaces.Tuple:
        return {"Tuple": encode(space.spaces)}
    if type(space) is spaces.Box:
        return {"Box": encode([space.low, space.high])}
    if type(space) is spaces.Discrete:
        return {"Discrete": encode([space.n, space.start])}
    if type(space) is spaces.MultiDiscrete:
        return {"MultiDiscrete": encode([space.nvec, space.start])}
    if type(space) is spaces.MultiBinary:
        return {"MultiBinary": encode(space.n)}
    raise NeedsTrust(class_name(type(space)))


def encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is float:
        return {"float": str(value)}
    if kind is list:
        return [encode(item) for item in value]
    if kind is tuple:
        return {"tuple": encode(list(value))}
    if kind in (dict, OrderedDict):
        return {kind.__name__: [[encode(key), encode(item)] for key, item in value.items()]}
    if kind is deque:
        return {"deque": encode([list(value), value.maxlen])}
    if kind is np.ndarray:
        return {"array": _encode_array(value)}
    if isinstance(value, np.generic):
        return {"scalar": _encode_array(np.asarray(value))}
    if isinstance(value, Path):
        return {"path": str(value)}
    if isinstance(value, spaces.Space):
        return _encode_space(value)
    if class_name(kind) == "rl_zoo3.utils.SimpleLinearSchedule":
        return encode(LinearSchedule(value.initial_value, 0.0, 1.0))
    cls = value if isinstance(value, type) else kind
    if cls in (np.float32, np.float64) and cls is value:  # The dtype of SB3's action noise.
        return {"dtype": np.dtype(value).name}
    if is_standard(cls) and known(class_name(cls)) is cls:
        if cls is value:
            return {"class": class_name(cls)}
        if class_name(cls) in VALUE_TYPES:
            return {"call": [class_name(cls), encode(list(value) if isinstance(value, tuple) else [value.value])]}
        if is_record(cls) and not isinstance(value, BaseBuffer | VecNormalize | tuple):
            return {"record": [class_name(cls), encode(vars(value))]}
    raise NeedsTrust(class_name(value if hasattr(value, "__qualname__") else cls))


def is_plain(value: Any) -> bool:
    try:
        encode(value)
    except (NeedsTrust, RecursionError):
        return False
    return True


def _known(name: str) -> type:
    if not isinstance(cls := known(name), type):
        raise ValueError(f"{name!r} is not one of the standard classes")
    return cls


def _call(name: str, arguments: Any) -> Any:
    if name not in VALUE_TYPES:
        raise ValueError(f"{name!r} is not a plain value")
    cls = _known(name)
    return cls(arguments[0]) if issubclass(cls, enum.Enum) else cls(*arguments)


def _instance(name: str, attributes: dict[str, Any]) -> Any:
    if not is_record(cls := _known(name)):
        raise ValueError(f"{name!r} is not a plain value")
    upgrade_attributes(cls, attributes)
    check_attributes(cls, attributes)
    instance: Any = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


def _record(name: str, attributes: dict[str, Any]) -> Any:
    stand_in = plain_class(name)
    return _instance(name, attributes) if stand_in is None else record(stand_in.path, **attributes)


def revived(value: Any) -> Any:
    """The value with an instance of today's class in place of each :class:`Record` that the migrations have left."""
    if type(value) in (list, tuple):
        return type(value)(map(revived, value))
    if type(value) is dict or isinstance(value, Record):
        items = {key: revived(item) for key, item in value.items()}
        return _instance(value.path, items) if isinstance(value, Record) else items
    return value


def _discrete(n: Any, start: Any) -> spaces.Discrete:
    # Older Gymnasiums know int64 alone.
    return spaces.Discrete(n, start=start, **({} if n.dtype == np.int64 else {"dtype": n.dtype}))


#: What each tag makes of its decoded content.
_DECODERS: dict[str, Any] = {
    "float": float,
    "tuple": tuple,
    "dict": dict,
    "OrderedDict": OrderedDict,
    "path": Path,
    "deque": lambda content: deque(*content),
    "dtype": lambda content: _dtype(content).type,
    "class": _known,
    "call": lambda content: _call(*content),
    "record": lambda content: _record(*content),
    "Dict": spaces.Dict,
    "Tuple": spaces.Tuple,
    "Box": lambda ends: spaces.Box(*ends, dtype=ends[0].dtype),
    "Discrete": lambda content: _discrete(*content),
    "MultiDiscrete": lambda content: spaces.MultiDiscrete(content[0], content[1].dtype, start=content[1]),
    "MultiBinary": spaces.MultiBinary,
}


def array_bytes(value: Any) -> int:
    """The size of the arrays that ``decode`` would make. A few characters can stand for a large one."""
    if isinstance(value, list):
        return sum(map(array_bytes, value))
    if not isinstance(value, dict):
        return 0
    own = 0
    if "shape" in value:
        own = math.prod(abs(int(size)) for size in flatten([value["shape"]])) * _dtype(value["dtype"]).itemsize
    return own + array_bytes(list(value.values()))


def decode(value: Any) -> Any:
    """The value that ``encode`` was given, in this release or an earlier one."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in ("array", "scalar"):
        return _decode_array(content) if tag == "array" else _decode_array(content)[()]
    return _DECODERS[tag](decode(content))
