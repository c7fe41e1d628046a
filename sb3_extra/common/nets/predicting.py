"""Run a policy's ``predict`` from recordings."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_extra.common.envs.dict_obs import map_obs
from sb3_extra.common.fast.shortcuts import Shortcuts

# Each number of rows takes a recording of its own, and a larger batch gains little from one.
_MOST_RECORDED_ROWS = 64


def to_batch(policy: BasePolicy, observation: Any) -> tuple[PyTorchObs, bool]:
    """One observation or several as a batch of tensors, and whether they were several."""
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("This is the tuple that Gymnasium's reset() returns. Use `obs, info = env.reset()` and pass `obs`.")
    if policy.training:
        policy.set_training_mode(False)
    return policy.obs_to_tensor(observation if policy.device.type == "cpu" else map_obs(_without_float64, observation))


def _without_float64(part: Any) -> np.ndarray:
    part = np.asarray(part)
    return part.astype(np.float32) if part.dtype == np.float64 else part


class Predictor:
    """Holds the recordings, and keeps at hand what a module takes long to look up.

    :param unused: The networks that play no part, and so need not be watched for changes.
    """

    def __init__(self, policy: BasePolicy, enabled: bool, unused: Sequence[nn.Module] = ()) -> None:
        self.policy, self.shape = policy, policy.observation_space.shape
        self.shortcuts, self.plain = Shortcuts(policy, enabled, unused=unused), Shortcuts(policy, False, unused=unused)
        #: Hold it until a result is copied. A recording has one place for its inputs, and a server may have several threads.
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple:
        return type(None), ()  # A copy of the policy makes its own.

    def read(self, observation: Any) -> tuple[Any, bool]:
        """:func:`to_batch`, but an array of the right shape stays one."""
        if type(observation) is np.ndarray and not self.policy.training:
            if observation.shape == self.shape:
                return observation[None].copy(), False
            if observation.shape[1:] == self.shape:
                return observation.copy(), True
        return to_batch(self.policy, observation)

    def shortcuts_for(self, n_rows: int) -> Shortcuts:
        shortcuts = self.plain if n_rows > _MOST_RECORDED_ROWS else self.shortcuts
        shortcuts.check()
        return shortcuts
