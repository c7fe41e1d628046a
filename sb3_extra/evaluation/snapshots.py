"""A policy as it was at one moment."""

from dataclasses import dataclass
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_extra.saving.statistics import Statistics


@dataclass
class Snapshot:
    """The weights, with the statistics by which wrappers normalised the policy's observations at that moment."""

    steps: int
    weights: dict[str, Any]
    statistics: Statistics

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "Snapshot":
        assert model.env is not None
        weights = {name: value.to("cpu", copy=True) for name, value in model.policy.state_dict().items()}
        return cls(model.num_timesteps, weights, Statistics.of(model.env))

    def restore(self, model: BaseAlgorithm) -> None:
        assert model.env is not None
        state = model.policy.state_dict()  # It carries the versions of the layers.
        state.update(self.weights)
        model.policy.load_state_dict(state)
        self.statistics.put_into(model.env)
