"""The policies of A3C and REINFORCE. Zips name them by this module's path."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import policies
from stable_baselines3.common.distributions import DiagGaussianDistribution, Distribution
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn
from torch.nn import functional as F

from sb3_extra.common.nets.action_heads import ActionDistribution, ActionMap, Bernoulli, Categorical, Gaussian, flat_space
from sb3_extra.common.nets.activations import get_activation
from sb3_extra.common.nets.extractors import FittedCNN, FittedCombinedExtractor, ImpalaCNN
from sb3_extra.common.nets.observations import make_preprocessor

MIN_STD = 1e-4


class ActorCriticPolicy(policies.ActorCriticPolicy):
    """SB3's policy with the same arguments and parameter names, for any ``start``, shape and dtype of the spaces.

    ``activation_fn`` may also be a name.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] | str = nn.Tanh,
        *,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        extractor, extractor_kwargs = features_extractor_class or self.default_extractor, dict(features_extractor_kwargs or {})
        if extractor is FittedCombinedExtractor and not kwargs.get("normalize_images", True):
            extractor_kwargs["normalized_image"] = True
        super().__init__(
            observation_space,
            flat_space(action_space),
            lr_schedule,
            [] if net_arch is None and extractor in (FittedCNN, ImpalaCNN, NatureCNN) else net_arch,
            get_activation(activation_fn),
            features_extractor_class=extractor,
            features_extractor_kwargs=extractor_kwargs,
            **kwargs,
        )
        self.action_space = action_space
        self.preprocess = make_preprocessor(observation_space, self.normalize_images)
        self.action_map = ActionMap(action_space, self.squash_output)
        self._is_binary = isinstance(action_space, spaces.MultiBinary)
        self._sizes: list[int] = np.ravel(getattr(action_space, "nvec", getattr(action_space, "n", []))).tolist()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        data = super()._get_constructor_parameters() | {"share_features_extractor": self.share_features_extractor}
        return {name: value for name, value in data.items() if value is not None}

    def _head(self, latent_pi: th.Tensor) -> ActionDistribution:
        output = self.action_net(latent_pi)
        if self._is_binary:
            return Bernoulli(output)
        return Categorical(output, self._sizes) if self._sizes else Gaussian(output, self.log_std)

    def _latent_pi(self, obs: PyTorchObs) -> th.Tensor:
        return self.mlp_extractor.forward_actor(self.pi_features_extractor(self.preprocess(obs)))

    def extract_features(  # type: ignore[override]
        self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor | None = None
    ) -> th.Tensor | tuple[th.Tensor, th.Tensor]:
        inputs = self.preprocess(obs)
        if self.share_features_extractor:
            return (self.features_extractor if features_extractor is None else features_extractor)(inputs)
        return self.pi_features_extractor(inputs), self.vf_features_extractor(inputs)

    def get_distribution(self, obs: PyTorchObs) -> Distribution:
        return self._get_action_dist_from_latent(self._latent_pi(obs))

    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        return self.value_net(self.mlp_extractor.forward_critic(self.vf_features_extractor(self.preprocess(obs))))

    def evaluate_actions(self, obs: PyTorchObs, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        """Values, log-probabilities and entropies, for raw actions: unclipped, and counted from 0."""
        if self.use_sde:
            return super().evaluate_actions(obs, actions)
        features = self.extract_features(obs)
        pi_features, vf_features = features if isinstance(features, tuple) else (features, features)
        head = self._head(self.mlp_extractor.forward_actor(pi_features))
        log_prob, entropy = head.score(actions.reshape(len(actions), -1))
        return self.value_net(self.mlp_extractor.forward_critic(vf_features)), log_prob, entropy

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        latent = self._latent_pi(observation)
        if not self.use_sde:
            return self._head(latent).mode() if deterministic else self._head(latent).sample()
        if not deterministic:
            return self._get_action_dist_from_latent(latent).sample()
        return self.action_net(latent).tanh() if self.squash_output else self.action_net(latent)

    def deterministic_action(self, obs: PyTorchObs) -> th.Tensor:
        """The actions of ``predict(obs, deterministic=True)`` for a batch, in torch operations alone."""
        return self.action_map(self._predict(obs, deterministic=True))

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            return super().predict(observation)  # SB3 explains that this is the result of Gymnasium's reset().
        if self.training:
            self.set_training_mode(False)
        obs, is_batch = self.obs_to_tensor(observation)
        with th.no_grad():
            actions = self.action_map(self._predict(obs, deterministic)).cpu().numpy()
        return (actions if is_batch else actions.squeeze(axis=0)), state


class ActorCriticCnnPolicy(ActorCriticPolicy):
    """For images of any size."""

    default_extractor = FittedCNN


class MultiInputActorCriticPolicy(ActorCriticPolicy):
    """For Dict observations."""

    default_extractor = FittedCombinedExtractor


class StateDependentStdPolicy(ActorCriticPolicy):
    """A Gaussian policy whose mean is a tanh stretched to the action bounds, and whose spread depends on the state.

    The standard deviation is softplus(head) + 1e-4 in the action's own units, and starts at exp(``log_std_init``).
    The default extractor follows the observation space. SB3's A2C and PPO take this class as their ``policy``.
    """

    centre: th.Tensor
    radius: th.Tensor

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, *args: Any, **kwargs: Any
    ) -> None:
        if not isinstance(action_space, spaces.Box) or not action_space.is_bounded():
            raise ValueError(f"StateDependentStdPolicy needs a bounded Box of actions, not {action_space}. Use MlpPolicy.")
        if kwargs.get("use_sde"):
            raise ValueError("StateDependentStdPolicy has its own spread. Leave out `use_sde`, or use MlpPolicy.")
        if kwargs.get("features_extractor_class") is None:
            if isinstance(observation_space, spaces.Dict):
                kwargs["features_extractor_class"] = FittedCombinedExtractor
            elif is_image_space(observation_space, normalized_image=not kwargs.get("normalize_images", True)):
                kwargs["features_extractor_class"] = FittedCNN
        super().__init__(observation_space, action_space, lr_schedule, *args, **kwargs)
        low, high = (th.tensor(bound, dtype=th.float32).flatten() for bound in (action_space.low, action_space.high))
        self.register_buffer("centre", (high + low) / 2, persistent=False)
        self.register_buffer("radius", (high - low) / 2, persistent=False)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        self.std_net = nn.Linear(self.mlp_extractor.latent_dim_pi, len(self.log_std))
        del self.log_std
        self.init_weights(self.std_net, gain=0.01)
        std = math.exp(self.log_std_init)
        nn.init.constant_(self.std_net.bias, std + math.log(-math.expm1(-std)))  # The inverse of softplus.
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _head(self, latent_pi: th.Tensor) -> Gaussian:
        mean = th.addcmul(self.centre, self.radius, self.action_net(latent_pi).tanh())
        return Gaussian(mean, (F.softplus(self.std_net(latent_pi)) + MIN_STD).log())

    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Distribution:
        assert isinstance(self.action_dist, DiagGaussianDistribution)
        head = self._head(latent_pi)
        return self.action_dist.proba_distribution(head.mean, head.log_std)
