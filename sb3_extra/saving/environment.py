"""What a zip records of the environment: how to make it again, and the statistics of its wrappers."""

import itertools
import json
import re
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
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


def _around_the_game(layers: list[Any]) -> list[str]:
    """The user's wrappers around an Atari game's standard preprocessing, which ends in these three at most."""
    kinds = [type(layer).__name__ for layer in itertools.takewhile(lambda layer: "atari_game" not in vars(layer), layers)]
    for standard in ("FireResetEnv", "ClipRewardEnv", "FrameStackObservation"):
        if kinds[-1:] == [standard]:
            kinds.pop()
    return [kind for kind in kinds if kind not in NEUTRAL_WRAPPERS]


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
        saved = cls(statistics=statistics)
        if (game := game_of(env) if gym_parts(env) else None) is not None:
            layers = [*list(vec_layers(env))[:-1], *gym_layers(gym_parts(env)[0])]
            return cls(game[0], without_secrets(game[1]), _around_the_game(layers), statistics)
        if not gym_parts(env) or (spec := gym_parts(env)[0].unwrapped.spec) is None:
            return saved
        stock = gym.registry.get(spec.id, gym.envs.registration.EnvSpec(spec.id))
        wrappers = list(gym_layers(gym_parts(env)[0]))[:-1]
        arguments = {name: value for name, value in spec.kwargs.items() if name not in _NOT_OF_THE_TASK}
        for name, value in arguments.items():
            if not is_plain(value):
                saved.left_out += [] if name in stock.kwargs else [f"the argument `{name}`"]
            elif name not in stock.kwargs or not is_plain(stock.kwargs[name]) or encode(value) != encode(stock.kwargs[name]):
                saved.kwargs |= without_secrets({name: value})
        limits = [vars(layer)["_max_episode_steps"] for layer in wrappers if "_max_episode_steps" in vars(layer)]
        if isinstance(gym_parts(env)[0], gym.vector.VectorEnv):  # Its limit is one of its arguments.
            limits = [saved.kwargs.pop("max_episode_steps", spec.max_episode_steps)]
        if (limit := min(limits, default=None)) != stock.max_episode_steps:
            saved.kwargs["max_episode_steps"] = limit or -1
        kinds = (type(layer).__name__ for layer in [*list(vec_layers(env))[:-1], *wrappers])
        needless = NEUTRAL_WRAPPERS | {wrapper.name for wrapper in stock.additional_wrappers}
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
        """The saved ``VecNormalize`` around nothing. ``set_venv`` puts it to use."""
        return self.statistics.normalizer() if self.statistics else None
