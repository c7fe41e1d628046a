"""The classes that a file may name without being trusted. No module outside this package is imported on a file's word."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import stable_baselines3.common.sb2_compat.rmsprop_tf_like  # noqa: F401 (rl-zoo's configs use this optimizer.)
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_extra.common.records import RECORDS
from sb3_extra.registry import ALGORITHMS
from sb3_extra.saving.migrations.chain import current_name

CLASS_NAMES = tuple(entry.class_name for entry in ALGORITHMS.values())

#: An instance of these, or of an imported subclass, is made without its constructor and given its attributes.
_DATA = (ActionNoise, BaseBuffer, RunningMeanStd, VecNormalize, spaces.Space, ConstantSchedule, FloatSchedule, LinearSchedule)
#: These and their imported subclasses may only be named, for the model to build them as it did before.
_NAMED = (BasePolicy, BaseFeaturesExtractor, th.optim.Optimizer)
#: Enums and named tuples, which are made from their values.
VALUE_TYPES = (
    "stable_baselines3.common.type_aliases.TrainFreq",
    "stable_baselines3.common.type_aliases.TrainFrequencyUnit",
    "stable_baselines3.her.goal_selection_strategy.GoalSelectionStrategy",
    "sb3_contrib.common.recurrent.type_aliases.RNNStates",
)


def class_name(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_standard(cls: type) -> bool:
    """Whether a class is one of the packages' that every process of this one has."""
    return cls.__module__.partition(".")[0] in ("sb3_extra", "stable_baselines3", "torch", "gymnasium")


def algorithm_class(name: str) -> Any:
    (module,) = (entry.module for entry in ALGORITHMS.values() if entry.class_name == name)
    return getattr(importlib.import_module(module), name)


def algorithm_name(cls: type) -> str | None:
    """The name of the registered algorithm that a class is or derives from. None for a user's own, built on a base."""
    ours = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("sb3_extra."))
    return next((name for name in ours if name in CLASS_NAMES), None)


def setting_names(cls: Any) -> list[str]:
    """The constructor's arguments, with the settings that it takes through ``**kwargs``."""
    names: list[str] = []
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(base.__init__).parameters.values())[1:]
            names += [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
            if all(each.kind is not each.VAR_KEYWORD for each in parameters):
                break
    return list(dict.fromkeys(names))


def is_record(cls: type) -> bool:
    """Whether a file may hold instances of a class, as their attributes."""
    return cls in RECORDS or issubclass(cls, _DATA)


def _is_layer(cls: type) -> bool:
    """Torch's own layers, and any module whose arguments all default to numbers, since another might take a program."""
    if not issubclass(cls, nn.Module):
        return False
    if cls.__module__.startswith("torch."):
        return cls.__module__.startswith("torch.nn.modules.")
    arguments = [] if cls.__init__ is nn.Module.__init__ else inspect.signature(cls).parameters.values()
    return all(isinstance(argument.default, int | float) for argument in arguments)


def _is_known(cls: type) -> bool:
    return is_record(cls) or issubclass(cls, _NAMED) or class_name(cls) in VALUE_TYPES or _is_layer(cls)


def _global(module: str, name: str) -> Any:
    """What a module that is already imported holds under this name, or None. Its ``__getattr__`` might import another."""
    return vars(sys.modules[module]).get(name) if sys.modules.get(module) else None


def _subclasses(base: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(base)
    for cls in direct:
        yield cls
        yield from _subclasses(cls)


def imported_class(module: str, name: str, bases: tuple[type, ...]) -> type | None:
    """The subclass with this name that the process has defined last, also inside a function.

    A class of the main script is also found in the module as which that script is now imported, and the other way round.
    """
    named = [cls for base in bases for cls in _subclasses(base) if name in (cls.__name__, cls.__qualname__)]
    fitting = [cls for cls in named if cls.__module__ == module] or [
        cls for cls in named if "__main__" in (module, cls.__module__) and not is_standard(cls)
    ]
    if len({cls.__module__ for cls in fitting}) != 1:
        return None
    current = _global(fitting[0].__module__, name)
    return next((cls for cls in fitting if cls is current), fitting[-1])


def known(path: str) -> Any:
    """The known class, or the function marked by ``record``, that has or had this dotted path. None if there is none."""
    module, _, name = current_name(path).rpartition(".")
    if module.startswith("sb3_extra.") and module.split(".")[1] not in ("cli", "zoo", "__main__"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    found = _global(module, name)
    if inspect.isfunction(found):
        return found if found in RECORDS else None
    if not isinstance(found, type):
        found = imported_class(module, name, (*_DATA, th.optim.Optimizer, nn.Module))
    return found if found is not None and _is_known(found) else None


def check_attributes(cls: type, names: Any) -> None:
    """Refuse attributes that would take the place of a method."""
    for name in names:
        if name.startswith("__") or inspect.isfunction(method := getattr(cls, name, None)) or inspect.ismethod(method):
            raise ValueError(f"The file tries to replace `{cls.__name__}.{name}`, which needs `allow_pickle=True`.")
