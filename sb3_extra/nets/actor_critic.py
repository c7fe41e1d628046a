"""The policies of A3C and REINFORCE. Zips name them by this module's path."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import policies
from stable_baselines3.common.distributions import DiagGaussianDistribution, Distribution
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn
from torch.nn import functional as F

from sb3_extra.envs.dict_obs import by_key, space_parts
from sb3_extra.nets.action_heads import ActionMap, Bernoulli, Categorical, Gaussian, flat_space
from sb3_extra.nets.activations import get_activation
from sb3_extra.nets.extractors import IMAGE_EXTRACTORS, FittedCNN, FittedCombinedExtractor
from sb3_extra.nets.memory import Memory, Sequences
from sb3_extra.nets.obs_scaler import make_scaler
from sb3_extra.nets.predicting import Predictor
from sb3_extra.nets.units import ActionUnit, ValueUnit
from sb3_extra.saving.policy_files import StoredPolicy

MIN_STD = 1e-4
#: Each argument that turns on a kind of scaling, and the policy's part that does it.
NORMALIZATIONS = {
    "normalize_observations": "preprocess",
    "normalize_returns": "value_unit",
    "normalize_actions": "action_unit",
}


class ActorCriticPolicy(StoredPolicy, policies.ActorCriticPolicy):
    """SB3's policy with the same arguments and parameter names, for any ``start``, shape and dtype of the spaces.

    ``activation_fn`` may also be a name. A3C and REINFORCE set the three ``normalize_`` arguments, and keep the statistics.

    :param lstm_hidden_size: Gives the policy a memory. Its torch methods then take :class:`Sequences` for observations.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    default_lstm_size: ClassVar[int | None] = None
    preprocess: nn.Module
    value_unit: ValueUnit | None
    action_unit: ActionUnit | None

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
        normalize_observations: bool | str = False,
        normalize_returns: bool = False,
        normalize_actions: bool = False,
        lstm_hidden_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.lstm_hidden_size = self.default_lstm_size if lstm_hidden_size is None else lstm_hidden_size
        if self.lstm_hidden_size is not None and not kwargs.get("share_features_extractor", True):
            raise ValueError("The actor and the critic share one memory, so leave `share_features_extractor` on.")
        extractor, extractor_kwargs = features_extractor_class or self.default_extractor, dict(features_extractor_kwargs or {})
        if extractor is FittedCombinedExtractor and not kwargs.get("normalize_images", True):
            extractor_kwargs["normalized_image"] = True
        super().__init__(
            observation_space,
            flat_space(action_space),
            lr_schedule,
            [] if net_arch is None and extractor in IMAGE_EXTRACTORS else net_arch,
            get_activation(activation_fn),
            features_extractor_class=extractor,
            features_extractor_kwargs=extractor_kwargs,
            **kwargs,
        )
        self.action_space = action_space
        self.action_map = ActionMap(action_space, self.squash_output)
        self.use_shortcuts(True)
        self._is_binary = isinstance(action_space, spaces.MultiBinary)
        self._sizes: list[int] = np.ravel(getattr(action_space, "nvec", getattr(action_space, "n", []))).tolist()
        self.normalize_observations, self.normalize_returns = normalize_observations, normalize_returns
        self.normalize_actions = normalize_actions and hasattr(self, "log_std") and not self.use_sde
        for name, part in NORMALIZATIONS.items():
            setattr(self, part, self._make_scaling(name))
        if self.action_unit is not None and "log_std_init" not in kwargs:
            self.log_std.data.copy_((self.action_unit.radius / 2).log())
        if normalize_observations and self.ortho_init and not list(self.features_extractor.parameters()):
            self._spread_first_layers()

    def use_shortcuts(self, enabled: bool) -> None:
        """Say whether ``predict`` may run from recordings, and drop those that it has."""
        # No recording follows gSDE's noise, which is a new tensor at each draw, or float64 actions from a GPU to the CPU.
        leaves_device = self.device.type != "cpu" and self.action_map.dtype == th.float64
        self._uses_shortcuts = enabled and not self.use_sde and not leaves_device
        self._predictor: Predictor | None = None

    def _make_scaling(self, name: str) -> nn.Module | None:
        if name == "normalize_observations":
            return make_scaler(self.observation_space, self.normalize_images, self.normalize_observations)
        if not getattr(self, name):
            return None
        return ValueUnit() if name == "normalize_returns" else ActionUnit(self.action_space)  # type: ignore[arg-type]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Weights that were trained with no scaling, such as those of SB3's A2C, turn it off, since it would ruin them."""
        for name, part in NORMALIZATIONS.items():
            is_missing = not any(key.startswith(f"{prefix}{part}.") for key in state_dict)
            has_statistics = (module := self._modules.get(part)) is not None and module.state_dict()
            if has_statistics and is_missing and f"{prefix}action_net.weight" in state_dict:
                setattr(self, name, False)
                setattr(self, part, (module := self._make_scaling(name)) and module.to(self.device))
        super()._load_from_state_dict(state_dict, prefix, *args)

    @th.no_grad()
    def _spread_first_layers(self) -> None:
        """Make the units bend at different places within the standardised inputs.

        From SB3's start, with no biases and small weights for few inputs, a tanh network is an odd and nearly linear
        function. It then fails to learn a value as symmetric as a pendulum's.
        """
        n_inputs = sum(math.prod(part.shape or ()) for part in space_parts(self.observation_space).values())
        for net in (getattr(self.mlp_extractor, name, []) for name in ("policy_net", "value_net")):
            if len(net) and isinstance(layer := net[0], nn.Linear):
                layer.weight /= (layer.weight.square().mean() * n_inputs).sqrt()
                layer.bias.normal_()

    def _build(self, lr_schedule: Schedule) -> None:
        self.memory = None if self.lstm_hidden_size is None else Memory(self.features_dim, self.lstm_hidden_size)
        if self.memory is not None:
            self.features_dim = self.memory.output_dim
        super()._build(lr_schedule)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        data = super()._get_constructor_parameters() | {"share_features_extractor": self.share_features_extractor}
        data |= {name: getattr(self, name) or None for name in (*NORMALIZATIONS, "lstm_hidden_size")}
        return {name: value for name, value in data.items() if value is not None}

    def _features(self, obs: Any, extractor: nn.Module) -> tuple[th.Tensor, th.Tensor | None]:
        """The features, and the memory's next state."""
        if self.memory is None:
            return extractor(self.preprocess(obs)), None
        if not isinstance(obs, Sequences):
            raise ValueError("A policy with memory takes Sequences here. Call `predict`, and train it with A3C or REINFORCE.")
        return self.memory(obs, lambda batch: extractor(self.preprocess(batch)))

    def _head(self, latent_pi: th.Tensor, masks: th.Tensor | None = None) -> Bernoulli | Categorical | Gaussian:
        output = self.action_net(latent_pi)
        if self._is_binary:
            return Bernoulli(output, masks)
        if self._sizes:
            return Categorical(output, self._sizes, masks)
        return Gaussian(output if self.action_unit is None else self.action_unit(output), self.log_std)

    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Distribution:
        if not isinstance(self.action_dist, DiagGaussianDistribution):
            return super()._get_action_dist_from_latent(latent_pi)
        head: Any = self._head(latent_pi)
        return self.action_dist.proba_distribution(head.mean, head.log_std)

    def _in_task_units(self, values: th.Tensor) -> th.Tensor:
        return values if self.value_unit is None else self.value_unit(values)

    def extract_features(  # type: ignore[override]
        self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor | None = None
    ) -> th.Tensor | tuple[th.Tensor, th.Tensor]:
        if self.share_features_extractor:
            return self._features(obs, self.features_extractor if features_extractor is None else features_extractor)[0]
        inputs = self.preprocess(obs)
        return self.pi_features_extractor(inputs), self.vf_features_extractor(inputs)

    def forward(self, obs: th.Tensor, deterministic: bool = False) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        actions, values, log_probs = super().forward(obs, deterministic)
        return actions, self._in_task_units(values), log_probs

    def get_distribution(self, obs: PyTorchObs) -> Distribution:
        features, _ = self._features(obs, self.pi_features_extractor)
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(features))

    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        return self._values(self._features(obs, self.vf_features_extractor)[0])

    def _values(self, features: th.Tensor) -> th.Tensor:
        return self._in_task_units(self.value_net(self.mlp_extractor.forward_critic(features)))

    def _values_and_head(self, obs: PyTorchObs, masks: th.Tensor | None = None) -> tuple[th.Tensor, Any]:
        features = self.extract_features(obs)
        pi_features, vf_features = features if isinstance(features, tuple) else (features, features)
        head = self._head(self.mlp_extractor.forward_actor(pi_features), masks)
        return self._values(vf_features), head

    def evaluate_actions(
        self, obs: PyTorchObs, actions: th.Tensor, action_masks: th.Tensor | None = None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        """Values, log-probabilities and entropies, for raw actions: unclipped, and counted from 0."""
        if self.use_sde:
            values, log_probs, entropies = super().evaluate_actions(obs, actions)
            return self._in_task_units(values), log_probs, entropies
        values, head = self._values_and_head(obs, action_masks)
        log_probs, entropies = head.score(actions.reshape(len(actions), -1))
        return values, log_probs, entropies

    def evaluate_clipped_actions(self, obs: PyTorchObs, actions: th.Tensor) -> tuple[th.Tensor, ...]:
        """With ``normalize_actions``: flat values, log-probabilities after clipping, entropies, and the means' overshoot."""
        unit: Any = self.action_unit
        values, head = self._values_and_head(obs)
        return values.flatten(), *head.score_clipped(actions, unit.low, unit.high), unit.overshoot(head.mean)

    def _choose(self, features: th.Tensor, deterministic: bool, masks: th.Tensor | None) -> th.Tensor:
        latent = self.mlp_extractor.forward_actor(features)
        if not self.use_sde:
            head = self._head(latent, masks)
            return head.mode() if deterministic else head.sample()
        if not deterministic:
            return self._get_action_dist_from_latent(latent).sample()
        return self.action_net(latent).tanh() if self.squash_output else self.action_net(latent)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        return self._choose(self._features(observation, self.pi_features_extractor)[0], deterministic, None)

    def choose(self, obs: Any, deterministic: bool, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor | None]:
        """Raw actions, and the memory's next state."""
        if masks is None and self.memory is None:  # A subclass may have its own.
            return self._predict(obs, deterministic), None
        features, state = self._features(obs, self.pi_features_extractor)
        return self._choose(features, deterministic, masks), state

    def deterministic_action(self, obs: Any, masks: th.Tensor | None = None) -> Any:
        """``predict(obs, deterministic=True)`` for a batch, in torch operations alone. A memory's next state comes second."""
        actions, state = self._answer(True, obs, masks)
        return actions if state is None else (actions, state)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        if (predictor := self._predictor) is None:
            predictor = self._predictor = Predictor(self, self._uses_shortcuts)
        obs, several = predictor.read(observation)
        n_rows = len(next(iter(by_key(obs).values()))) if several else 1
        masks = None if action_masks is None else np.array(action_masks, bool).reshape(n_rows, -1)
        if self.lstm_hidden_size is not None:
            obs = Sequences.step(obs, self.memory.read_state(state, episode_start, n_rows))  # type: ignore[union-attr]
        with predictor.lock:
            actions, next_state = predictor.shortcuts_for(n_rows).forward(self._answer, bool(deterministic))(obs, masks)
            actions, state = actions.cpu().numpy().copy(), state if next_state is None else Memory.public_state(next_state)
        return actions if several else actions.squeeze(axis=0), state

    def _answer(self, deterministic: bool, obs: Any, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor | None]:
        raw, state = self.choose(obs, deterministic, masks)
        return self.action_map(raw), state


class ActorCriticCnnPolicy(ActorCriticPolicy):
    """For images of any size."""

    default_extractor = FittedCNN


class MultiInputActorCriticPolicy(ActorCriticPolicy):
    """For Dict observations."""

    default_extractor = FittedCombinedExtractor


class ActorCriticLstmPolicy(ActorCriticPolicy):
    default_lstm_size = 64


class ActorCriticCnnLstmPolicy(ActorCriticLstmPolicy):
    default_extractor = FittedCNN


class MultiInputActorCriticLstmPolicy(ActorCriticLstmPolicy):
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

    def _head(self, latent_pi: th.Tensor, masks: th.Tensor | None = None) -> Gaussian:
        mean = th.addcmul(self.centre, self.radius, self.action_net(latent_pi).tanh())
        return Gaussian(mean, (F.softplus(self.std_net(latent_pi)) + MIN_STD).log())
