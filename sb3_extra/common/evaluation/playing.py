"""Play episodes and score them in the task's own units, on a copy of a model's environment or on any other."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper, VecMonitor, VecNormalize, VecVideoRecorder

from sb3_extra.common.envs.copies import CopyError, copy_env
from sb3_extra.common.envs.idle import IDLE_KEY
from sb3_extra.common.envs.layers import all_layers, cores, source_of, vec_layers
from sb3_extra.common.envs.masks import has_masks
from sb3_extra.common.evaluation.units import freeze, has_own_reward, tallied

# Atari's 30 minutes of play. It ends the evaluation of a policy that would never lose.
MAX_EPISODE_STEPS = 27_000

Player = Callable[..., tuple[list[float], list[int]]]


def _spec(env: VecEnv) -> Any:
    core: Any = next(iter(cores(env)), env.unwrapped)
    if getattr(core, "spec", None):
        return core.spec
    if isinstance(core, SubprocVecEnv | gym.vector.AsyncVectorEnv):
        # A worker dies when it sends a spec that holds a lambda, so take the id from `<TimeLimit<CartPoleEnv<CartPole-v1>>>`.
        text = (core.env_method if isinstance(core, SubprocVecEnv) else core.call)("__str__")[0]
        return gym.registry.get(text.rstrip(">").rpartition("<")[2])
    return env.get_attr("spec", [0])[0] if env.has_attr("spec") else None


def reward_threshold(env: VecEnv) -> float | None:
    """The score at which the task counts as solved, unless a wrapper has made another task of it."""
    threshold = getattr(_spec(env), "reward_threshold", None)
    return None if threshold is None or has_own_reward(env) else float(threshold)


def uses_masks(model: Any, env: VecEnv) -> bool:
    """Whether ``predict`` is to be given this environment's masks."""
    return getattr(model, "_uses_masks", "action_masks" in inspect.signature(model.predict).parameters) and has_masks(env)


def play(
    model: Any,
    env: VecEnv,
    n_episodes: int,
    deterministic: bool = True,
    *,
    use_masks: bool | None = None,
    max_steps: float = math.inf,
) -> tuple[list[float], list[int]]:
    """The return and the length of each episode. Every environment plays its share, so short episodes aren't favoured.

    :param model: Anything with SB3's ``predict``. A recurrent one gets its state back.
    :param use_masks: By default, whenever the model was trained with masks.
    :param max_steps: Where an episode is cut.
    """
    use_masks = uses_masks(model, env) if use_masks is None else use_masks
    is_monitored = any(isinstance(layer, VecMonitor) for layer in vec_layers(env)) or env.env_is_wrapped(Monitor)[0]
    normalizer = next((layer for layer in vec_layers(env) if isinstance(layer, VecNormalize)), None)
    to_play = (n_episodes + np.arange(env.num_envs)[::-1]) // env.num_envs
    returns: list[float] = []
    lengths: list[int] = []
    with tallied(env) as tallies:
        obs = None
        while to_play.any():
            if obs is None:
                obs, state, starts = env.reset(), None, np.ones(env.num_envs, bool)
                # A wrapper for lives may go on with the game that it was in, whose start nobody saw.
                is_whole = [tally.resets > 0 for tally in tallies] or [True] * env.num_envs
                totals, steps = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
            masks = {"action_masks": current_masks(env)} if use_masks else {}
            actions, state = model.predict(obs, state=state, episode_start=starts, deterministic=deterministic, **masks)
            for tally in tallies:
                tally.finished = None
            obs, rewards, starts, infos = env.step(actions)
            totals += rewards if normalizer is None else normalizer.old_reward
            steps += 1
            for index in np.flatnonzero(starts | (steps >= max_steps)):
                info, score = infos[index], tallies[index].total if tallies else totals[index]
                # The end of a life in Atari is no end of the episode.
                if tallies and tallies[index].finished is not None:
                    score = tallies[index].finished
                elif not tallies and starts[index] and ("episode" in info or IDLE_KEY in info or not is_monitored):
                    score = info.get("episode", {"r": score})["r"]
                elif steps[index] < max_steps:
                    continue
                else:
                    obs = None
                if to_play[index] and IDLE_KEY not in info and (is_whole[index] or obs is None):
                    returns.append(float(score))
                    lengths.append(int(steps[index]))
                    to_play[index] -= 1
                totals[index], steps[index], is_whole[index] = 0, 0, True
    return returns, lengths


def current_masks(env: VecEnv) -> Any:
    masks = env.env_method("action_masks")
    return masks if isinstance(masks[0], dict | tuple) else np.reshape(masks, (env.num_envs, -1)).astype(bool)


def copy_for_evaluation(model: Any) -> VecEnv | None:
    """An independent copy that writes no logs and whose statistics stand still. None if there can't be one."""
    env, source = model.env, source_of(model.env)
    recorders = gym.wrappers.RecordVideo | getattr(gym.wrappers.vector, "RecordVideo", gym.wrappers.RecordVideo)
    if env.render_mode == "human" or any(isinstance(layer, recorders) for layer in all_layers(env)):
        return None
    try:
        clone = copy_env(env, partial(model.wrap_env, source) if callable(source) else None)
    except CopyError:
        return None
    freeze(clone)
    for layer in list(vec_layers(clone)):
        while isinstance(layer, VecEnvWrapper) and isinstance(layer.venv, VecVideoRecorder):
            layer.venv = layer.venv.venv
    return clone.venv if isinstance(clone, VecVideoRecorder) else clone


@contextlib.contextmanager
def player(model: Any, seed: int, use_masks: bool) -> Iterator[Player | None]:
    """A function ``play(n, actor=model)`` for n deterministic episodes. None if the environment can't be copied.

    Each use takes a new copy, so normalising wrappers are up to date.
    """
    has_own_reward(model.env)  # Found once, on the original, from which the copies inherit it.
    env = copy_for_evaluation(model)
    if env is None:
        yield None
        return
    env.seed(seed)
    with contextlib.closing(env):
        yield lambda n, actor=None: play(actor or model, env, n, use_masks=use_masks, max_steps=MAX_EPISODE_STEPS)
