"""Save an environment's state, and put it back into a newly made environment.

Each layer (wrapper or environment) is saved as its attributes. That gets around ``EzPickle``, which would save the
constructor's arguments and lose the state, and it leaves the new monitors their own open files.
"""

import contextlib
import inspect
import warnings
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from gymnasium.utils import EzPickle
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.checkpoint import objects
from sb3_extra.checkpoint.comparing import is_same
from sb3_extra.envs.layers import all_layers, cores
from sb3_extra.saving.secrets import find_secrets, redact
from sb3_extra.saving.statistics import NEUTRAL_WRAPPERS

# Attributes that belong to the process, not to the run.
_LOCAL = ("results_writer", "class_attributes")
# A3C shadows these methods while its workers have the environments.
_LENT = ("set_attr", "env_method")
# Those that an environment which is given to ``resume`` keeps.
_AS_GIVEN = ("source", "first_checksums", "render_mode")
# Either has the state of the other. Once rl-zoo is imported, ``gymnasium.make`` uses its time limit.
_STAND_INS = {"WindowVecEnv": "DummyVecEnv", "PatchedTimeLimit": "TimeLimit"}


def _local_names(layer: Any) -> list[str]:
    """Also those of pygame's surfaces and fonts, which can't be pickled and only serve to draw."""
    return [name for name, value in vars(layer).items() if name in _LOCAL or type(value).__module__.startswith("pygame.")]


def _state(layer: Any) -> dict[str, Any]:
    skipped = {*_local_names(layer), *_LENT}
    return {name: value for name, value in vars(layer).items() if name not in skipped}


def _states(layers: list[Any]) -> list[dict[str, Any]]:
    return list(map(_state, layers))


def _names(layers: list[Any]) -> list[str]:
    return [type(layer).__qualname__ for layer in layers]


def _kinds(names: list[str]) -> list[str]:
    return [_STAND_INS.get(name, name) for name in names]


def _wrappers(env: VecEnv) -> dict[int, Any]:
    """All layers but the innermost environments, by their positions."""
    innermost = set(map(id, cores(env)))
    return {position: layer for position, layer in enumerate(all_layers(env)) if id(layer) not in innermost}


def _arguments(layer: Any) -> dict[str, Any]:
    """The attributes that are named after the constructor's arguments."""
    parameters = inspect.signature(type(layer).__init__).parameters
    return {name: value for name, value in vars(layer).items() if name.lstrip("_") in parameters}


def _secrets(layers: list[Any]) -> dict[str, str]:
    """Those in each layer's arguments and in its URLs, by names that are the same in an environment that is made alike."""
    found = {}
    for position, layer in enumerate(layers):
        texts = {name: value for name, value in vars(layer).items() if isinstance(value, str) and "://" in value}
        spec, arguments = vars(layer).get("spec"), _arguments(layer)
        settings = {name: vars(value) for name, value in arguments.items() if objects.is_plain_object(value)}
        found[f"{type(layer).__qualname__}-{position}"] = texts | arguments | settings | (spec.kwargs if spec else {})
    return find_secrets(found)


def _plain_arguments(layers: list[Any], secrets: dict[str, str]) -> dict[objects.Place, Any]:
    return {
        (position, name): value
        for position, layer in enumerate(layers)
        for name, value in _arguments(layer).items()
        if isinstance(value, int | float | str)
        and name not in _AS_GIVEN
        and not any(secret in str(value) for secret in secrets.values())
    }


@dataclass
class EnvState:
    """
    :param names: The class of each layer.
    :param classes: Those classes, pickled.
    :param attributes: Those of each layer, pickled without their secrets. None if the environment can't be pickled at all.
    :param is_exact: Otherwise the innermost environments are good only for starting anew.
    :param can_rebuild: Whether the environment can be made from this alone.
    :param in_place: The parts that others may hold too.
    :param arguments: The layers' arguments that the run has never changed.
    """

    names: list[str]
    classes: bytes = b""
    attributes: bytes | None = None
    is_exact: bool = False
    can_rebuild: bool = False
    in_place: list[objects.Place] = field(default_factory=list)
    arguments: dict[objects.Place, Any] = field(default_factory=dict)

    def rebuild(self) -> VecEnv:
        """The environment, from nothing but this. Its monitors write no files."""
        if self.attributes is None or not self.can_rebuild:
            raise ValueError(
                "The checkpoint doesn't hold the whole environment, which has a secret or a part that can't be saved. Make it "
                "as before, and pass it as `env=`."
            )
        layers = []
        for cls, local_names in objects.load(self.classes):
            layers.append(object.__new__(cls))
            vars(layers[-1]).update({name: {} if name == "class_attributes" else None for name in local_names})
        for layer, state in zip(layers, objects.load(self.attributes, layers), strict=True):
            vars(layer).update(state)
        return layers[0]

    def check_is_alike(self, env: VecEnv) -> None:
        """Refuse an environment with other wrappers or arguments than the saved one."""
        if difference := self._difference(env):
            raise ValueError(
                f"`env` {redact(difference)}. Make it as it was. To train in another environment, `load` the "
                "checkpoint's model.zip."
            )

    def _difference(self, env: VecEnv) -> str | None:
        layers = all_layers(env)
        saved, given = (sorted(set(_kinds(names)) - NEUTRAL_WRAPPERS) for names in (self.names, _names(layers)))
        if self.attributes is not None and cores(env) and saved != given:
            return f"is made of {given}, and the run's of {saved}"
        for (position, name), value in self.arguments.items() if self._fits(layers) else ():
            if (now := vars(layers[position]).get(name, value)) != value and value == value:  # A NaN is no difference.
                return f"has `{name}` at {now!r} in its {self.names[position]}, and the run's had {value!r}"
        return None

    def _fits(self, layers: list[Any]) -> bool:
        return _kinds(_names(layers)) == _kinds(self.names)

    def restore(self, env: VecEnv) -> bool:
        """Put the state into an environment made like the saved one, and return whether its episodes can go on."""
        layers = all_layers(env)
        fits = self._fits(layers)
        if not (fits and self.is_exact):
            cause = "couldn't be saved" if fits else f"is that of {self.names}, and `env` is made of {_names(layers)}"
            warnings.warn(f"New episodes start, because the state of the {self.names[-1]} {cause}.", stacklevel=3)
        if not fits or self.attributes is None:
            return False
        owners = dict(enumerate(layers)) if self.is_exact else _wrappers(env)
        anchors = list(owners.values())
        saved = zip(owners, objects.load(self.attributes, anchors, _secrets(layers)), strict=True)
        states = {key: {name: part for name, part in state.items() if self._comes_back(key, name)} for key, state in saved}
        if self.is_exact and self.in_place:
            # Until its first reset, an environment may hold constants where it later holds its own copies.
            env.reset()
        objects.restore(owners, states, self.in_place, anchors)
        return self.is_exact

    def _comes_back(self, position: int, name: str) -> bool:
        """Without its episode, a wrapper gets back only what it has gathered since training began."""
        return name not in _AS_GIVEN if self.is_exact else name != "envs" and (position, name) in self.in_place


class EnvWatch:
    """Made when training begins, to tell later what has lasted.

    :param resumed: The state that the run goes on from.
    """

    def __init__(self, env: VecEnv, resumed: EnvState | None = None) -> None:
        layers = all_layers(env)
        #: Owned by the layers' positions.
        self.first_parts = objects.parts(dict(enumerate(_states(layers))))
        self.first_arguments = _plain_arguments(layers, {}) if resumed is None else resumed.arguments

    def state(self, env: VecEnv) -> EnvState:
        layers = all_layers(env)
        names, secrets = _names(layers), _secrets(layers)
        in_place = objects.lasting(self.first_parts, dict(enumerate(_states(layers))))
        arguments = dict(_plain_arguments(layers, secrets).items() & self.first_arguments.items())
        # First try all the layers, and then the wrappers alone.
        for is_exact, kept in ((True, layers), (False, [*_wrappers(env).values()])) if cores(env) else ():
            with contextlib.suppress(Exception):  # A simulator's handle can refuse to be pickled in any way that it likes.
                attributes = objects.dump(states := _states(kept), kept, (EzPickle,) if is_exact else (), secrets)
                if not is_exact or is_same(states, objects.load(attributes, kept, secrets), {}):
                    classes = [(type(layer), _local_names(layer)) for layer in kept]
                    return EnvState(names, cloudpickle.dumps(classes), attributes, is_exact, not secrets, in_place, arguments)
        return EnvState(names, arguments=arguments)
