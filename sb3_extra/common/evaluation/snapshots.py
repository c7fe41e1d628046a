"""A policy as it was at one moment."""

import copy
from dataclasses import dataclass, field
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_extra.common.envs.layers import normalizer_statistics


@dataclass
class Snapshot:
    """The weights, with the statistics by which wrappers normalised the policy's observations at that moment.

    :param statistics: Those of ``VecNormalize``.
    :param member_statistics: Those of Gymnasium's ``NormalizeObservation`` in each environment.
    """

    steps: int
    weights: dict[str, Any]
    statistics: dict[str, Any]
    member_statistics: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "Snapshot":
        assert model.env is not None
        normalizer, members = model.get_vec_normalize_env(), model.env.unwrapped
        return cls(
            model.num_timesteps,
            {name: value.to("cpu", copy=True) for name, value in model.policy.state_dict().items()},
            {} if normalizer is None else normalizer_statistics(normalizer),
            copy.deepcopy(members.get_attr("obs_rms")) if members.has_attr("obs_rms") else [],
        )

    def restore(self, model: BaseAlgorithm) -> None:
        assert model.env is not None
        model.policy.load_state_dict(self.weights)
        if (normalizer := model.get_vec_normalize_env()) is not None:
            vars(normalizer).update(copy.deepcopy(self.statistics))
        for index, statistics in enumerate(copy.deepcopy(self.member_statistics)):
            model.env.unwrapped.env_method("set_wrapper_attr", "obs_rms", statistics, indices=index)
