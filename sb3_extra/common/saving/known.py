"""The classes that a zip may name without being trusted. Which modules are imported never depends on the file."""

import enum
import functools
import importlib
import inspect
import sys

import torch as th
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from torch import nn

import sb3_extra
from sb3_extra.common.saving.records import RECORDS
from sb3_extra.registry import ALGORITHMS

CLASS_NAMES = tuple(entry.class_name for entry in ALGORITHMS.values())

_NETWORKS = (BasePolicy, BaseFeaturesExtractor)
_SCHEDULES = (ConstantSchedule, FloatSchedule, LinearSchedule)
#: In any module of this package, and so are the classes that are marked with ``@record``.
_OUR_KINDS = (*_NETWORKS, BaseBuffer, ActionNoise, th.optim.Optimizer, nn.Softmax, nn.LogSoftmax)
_OTHERS_KINDS: dict[str, tuple[type, ...]] = {
    "torch.nn.modules.activation": (nn.Module,),
    "torch.nn.modules.linear": (nn.Identity,),
    "torch.optim": (th.optim.Optimizer,),
    "stable_baselines3.common.buffers": (BaseBuffer,),
    "stable_baselines3.common.noise": (ActionNoise,),
    "stable_baselines3.common.policies": _NETWORKS,
    "stable_baselines3.common.running_mean_std": (RunningMeanStd,),
    "stable_baselines3.common.sb2_compat.rmsprop_tf_like": (th.optim.Optimizer,),
    "stable_baselines3.common.type_aliases": (TrainFreq, enum.Enum),
    "stable_baselines3.common.utils": _SCHEDULES,
    "stable_baselines3.her": (BaseBuffer, enum.Enum),
}


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def algorithm_class(name: str) -> type:
    return getattr(sb3_extra, name)


def algorithm_name(cls: type) -> str | None:
    """The name of the registered algorithm that a class is or derives from. None for a user's own, built on a base."""
    ours = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("sb3_extra."))
    return next((name for name in ours if name in CLASS_NAMES), None)


def setting_names(cls: type) -> list[str]:
    """The constructor's arguments, with those that it passes on through ``**kwargs``."""
    names: list[str] = []
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            names += [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
            if all(each.kind is not each.VAR_KEYWORD for each in parameters):
                break
    return list(dict.fromkeys(names))


@functools.cache
def _others_classes() -> dict[str, type]:
    found = [
        cls
        for module, kinds in _OTHERS_KINDS.items()
        for cls in vars(importlib.import_module(module)).values()
        if isinstance(cls, type) and type(cls).__name__ != "GenericAlias" and issubclass(cls, kinds)
    ]
    return {class_name(cls): cls for cls in found if cls.__module__.split(".")[0] in ("torch", "stable_baselines3")}


def known_class(name: str) -> type | None:
    """The standard class with this dotted name, if there is one."""
    module, _, attribute = name.rpartition(".")
    if not module.startswith("sb3_extra."):
        return _others_classes().get(name)
    if module not in sys.modules:
        for public in {*sb3_extra.__all__} - {"tune"}:
            getattr(sb3_extra, public)
    cls = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    is_ours = isinstance(cls, type) and cls.__module__.startswith("sb3_extra.")
    return cls if is_ours and (cls in RECORDS or issubclass(cls, _OUR_KINDS)) else None  # type: ignore[arg-type]


def is_record(cls: type) -> bool:
    """Whether instances of a known class are nothing but their attributes."""
    return cls in RECORDS or issubclass(cls, (ActionNoise, RunningMeanStd, *_SCHEDULES))
