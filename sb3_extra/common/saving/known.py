"""The classes that a zip may name without being trusted. They come from this fixed list, never from the file."""

import dataclasses
import enum
import functools
import importlib

import torch as th
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from torch import nn

import sb3_extra
from sb3_extra.registry import ALGORITHMS

CLASS_NAMES = tuple(ALGORITHMS.values())

_NETWORKS = (BasePolicy, BaseFeaturesExtractor)
_KINDS_BY_MODULE: dict[str, tuple[type, ...]] = {
    "torch.nn.modules.activation": (nn.Module,),
    "torch.optim": (th.optim.Optimizer,),
    "stable_baselines3.common.buffers": (BaseBuffer,),
    "stable_baselines3.common.noise": (ActionNoise,),
    "stable_baselines3.common.policies": _NETWORKS,
    "stable_baselines3.common.sb2_compat.rmsprop_tf_like": (th.optim.Optimizer,),
    "stable_baselines3.common.type_aliases": (TrainFreq, enum.Enum),
    "stable_baselines3.common.utils": (ConstantSchedule, FloatSchedule, LinearSchedule),
    "stable_baselines3.her": (BaseBuffer, enum.Enum),
    "sb3_extra.common.nets.activations": (nn.Module,),
    "sb3_extra.common.nets.actor_critic": _NETWORKS,
    "sb3_extra.common.buffers": (BaseBuffer,),
    "sb3_extra.common.exploration.bursts": (object,),
    "sb3_extra.common.nets.extractors": _NETWORKS,
    "sb3_extra.common.exploration.noise": (ActionNoise,),
    "sb3_extra.dqn": _NETWORKS,
    "sb3_extra.sdac": _NETWORKS,
    "sb3_extra.sdac.exploration": (object,),
}


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def algorithm_class(name: str) -> type:
    return getattr(sb3_extra, name)


def algorithm_name(cls: type) -> str:
    """The name of the algorithm that a class is, or derives from."""
    return next(
        base.__name__ for base in cls.__mro__ if base.__module__.startswith("sb3_extra.") and base.__name__ in CLASS_NAMES
    )


@functools.cache
def known_classes() -> dict[str, type]:
    found: list[type] = [nn.Identity]
    for module, kinds in _KINDS_BY_MODULE.items():
        members = vars(importlib.import_module(module)).values()
        found += [
            cls for cls in members if isinstance(cls, type) and type(cls).__name__ != "GenericAlias" and issubclass(cls, kinds)
        ]
    return {
        class_name(cls): cls for cls in found if cls.__module__.split(".")[0] in ("torch", "stable_baselines3", "sb3_extra")
    }


def is_record(cls: type) -> bool:
    """Whether instances of a known class are nothing but their attributes."""
    return dataclasses.is_dataclass(cls) or issubclass(cls, ActionNoise | ConstantSchedule | FloatSchedule | LinearSchedule)
