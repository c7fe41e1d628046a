"""Find an environment by its id, and choose what suits its spaces."""

import importlib
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.checks import nearest
from sb3_extra.common.envs.ids import find_spec
from sb3_extra.common.envs.images import image_side, is_image

_NATURE_CNN_MIN_SIDE = 36


def import_packages(packages: Iterable[str]) -> None:
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ValueError(f"Can't import the package {package!r}: {error}. Install it, or add it to PYTHONPATH.") from None


def find_env(env_id: str) -> str:
    """The registered id, after importing the package of a ``package:Name-v0``."""
    package, _, name = env_id.rpartition(":")
    import_packages([package] if package else [])
    if find_spec(name) is None:
        import_packages(["rl_zoo3.import_envs"])  # It registers those of the packages that rl-zoo knows.
    if (spec := find_spec(name)) is None:
        raise ValueError(
            f"There is no environment {name!r}.{nearest(name, gym.registry)} Atari and MinAtar need the `envs` extra, "
            "and --gym-packages imports a package that registers your own."
        )
    return spec.id


def choose_algorithm(env_id: str, env_kwargs: dict[str, Any] | None) -> tuple[str, spaces.Space]:
    """Our best algorithm for the environment's action space, and that space."""
    with gym.make(env_id, **(env_kwargs or {})) as env:
        space = env.action_space
    return "rainbow" if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else "sdac", space


def choose_policy(cls: type[BaseAlgorithm], space: spaces.Space) -> str:
    if isinstance(space, spaces.Dict):
        prefix = "MultiInput"
    elif issubclass(cls, ExtraAlgorithm):
        prefix = "Cnn" if is_image(space) or len(space.shape or ()) > 3 else "Mlp"
    else:
        prefix = "Cnn" if is_image_space(space) and image_side(space) >= _NATURE_CNN_MIN_SIDE else "Mlp"
    return min((name for name in cls.policy_aliases if name.startswith(prefix)), key=len, default="MlpPolicy")


def default_timesteps(algorithm: BaseAlgorithm | type[BaseAlgorithm]) -> int:
    """The step budget where a config has none. A model's may suit its task better than its class's does."""
    return getattr(algorithm, "default_timesteps", ExtraAlgorithm.default_timesteps)
