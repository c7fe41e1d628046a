"""A replay buffer's file: a pickle of only its filled part, made without a second copy of it in memory."""

import pickle
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_extra.common.records import record
from sb3_extra.saving.files import Target
from sb3_extra.saving.migrations import upgrade_attributes
from sb3_extra.saving.pickles import read_pickle

_BYTES_PER_PIECE = 2**24


@record
class Filled(NamedTuple):
    """The first rows of an array whose other rows are unused, as views that pickle writes out one by one."""

    n_rows: int
    pieces: list[np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray, n_filled: int) -> "Filled":
        step = max(_BYTES_PER_PIECE // max(array[:1].nbytes, 1), 1)
        return cls(len(array), [array[start : min(start + step, n_filled)] for start in range(0, max(n_filled, 1), step)])

    def restore(self) -> np.ndarray:
        """The whole array again. Each piece is let go once it is copied."""
        first = self.pieces[0]
        array = np.zeros((self.n_rows, *first.shape[1:]), first.dtype)
        start = 0
        while self.pieces:
            piece = self.pieces.pop(0)
            array[start : start + len(piece)] = piece
            start += len(piece)
        return array


def pack(buffer: ReplayBuffer, state: dict[str, Any]) -> dict[str, Any]:
    """``state``, which holds attributes of any SB3 replay buffer, with each array cut down to the filled rows."""
    # With optimize_memory_usage, SB3 keeps the newest next observation one row further on.
    n_filled = min(buffer.size() + 1, buffer.buffer_size)

    def cut(value: Any) -> Any:
        if type(value) is dict:
            return {key: cut(part) for key, part in value.items()}
        is_table = isinstance(value, np.ndarray) and value.shape[:2] == (buffer.buffer_size, buffer.n_envs)
        return Filled.of(value, n_filled) if is_table and value.dtype != object else value

    return cut(state)


def unpack(state: Any) -> Any:
    if type(state) is dict:
        return {key: unpack(part) for key, part in state.items()}
    return state.restore() if isinstance(state, Filled) else state


@record
def _rebuild(cls: type, state: dict[str, Any]) -> ReplayBuffer:
    """Pickles name this function, so it must keep its name and its module."""
    if not issubclass(cls, ReplayBuffer):
        raise pickle.UnpicklingError(f"{cls.__name__} is not a replay buffer")
    buffer: Any = object.__new__(cls)
    upgrade_attributes(cls, state := unpack(state))
    getattr(buffer, "__setstate__", vars(buffer).update)(state)
    return buffer


def dump_buffer(buffer: ReplayBuffer, file: IO[bytes]) -> None:
    """Pickle any buffer in a way that a plain ``pickle.load`` undoes."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            state = getattr(buffer, "__getstate__", buffer.__dict__.copy)() if obj is buffer else None
            return (_rebuild, (type(obj), pack(obj, state))) if isinstance(state, dict) else super().reducer_override(obj)

    Pickler(file, protocol=5).dump(buffer)


def read_buffer(path: Target, allow_pickle: bool = False) -> ReplayBuffer:
    """Open a buffer that this package or SB3 saved.

    :param allow_pickle: Let the file run any code, which a buffer of a class that isn't imported needs.
    """
    buffer = read_pickle(path, allow_pickle)
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"{path} holds a {type(buffer).__name__}, not a replay buffer.")
    return buffer
