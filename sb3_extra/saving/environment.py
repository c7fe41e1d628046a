"""What a zip records of the environment: how to make it again, and the statistics of its wrappers."""

import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_extra.common.records import record
from sb3_extra.envs.atari import game_of
from sb3_extra.envs.layers import gym_layers, gym_parts, vec_layers
from sb3_extra.saving.codec import encode, is_plain
from sb3_extra.saving.secrets import without_secrets
from sb3_extra.saving.statistics import NEUTRAL_WRAPPERS, Statistics

# gym.make puts these around whatever the entry point returns.
_FROM_MAKE = {"PassiveEnvChecker", "OrderEnforcing"}
_NOT_OF_THE_TASK = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs")


def _names(layers: Iterable[Any]) -> list[str]:
    return [type(layer).__name__ for layer in layers]


def _around_the_game(layers: list[Any]) -> list[str]:
    """The user's wrappers around an Atari game's standard preprocessing, which ends in these three at most."""
    kinds = _names(itertools.takewhile(lambda layer: "atari_game" not in vars(layer), layers))
    for standard in ("FireResetEnv", "ClipRewardEnv", "FrameStackObservation"):
        if kinds[-1:] == [standard]:
            kinds.pop()
    return [kind for kind in kinds if kind not in NEUTRAL_WRAPPERS]


def _added_wrappers(wrappers: list[Any], registered: EnvSpec) -> list[str]:
    """Those that were put on after ``gymnasium.make``, and that change the task."""
    added = itertools.takewhile(lambda kind: kind not in _FROM_MAKE, _names(wrappers))
    needless = NEUTRAL_WRAPPERS | {wrapper.name for wrapper in registered.additional_wrappers}
    return [kind for kind in added if kind not in needless]


def _changed_arguments(spec: EnvSpec, registered: EnvSpec) -> tuple[dict[str, Any], list[str]]:
    """The plain arguments that differ from the registered ones, and the names of the added ones that aren't plain."""
    arguments = {name: value for name, value in spec.kwargs.items() if name not in _NOT_OF_THE_TASK}
    # They are compared as JSON, since they may hold arrays.
    stock = [(name, encode(value)) for name, value in registered.kwargs.items() if is_plain(value)]
    changed = {name: value for name, value in arguments.items() if is_plain(value) and (name, encode(value)) not in stock}
    return changed, [name for name, value in arguments.items() if not is_plain(value) and name not in registered.kwargs]


@record
@dataclass
class SavedEnvironment:
    """
    :param id: With ``kwargs``, for ``gymnasium.make``. None if the environment wasn't made that way in this process.
    :param kwargs: Those that differ from the registered ones, with ``***`` in place of each secret.
    :param left_out: The wrappers and arguments that those two don't bring back.
    :param statistics: As they stood when the model was saved. None if the file doesn't tell.
    """

    id: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    statistics: Statistics | None = field(default=None, compare=False)

    @classmethod
    def of(cls, env: VecEnv, statistics: Statistics | None) -> "SavedEnvironment":
        if not (parts := gym_parts(env)):
            return cls(statistics=statistics)
        *inner, core = gym_layers(parts[0])
        wrappers = [*list(vec_layers(env))[:-1], *inner]
        if (game := game_of(env)) is not None:
            return cls(game[0], without_secrets(game[1]), _around_the_game([*wrappers, core]), statistics)
        if (spec := core.unwrapped.spec) is None:
            return cls(statistics=statistics)
        registered = gym.registry.get(spec.id, EnvSpec(spec.id))
        kwargs, not_plain = _changed_arguments(spec, registered)
        if isinstance(core, gym.vector.VectorEnv):  # Its limit is one of its arguments.
            limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
        else:
            limit = min((each for layer in wrappers if (each := vars(layer).get("_max_episode_steps"))), default=None)
        if limit != registered.max_episode_steps:
            kwargs["max_episode_steps"] = limit or -1
        left_out = [f"the argument `{name}`" for name in not_plain] + _added_wrappers(wrappers, registered)
        return cls(spec.id, without_secrets(kwargs), left_out, statistics)

    def named_module(self) -> str | None:
        """Any ``module:name`` in the id or the arguments, from which ``gymnasium.make`` would import the module."""
        if self.id is not None and ":" in self.id:
            return self.id
        return next(iter(re.findall(r'"([\w.]+:[^"\\/][^"]*)"', json.dumps(encode(self.kwargs)))), None)

    def normalizer(self) -> VecNormalize | None:
        """The saved ``VecNormalize`` around nothing. ``set_venv`` puts it to use."""
        return self.statistics.normalizer() if self.statistics else None
