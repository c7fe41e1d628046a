"""SDAC's policies."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, get_actor_critic_arch
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_extra.common.checks import check_int
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.exploration.novelty import Novelty
from sb3_extra.nets.activations import get_activation
from sb3_extra.nets.extractors import FittedCNN, FittedCombinedExtractor
from sb3_extra.nets.grid_policy import GridPolicy
from sb3_extra.nets.recurrent import WithMemory
from sb3_extra.rl.support import AtomWeights, Support
from sb3_extra.sdac.embedding import make_embedding
from sb3_extra.sdac.networks import Actor, Critics
from sb3_extra.sdac.sampling import central_bins, draw, draw_whole


class SDACPolicy(GridPolicy):
    """The actor, the critics, their targets, the atoms and the observation scaling.

    :param net_arch: Hidden widths, as a list or as ``dict(pi=[...], qf=[...])``.
    :param n_critics: Of several, the worse view counts.
    :param share_features_extractor: One extractor, trained by the critics, serves the actor too.

    The arguments from ``n_bins`` on are set by :class:`SDAC`.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    #: The size of one unit of ``terminal_bonus``. It is a tensor, so that a recorded update follows it.
    reward_unit: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] | str = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        share_features_extractor: bool = True,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        n_bins: int = 51,
        n_atoms: int = 101,
        action_embedding: str = "square_wave",
        layer_norm: bool = False,
        normalize_observations: bool | str = False,
        temperature: float = 0.01,
        n_critics: int = 2,
        ordered: Sequence[bool] = (),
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
        self.net_arch = [128, 128] if net_arch is None else net_arch
        self.activation_fn = get_activation(activation_fn)
        self.share_features_extractor = share_features_extractor
        self.n_bins, self.n_atoms, self.action_embedding = n_bins, n_atoms, action_embedding
        self.layer_norm, self.normalize_observations = layer_norm, normalize_observations
        self.temperature, self.n_critics = temperature, n_critics
        check_int("n_critics", self.n_critics, 1)

        self.grid = ActionGrid(action_space, n_bins, continuous=action_embedding == "value")
        self.max_entropy = float(np.log(self.grid.sizes).sum()) or 1.0
        self.ordered, self.embedding = ordered, make_embedding(self.grid, action_embedding, ordered)
        self.support = Support(n_atoms)
        self.register_buffer("reward_unit", th.ones(()), persistent=False)
        self.preprocess = self.make_preprocessor(normalize_observations)
        pi, qf = get_actor_critic_arch(list(self.net_arch) if isinstance(self.net_arch, tuple) else self.net_arch)
        extractor = self.make_features_extractor()
        n_features = int(extractor.features_dim)
        is_published, widths = action_embedding != "value", [n_features, *qf, n_atoms]
        self.critic = Critics(
            extractor, widths, self.embedding.output_dim, self.activation_fn, n_critics, layer_norm, is_published
        )
        extractor = extractor if share_features_extractor else self.make_features_extractor()
        self.actor = Actor(extractor, [n_features, *pi], self.grid, self.activation_fn, None if is_published else temperature)
        self.novelty = Novelty(n_features)
        self.actor_target, self.critic_target = copy.deepcopy((self.actor, self.critic))
        self._finish()
        self.actor_optimizer, self.critic_optimizer = (
            self.optimizer_class(self.own_parameters(network), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
            for network in (self.actor, self.critic)
        )

    def own_parameters(self, network: nn.Module) -> list[nn.Parameter]:
        """A shared extractor belongs to the critics."""
        borrowed = (
            network.features_extractor.parameters() if isinstance(network, Actor) and self.share_features_extractor else []
        )
        skipped = set(borrowed)
        return [parameter for parameter in network.parameters() if parameter not in skipped]

    def atom_weights(self) -> list[AtomWeights]:
        return self.critic.atom_weights() + self.critic_target.atom_weights()

    def logits(self, actor: Actor, obs: PyTorchObs, masks: th.Tensor | None = None) -> th.Tensor:
        self.set_training_mode(False)
        return actor(actor.features_extractor(self.preprocess(obs)), self.grid.spread(masks))

    def choose_bins(
        self, obs: PyTorchObs, deterministic: bool, masks: th.Tensor | None = None, network: Any = None
    ) -> th.Tensor:
        actor = network or self.predicting_network
        logits = self.logits(actor, obs, masks)
        if deterministic:
            return central_bins(logits, actor.shallow_dip()) if self.grid.is_continuous else logits.argmax(-1)
        return self._draw(logits, None)

    def sample_bins(self, obs: PyTorchObs, masks: th.Tensor | None, levels: th.Tensor) -> th.Tensor:
        """The bins at these levels (batch, n) of the CDF of the actor that is being trained."""
        return self._draw(self.logits(self.actor, obs, masks), levels)

    def _draw(self, logits: th.Tensor, levels: th.Tensor | None) -> th.Tensor:
        return (draw if self.grid.is_continuous else draw_whole)(logits.softmax(-1), levels)

    @property
    def predicting_network(self) -> Actor:
        return self.actor_target

    def _trained_networks(self) -> list[nn.Module]:
        return [self.actor, self.critic]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return self._arguments_of(SDACPolicy)


class CnnPolicy(SDACPolicy):
    default_extractor = FittedCNN


class MultiInputPolicy(SDACPolicy):
    default_extractor = FittedCombinedExtractor


class MlpLstmPolicy(WithMemory, SDACPolicy):
    pass


class CnnLstmPolicy(WithMemory, CnnPolicy):
    pass


class MultiInputLstmPolicy(WithMemory, MultiInputPolicy):
    pass


MlpPolicy = SDACPolicy
