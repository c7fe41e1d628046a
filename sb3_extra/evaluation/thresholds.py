"""What a task says of itself: its time limit, and the score that solves it."""

import contextlib
import functools
import re
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_extra.envs.layers import gym_layers, gym_parts, vec_layers
from sb3_extra.evaluation.units import keeps_the_task

#: Arguments that leave a task what it is.
_NEUTRAL_ARGUMENTS = {"render_mode", "num_envs", "vectorization_mode", "vector_kwargs", "max_episode_steps", "wrappers"}
#: Wrappers that are known by their names alone to keep a task, for one that lives in another process.
#: Once rl-zoo is imported, Gymnasium makes its ``PatchedTimeLimit``.
_NEUTRAL_NAMES = re.compile(
    r"Monitor|(Patched)?TimeLimit|OrderEnforcing|PassiveEnvChecker|Record\w+|\w+Observations?|\w+Action"
)


def time_limit(env: VecEnv) -> int | None:
    """The most steps of an episode, where a ``TimeLimit`` or a natively vectorised environment states them."""
    base = env.unwrapped
    name = next(filter(base.has_attr, ("_max_episode_steps", "max_episode_steps")), None)
    limit = name and base.get_attr(name, [0])[0]
    return int(limit) if isinstance(limit, int | np.integer) else None


def _is_gymnasiums(spec: EnvSpec | None) -> bool:
    return spec is not None and str(spec.entry_point).startswith("gymnasium.envs.")


def _constants(core: Any) -> dict[str, Any]:
    """A task's numbers, such as its gravity, with those of its MuJoCo model."""
    found = {name: value for name, value in vars(core).items() if type(value) in (int, float, np.float64)}
    if isinstance(core, gym.Env) and hasattr(core, "frame_skip"):
        model = core.model  # type: ignore[attr-defined]
        parts = (model.opt.gravity, model.body_mass, model.geom_friction, model.dof_damping, model.actuator_gear)
        found["model"] = [part.tolist() for part in parts]
    return found


@functools.cache
def _stock_constants(env_id: str) -> dict[str, Any]:
    """The floats of one of Gymnasium's tasks that a reset and a step leave as they are."""
    with contextlib.closing(gym.make(env_id)) as env:
        before = _constants(env.unwrapped)
        env.reset(seed=0)
        env.step(env.action_space.sample())
        after = _constants(env.unwrapped)
    return {name: value for name, value in before.items() if isinstance(value, float | list) and after.get(name) == value}


def _is_as_registered(core: Any, limits: set[int | None]) -> bool:
    """Whether its time limits and arguments are those of its id. Gymnasium's own tasks are compared with a new one too."""
    spec = core.spec
    if (stock := gym.registry.get(spec.id)) is None:
        return True  # The environment states its own threshold.
    given = {name: value for name, value in spec.kwargs.items() if name not in _NEUTRAL_ARGUMENTS}
    own = {name: value for name, value in stock.kwargs.items() if name not in _NEUTRAL_ARGUMENTS}
    if min(filter(None, limits), default=None) != stock.max_episode_steps or repr(given) != repr(own):
        return False
    if not _is_gymnasiums(stock):
        return True
    now = _constants(core)
    return all(now.get(name, value) == value for name, value in _stock_constants(stock.id).items())


def _remote_core(pool: Any) -> Any:
    """A copy of the first worker's task if it is Gymnasium's own, inside wrappers that keep it. Others may not pickle."""
    call = pool.env_method if isinstance(pool, SubprocVecEnv) else pool.call
    names: list[str] = call("__str__")[0].strip("<>").split("<")  # Such as <TimeLimit<CartPoleEnv<CartPole-v1>>>.
    wrappers, env_id = names[:-2], names[-1]
    is_stock = _is_gymnasiums(gym.registry.get(env_id)) and sum(name.endswith("TimeLimit") for name in wrappers) <= 1
    if not is_stock or not all(map(_NEUTRAL_NAMES.fullmatch, wrappers)):
        return None
    return pool.get_attr("unwrapped")[0]


def reward_threshold(env: VecEnv) -> float | None:
    """The score at which the task counts as solved, if every environment is the very task that it was stated for."""
    *wrappers, base = vec_layers(env)
    limits, cores, parts = {time_limit(env)}, [], [*gym_parts(env)] or [base]
    for part in parts:  # It grows by the members of a VectorEnv.
        *layers, core = gym_layers(part)
        wrappers += layers
        if isinstance(core, gym.vector.SyncVectorEnv):
            parts.extend(core.envs)
        else:
            cores.append(_remote_core(core) if isinstance(core, SubprocVecEnv | gym.vector.AsyncVectorEnv) else core)
    limits |= {vars(layer).get("_max_episode_steps") for layer in wrappers}
    thresholds = {getattr(getattr(core, "spec", None), "reward_threshold", None) for core in cores}
    if len(thresholds) > 1 or None in thresholds or not all(map(keeps_the_task, wrappers)):
        return None
    return float(cores[0].spec.reward_threshold) if all(_is_as_registered(core, limits) for core in cores) else None
