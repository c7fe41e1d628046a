"""The base of the policies that choose among bins, and of their networks that can act alone."""

import inspect
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.envs.dict_obs import map_obs
from sb3_extra.common.nets.obs_scaler import make_scaler
from sb3_extra.common.saving.files import atomic_write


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


class GridPolicy(BasePolicy):
    grid: ActionGrid

    def choose_bins(
        self, obs: PyTorchObs, deterministic: bool, masks: th.Tensor | None = None, network: Any = None
    ) -> th.Tensor:
        """(batch, n)

        :param network: Acts in place of ``predicting_network``.
        """
        raise NotImplementedError

    def _trained_networks(self) -> list[nn.Module]:
        raise NotImplementedError

    @property
    def collecting_network(self) -> Any:
        return self._trained_networks()[0]

    @property
    def predicting_network(self) -> Any:
        return self.collecting_network

    def make_preprocessor(self, normalize_observations: bool | str) -> nn.Module:
        return make_scaler(self.observation_space, self.normalize_images, normalize_observations)

    def in_context(self, obs: Any, state: Any, episode_start: np.ndarray | None, network: Any = None) -> tuple[Any, Any]:
        """The networks' input for a batch of observations, and the state that ``predict`` returns."""
        return obs, state

    def _finish(self) -> None:
        """Call when the networks and their targets are built."""
        self.eval()
        for network in self.children():
            if isinstance(network, ActingNetwork):
                vars(network)["policy"] = self  # Past torch, which would make it the network's child.

    def set_training_mode(self, mode: bool) -> None:
        """The targets never leave evaluation mode."""
        for network in self._trained_networks():
            if network.training != mode:
                network.train(mode)
        vars(self)["training"] = mode

    def train(self, mode: bool = True) -> "GridPolicy":
        super().train(False)
        self.set_training_mode(mode)
        return self

    def forward(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self.grid(self.choose_bins(observation, deterministic))

    def deterministic_action(self, obs: PyTorchObs, masks: th.Tensor | None = None) -> th.Tensor:
        """``predict(obs, deterministic=True)`` for a batch, in torch operations alone."""
        return self.grid(self.choose_bins(obs, True, masks))

    @th.inference_mode()
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
        network: nn.Module | None = None,
    ) -> tuple[np.ndarray, Any]:
        """:param action_masks: Booleans of shape (batch, choices)."""
        obs, several = to_batch(self, observation)
        obs, state = self.in_context(obs, state, episode_start, network)
        masks = None if action_masks is None else th.as_tensor(action_masks, device=self.device)
        actions = self.grid.to_env(self.choose_bins(obs, deterministic, masks, network).cpu().numpy())
        return actions if several else actions.squeeze(axis=0), state

    def save(self, path: str) -> None:
        with atomic_write(path) as file:
            super().save(file)  # type: ignore[arg-type]

    def _arguments_of(self, cls: type) -> dict[str, Any]:
        """What rebuilds this policy, given that ``cls`` stores each of its arguments under the same name."""
        names = inspect.signature(cls).parameters
        return {name: self._dummy_schedule if name == "lr_schedule" else getattr(self, name) for name in names}


class ActingNetwork(nn.Module):
    """A network with SB3's ``predict``, ``save`` and ``load``. It needs its policy's scaling, so its file holds the policy."""

    policy: GridPolicy

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)

    def predict(
        self, observation: Any, state: Any = None, episode_start: np.ndarray | None = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """The trained network answers as its policy does, which for SDAC's actor is by its average over time."""
        network = None if self is self.policy.collecting_network else self
        return self.policy.predict(observation, state, episode_start, deterministic, network=network)

    def save(self, path: str) -> None:
        policy = self.policy
        name = next(name for name, network in policy.named_children() if network is self)
        with atomic_write(path) as file:
            th.save((type(policy), policy._get_constructor_parameters(), policy.state_dict(), name), file)

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Any:
        """The file is a pickle, as SB3's is, so load only one that you trust."""
        policy_class, arguments, weights, name = th.load(path, map_location="cpu", weights_only=False)
        policy = policy_class(**arguments)
        policy.load_state_dict(weights)
        return getattr(policy.to(get_device(device)), name)
