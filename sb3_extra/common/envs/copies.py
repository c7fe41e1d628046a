"""The one way to copy an environment, in this process or for another, and to check that the copy is true.

Box2D, MuJoCo and Atari environments pickle as their constructor's arguments, which loses any change made since. Here they
are rebuilt in that way, and then given the original's attributes, all but the simulator's handles.
"""

import contextlib
import copy
import hashlib
import inspect
import io
import pickle
import types
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_extra.common.envs.games import Game
from sb3_extra.common.envs.layers import all_layers, gym_layers, log_writers, member_view
from sb3_extra.common.envs.teams import Team
from sb3_extra.common.envs.vector import GymVecEnv

_ENVS = (gym.Env, gym.vector.VectorEnv, VecEnv, EzPickle)
#: Caches, and the address of what SWIG wraps.
_UNSAVED = ("class_attributes", "_cache", "_item_cache", "this")
_CODE = (type, types.FunctionType, types.ModuleType)
_PICKLE_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")
#: Libraries whose own pickling keeps all that matters.
_TRUSTED = ("numpy", "pandas", "scipy", "torch")
#: The attributes that can be copied. For each of the others, a handle, those of its properties that can.
_Portable = tuple[dict[str, Any], dict[str, dict[str, Any]]]


class CopyError(ValueError):
    """There can be no true copy of the environment."""

    def __str__(self) -> str:
        return f"The environment can't be copied ({self.args[0]}). Pass a function that makes it, with all its changes."


#: The packages whose environments and wrappers are known to touch nothing outside themselves.
_HARMLESS = ("gymnasium", "stable_baselines3", "sb3_contrib", "rl_zoo3", "sb3_extra", "ale_py", "minatar", "minigrid")


def _is_harmless(layer: Any) -> bool:
    """A layer's functions count too, since a wrapper such as ``TransformAction`` calls the user's code."""
    code = [type(layer), *filter(callable, (value for name, value in vars(layer).items() if name != "source"))]
    if not all(str(getattr(part, "__module__", None)).partition(".")[0] in _HARMLESS for part in code):
        return False
    if isinstance(layer, gym.vector.SyncVectorEnv):
        return all(_is_harmless(inner) for member in layer.envs for inner in gym_layers(member))
    is_opaque = isinstance(layer, SubprocVecEnv | gym.vector.AsyncVectorEnv | Game | Team)
    return not is_opaque and "Video" not in type(layer).__name__ and layer.render_mode != "human"


def second_env(env: VecEnv, index: int = 0) -> VecEnv | None:
    """A copy of :func:`member_view`, as it is now, if a second one is known to be harmless. Reset it before use.

    The user's own environment or wrapper gets no copy, since it may drive a real device.
    """
    if not isinstance(env.unwrapped, DummyVecEnv | GymVecEnv):
        return None
    view = member_view(env, index)
    if not all(map(_is_harmless, all_layers(view))):
        return None
    try:
        EnvPickler(file := io.BytesIO()).dump(view)
    except (TypeError, pickle.PicklingError):  # ale-py's vector environment lives in native threads.
        return None
    return pickle.loads(file.getvalue())


def _defines(value: Any, *methods: str) -> bool:
    return any(inspect.isfunction(getattr(type(value), name, None)) for name in methods)


def is_same(first: Any, second: Any, seen: dict[int, Any]) -> bool:
    """Whether a copy holds all that the original does, found by looking inside both and not by asking them."""
    if first is second or id(first) in seen or isinstance(first, (*_CODE, types.MethodType)):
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


class EnvPickler(cloudpickle.Pickler):
    """Pickles environments with all their changes, and their monitors without a file. Plain ``pickle`` reads the result."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ResultsWriter):
            return type(None), ()
        if isinstance(obj, VecEnv):
            # A wrapper's __getattr__ and VecNormalize's __getstate__ both defeat pickle.
            state = {name: value for name, value in vars(obj).items() if name != "class_attributes"}
            return object.__new__, (type(obj),), state, None, None, _fill_vec_env
        if isinstance(obj, _ENVS) and _defines(obj, *_PICKLE_HOOKS):
            return _rebuild, (obj.__reduce_ex__(2),), _portable(vars(obj)), None, None, _carry_over_to_rebuilt
        if _defines(obj, "__del__") and not _defines(obj, *_PICKLE_HOOKS) and not isinstance(obj, _ENVS):
            raise pickle.PicklingError(f"a {type(obj).__name__} owns something that its copy would share")
        return super().reducer_override(obj)


def _fill_vec_env(env: VecEnv, state: dict[str, Any]) -> None:
    vars(env).update(state)
    if isinstance(env, VecEnvWrapper):
        env.class_attributes = dict(inspect.getmembers(type(env)))


def _rebuild(recipe: tuple[Any, ...]) -> Any:
    env = copy._reconstruct(None, None, *recipe)  # type: ignore[attr-defined]
    if type(env).__module__.partition(".")[0] in _HARMLESS:
        vars(env)["_own"] = set()
        return env
    twin = copy._reconstruct(None, None, *recipe)  # type: ignore[attr-defined]
    # What differs between two that were made alike is each one's own, such as a port or a simulator's client id.
    labels = {name: value for name, value in vars(env).items() if type(value) in (int, str)}
    vars(env)["_own"] = {name for name, value in labels.items() if vars(twin).get(name) != value}
    getattr(twin, "close", lambda: None)()
    return env


def _carry_over_to_rebuilt(env: Any, portable: _Portable) -> None:
    _carry_over(env, *portable, keep=vars(env).pop("_own"))


def _carry_over(layer: Any, attributes: dict[str, Any], settings: dict[str, Any], keep: set[str]) -> None:
    """Give a newly made layer what :func:`_portable` took from the original."""
    state = vars(layer)
    replaced = {id(state[name]): new for name, new in attributes.items() if name in state and not np.isscalar(new)}
    state.update({name: value for name, value in attributes.items() if name not in keep})
    for name, values in settings.items():
        if (handle := state.get(name)) is not None:
            for key, value in values.items():
                setattr(handle, key, value)
            # A renderer must show the simulator's new data.
            for key, part in list(getattr(handle, "__dict__", {}).items()):
                if part is not None and id(part) in replaced:
                    setattr(handle, key, replaced[id(part)])


def _portable(state: dict[str, Any]) -> _Portable:
    attributes = {name: value for name, value in state.items() if _can_copy(value)}
    return attributes, {name: _settings(value) for name, value in state.items() if name not in attributes}


def _settings(handle: Any) -> dict[str, Any]:
    settings = {}
    for key, _ in inspect.getmembers(type(handle), lambda member: isinstance(member, property) and bool(member.fset)):
        with contextlib.suppress(Exception):  # A property may need a state that the simulator isn't in.
            if (part := getattr(handle, key)) is not None and not key.startswith("this"):
                settings[key] = part if _can_copy(part) else tuple(map(float, part))  # Such as Box2D's vectors.
    return settings


def _can_copy(value: Any) -> bool:
    try:
        if value is not None and not np.isscalar(value):
            _round_trip(value, _is_shared_or_env)
    except CopyError:
        raise
    except Exception:  # A simulator's handle can refuse to be pickled in any way that it likes.
        return False
    return True


def _is_shared_code(value: Any) -> bool:
    """Copies share classes and functions, except a function that refers to an environment and must follow its copy."""
    if isinstance(value, types.FunctionType):
        names = [value.__globals__.get(name) for name in value.__code__.co_names]
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return not any(isinstance(part, _ENVS) for part in [*names, *cells, *(value.__defaults__ or ())])
    return isinstance(value, _CODE)


def _is_shared_or_env(value: Any) -> bool:
    return isinstance(value, _ENVS) or _is_shared_code(value)


def _shared_part(position: int) -> Any:
    """Stands for a part that a parcel holds by reference."""


class _Parcel:
    """A pickle that holds some of its parts by reference, in ``shared``."""

    def __init__(self, value: Any, is_shared: Callable[[Any], bool]) -> None:
        shared: list[Any] = []
        #: The parts that pickle themselves in their own way, which may lose something.
        doubtful: list[Any] = []
        envs: set[int] = set()

        class Pickler(EnvPickler):
            def reducer_override(self, obj: Any) -> Any:
                if obj is not _shared_part and is_shared(obj):
                    shared.append(obj)
                    return _shared_part, (len(shared) - 1,)
                if isinstance(obj, _ENVS):
                    envs.add(id(obj))
                elif _defines(obj, *_PICKLE_HOOKS) and type(obj).__module__.split(".")[0] not in _TRUSTED:
                    doubtful.append(obj)
                return super().reducer_override(obj)

        pickler = Pickler(file := io.BytesIO())
        pickler.dump(value)
        self.doubtful = list(doubtful)
        pickler.dump(self.doubtful)
        self.data, self.shared, self.envs = file.getvalue(), shared, envs

    def open(self, shared: Sequence[Any]) -> Any:
        """The checked copy, with these in place of the shared parts."""

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return shared.__getitem__ if found is _shared_part else found

        unpickler = Unpickler(io.BytesIO(self.data))
        clone = unpickler.load()
        for first, second in zip(self.doubtful, unpickler.load(), strict=False):
            if not is_same(first, second, dict.fromkeys(self.envs)):
                raise CopyError(f"its {type(first).__name__} loses some of its state when it is pickled")
        return clone


def _round_trip(value: Any, is_shared: Callable[[Any], bool]) -> Any:
    def copies_itself(part: Any) -> bool:
        return isinstance(part, _ENVS) and _defines(part, "__deepcopy__") and not is_shared(part)

    parcel, memo = _Parcel(value, lambda part: is_shared(part) or copies_itself(part)), {}  # type: ignore[var-annotated]
    return parcel.open([copy.deepcopy(part, memo) if copies_itself(part) else part for part in parcel.shared])


def checked_copy(value: Any) -> Any:
    """An independent copy of an environment, or of anything that holds some. Its monitors write no files."""
    try:
        return _round_trip(value, _is_shared_code)
    except CopyError:
        raise
    except Exception as error:  # A simulator's handle can refuse to be pickled in any way that it likes.
        raise CopyError(f"{type(error).__name__}: {error}") from error


def dumps(value: Any) -> bytes:
    """What :func:`checked_copy` would give, for ``pickle.loads`` in another process."""
    checked_copy(value)
    EnvPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _fingerprint(value: Any) -> bytes:
    try:
        data = _Parcel(value, _is_shared_or_env).data
    except Exception:  # A simulator's handle can refuse to be pickled in any way that it likes.
        data = _Parcel(_settings(value), _is_shared_or_env).data
    return hashlib.blake2b(data).digest()


def _attributes(layer: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in ("class_attributes", "source", "as_made")}


def note_source(env: VecEnv, source: Any) -> None:
    """Keep the id or the function that has just made an environment, and enough to tell what changes later."""
    as_made = [{name: _fingerprint(value) for name, value in _attributes(layer).items()} for layer in all_layers(env)]
    vars(env.unwrapped).update(as_made=as_made)


class Changes:
    """What has changed in an environment since its id or function made it. It can travel to another process.

    :param layers: The innermost layers of ``env``, or all of them.
    """

    def __init__(self, env: VecEnv, layers: list[Any]) -> None:
        as_made = vars(env.unwrapped).get("as_made", [])
        states = [
            {name: value for name, value in _attributes(layer).items() if made.get(name) != _fingerprint(value)}
            for layer, made in zip(reversed(layers), reversed(as_made), strict=False)
        ]
        self.ids = [{name: id(value) for name, value in state.items()} for state in states]
        positions = {id(layer): position for position, layer in enumerate(layers)}
        self.parcel = _Parcel([*map(_portable, states)], lambda part: id(part) in positions or _is_shared_code(part))
        self.parcel.doubtful = []  # They have passed the check.
        self.parcel.shared = [positions.get(id(part), part) for part in self.parcel.shared]

    def apply(self, layers: list[Any]) -> None:
        """Make the same changes to the layers of a newly made environment."""
        changes = self.parcel.open([layers[part] if isinstance(part, int) else part for part in self.parcel.shared])
        for layer, portable, ids in zip(reversed(layers), changes, self.ids, strict=False):
            # What the function hands to every environment stays shared.
            _carry_over(layer, *portable, keep={name for name, value in vars(layer).items() if ids.get(name) == id(value)})  # type: ignore[misc]


def copy_env(env: VecEnv, make: Callable[[], VecEnv] | None = None) -> VecEnv:
    """An independent copy that writes no logs, to be reset before use.

    :param make: Makes it anew, from the function that made ``env``. It isn't called if it would open a monitor's file again.
    """
    old = all_layers(env)
    if make is None or log_writers(env) or len(old) != len(vars(env.unwrapped)["as_made"]):
        return checked_copy(env)
    changes = Changes(env, old)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user has had them.
        new = all_layers(fresh := make())
    if len(new) != len(old) or {*map(id, old)} & {*map(id, new)}:
        return checked_copy(env)
    changes.apply(new)
    return fresh
