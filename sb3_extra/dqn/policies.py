"""The policies of the DQN family."""

import copy
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3 import dqn as sb3_dqn
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_extra.dqn.networks import Head, QNetwork, best_bins
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.nets.activations import get_activation
from sb3_extra.nets.extractors import IMAGE_EXTRACTORS, FittedCNN, FittedCombinedExtractor
from sb3_extra.nets.grid_policy import GridPolicy
from sb3_extra.nets.recurrent import WithMemory
from sb3_extra.rl.support import Support, ValueUnit


class DQNPolicy(GridPolicy):
    """A Q-network and its target. It takes the arguments of SB3's, and those from ``dueling`` on are set by :class:`DQN`."""

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] | str = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        dueling: bool = False,
        noisy_std: float | None = None,
        distribution: str | None = None,
        n_atoms: int = 1,
        normalize_observations: bool | str = False,
        default_width: int = 64,
        cvar: float = 1.0,
        layer_norm: bool = False,
        normalize_returns: bool = False,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or self.default_extractor,
            features_extractor_kwargs,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        if net_arch is None:
            net_arch = [] if self.features_extractor_class in IMAGE_EXTRACTORS else [default_width] * 2
        if isinstance(net_arch, dict):
            if set(net_arch) != {"qf"}:
                raise ValueError(f"DQN has a Q-network alone, so `net_arch` is a list or dict(qf=[...]), not {net_arch}.")
            net_arch = net_arch["qf"]
        self.net_arch, self.activation_fn, self.default_width = list(net_arch), get_activation(activation_fn), default_width
        self.dueling, self.noisy_std, self.distribution, self.n_atoms = dueling, noisy_std, distribution, n_atoms
        self.normalize_observations, self.cvar, self.layer_norm = normalize_observations, cvar, layer_norm

        self.grid = ActionGrid(action_space)
        self.support = Support(n_atoms) if distribution == "categorical" else None
        self.normalize_returns, self.unit = normalize_returns, ValueUnit() if normalize_returns else None
        self.preprocess = self.make_preprocessor(normalize_observations)
        self.q_net = self.make_q_net()
        self.q_net_target = copy.deepcopy(self.q_net, {id(part): part for part in (self.preprocess, self.support, self.unit)})
        self._finish()
        self.optimizer = self.optimizer_class(self.q_net.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def make_q_net(self) -> QNetwork:
        return QNetwork(
            self.preprocess,
            self.make_features_extractor(),
            self.net_arch,
            self.activation_fn,
            self.grid,
            self.n_atoms,
            self.support,
            self.dueling,
            self.noisy_std,
            self.layer_norm,
            self.unit,
        )

    def choose_bins(
        self, obs: PyTorchObs, deterministic: bool, masks: th.Tensor | None = None, network: Any = None
    ) -> th.Tensor:
        return best_bins(self, network or self.q_net, Head(self.grid, self.support, self.cvar), not deterministic, obs, masks)

    def _trained_networks(self) -> list[nn.Module]:
        return [self.q_net]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return self._arguments_of(DQNPolicy)


class CnnPolicy(DQNPolicy):
    default_extractor = FittedCNN


class MultiInputPolicy(DQNPolicy):
    default_extractor = FittedCombinedExtractor


class MlpLstmPolicy(WithMemory, DQNPolicy):
    pass


class CnnLstmPolicy(WithMemory, CnnPolicy):
    pass


class MultiInputLstmPolicy(WithMemory, MultiInputPolicy):
    pass


MlpPolicy = DQNPolicy
_COUNTERPARTS: dict[type[BasePolicy], type[BasePolicy]] = {
    sb3_dqn.MlpPolicy: MlpPolicy,
    sb3_dqn.CnnPolicy: CnnPolicy,
    sb3_dqn.MultiInputPolicy: MultiInputPolicy,
}


def our_policy(policy_class: type[BasePolicy]) -> type[BasePolicy]:
    """The class that stands in for one of SB3's own. Any other stands for itself."""
    return _COUNTERPARTS.get(policy_class, policy_class)


def builds_our_network(policy_class: type[BasePolicy]) -> bool:
    return issubclass(policy_class, DQNPolicy) and policy_class.make_q_net is DQNPolicy.make_q_net
