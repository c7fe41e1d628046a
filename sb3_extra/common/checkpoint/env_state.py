"""Save an environment's state, check that the copy is true, and put it back into a newly made environment.

Each layer (wrapper or environment) is saved as its attributes. That gets around ``EzPickle``, which would save the
constructor's arguments and lose the state, and it leaves the new monitors their own open files.
"""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import cloudpickle
from gymnasium.utils import EzPickle
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.checkpoint import objects
from sb3_extra.common.envs.copies import checked_copy, is_same
from sb3_extra.common.envs.layers import all_layers, cores

# Attributes that belong to the process, not to the run.
_LOCAL = ("results_writer", "class_attributes")
# Those that an environment which is given to ``resume`` keeps.
_AS_GIVEN = ("source", "as_made", "render_mode")
# Either has the state of the other. Once rl-zoo is imported, ``gymnasium.make`` uses its time limit.
_STAND_INS = {"WindowVecEnv": "DummyVecEnv", "PatchedTimeLimit": "TimeLimit"}


def _states(layers: list[Any]) -> list[dict[str, Any]]:
    return [{name: value for name, value in vars(layer).items() if name not in _LOCAL} for layer in layers]


def _names(layers: list[Any]) -> list[str]:
    return [type(layer).__qualname__ for layer in layers]


def _kinds(names: list[str]) -> list[str]:
    return [_STAND_INS.get(name, name) for name in names]


def _outer_layers(env: VecEnv) -> list[Any]:
    return [layer for layer in all_layers(env) if all(layer is not core for core in cores(env))]


def env_parts(env: VecEnv) -> dict[objects.Place, Any]:
    """Owned by the layers' positions."""
    return objects.parts(dict(enumerate(_states(all_layers(env)))))


def _warn_of_arguments(layer: Any, state: dict[str, Any]) -> None:
    arguments = inspect.signature(type(layer).__init__).parameters
    for name, saved in state.items():
        given = vars(layer).get(name, saved)
        are_plain = isinstance(given, int | float | str) and isinstance(saved, int | float | str)
        if name.lstrip("_") in arguments and are_plain and given != saved:
            warnings.warn(
                f"`{name.lstrip('_')}` is {given!r} in the {type(layer).__name__} of `env`, but the run goes on with its "
                f"saved {saved!r}. To train in another environment, `load` the checkpoint's model.zip.",
                stacklevel=2,
            )


@dataclass
class EnvState:
    """
    :param attributes: Those of each layer, pickled. None if the environment can't be pickled at all.
    :param is_exact: Otherwise the innermost environments were pickled whole, and are good only for starting anew.
    :param in_place: The parts that others may hold too. None in format 1.
    """

    names: list[str]
    classes: bytes = b""
    attributes: bytes | None = None
    is_exact: bool = False
    in_place: list[objects.Place] | None = None

    @classmethod
    def of(cls, env: VecEnv, first_parts: dict[objects.Place, Any]) -> "EnvState":
        """:param first_parts: :func:`env_parts` when training began."""
        layers = all_layers(env)
        names = _names(layers)
        in_place = objects.lasting(first_parts, dict(enumerate(_states(layers))))
        for is_exact in (True, False) if cores(env) else ():
            kept = layers if is_exact else _outer_layers(env)
            try:
                attributes = objects.dump(states := _states(kept), kept, refused=(EzPickle,) if is_exact else ())
                if not is_exact:
                    checked_copy(cores(env)[0])
                elif not is_same(states, objects.load(attributes, kept), {}):
                    continue
                blanks = [(type(layer), [name for name in _LOCAL if name in vars(layer)]) for layer in kept]
                return cls(names, cloudpickle.dumps(blanks), attributes, is_exact, in_place)
            except Exception:  # A simulator's handle can refuse to be pickled in any way that it likes.
                continue
        return cls(names)

    def rebuild(self) -> VecEnv:
        """The environment, from nothing but this. Its monitors write no files."""
        if self.attributes is None:
            raise ValueError("The checkpoint's environment could not be saved. Make it as before, and pass it as `env=`.")
        if not self.is_exact and self.in_place is None:
            warnings.warn(
                "The environment is made anew, without any change made after `make`. Pass `env=` to keep those.", stacklevel=3
            )
        layers = []
        for cls, local_names in objects.load(self.classes, ()):
            layers.append(object.__new__(cls))
            vars(layers[-1]).update({name: {} if name == "class_attributes" else None for name in local_names})
        for layer, state in zip(layers, objects.load(self.attributes, layers), strict=True):
            vars(layer).update(state)
        return layers[0]

    def restore(self, env: VecEnv) -> bool:
        """Put the state into an environment made like the saved one, and return whether its episodes can go on."""
        layers = all_layers(env)
        names = _names(layers)
        if self.attributes is not None and _kinds(names) != _kinds(self.names):
            warnings.warn(
                f"New episodes start, because `env` is made of {names} and the saved one of {self.names}.", stacklevel=3
            )
            return False
        if not self.is_exact:
            warnings.warn(f"New episodes start, because the state of the {self.names[-1]} could not be saved.", stacklevel=3)
        if self.attributes is None:
            return False
        kept, in_place = layers if self.is_exact else _outer_layers(env), self.in_place or []
        positions = {id(layer): position for position, layer in enumerate(layers)}
        states = {positions[id(layer)]: state for layer, state in zip(kept, objects.load(self.attributes, kept), strict=True)}
        if self.is_exact:
            for position, state in states.items():
                states[position] = {name: value for name, value in state.items() if name not in _AS_GIVEN}
                _warn_of_arguments(layers[position], states[position])
            if in_place:
                # Until its first reset, an environment may hold constants where it later holds its own copies.
                env.reset()
        else:
            # What the wrappers have gathered, such as statistics, but not where they stand in an episode.
            gathered = {place for place in in_place if place[-1] != "envs"}
            states = {
                key: {name: part for name, part in state.items() if (key, name) in gathered} for key, state in states.items()
            }
        objects.restore(dict(enumerate(layers)), states, in_place, kept)
        return self.is_exact
