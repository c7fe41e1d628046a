"""Find an environment's id, also among the packages that register their tasks only when they are imported."""

import contextlib
import importlib

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


def _registered(name: str) -> EnvSpec | None:
    """An id without a version stands for the newest, as in ``gymnasium.make``."""
    versions = (spec for spec in gym.registry.values() if spec.id == f"{name}-v{spec.version}")
    return gym.registry.get(name) or max(versions, key=lambda spec: spec.version or 0, default=None)


def find_spec(env_id: str) -> EnvSpec | None:
    """The entry of an id or of a ``package:id``. For one that is missing, ale-py, MiniGrid or MinAtar is imported."""
    package, _, name = env_id.rpartition(":")
    if package:
        importlib.import_module(package)
    if _registered(name) is None:
        with contextlib.suppress(ImportError):
            if name.startswith("MinAtar/"):
                if not any(spec.namespace == "MinAtar" for spec in gym.registry.values()):
                    importlib.import_module("minatar.gym").register_envs()
            else:
                importlib.import_module("minigrid" if name.startswith(("MiniGrid-", "BabyAI-")) else "ale_py")
    return _registered(name)
