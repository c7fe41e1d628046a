"""Find where an environment has its action masks, and check that they can be read there."""

import math
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack, unwrap_vec_normalize

from sb3_extra.envs.dict_obs import space_parts
from sb3_extra.envs.layers import find_layer, members
from sb3_extra.envs.masks import MASK_KEY, WAY_OUT, is_mask_key
from sb3_extra.envs.translated import VecTranslated
from sb3_extra.envs.translation import Actions


def find_masks(env: VecEnv, actions: Actions, may_reset: bool = False) -> str | None:
    """Where an environment has masks for these actions: "method", "observation", "info" or None.

    :param may_reset: Reset it to see an ``info``. Otherwise that of its last reset is looked at.
    """
    if actions.ordered.all():
        return None
    if (layer := find_layer(env, VecTranslated)) is not None and layer.mask_source is not None:
        return layer.mask_source
    if env.has_attr("action_masks"):
        return "method"
    if any(map(is_mask_key, space_parts(env.observation_space))):
        return "observation"
    base = env.unwrapped
    if may_reset and isinstance(base, DummyVecEnv | SubprocVecEnv):  # This way, the seeds are kept for the next reset.
        return "info" if MASK_KEY in base.env_method("reset", indices=[0])[0][1] else None
    if may_reset:
        base.reset()
    return "info" if any(MASK_KEY in info for info in base.reset_infos) else None


def check_mask_source(env: VecEnv, source: str, actions: Actions) -> None:
    if actions.ordered.all():
        raise ValueError(f"`action_masks` needs discrete actions, and {actions.own_space} has none. Leave it out.")
    if source == "method" and not (
        env.has_attr("action_masks") and all(callable(member.get_wrapper_attr("action_masks")) for member in members(env))
    ):
        raise ValueError(f"The masks are to come from a method `action_masks()`, which the environment lacks. {WAY_OUT}")
    if source == "observation":
        _check_observed_masks(env, actions)


def _check_observed_masks(env: VecEnv, actions: Actions) -> None:
    parts: dict[Any, spaces.Space] = space_parts(env.observation_space)
    normalizer = unwrap_vec_normalize(env)
    if normalizer is not None and normalizer.norm_obs and any(map(is_mask_key, normalizer.norm_obs_keys or ())):
        raise ValueError(f'VecNormalize would scale the mask. Give it `norm_obs_keys` without "{MASK_KEY}". {WAY_OUT}')
    is_stacked = find_layer(env, VecFrameStack) is not None
    for key, n_choices in actions.mask_keys(parts).items():
        if key not in parts:
            raise ValueError(f'The masks are to come from a part "{key}", which {env.observation_space} lacks. {WAY_OUT}')
        shape = parts[key].shape or (1,)
        # VecFrameStack joins the frames along the last axis, and Gymnasium's stack gives them a first axis.
        fits = len(shape) == 1 and not shape[0] % n_choices if is_stacked else n_choices in map(math.prod, (shape, shape[1:]))
        if not fits:
            raise ValueError(
                f'The observation\'s "{key}" has the shape {shape}, and must hold {n_choices} booleans for each frame, in '
                f"one axis if it is stacked. {WAY_OUT}"
            )
