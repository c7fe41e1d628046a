"""What a zip records of the environment: how to make it again, and the statistics of its ``VecNormalize``."""

import copy
import itertools
import json
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_extra.common.envs.layers import gym_layers, gym_parts, running_statistics, vec_layers
from sb3_extra.common.saving.codec import encode, is_plain
from sb3_extra.common.saving.records import record

# gym.make puts these around whatever the entry point returns.
_FROM_MAKE = {"PassiveEnvChecker", "OrderEnforcing"}
# These change nothing that a policy sees or earns, or they come back with the model.
_NEEDLESS = {
    *("TimeLimit", "PatchedTimeLimit", "Monitor", "RecordEpisodeStatistics", "RecordVideo", "RecordLastMask"),
    *("FlatObservations", "VecMonitor", "VecCheckNan", "VecVideoRecorder", "VecTransposeImage", "VecTranslated"),
    "VecNormalize",
}
_NOT_OF_THE_TASK = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs")
_STATISTICS = ("obs_rms", "ret_rms")
_NORMALIZER_SETTINGS = (
    *("observation_space", "action_space", "training", "gamma", "epsilon"),
    *("norm_obs", "norm_obs_keys", "clip_obs", "norm_reward", "clip_reward"),
)


@record
@dataclass
class SavedEnvironment:
    """
    :param id: With ``kwargs``, for ``gymnasium.make``. None if the environment wasn't made that way in this process.
    :param left_out: The wrappers and arguments that those two don't bring back.
    :param normalization: The settings and statistics of the ``VecNormalize``, as they stood when the model was saved.
    """

    id: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    normalization: dict[str, Any] | None = None

    @classmethod
    def of(cls, env: VecEnv) -> "SavedEnvironment":
        saved = cls()
        if (normalizer := unwrap_vec_normalize(env)) is not None:
            names = {*_STATISTICS, *_NORMALIZER_SETTINGS}
            saved.normalization = copy.deepcopy({name: part for name, part in vars(normalizer).items() if name in names})
        if not gym_parts(env) or (spec := gym_parts(env)[0].unwrapped.spec) is None:
            return saved
        stock = gym.registry.get(spec.id, gym.envs.registration.EnvSpec(spec.id))
        wrappers = list(gym_layers(gym_parts(env)[0]))[:-1]
        arguments = {name: value for name, value in spec.kwargs.items() if name not in _NOT_OF_THE_TASK}
        for name, value in arguments.items():
            if not is_plain(value):
                saved.left_out += [] if name in stock.kwargs else [f"the argument `{name}`"]
            elif name not in stock.kwargs or not is_plain(stock.kwargs[name]) or encode(value) != encode(stock.kwargs[name]):
                saved.kwargs[name] = copy.deepcopy(value)
        limits = [vars(layer)["_max_episode_steps"] for layer in wrappers if "_max_episode_steps" in vars(layer)]
        if isinstance(gym_parts(env)[0], gym.vector.VectorEnv):  # Its limit is one of its arguments.
            limits = [saved.kwargs.pop("max_episode_steps", spec.max_episode_steps)]
        if (limit := min(limits, default=None)) != stock.max_episode_steps:
            saved.kwargs["max_episode_steps"] = limit or -1
        kinds = (type(layer).__name__ for layer in [*list(vec_layers(env))[:-1], *wrappers])
        needless = _NEEDLESS | {wrapper.name for wrapper in stock.additional_wrappers}
        saved.left_out += [
            kind for kind in itertools.takewhile(lambda kind: kind not in _FROM_MAKE, kinds) if kind not in needless
        ]
        saved.id = spec.id
        return saved

    def named_module(self) -> str | None:
        """Any ``module:name`` in the id or the arguments, from which ``gymnasium.make`` would import the module."""
        if self.id is not None and ":" in self.id:
            return self.id
        return next(iter(re.findall(r'"([\w.]+:[^"\\/][^"]*)"', json.dumps(encode(self.kwargs)))), None)

    def normalizer(self) -> VecNormalize | None:
        """The saved ``VecNormalize`` around nothing, as if it had been unpickled. ``set_venv`` puts it to use."""
        if self.normalization is None:
            return None
        normalizer = object.__new__(VecNormalize)
        normalizer.__setstate__(copy.deepcopy(self.normalization))
        return normalizer

    def give_statistics(self, env: VecEnv) -> None:
        """Fill a ``VecNormalize`` that has gathered nothing, and warn where the policy would see other numbers than it did."""
        saved, normalizer = self.normalization, unwrap_vec_normalize(env)
        if saved is None:
            return
        keys = saved["norm_obs"] and saved["norm_obs_keys"]
        if normalizer is None or (normalizer.norm_obs and normalizer.norm_obs_keys) != keys:
            if saved["norm_obs"]:
                warnings.warn(
                    "The model was trained on observations that VecNormalize had scaled, and `env` doesn't scale the same "
                    "ones. Wrap it in a new VecNormalize, made as before, which then gets the model's statistics.",
                    stacklevel=2,
                )
        elif all(part.count < normalizer.num_envs + 1 for part in running_statistics(normalizer)):  # One reset at most.
            vars(normalizer).update(copy.deepcopy({name: saved[name] for name in _STATISTICS if name in saved}))
        elif saved["norm_obs"] and encode(normalizer.obs_rms) != encode(saved["obs_rms"]):
            warnings.warn(
                "The VecNormalize of `env` has other statistics than the model was saved with, and it keeps them. A new "
                "VecNormalize would get the model's own.",
                stacklevel=2,
            )


def normalizer_of(model: Any) -> VecNormalize | None:
    """The model's ``VecNormalize``, or without an environment the one that it was saved with."""
    return (
        getattr(model, "_environment", SavedEnvironment()).normalizer() if model.env is None else model.get_vec_normalize_env()
    )
