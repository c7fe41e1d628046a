"""Score a model on a copy of its own environment."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecVideoRecorder, unwrap_vec_normalize

from sb3_extra.common.envs.layers import gym_layers, log_writers, members, vec_layers

# Atari's 30 minutes of play. It ends the evaluation of a policy that would never lose.
MAX_EPISODE_STEPS = 27_000


def reward_threshold(env: VecEnv) -> float | None:
    """The score at which the task counts as solved, unless a wrapper has changed what scores mean."""
    if members(env):
        layers = list(gym_layers(members(env)[0]))
        monitor = next((index for index, layer in enumerate(layers) if isinstance(layer, Monitor)), 0)
        if any(isinstance(layer, gym.RewardWrapper | gym.wrappers.NormalizeReward) for layer in layers[monitor:]):
            return None
        spec = layers[-1].spec
    else:
        spec = env.get_attr("spec", [0])[0] if env.has_attr("spec") else None
    return None if spec is None or spec.reward_threshold is None else float(spec.reward_threshold)


def copy_for_evaluation(env: VecEnv) -> VecEnv | None:
    """An independent copy that writes no logs, to be reset before use. None if there can't be one."""
    inner = [layer for member in members(env) for layer in gym_layers(member)]
    if not inner or env.render_mode == "human" or any(isinstance(layer, gym.wrappers.RecordVideo) for layer in inner):
        return None
    memo: dict[int, Any] = dict.fromkeys(map(id, log_writers(env)))
    clone = None
    try:
        for layer in reversed(list(vec_layers(env))):
            if isinstance(layer, VecVideoRecorder):
                continue
            # Attribute by attribute: a wrapper's __getattr__ and VecNormalize's __getstate__ both defeat deepcopy.
            state = dict(vars(layer))
            kept = {"class_attributes": state.pop("class_attributes"), "venv": clone} if state.pop("venv", None) else {}
            clone = object.__new__(type(layer))
            vars(clone).update(copy.deepcopy(state, memo), **kept)
    except Exception:  # A simulator's handle can refuse to be copied in any way that it likes.
        return None
    return clone


class _StepCap(gym.Wrapper):
    """A time limit that reports the cut episode as ``Monitor`` would."""

    steps, total = 0, 0.0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.steps, self.total = 0, 0.0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.steps, self.total = self.steps + 1, self.total + float(reward)
        if self.steps >= MAX_EPISODE_STEPS and not (terminated or truncated):
            truncated, info = True, {**info, "episode": {"r": self.total, "l": self.steps}}
        return obs, reward, terminated, truncated, info


Player = Callable[[int], tuple[list[float], list[int]]]


@contextlib.contextmanager
def player(model: BaseAlgorithm, seed: int, use_masks: bool) -> Iterator[Player | None]:
    """A function that plays n deterministic episodes and gives their returns and lengths.

    Each use takes a new copy, so normalising wrappers are up to date. None if the environment can't be copied.
    """
    assert model.env is not None
    env = copy_for_evaluation(model.env)
    if env is None:
        yield None
        return
    for index, member in enumerate(members(env)):
        members(env)[index] = _StepCap(member)
    if (normalizer := unwrap_vec_normalize(env)) is not None:
        normalizer.training = normalizer.norm_reward = False
    env.seed(seed)

    def play(n_episodes: int) -> Any:
        return evaluate_policy(model, env, n_episodes, return_episode_rewards=True, warn=False, use_masking=use_masks)  # type: ignore[arg-type]

    with contextlib.closing(env):
        yield play
