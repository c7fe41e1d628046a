"""Action masks, in sb3-contrib's convention: ``env.action_masks()`` is True for each legal action."""

import copy
from typing import Any, Literal

import gymnasium as gym
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

#: Where the masks are. None obeys those that are found in any of the three places, and False ignores them.
MaskSetting = Literal["method", "info", "observation", False] | None

MASK_SOURCES = ("method", "info", "observation")
#: Where a mask is in an ``info`` or a Dict observation.
MASK_KEY = "action_mask"
#: Where an ``info`` has the mask of the state in which a time limit ended the episode.
LAST_MASK_KEY = "terminal_action_mask"
WAY_OUT = "To train and act without masks, pass `action_masks=False`."


def is_mask_key(key: Any) -> bool:
    """Whether this key of a flattened observation is the mask or a part of it."""
    return str(key).split("/")[0] == MASK_KEY


class RecordLastMask(gym.Wrapper):
    """Puts the mask at a time limit into ``info``, where a ``VecEnv``'s automatic reset can't hide it."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = {**info, LAST_MASK_KEY: copy.deepcopy(self.env.get_wrapper_attr("action_masks")())}
        return obs, reward, terminated, truncated, info


def record_last_masks(env: VecEnv) -> None:
    """Add :class:`RecordLastMask` to the environments that live in this process."""
    base = env.unwrapped
    if isinstance(base, DummyVecEnv):
        base.envs = [member if is_wrapped(member, RecordLastMask) else RecordLastMask(member) for member in base.envs]
