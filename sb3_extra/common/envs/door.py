"""Take the environment that the user has, and give the algorithms a ``VecEnv`` with SB3's spaces."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_extra.common.checks import check_choice
from sb3_extra.common.envs.copies import note_source
from sb3_extra.common.envs.layers import vec_layers
from sb3_extra.common.envs.masks import MASK_KEY, MASK_SOURCES, has_masks, record_last_masks
from sb3_extra.common.envs.pixels import WindowVecEnv
from sb3_extra.common.envs.translated import FlatObservations, VecTranslated
from sb3_extra.common.envs.translation import Actions, Observations, SpaceError, describe, is_text, leaves
from sb3_extra.common.envs.vector import GymVecEnv

#: An id, an environment of any kind, or a function that returns one.
AnyEnv = str | gym.Env | gym.vector.VectorEnv | VecEnv | Callable[[], Any]


def _as_gymnasium(env: Any) -> gym.Env:
    kind = f"{type(env).__module__}.{type(env).__qualname__}"
    if not isinstance(env, gym.Env) and hasattr(env, "possible_agents"):
        raise ValueError(
            f"`env` is a {kind} with several agents, and a model is one agent. Write a gymnasium.Env that plays the others, "
            "or let them all share one policy with SuperSuit's `pettingzoo_env_to_vec_env_v1` and `concat_vec_envs_v1`."
        )
    try:
        return _patch_env(env)
    except (ValueError, ImportError):
        if hasattr(env, "step") and hasattr(env, "reset"):
            raise ValueError(
                f"`env` is a {kind}, which doesn't derive from gymnasium.Env. If it was written for the old `gym`, wrap it in "
                "shimmy.GymV21CompatibilityV0(env=env), or GymV26CompatibilityV0 if its step() returns five values."
            ) from None
        raise ValueError(
            f"`env` must be an id, a gymnasium.Env, a VectorEnv, a VecEnv or a function that returns one. Got {env!r}."
        ) from None


def warn_of_text(space: spaces.Space) -> None:
    if names := [describe("observation", path) for path, part in leaves(space) if is_text(part)]:
        warnings.warn(
            f"The policy doesn't see {' or '.join(names)}, since text is left out. Encode it as numbers if it matters.",
            stacklevel=2,
        )


def flat_observations(env: gym.Env) -> gym.Env:
    """The environment as one of SB3's ``VecEnv`` can hold it. A model that gets it still learns of the original space."""
    return FlatObservations(env) if Observations(env.observation_space).is_needed else env


def make_member(source: Any) -> gym.Env:
    """One environment of a ``DummyVecEnv``, from an id, a function or an environment."""
    env = flat_observations(_as_gymnasium(_make(source)))
    return env if is_wrapped(env, Monitor) else Monitor(env)


def _make(source: Any) -> Any:
    is_function = callable(source) and not isinstance(source, gym.Env | gym.vector.VectorEnv | VecEnv)
    return maybe_make_env(source() if is_function else source, 0)


def vectorize(env: Any) -> VecEnv:
    if isinstance(env, VecEnv):
        venv = env
    elif type(env) is gym.vector.SyncVectorEnv:
        warn_of_text(env.single_observation_space)
        venv = WindowVecEnv([partial(make_member, member) for member in env.envs])
    elif isinstance(env, gym.vector.VectorEnv):
        warn_of_text(env.single_observation_space)
        venv = GymVecEnv(env)
    else:
        member = make_member(env)
        warn_of_text(env.observation_space)
        venv = WindowVecEnv([lambda: member])
        vars(venv)["is_single"] = True
    return venv


def _check_mask_source(env: VecEnv, masks: str, actions: Actions) -> None:
    if actions.ordered.all():
        raise ValueError(f"`action_masks` needs discrete actions, and {actions.own_space} has none. Leave it out.")
    if masks == "method" and not has_masks(env):
        raise ValueError('`action_masks="method"` needs an environment with a method `action_masks()`, which this one lacks.')
    if masks == "observation":
        keys = _mask_keys(env.observation_space)
        if not keys:
            raise ValueError(f'`action_masks="observation"` needs a part "{MASK_KEY}", which {env.observation_space} lacks.')
        normalizer = unwrap_vec_normalize(env)
        if normalizer is not None and normalizer.norm_obs and keys & {*normalizer.norm_obs_keys}:  # type: ignore[misc]
            raise ValueError(f'VecNormalize would scale the mask. Give it `norm_obs_keys` without "{MASK_KEY}".')


def _mask_keys(space: spaces.Space) -> set[str]:
    return {key for key in space if str(key).split("/")[0] == MASK_KEY} if isinstance(space, spaces.Dict) else set()


def admit(source: AnyEnv, masks: str | None, n_bins: int, *, masks_unasked: bool = False) -> VecEnv:
    """A ``VecEnv`` with SB3's spaces. One that has been here before stays as it is.

    :param masks: Where the action masks are. ``env_method("action_masks")`` of the result gives them.
    :param n_bins: The choices for each dimension of a Box inside a Dict or Tuple action.
    :param masks_unasked: With ``masks=None``, use the environment's ``action_masks()`` if it has one.
    """
    check_choice("action_masks", masks, (None, *MASK_SOURCES))
    env = vectorize(made := _make(source))
    observations, actions = Observations(env.observation_space), Actions(env.action_space, n_bins)
    warn_of_text(env.observation_space)
    if any(isinstance(layer, VecTranslated) and layer.mask_source for layer in vec_layers(env)):
        masks = None
    elif masks is None and masks_unasked and has_masks(env):
        masks = "method"
    if masks == "method":
        _check_mask_source(env, masks, actions)
        record_last_masks(env)
    if observations.is_needed or actions.is_needed or masks in ("info", "observation"):
        env = VecTranslated(env, observations, actions, masks)
    if masks in ("info", "observation"):
        _check_mask_source(env, masks, actions)
    env = BaseAlgorithm._wrap_env(env)
    if made is not source:
        note_source(env, source)
    return env


def check_actions(space: spaces.Space, supported: tuple[type[spaces.Space], ...], algorithm: str) -> None:
    """Refuse actions that the algorithm can't take. Inside a Dict or a Tuple, a MultiBinary counts as discrete."""
    for path, part in leaves(space):
        if not isinstance(part, supported) and not (path and isinstance(part, spaces.MultiBinary)):
            raise SpaceError(
                f"{algorithm} needs {' or '.join(kind.__name__ for kind in supported)} actions, but "
                f"`{describe('action_space', path)}` is {part}. For Box and MultiBinary actions, use sb3_extra.SDAC."
            )


def translations(env: VecEnv) -> tuple[Observations | None, Actions | None]:
    """How an admitted environment's observations and actions are translated. None for those that aren't."""
    layers = [layer for layer in vec_layers(env) if isinstance(layer, VecTranslated)]
    observations = [layer.own_observations for layer in layers]
    keys = {*env.observation_space} if isinstance(env.observation_space, spaces.Dict) else set()
    if keys and env.has_attr("own_observations"):
        observations += env.get_attr("own_observations", [0])
    return (
        next((part for part in observations if part.is_needed and {*part.paths} == keys), None),
        next((layer.own_actions for layer in layers if layer.own_actions.is_needed), None),
    )


def unused_masks(env: VecEnv) -> str | None:
    """Where an environment that has just been reset seems to have masks."""
    found = has_masks(env), MASK_KEY in env.unwrapped.reset_infos[0], _mask_keys(env.observation_space)
    return next((source for source, is_there in zip(MASK_SOURCES, found, strict=True) if is_there), None)
