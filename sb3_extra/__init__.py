"""SDAC, Rainbow and the DQN family, A3C and REINFORCE for Stable-Baselines3."""

import importlib
from typing import TYPE_CHECKING, Any

from sb3_extra import moved as moved
from sb3_extra.registry import ALGORITHMS
from sb3_extra.version import __version__ as __version__

# Names are imported on first use, so that the command line's --help doesn't wait for torch.
_HOMES = {
    **{entry.class_name: entry.module for entry in ALGORITHMS.values()},
    "PrioritizedReplayBuffer": "sb3_extra.buffers",
    "FittedCNN": "sb3_extra.nets.extractors",
    "ImpalaCNN": "sb3_extra.nets.extractors",
    "PooledCNN": "sb3_extra.nets.extractors",
    "RenderedPixels": "sb3_extra.envs.pixels",
    "StateDependentStdPolicy": "sb3_extra.nets.actor_critic",
    "DecayingActionNoise": "sb3_extra.exploration.noise",
    "CriticLearningRate": "sb3_extra.base.learning_rates",
    "LinearDecay": "sb3_extra.training.schedules",
    "make_env": "sb3_extra.envs.adapter",
    "load": "sb3_extra.saving.load",
    "export": "sb3_extra.exporting.graph",
    "resume": "sb3_extra.checkpoint",
    "ResumeCallback": "sb3_extra.checkpoint",
    "tune": "sb3_extra.zoo",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from sb3_extra.a3c import A3C as A3C
    from sb3_extra.base.learning_rates import CriticLearningRate as CriticLearningRate
    from sb3_extra.buffers import PrioritizedReplayBuffer as PrioritizedReplayBuffer
    from sb3_extra.checkpoint import ResumeCallback as ResumeCallback
    from sb3_extra.checkpoint import resume as resume
    from sb3_extra.dqn import DQN as DQN
    from sb3_extra.dqn import DoubleDQN as DoubleDQN
    from sb3_extra.dqn import DuelingDoubleDQN as DuelingDoubleDQN
    from sb3_extra.dqn import DuelingDQN as DuelingDQN
    from sb3_extra.dqn import Rainbow as Rainbow
    from sb3_extra.envs.adapter import make_env as make_env
    from sb3_extra.envs.pixels import RenderedPixels as RenderedPixels
    from sb3_extra.exploration.noise import DecayingActionNoise as DecayingActionNoise
    from sb3_extra.exporting.graph import export as export
    from sb3_extra.nets.actor_critic import StateDependentStdPolicy as StateDependentStdPolicy
    from sb3_extra.nets.extractors import FittedCNN as FittedCNN
    from sb3_extra.nets.extractors import ImpalaCNN as ImpalaCNN
    from sb3_extra.nets.extractors import PooledCNN as PooledCNN
    from sb3_extra.reinforce import REINFORCE as REINFORCE
    from sb3_extra.saving.load import load as load
    from sb3_extra.sdac import SDAC as SDAC
    from sb3_extra.training.schedules import LinearDecay as LinearDecay
    from sb3_extra.zoo import tune as tune


def __getattr__(name: str) -> Any:
    if name == "zoo":
        return importlib.import_module("sb3_extra.zoo")
    if name not in _HOMES:
        raise AttributeError(f"module 'sb3_extra' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
