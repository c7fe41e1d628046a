"""Log a model's episodes in the form that ``add_demonstrations`` reads."""

import copy
import itertools
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.envs.layers import members
from sb3_extra.common.envs.translated import FlatObservations
from sb3_extra.common.evaluation.playing import play
from sb3_extra.common.logged.sources import Step


class EpisodeLog(gym.Wrapper):
    """Keeps the episodes that have ended."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.episodes: list[list[Step]] = []

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        self._obs, self._steps = copy.deepcopy(obs), list[Step]()
        return obs, info

    def step(self, action: Any) -> Any:
        before, taken = self._obs, copy.deepcopy(action)
        obs, reward, terminated, truncated, _ = result = self.env.step(action)
        self._obs = copy.deepcopy(obs)
        self._steps.append((before, taken, float(reward), self._obs, bool(terminated), bool(truncated)))
        if terminated or truncated:
            self.episodes.append(self._steps)
        return result


def record_episodes(
    model: Any, env: VecEnv, n_episodes: int, deterministic: bool
) -> tuple[list[list[Step]], gym.Space, gym.Space]:
    """The episodes with their observation and action spaces, from beneath the ``VecEnv`` wrappers of a ``DummyVecEnv``."""
    envs, logs = members(env), []
    for index, member in enumerate(envs):
        if isinstance(member, FlatObservations):
            member.env = log = EpisodeLog(member.env)
        else:
            envs[index] = log = EpisodeLog(member)
        logs.append(log)
    play(model, env, n_episodes, deterministic)
    # Taken in turn, since the first to end would be the short ones.
    in_turn = itertools.chain(*itertools.zip_longest(*(log.episodes for log in logs)))
    return [episode for episode in in_turn if episode][:n_episodes], logs[0].observation_space, logs[0].action_space
