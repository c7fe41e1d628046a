"""Play evaluation episodes, with action masks where they apply."""

import inspect
from typing import Any

from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.envs.masks import has_masks


def uses_masks(model: BaseAlgorithm, env: VecEnv) -> bool:
    return "action_masks" in inspect.signature(model.predict).parameters and has_masks(env)


def play_episodes(model: BaseAlgorithm, env: VecEnv, n_episodes: int, deterministic: bool) -> tuple[list[float], list[int]]:
    """The return and the length of each episode."""
    masked = uses_masks(model, env)
    played: Any = evaluate_policy(model, env, n_episodes, deterministic, return_episode_rewards=True, use_masking=masked)  # type: ignore[arg-type]
    return [float(value) for value in played[0]], [int(length) for length in played[1]]
