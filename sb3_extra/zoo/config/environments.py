"""Find an environment by its id, and choose what suits its spaces."""

import contextlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from sb3_extra.base.algorithm import ExtraAlgorithm
from sb3_extra.common.checks import nearest
from sb3_extra.envs.adapter import vectorize
from sb3_extra.envs.ids import find_spec
from sb3_extra.envs.images import image_side, is_image

_NATURE_CNN_MIN_SIDE = 36


def import_packages(packages: Iterable[str]) -> None:
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ValueError(f"Can't import the package {package!r}: {error}. Install it, or add it to PYTHONPATH.") from None


def register_factory(env_id: str, make: Callable[..., Any], is_single: bool, threshold: float | None = None) -> EnvSpec:
    """:param is_single: Whether it makes one ``gymnasium.Env``, and not a vectorised environment or one of PettingZoo's."""
    vector = None if is_single else make
    gym.registry[env_id] = EnvSpec(
        env_id, make, threshold, order_enforce=False, disable_env_checker=True, vector_entry_point=vector
    )
    return gym.registry[env_id]


def whole_factory(env_id: str) -> Callable[..., Any] | None:
    """The function behind an id, if what it makes is vectorised as it comes and so takes no Gymnasium wrappers."""
    spec = gym.spec(env_id)
    return spec.entry_point if callable(spec.entry_point) and spec.entry_point is spec.vector_entry_point else None


def is_module_name(env_id: str) -> bool:
    return all(part.isidentifier() for part in env_id.split("."))


def find_env(env_id: str, may_import: bool = True) -> str:
    """The registered id, after importing the package of a ``package:Name-v0``. A PettingZoo module's name becomes one.

    :param may_import: Whether a name may be imported as a module, other than one of PettingZoo's own environments.
    """
    package, _, name = env_id.rpartition(":")
    import_packages([package] if package else [])
    if is_module_name(name) and find_spec(name) is None:
        if may_import or re.fullmatch(r"pettingzoo\.\w+\.\w+_v\d+", name):
            import_packages([name] if "." in name or importlib.util.find_spec(name) else [])
        module = sys.modules.get(name)
        if callable(make := getattr(module, "parallel_env", None) or getattr(module, "env", None)):
            register_factory(name, make, is_single=False)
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
    make, kwargs = whole_factory(env_id), env_kwargs or {}
    with contextlib.closing(vectorize(make(**kwargs)) if make else gym.make(env_id, **kwargs)) as env:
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
