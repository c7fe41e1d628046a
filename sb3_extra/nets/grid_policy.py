"""The base of the policies that choose among bins, and of their networks that can act alone."""

import inspect
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_extra.common.trees import flatten
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.nets.extractors import IMAGE_EXTRACTORS, FittedCombinedExtractor
from sb3_extra.nets.obs_scaler import make_scaler
from sb3_extra.nets.predicting import Predictor
from sb3_extra.saving.files import Target
from sb3_extra.saving.policy_files import StoredPolicy, load_policy


class _Predictor(Predictor):
    """Runs a policy's ``choose_bins`` for one of its networks, and watches none of the others."""

    policy: "GridPolicy"

    def __init__(self, policy: "GridPolicy", network: nn.Module | None, enabled: bool) -> None:
        acting = network or policy.predicting_network
        super().__init__(
            policy, enabled, [child for child in policy.children() if child is not acting and [*child.parameters()]]
        )
        self.network, self.grid = network, policy.grid
        #: NumPy takes longer to scale continuous actions than the network takes to choose them.
        self.scales_in_torch = self.grid.is_continuous and self.grid.values.dtype == np.float32

    def choose(self, deterministic: bool, as_actions: bool, obs: Any, masks: th.Tensor | None) -> th.Tensor:
        bins = self.policy.choose_bins(obs, deterministic, masks, self.network)
        return self.grid(bins) if as_actions else bins

    def predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, masks: np.ndarray | None, as_actions: bool
    ) -> tuple[np.ndarray, bool, Any]:
        """A batch of bins or of actions, whether there were several observations, and the next state."""
        obs, several = self.read(observation)
        obs, state = self.policy.in_context(obs, state, episode_start, self.network)
        is_scaled = as_actions and self.scales_in_torch
        with self.lock:
            shortcuts = self.shortcuts_for(len(flatten([obs])[0]) if several else 1)
            chosen = shortcuts.forward(self.choose, deterministic, is_scaled)(obs, masks).cpu().numpy().copy()
        return self.grid.to_env(chosen) if as_actions and not is_scaled else chosen, several, state


class GridPolicy(StoredPolicy):
    grid: ActionGrid

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_shortcuts(True)

    def use_shortcuts(self, enabled: bool) -> None:
        """Say whether ``predict`` may run from recordings, and drop those that it has."""
        self._uses_shortcuts = enabled
        self._predictors: dict[nn.Module | None, _Predictor | None] = {}

    def _predictor(self, network: nn.Module | None) -> _Predictor:
        if (predictor := self._predictors.get(network)) is None:
            predictor = self._predictors[network] = _Predictor(self, network, self._uses_shortcuts)
        return predictor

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
        # An extractor of the user's may have been pretrained on pictures from 0 to 1.
        is_ours = self.features_extractor_class in (*IMAGE_EXTRACTORS, FittedCombinedExtractor)
        subtracts_background = is_ours and normalize_observations == "recent"
        return make_scaler(self.observation_space, self.normalize_images, normalize_observations, subtracts_background)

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
        arguments = observation, state, episode_start, deterministic, action_masks
        actions, several, state = self._predictor(network).predict(*arguments, as_actions=True)
        return actions if several else actions.squeeze(axis=0), state

    def predict_bins(
        self, observation: Any, state: Any, episode_start: np.ndarray | None, deterministic: bool, masks: np.ndarray | None
    ) -> tuple[np.ndarray, bool, Any]:
        """:meth:`predict` up to the bins (batch, n). It also says whether there were several observations."""
        return self._predictor(None).predict(observation, state, episode_start, deterministic, masks, as_actions=False)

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

    def save(self, path: Target) -> None:
        self.policy.save(path, next(name for name, network in self.policy.named_children() if network is self))

    @classmethod
    def load(cls, path: Target, device: th.device | str = "auto", *, allow_pickle: bool = False) -> Any:
        return load_policy(None, path, device, allow_pickle)
