"""Run a policy's ``predict`` from recordings."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_extra.envs.dict_obs import map_obs, space_parts
from sb3_extra.fast.shortcuts import Shortcuts

# Each number of rows takes a recording of its own, and a larger batch gains little from one.
_MOST_RECORDED_ROWS = 64
_ARRAY_LIKE = (np.ndarray, np.number, int)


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
        #: Those of a Dict observation's parts.
        self.shapes = {key: part.shape for key, part in space_parts(policy.observation_space).items()}
        self.shortcuts, self.plain = Shortcuts(policy, enabled, unused=unused), Shortcuts(policy, False, unused=unused)
        #: Hold it until a result is copied. A recording has one place for its inputs, and a server may have several threads.
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple:
        return type(None), ()  # A copy of the policy makes its own.

    def read(self, observation: Any) -> tuple[Any, bool]:
        """:func:`to_batch`, but what has the right shape becomes an array, which is several times quicker."""
        if self.policy.training:
            self.policy.set_training_mode(False)
        if isinstance(observation, _ARRAY_LIKE):
            array = np.array(observation)
            if array.shape == self.shape:
                return array[None], False
            if array.shape[1:] == self.shape:
                return array, True
        elif type(observation) is dict and observation.keys() == self.shapes.keys():
            parts = {key: np.array(observation[key]) for key in self.shapes}
            if all(part.shape == self.shapes[key] for key, part in parts.items()):
                return {key: part[None] for key, part in parts.items()}, False
            if all(part.ndim and part.shape[1:] == self.shapes[key] for key, part in parts.items()):
                return parts, True
        return to_batch(self.policy, observation)

    def shortcuts_for(self, n_rows: int) -> Shortcuts:
        shortcuts = self.plain if n_rows > _MOST_RECORDED_ROWS else self.shortcuts
        shortcuts.check()
        return shortcuts
