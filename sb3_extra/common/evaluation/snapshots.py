"""A policy as it was at one moment, with the statistics by which wrappers normalised its observations."""

import contextlib
import copy
from dataclasses import dataclass, field
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, unwrap_vec_normalize

from sb3_extra.common.envs.layers import all_layers, normalizer_statistics


def _gym_normalizers(env: VecEnv) -> list[Any]:
    return [layer for layer in all_layers(env) if "obs_rms" in vars(layer) and not isinstance(layer, VecEnv)]


def _remote_statistics(env: VecEnv) -> list[Any]:
    with contextlib.suppress(RuntimeError):  # A3C's workers have the pipes while it trains.
        if isinstance(env.unwrapped, SubprocVecEnv) and env.unwrapped.has_attr("obs_rms"):
            return env.unwrapped.get_attr("obs_rms")
    return []


def copy_statistics(source: VecEnv, target: VecEnv) -> None:
    """Have one environment normalise its observations as another does now, or as the first of its members."""
    if target is source:
        return
    normalizer, follower = unwrap_vec_normalize(source), unwrap_vec_normalize(target)
    if normalizer is not None and follower is not None:
        vars(follower).update(normalizer_statistics(normalizer))
    own = _gym_normalizers(source)
    for statistics in ([layer.obs_rms for layer in own] or _remote_statistics(source))[:1]:
        for layer in _gym_normalizers(target):
            layer.obs_rms = layer.obs_rms if layer in own else copy.deepcopy(statistics)
        if isinstance(target.unwrapped, SubprocVecEnv):
            target.unwrapped.env_method("set_wrapper_attr", "obs_rms", statistics)


@dataclass
class Snapshot:
    """
    :param statistics: Those of ``VecNormalize``.
    :param local: Those of each of Gymnasium's ``NormalizeObservation`` in this process.
    :param remote: The same, in each process of a ``SubprocVecEnv``.
    """

    steps: int
    weights: dict[str, Any]
    statistics: dict[str, Any]
    local: list[Any] = field(default_factory=list)
    remote: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "Snapshot":
        assert model.env is not None
        normalizer = model.get_vec_normalize_env()
        return cls(
            model.num_timesteps,
            {name: value.to("cpu", copy=True) for name, value in model.policy.state_dict().items()},
            {} if normalizer is None else normalizer_statistics(normalizer),
            [copy.deepcopy(layer.obs_rms) for layer in _gym_normalizers(model.env)],
            _remote_statistics(model.env),
        )

    def restore(self, model: BaseAlgorithm) -> None:
        assert model.env is not None
        model.policy.load_state_dict(self.weights)
        if (normalizer := model.get_vec_normalize_env()) is not None:
            vars(normalizer).update(copy.deepcopy(self.statistics))
        for layer, statistics in zip(_gym_normalizers(model.env), self.local, strict=False):
            layer.obs_rms = copy.deepcopy(statistics)
        for index, statistics in enumerate(self.remote):
            model.env.unwrapped.env_method("set_wrapper_attr", "obs_rms", statistics, indices=index)
