"""Memory for the policies that choose among bins. It sits in their extractors, so that no network or loss knows of it."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_extra.envs.dict_obs import by_key, map_obs
from sb3_extra.fast.runtime import to_device
from sb3_extra.nets.grid_policy import GridPolicy
from sb3_extra.nets.memory import Memory, Sequences


class Recalled(NamedTuple):
    """Stands for a batch of observations whose features, memory included, have been worked out."""

    features: th.Tensor


class OverSequences(nn.Module):
    """Applies a preprocessor to each step of ``Sequences``."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, obs: Any) -> Any:
        if not isinstance(obs, Sequences):
            return obs if isinstance(obs, Recalled) else self.inner(obs)
        flat = self.inner(map_obs(lambda part: part.flatten(0, 1), obs.observations))
        n_steps = next(iter(by_key(obs.observations).values())).shape[0]
        return Sequences(map_obs(lambda part: part.unflatten(0, (n_steps, -1)), flat), obs.state, obs.rows)


class RecurrentExtractor(BaseFeaturesExtractor):
    def __init__(self, extractor: BaseFeaturesExtractor, hidden_size: int) -> None:
        memory = Memory(int(extractor.features_dim), hidden_size)
        super().__init__(extractor._observation_space, memory.output_dim)
        self.extractor, self.memory = extractor, memory

    def forward(self, obs: Any) -> th.Tensor:
        if isinstance(obs, Recalled):
            return obs.features
        if not isinstance(obs, Sequences):
            raise ValueError(
                "This policy has memory, so one observation isn't enough. Use `predict(obs, state, episode_start)`."
            )
        return self.memory(obs, self.extractor)[0]


class WithMemory(GridPolicy):
    """List this before a policy among a class's bases.

    :param lstm_hidden_size: The width of the LSTM, whose output the heads get beside the extractor's features.
    """

    def __init__(self, *args: Any, lstm_hidden_size: int = 64, **kwargs: Any) -> None:
        self.lstm_hidden_size = lstm_hidden_size
        super().__init__(*args, **kwargs)
        if not getattr(self, "share_features_extractor", True):
            raise ValueError("The actor and the critics have one memory, so `share_features_extractor` must stay True.")

    def make_preprocessor(self, normalize_observations: bool | str) -> nn.Module:
        return OverSequences(super().make_preprocessor(normalize_observations))

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return RecurrentExtractor(super().make_features_extractor(), self.lstm_hidden_size)

    @property
    def memory(self) -> Memory:
        return self.predicting_network.features_extractor.memory

    def recall(self, network: Any, sequences: Sequences) -> tuple[Recalled, th.Tensor]:
        """What stands for these observations in that network, and the state after them."""
        self.set_training_mode(False)
        recurrent = network.features_extractor
        features, state = recurrent.memory(self.preprocess(sequences), recurrent.extractor)  # type: ignore[operator]
        return Recalled(features), state

    @th.no_grad()
    def in_context(self, obs: Any, state: Any, episode_start: np.ndarray | None, network: Any = None) -> tuple[Any, Any]:
        obs = map_obs(lambda part: to_device(part, self.device) if isinstance(part, np.ndarray) else part, obs)
        state = self.memory.read_state(state, episode_start, len(next(iter(by_key(obs).values()))))
        obs, state = self.recall(
            network or self.predicting_network, Sequences.step(obs, th.as_tensor(state, device=self.device))
        )
        return obs, self.memory.public_state(state)

    def deterministic_action(self, obs: Any, masks: th.Tensor | None = None) -> Any:
        """For ``Sequences`` of one step. Returns the actions and the next state."""
        recalled, state = self.recall(self.predicting_network, obs)
        return super().deterministic_action(recalled, masks), state  # type: ignore[arg-type]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"lstm_hidden_size": self.lstm_hidden_size}
