"""The task's own units of reward, whatever the wrappers around it.

Scores are taken inside the innermost ``Monitor``, and beneath the wrappers that only scale, clip or normalise the reward.
Any other wrapper that may change a step makes another task, so scores are taken above it.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from sb3_extra.envs.layers import all_layers, gym_layers, gym_parts, members, vec_layers
from sb3_extra.envs.vector import GymVecEnv

_NORMALIZERS = (gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward)
_LIBRARIES = ("gymnasium.", "stable_baselines3.", "sb3_contrib.", "sb3_extra.", "rl_zoo3.gym_patches")
_REWARDS = (-100.0, -1.0, -0.01, 0.0, 0.01, 1.0, 100.0)


def _rescales(layer: Any) -> bool:
    """Whether a wrapper changes only the reward's units: by a function of the reward that never falls and keeps 0."""
    if isinstance(layer, (*_NORMALIZERS, ClipRewardEnv)):
        return True
    try:
        if isinstance(layer, gym.wrappers.TransformReward):
            paid = [float(layer.reward(reward)) for reward in _REWARDS]
        elif isinstance(layer, gym.wrappers.vector.TransformReward | gym.wrappers.vector.VectorizeTransformReward):
            paid = [float(layer.rewards(np.full(layer.num_envs, reward))[0]) for reward in _REWARDS]
        else:
            return False
    except Exception:  # A function that needs more than a reward can fail in any way.
        return False
    return paid == sorted(paid) and paid[_REWARDS.index(0)] == 0 and paid[0] < paid[-1]


def keeps_the_task(layer: Any) -> bool:
    """Whether a wrapper is known to leave the rewards, apart from their units, and the ends of episodes as they are."""
    if isinstance(layer, gym.RewardWrapper | gym.vector.VectorRewardWrapper):
        return _rescales(layer)
    own_classes = (cls for cls in type(layer).__mro__ if not cls.__module__.startswith(_LIBRARIES))
    return not any(vars(cls).keys() & {"step", "step_wait"} for cls in own_classes)


def monitor_has_task_units(env: VecEnv) -> bool:
    """Whether ``info["episode"]`` of a training step can be compared with the threshold, and with an earlier one."""
    layers = [*vec_layers(env), *gym_layers(members(env)[0])] if members(env) else all_layers(env)
    outermost = next((index for index, layer in enumerate(layers) if isinstance(layer, Monitor | VecMonitor)), 0)
    return not any(_rescales(layer) or (isinstance(layer, VecNormalize) and layer.norm_reward) for layer in layers[outermost:])


class Tally(gym.Wrapper):
    """Adds up the rewards between two resets, which in a game with lives are several episodes of the learner's apart."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.total, self.last_reward, self.resets = 0.0, 0.0, 0
        #: The total and the last reward of the first episode to end since this was cleared.
        self.finished: tuple[float, float] | None = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.finished, self.total = self.finished or (self.total, self.last_reward), 0.0
        self.resets += 1
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        outcome = self.env.step(action)
        self.last_reward = np.asarray(outcome[1]).item()
        self.total += self.last_reward
        return outcome


def _set(undo: contextlib.ExitStack, holder: Any, **values: Any) -> None:
    for name, value in values.items():
        undo.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, value)


@contextlib.contextmanager
def tallied(env: VecEnv) -> Iterator[list[Tally]]:
    """Inside the block, each environment that lives in this process has a tally of the task's own rewards.

    A ``VectorEnv`` can't have tallies, so it goes without the wrappers that rescale its rewards.
    """
    tallies, envs = [], members(env)
    with contextlib.ExitStack() as undo:
        for index, member in enumerate(envs):
            *wrappers, _ = gym_layers(member)
            monitor = max((depth for depth, layer in enumerate(wrappers) if isinstance(layer, Monitor)), default=0)
            known = itertools.takewhile(keeps_the_task, wrappers[monitor:])
            above = [layer for layer in known if isinstance(layer, Monitor | EpisodicLifeEnv) or _rescales(layer)]
            if above:
                _set(undo, above[-1], env=(tally := Tally(above[-1].env)))
            else:
                undo.callback(envs.__setitem__, index, member)
                envs[index] = tally = Tally(member)
            tallies.append(tally)
        if isinstance(base := env.unwrapped, GymVecEnv):
            *wrappers, _ = gym_layers(*gym_parts(env))
            holder, name = base, "vector"
            for layer in itertools.takewhile(keeps_the_task, wrappers):
                if _rescales(layer):
                    _set(undo, holder, **{name: layer.env})
                else:
                    holder, name = layer, "env"
        yield tallies


@contextlib.contextmanager
def frozen(env: VecEnv, raw: bool = False) -> Iterator[None]:
    """Inside the block, running statistics stand still and rewards are not normalised.

    :param raw: ``VecNormalize`` leaves the observations as they are too.
    """
    with contextlib.ExitStack() as undo:
        for layer in all_layers(env):
            if isinstance(layer, VecNormalize):
                _set(undo, layer, training=False, norm_reward=False, norm_obs=layer.norm_obs and not raw)
            elif hasattr(type(layer), "update_running_mean"):
                _set(undo, layer, update_running_mean=False)
            if isinstance(layer, _NORMALIZERS):
                _set(undo, layer.return_rms, var=np.float64(1 - layer.epsilon))
        yield


@contextlib.contextmanager
def unlogged(env: VecEnv) -> Iterator[None]:
    """The monitors in this process keep no trace of the episodes that are played inside the block."""
    with contextlib.ExitStack() as undo:
        for layer in all_layers(env):
            if isinstance(layer, Monitor):
                layer.allow_early_resets = True
                _set(undo, layer, episode_returns=[], episode_lengths=[], episode_times=[], total_steps=0)
            if isinstance(layer, Monitor | VecMonitor):
                _set(undo, layer, results_writer=None)
        yield
