"""Copy an environment, with the changes that were made after ``make``.

Box2D, MuJoCo and Atari environments pickle as their constructor's arguments, which loses any change made since. Here they
are rebuilt in that way, and then given the original's attributes, all but the simulator's handles.
"""

import contextlib
import copy
import inspect
import io
import pickle
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_extra.envs.games import Game
from sb3_extra.envs.layers import all_layers, gym_layers, member_view
from sb3_extra.envs.teams import Team
from sb3_extra.envs.vector import GymVecEnv

_ENVS = (gym.Env, gym.vector.VectorEnv, VecEnv, EzPickle)
_PICKLE_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")
#: The packages whose environments and wrappers are known to touch nothing outside themselves.
_HARMLESS = ("gymnasium", "stable_baselines3", "sb3_contrib", "rl_zoo3", "sb3_extra", "ale_py", "minatar", "minigrid")
#: The attributes that can be copied. For each of the others, a handle, those of its properties that can.
_Portable = tuple[dict[str, Any], dict[str, dict[str, Any]]]


def _is_stock(code: Any) -> bool:
    return str(getattr(code, "__module__", None)).partition(".")[0] in _HARMLESS


def _is_harmless_layer(layer: Any) -> bool:
    """A layer's functions count too, since a wrapper such as ``TransformAction`` calls the user's code."""
    if not all(map(_is_stock, [type(layer), *filter(callable, vars(layer).values())])):
        return False
    if isinstance(layer, gym.vector.SyncVectorEnv):
        return all(_is_harmless_layer(inner) for member in layer.envs for inner in gym_layers(member))
    is_opaque = isinstance(layer, gym.vector.AsyncVectorEnv | Game | Team)
    return not is_opaque and "Video" not in type(layer).__name__ and layer.render_mode != "human"


def is_harmless(env: VecEnv, index: int = 0) -> bool:
    """Whether a copy of this member is known to touch nothing outside itself. The user's own code may drive a real device."""
    is_local = isinstance(env.unwrapped, DummyVecEnv | GymVecEnv)
    return is_local and all(map(_is_harmless_layer, all_layers(member_view(env, index))))


def second_env(env: VecEnv, index: int = 0) -> VecEnv | None:
    """A copy of :func:`member_view` as it is now, to be reset before use. None unless it is known to be harmless."""
    if not is_harmless(env, index):
        return None
    try:
        return pickle.loads(dumps(member_view(env, index)))
    except (TypeError, pickle.PicklingError):  # ale-py's vector environment lives in native threads.
        return None


def dumps(value: Any) -> bytes:
    EnvPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _defines(value: Any, *methods: str) -> bool:
    return any(inspect.isfunction(getattr(type(value), name, None)) for name in methods)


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


class _Recipe(tuple):
    """What an object's ``__reduce_ex__`` gave. To copy this makes that object."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return tuple(self)


def _rebuild(recipe: tuple[Any, ...]) -> Any:
    """The environment as its constructor makes it. ``_own`` names the attributes that it must keep."""
    env: Any = copy.copy(_Recipe(recipe))
    own = set()
    if not _is_stock(type(env)):
        # What differs between two that were made alike is each one's own, such as a port or a simulator's client id.
        twin = copy.copy(_Recipe(recipe))
        own = {name for name, value in vars(env).items() if type(value) in (int, str) and vars(twin).get(name) != value}
        getattr(twin, "close", lambda: None)()  # EzPickle also serves parts that are no environment.
    vars(env)["_own"] = own
    return env


def _carry_over_to_rebuilt(env: Any, portable: _Portable) -> None:
    """Give a newly made environment what :func:`_portable` took from the original."""
    (attributes, settings), state, keep = portable, vars(env), vars(env).pop("_own")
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
    """Whether an attribute comes through pickle. Any environment that it refers to is left out of the trial."""

    class Pickler(EnvPickler):
        def reducer_override(self, obj: Any) -> Any:
            return (object, ()) if isinstance(obj, _ENVS) else super().reducer_override(obj)

    try:
        if value is not None and not np.isscalar(value):
            Pickler(file := io.BytesIO()).dump(value)
            pickle.loads(file.getvalue())
    except Exception:  # A simulator's handle can refuse to be pickled in any way that it likes.
        return False
    return True
