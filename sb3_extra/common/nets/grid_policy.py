"""The base of the policies that choose among bins."""

import inspect
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.saving.files import atomic_write


def to_batch(policy: BasePolicy, observation: Any) -> tuple[PyTorchObs, bool]:
    """One observation or several as a batch of tensors, and whether they were several."""
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("This is the tuple that Gymnasium's reset() returns. Use `obs, info = env.reset()` and pass `obs`.")
    policy.set_training_mode(False)
    return policy.obs_to_tensor(observation)


class GridPolicy(BasePolicy):
    grid: ActionGrid

    def choose_bins(self, obs: PyTorchObs, deterministic: bool) -> th.Tensor:
        """(batch, n)"""
        raise NotImplementedError

    def _online_extractors(self) -> list[nn.Module]:
        raise NotImplementedError

    def set_training_mode(self, mode: bool) -> None:
        """Only an extractor can have layers with modes, and the targets never leave evaluation mode."""
        if mode != self.training and self.features_extractor_class is not FlattenExtractor:
            for extractor in self._online_extractors():
                extractor.train(mode)
        vars(self)["training"] = mode

    def train(self, mode: bool = True) -> "GridPolicy":
        super().train(False)
        self.set_training_mode(mode)
        return self

    def forward(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self.grid(self.choose_bins(observation, deterministic))

    def deterministic_action(self, obs: PyTorchObs) -> th.Tensor:
        """``predict(obs, deterministic=True)`` for a batch, in torch operations alone."""
        return self._predict(obs, True)

    def predict(
        self, observation: Any, state: Any = None, episode_start: np.ndarray | None = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        obs, several = to_batch(self, observation)
        with th.no_grad():
            actions = self.grid.to_env(self.choose_bins(obs, deterministic).cpu().numpy())
        return actions if several else actions.squeeze(axis=0), state

    def save(self, path: str) -> None:
        with atomic_write(path) as file:
            super().save(file)  # type: ignore[arg-type]

    def _arguments_of(self, cls: type) -> dict[str, Any]:
        """What rebuilds this policy, given that ``cls`` stores each of its arguments under the same name."""
        names = inspect.signature(cls).parameters
        return {name: self._dummy_schedule if name == "lr_schedule" else getattr(self, name) for name in names}
