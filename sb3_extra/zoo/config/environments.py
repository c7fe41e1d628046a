"""Find an environment by its id, and choose what suits its spaces."""

import importlib
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import rl_zoo3.import_envs  # noqa: F401 (It registers ale-py's games and others.)
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.checks import nearest

_NATURE_CNN_MIN_SIDE = 36


def import_packages(packages: Iterable[str]) -> None:
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ValueError(f"Can't import the package {package!r}: {error}. Install it, or add it to PYTHONPATH.") from None


def register_minatar() -> None:
    """MinAtar registers its games only when asked. Asking takes over a second, so it waits until an id is missing."""
    if not any(spec.namespace == "MinAtar" for spec in gym.registry.values()):
        try:
            importlib.import_module("minatar.gym").register_envs()
        except ImportError:
            return


def find_env(env_id: str) -> str:
    """The registered id, after importing the package of a ``package:Name-v0``."""
    package, _, name = env_id.rpartition(":")
    import_packages([package] if package else [])
    if name not in gym.registry:
        register_minatar()
    if name not in gym.registry:
        raise ValueError(
            f"There is no environment {name!r}.{nearest(name, gym.registry)} Atari and MinAtar need the `envs` extra, "
            "and --gym-packages imports a package that registers your own."
        )
    return name


def choose_algorithm(env_id: str, env_kwargs: dict[str, Any] | None) -> tuple[str, spaces.Space]:
    """Our best algorithm for the environment's action space, and that space."""
    with gym.make(env_id, **(env_kwargs or {})) as env:
        space = env.action_space
    return "rainbow" if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else "sdac", space


def choose_policy(cls: Any, space: spaces.Space) -> str:
    shape = space.shape or ()
    if isinstance(space, spaces.Dict):
        prefix = "MultiInput"
    elif issubclass(cls, ExtraAlgorithm):
        prefix = "Cnn" if len(shape) == 3 else "Mlp"
    else:
        prefix = "Cnn" if is_image_space(space) and sorted(shape)[1] >= _NATURE_CNN_MIN_SIDE else "Mlp"
    return min((name for name in cls.policy_aliases if name.startswith(prefix)), key=len, default="MlpPolicy")
