"""Log the episodes that are played in an environment, with what another program needs to make that environment again."""

import copy
import dataclasses
import inspect
import itertools
import json
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.envs.adapter import make_env
from sb3_extra.envs.layers import gym_layers, members
from sb3_extra.envs.masks import MASK_KEY
from sb3_extra.envs.translated import FlatObservations
from sb3_extra.envs.translation import Actions
from sb3_extra.logged.sources import Step
from sb3_extra.saving.secrets import without_secrets

#: A log is taken beneath these, so that it has the task's own form and units.
_NOT_LOGGED = (FlatObservations, gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward)
_FROM_MAKE = (gym.wrappers.PassiveEnvChecker, gym.wrappers.OrderEnforcing)


@dataclasses.dataclass
class LoggedEpisode:
    """The masks and the costs, where there are any, have an entry for the start and one for each step."""

    steps: list[Step]
    masks: list[np.ndarray | None]
    costs: list[float | None]

    def infos(self) -> dict[str, np.ndarray]:
        """In the form that Minari stores."""
        columns: dict[str, list[Any]] = {MASK_KEY: self.masks, "cost": self.costs}
        return {key: np.array(column) for key, column in columns.items() if all(part is not None for part in column)}


class EpisodeLog(gym.Wrapper):
    """Keeps the episodes that have ended.

    :param member: The environment with all its wrappers, any of which may have ``action_masks``.
    """

    def __init__(self, env: gym.Env, member: gym.Env) -> None:
        super().__init__(env)
        self.episodes: list[LoggedEpisode] = []
        self._ask_mask = member.get_wrapper_attr("action_masks") if member.has_wrapper_attr("action_masks") else None
        self._actions: Actions | None = None

    def _mask(self, info: dict[str, Any]) -> np.ndarray | None:
        """The choices of the action's discrete parts in turn."""
        if (mask := info.get(MASK_KEY) if self._ask_mask is None else self._ask_mask()) is None:
            return None
        self._actions = actions = self._actions or Actions(self.action_space, 2)
        return actions.masks([mask], 1, may_be_empty=True)[0][np.repeat(~actions.ordered, actions.sizes)].astype(np.int8)

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        self._obs, self._episode = copy.deepcopy(obs), LoggedEpisode([], [self._mask(info)], [0.0])
        return obs, info

    def step(self, action: Any) -> Any:
        before, taken, episode = self._obs, copy.deepcopy(action), self._episode
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        self._obs = copy.deepcopy(obs)
        episode.steps.append((before, taken, float(reward), self._obs, bool(terminated), bool(truncated)))
        episode.masks.append(episode.masks[-1] if terminated else self._mask(info))  # Nothing is chosen after a termination.
        episode.costs.append(float(info["cost"]) if np.size(info.get("cost", ())) == 1 else None)
        if terminated or truncated:
            self.episodes.append(episode)
        return result


def attach_logs(env: VecEnv) -> list[EpisodeLog]:
    """Put a log into each environment of a ``DummyVecEnv``."""
    envs, logs = members(env), []
    for index, member in enumerate(envs):
        above = [layer for layer in gym_layers(member) if isinstance(layer, _NOT_LOGGED)]
        if above:
            above[-1].env = log = EpisodeLog(above[-1].env, member)
        else:
            envs[index] = log = EpisodeLog(member, member)
        logs.append(log)
    return logs


def first_episodes(logs: list[EpisodeLog], n_episodes: int) -> list[LoggedEpisode]:
    """They are taken from the logs in turn, since the first to end would be the short ones."""
    in_turn = itertools.chain(*itertools.zip_longest(*(log.episodes for log in logs)))
    return [episode for episode in in_turn if episode][:n_episodes]


def spec_of(env: gym.Env) -> EnvSpec:
    """What makes this environment again, with ``***`` for each secret. A ``ValueError`` says why nothing can."""
    if (spec := env.spec) is None:
        raise ValueError("it was not made from an id")
    layers = [*gym_layers(env)][::-1]
    if env.has_wrapper_attr("atari_game"):
        env_id, arguments = env.get_wrapper_attr("atari_game")
        size = env.observation_space.shape[1:] or None  # type: ignore[index]
        return EnvSpec(spec.id, f"{make_env.__module__}:make_env", kwargs={"env_id": env_id, "image_size": size, **arguments})
    kinds = {type(layer).__name__: type(layer) for layer in layers}
    # The entry point itself puts on the wrappers that lie beneath those of `gymnasium.make`.
    n_own = next((index - 1 for index, layer in enumerate(layers) if isinstance(layer, _FROM_MAKE)), 0)
    wrappers = [dataclasses.replace(each, kwargs=without_secrets(each.kwargs)) for each in spec.additional_wrappers[:n_own]]
    for wrapper in spec.additional_wrappers[n_own:]:
        if kinds[wrapper.name] is Monitor:
            continue
        if wrapper.kwargs is None and len(inspect.signature(kinds[wrapper.name].__init__).parameters) > 2:
            raise ValueError(f"its {wrapper.name} doesn't record its arguments")
        wrappers.append(WrapperSpec(wrapper.name, wrapper.entry_point, without_secrets(wrapper.kwargs or {})))
    entry_point = spec.entry_point
    if not isinstance(entry_point, str):
        if "<" in (name := getattr(entry_point, "__qualname__", "<")) or "." in name:
            raise ValueError("it is made by a function that can't be imported")
        entry_point = f"{entry_point.__module__}:{name}"
    changes = {"entry_point": entry_point, "vector_entry_point": None, "additional_wrappers": tuple(wrappers)}
    spec = dataclasses.replace(spec, kwargs=without_secrets(spec.kwargs), **changes)  # type: ignore[arg-type]
    try:
        json.dumps(dataclasses.asdict(spec))
    except TypeError as error:
        raise ValueError(f"one of its arguments can't be written down ({error})") from error
    return spec
