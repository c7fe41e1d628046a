"""Read pickles of any format. Unless one is trusted, nothing that it names is imported or run."""

import _compat_pickle
import collections
import contextlib
import enum
import io
import math
import pathlib
import pickle
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, ClassVar, NoReturn

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_extra.common.records import NeedsTrust
from sb3_extra.saving.files import Target, open_to_read
from sb3_extra.saving.known import VALUE_TYPES, check_attributes, class_name, is_record, known
from sb3_extra.saving.migrations.chain import Record, current_name, plain_class, upgrade_attributes

#: What pickle does for each instruction.
_STOCK: dict[int, Any] = pickle._Unpickler.dispatch
TRUST_ADVICE = "If you trust the file, pass `allow_pickle=True` (--allow-pickle on the command line)."


class TrustingUnpickler(pickle._Unpickler):
    """Finds classes by their old paths and upgrades their instances. It is pickle's Python form, which has hooks for that."""

    dispatch: ClassVar[dict[int, Any]] = dict(_STOCK)
    stack: list[Any]
    read: Callable[[int], bytes]

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if (current := current_name(path)) != path:
            module, *names = current.rsplit(".", name.count(".") + 1)
            name = ".".join(names)
        return plain_class(path) or super().find_class(module, name)

    def build(self) -> None:
        instance, state = self.stack[-2:]
        if type(state) is dict:
            upgrade_attributes(type(instance), state)
        _STOCK[pickle.BUILD[0]](self)

    dispatch[pickle.BUILD[0]] = build


@dataclass(eq=False)
class _Unread:
    """Stands for something that the pickle names, and for whatever it makes from that. It is no callable.

    :param make: What a call in the pickle does instead, if the name is on the allow-list.
    """

    name: str
    make: Callable[..., Any] | None = None


def _dtype(code: str, *_: Any) -> np.dtype:
    if not isinstance(code, str) or np.dtype(code).kind not in "biufcOSU":
        raise NeedsTrust(f"an array of {code}")
    return np.dtype(code, copy=True)


def _array(content: Any, dtype: np.dtype, shape: Any, order: Any = "C", axes: Any = None) -> np.ndarray:
    if not isinstance(content, bytes | bytearray):  # The memory of an array of objects would do, and that holds pointers.
        raise pickle.UnpicklingError("an array is made of something other than bytes")
    array = np.frombuffer(content, dtype)
    return array.reshape(shape, order=order) if axes is None else array.reshape(shape).transpose(axes)


def _attribute(owner: Any, name: str) -> Any:
    """Only a policy's stand-in schedule, and an enum's member, which early releases of Python 3.11 pickle in this way."""
    if isinstance(owner, enum.EnumMeta) and name in owner.__members__:
        return owner[name]
    return BasePolicy._dummy_schedule if name == "_dummy_schedule" else _Unread(name)


def _imported_in_place_of(_: Any, name: str, __: Any, members: dict[str, Any], *___: Any) -> Any:
    """cloudpickle stores a class of the main script as its code. The class that the process already has is used instead."""
    path = f"{members.get('__module__')}.{name}"
    return found if isinstance(found := known(path), type) else _Unread(path)


def _tensor_storage(content: bytes) -> Any:
    return th.load(io.BytesIO(content), map_location="cpu", weights_only=True)


#: What each allowed call does. NumPy's own functions could be made to read any memory, so they are narrowed.
_CALLS: dict[str, Callable[..., Any]] = {
    **{class_name(cls): cls for cls in (set, frozenset, complex, slice, collections.OrderedDict, collections.deque)},
    **{f"pathlib.{kind}Path": pathlib.Path for kind in ("Posix", "Windows")},
    "builtins.bytes": lambda: b"",
    "builtins.getattr": _attribute,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "numpy.dtype": _dtype,
    "numpy.multiarray._reconstruct": lambda *_: np.empty(0, np.int8),
    "numpy.multiarray.scalar": lambda dtype, content: _array(content, dtype, ())[()],
    "numpy.numeric._frombuffer": _array,
    "torch.device": th.device,
    "torch._utils._rebuild_tensor_v2": th._utils._rebuild_tensor_v2,
    "torch.storage._load_from_bytes": _tensor_storage,
    "cloudpickle._make_skeleton_class": _imported_in_place_of,
}
_CONSTANTS = {"numpy.float32": np.float32, "numpy.float64": np.float64, "torch.float32": th.float32}
# These differ between the versions of NumPy, Python and cloudpickle.
_INNER_MODULES = ("core", "_core", "_local", "cloudpickle", "cloudpickle_fast")
_CONTAINERS = (list, set, dict, collections.deque)


def _filling(opcode: bytes, target: Callable[[Any], Any]) -> Callable[[Any], None]:
    """Pickle would call a method of any object that it is told to fill."""

    def fill(unpickler: Any) -> None:
        if not isinstance(container := target(unpickler), _CONTAINERS):
            raise NeedsTrust(_name_of(container))
        _STOCK[opcode[0]](unpickler)

    return fill


def _name_of(value: Any) -> str:
    return value.name if isinstance(value, _Unread) else class_name(value if isinstance(value, type) else type(value))


class SafeUnpickler(TrustingUnpickler):
    """Calls only what is on the allow-list, and makes instances of known classes without their constructors."""

    dispatch: ClassVar[dict[int, Any]] = dict(TrustingUnpickler.dispatch)

    def find_class(self, module: str, name: str) -> Any:
        first, *others = _compat_pickle.IMPORT_MAPPING.get(module, module).split(".")
        path = ".".join([first, *(part for part in others if part not in _INNER_MODULES), name])
        if path in _CALLS or path in _CONSTANTS:
            return _CONSTANTS.get(path) or _Unread(path, _CALLS[path])
        path = f"{module}.{name}"
        found = plain_class(path) or known(path)
        return found if isinstance(found, type) else _Unread(path, found)

    def reduce(self) -> None:
        arguments, function = self.stack.pop(), self.stack.pop()
        if isinstance(function, _Unread):
            self.stack.append(_Unread(function.name) if function.make is None else function.make(*arguments))
        elif isinstance(function, enum.EnumMeta) and class_name(function) in VALUE_TYPES:
            self.stack.append(function(arguments[0]))
        else:
            self.stack.append(_Unread(_name_of(function)))

    def new(self) -> None:
        arguments, cls = self.stack.pop(), self.stack.pop()
        if isinstance(cls, type) and issubclass(cls, Record | tuple):
            self.stack.append(cls.__new__(cls, *arguments))  # type: ignore[arg-type, type-var]
        elif isinstance(cls, type) and is_record(cls):
            self.stack.append(object.__new__(cls))
        else:
            self.stack.append(_Unread(_name_of(cls)))

    def build(self) -> None:
        instance, state = self.stack[-2:]
        if isinstance(instance, _Unread):
            self.stack.pop()
            return
        if isinstance(instance, np.dtype):  # Only the byte order is taken. The flags could hide that it holds pointers.
            self.stack[-1] = instance.newbyteorder(state[1]).__reduce__()[2]
        elif type(instance) is np.ndarray:
            _, shape, dtype, _, content = state
            if instance.size or len(content) != math.prod(shape) * (1 if dtype.hasobject else dtype.itemsize):
                raise pickle.UnpicklingError("an array doesn't have the size that it states")
        elif type(state) is dict and (is_record(type(instance)) or type(instance) is collections.OrderedDict):
            check_attributes(type(instance), [*vars(instance), *state])
            if isinstance(instance, spaces.Space):  # A space makes a new generator when it needs one.
                state |= {name: None for name in ("_np_random", "np_random") if name in state}
        elif not isinstance(instance, Record):
            raise NeedsTrust(_name_of(instance))
        super().build()

    def read_bytearray(self) -> None:
        """Pickle would take all the memory that the file asks for before it reads any."""
        size, content = int.from_bytes(self.read(8), "little"), bytearray()
        while piece := self.read(min(size - len(content), 2**24)):
            content += piece
        self.stack.append(content)

    def refuse(self) -> NoReturn:
        raise pickle.UnpicklingError("it has an instruction that data doesn't need")

    dispatch |= {pickle.REDUCE[0]: reduce, pickle.NEWOBJ[0]: new, pickle.BUILD[0]: build, pickle.BYTEARRAY8[0]: read_bytearray}
    dispatch |= dict.fromkeys(pickle.INST + pickle.OBJ + pickle.NEWOBJ_EX + pickle.EXT1 + pickle.EXT2 + pickle.EXT4, refuse)
    dispatch |= {
        opcode[0]: _filling(opcode, target)
        for opcodes, target in (
            ([pickle.APPEND], lambda unpickler: unpickler.stack[-2]),
            ([pickle.SETITEM], lambda unpickler: unpickler.stack[-3]),
            ([pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS], lambda unpickler: unpickler.metastack[-1][-1]),
        )
        for opcode in opcodes
    }

    def load(self) -> Any:
        value = super().load()
        for part in _parts(value):
            if isinstance(part, _Unread):
                raise NeedsTrust(part.name)
            if is_record(type(part)) and not isinstance(part, tuple):
                check_attributes(type(part), vars(part))
        return value


def _parts(value: Any) -> Iterator[Any]:
    """A value and all that it holds."""
    waiting, seen = [value], set()
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, dict):
            waiting += [*part, *part.values()]
        elif isinstance(part, (*_CONTAINERS, tuple, frozenset)):
            waiting += part
        elif isinstance(part, np.ndarray) and part.dtype.hasobject:
            waiting += list(part.flat)
        elif is_record(type(part)):
            waiting += vars(part).values()


def unpickle(file: IO[bytes], allow_pickle: bool) -> Any:
    """Read one pickle. Without ``allow_pickle``, any part that isn't on the allow-list raises :class:`NeedsTrust`."""
    try:
        return (TrustingUnpickler if allow_pickle else SafeUnpickler)(file).load()
    except NeedsTrust:
        raise
    except (EOFError, LookupError, TypeError, AttributeError, ValueError, ImportError, RuntimeError, struct.error) as error:
        raise pickle.UnpicklingError(f"{type(error).__name__}: {error}") from error


@contextlib.contextmanager
def explaining_failure(name: object) -> Iterator[None]:
    """Turn a failure to unpickle the file of this name into a ``ValueError`` that gives the cause."""
    try:
        yield
    except NeedsTrust as part:
        raise NeedsTrust(
            f"{name} holds {part}, which is neither standard nor a class that is already imported. {TRUST_ADVICE}"
        ) from None
    except pickle.UnpicklingError as error:
        raise ValueError(f"{name} is cut short, is another kind of file, or names what isn't installed ({error}).") from error


def read_pickle(path: Target, allow_pickle: bool = False) -> Any:
    """Read a pickle file, such as a replay buffer or a ``VecNormalize``."""
    with open_to_read(path, ".pkl") as file, explaining_failure(getattr(file, "name", "The file")):
        return unpickle(file, allow_pickle)
