"""The task's own units of reward, whatever the wrappers around it.

A wrapper that scales, clips or normalises the reward changes only its units, so scores are taken beneath it. One that
shapes or replaces the reward makes another task, whose scores are those of the innermost ``Monitor``.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from sb3_extra.common.envs.copies import CopyError, checked_copy
from sb3_extra.common.envs.layers import all_layers, gym_layers, members, vec_layers

_PROBE_STEPS = 200
_NORMALIZERS = (gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward)
_TRANSFORMS = (gym.RewardWrapper, gym.vector.VectorRewardWrapper)


class _Tally(gym.Wrapper):
    """Adds up the rewards between two resets."""

    total, resets = 0.0, 0
    #: The total of the first episode to end since this was cleared.
    finished: float | None = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.finished, self.total = self.total if self.finished is None else self.finished, 0.0
        self.resets += 1
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        outcome = self.env.step(action)
        self.total += np.asarray(outcome[1]).item()
        return outcome

    def __getattr__(self, name: str) -> Any:
        # The wrapper above may read attributes of what it wrapped.
        return getattr(object.__getattribute__(self, "env"), name)


def _beneath_monitor(member: gym.Env) -> list[gym.Env]:
    """The layers inside the innermost ``Monitor``, from the outside in. All of them if there is none."""
    layers = list(gym_layers(member))
    return layers[max((index + 1 for index, layer in enumerate(layers) if isinstance(layer, Monitor)), default=0) :]


def _may_change_reward(layer: Any) -> bool:
    is_foreign = not type(layer).__module__.startswith(("gymnasium.", "stable_baselines3.", "sb3_extra.", "rl_zoo3.gym_"))
    return isinstance(layer, _TRANSFORMS) or (is_foreign and isinstance(layer, gym.Wrapper) and "step" in vars(type(layer)))


def _probe(member: gym.Env) -> bool:
    """Whether, under random actions, what the wrappers pay is anything but a rising function of what the task pays."""
    layers = _beneath_monitor(member)
    if not any(map(_may_change_reward, layers)):
        return False
    try:
        layers = list(gym_layers(env := checked_copy(layers[0])))
    except CopyError:
        return any(isinstance(layer, _TRANSFORMS) for layer in layers)
    _freeze_layers(layers)
    tally = layers[-2].env = _Tally(layers[-1])  # type: ignore[attr-defined]
    actions, pairs = copy.deepcopy(env.action_space), []
    actions.seed(0)
    with contextlib.closing(env):
        env.reset(seed=0)
        for _ in range(_PROBE_STEPS):
            tally.total = 0.0
            _, reward, terminated, truncated, _ = env.step(actions.sample())
            pairs.append((tally.total, np.asarray(reward).item()))
            if terminated or truncated:
                env.reset()
    own, paid = np.array(sorted(pairs)).T
    slack, rise = 1e-6 * np.abs(paid).max(), np.diff(paid)
    return bool((rise < -slack).any() or (rise[np.diff(own) == 0] > slack).any() or (own * paid).sum() < 0)


def has_own_reward(env: VecEnv) -> bool:
    """Whether wrappers have made another task. The answer is kept with the environment."""
    state = vars(env.unwrapped)
    if "has_own_reward" not in state:
        transforms = (isinstance(layer, _TRANSFORMS) for layer in all_layers(env))
        state["has_own_reward"] = _probe(members(env)[0]) if members(env) else any(transforms)
    return state["has_own_reward"]


def monitor_has_task_units(env: VecEnv) -> bool:
    """Whether ``info["episode"]`` of a training step can be compared with the threshold, and with an earlier one."""
    layers = [*vec_layers(env), *gym_layers(members(env)[0])] if members(env) else all_layers(env)
    outermost = next((index for index, layer in enumerate(layers) if isinstance(layer, Monitor | VecMonitor)), 0)
    return not any(
        isinstance(layer, _NORMALIZERS + _TRANSFORMS) or (isinstance(layer, VecNormalize) and layer.norm_reward)
        for layer in layers[outermost:]
    )


def _freeze_layers(layers: list[Any]) -> None:
    for layer in layers:
        if isinstance(layer, VecNormalize):
            layer.training = layer.norm_reward = False
        elif hasattr(type(layer), "update_running_mean"):
            layer.update_running_mean = False
        if isinstance(layer, _NORMALIZERS):
            layer.return_rms.var = np.float64(1 - layer.epsilon)


def freeze(env: VecEnv) -> None:
    """Stop a copy's running statistics, and switch off its normalisation of rewards."""
    _freeze_layers(all_layers(env))


@contextlib.contextmanager
def frozen(env: VecEnv) -> Iterator[None]:
    """``freeze``, for the length of the block, on an environment that isn't ours."""
    with contextlib.ExitStack() as undo:
        for layer in all_layers(env):
            for name in ("training", "norm_reward", "_update_running_mean", "return_rms"):
                if name in vars(layer):
                    undo.callback(setattr, layer, name, copy.copy(vars(layer)[name]))
        freeze(env)
        yield


@contextlib.contextmanager
def tallied(env: VecEnv) -> Iterator[list[_Tally]]:
    """A tally of the task's rewards in each environment that lives in this process, for the length of the block."""
    envs, tallies = members(env), []
    depth = 0 if envs and has_own_reward(env) else -1
    with contextlib.ExitStack() as undo:
        for index, member in enumerate(envs):
            tallies.append(_Tally(inner := _beneath_monitor(member)[depth]))
            outer = next(
                (layer for layer in gym_layers(member) if vars(layer).get("env") is inner and layer is not inner), None
            )
            holder, key = (envs, index) if outer is None else (vars(outer), "env")
            holder[key] = tallies[-1]  # type: ignore[index]
            undo.callback(holder.__setitem__, key, inner)  # type: ignore[arg-type]
        yield tallies
