"""Turn the arguments of ``tune`` into what is to be searched, and find their mistakes before anything is written."""

import contextlib
import io
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.envs.door import vectorize
from sb3_extra.common.envs.layers import gym_layers
from sb3_extra.common.evaluation.playing import reward_threshold
from sb3_extra.zoo.config.configs import load_settings
from sb3_extra.zoo.config.environments import find_env
from sb3_extra.zoo.config.yaml_io import dump_yaml, parse_yaml
from sb3_extra.zoo.tuning.objectives import Objective
from sb3_extra.zoo.tuning.spaces import Space, apply_point, build_space, model_choices, point_of
from sb3_extra.zoo.tuning.trial import FACTORY_ID, Environment, Task


@dataclass(frozen=True)
class Plan:
    task: Task
    objective: Objective
    #: The settings of the starting config, and a phrase that says where they came from.
    start: dict[str, Any]
    origin: str
    space: Space
    seed: int
    #: What the starting config's model chose for itself.
    chosen: dict[str, Any]
    #: The keys of ``start`` and of ``space`` that came from the caller, and not from this release's defaults.
    given_settings: Collection[str]
    given_dimensions: Collection[str]

    def derive_seed(self, purpose: str, index: int) -> int:
        """Seeds lie far apart, because a VecEnv gives its members consecutive ones."""
        stream = ("sampler", "search", "recheck").index(purpose)
        return int(np.random.SeedSequence([self.seed, stream, index]).generate_state(1)[0]) % 2**31

    def settings(self, point: dict[str, Any]) -> dict[str, Any]:
        return apply_point(self.task.algo, self.start, self.space, point)

    def starting_point(self) -> dict[str, Any]:
        return point_of(self.task.algo, self.start, self.space, self.chosen)


def identify(env: Any, env_kwargs: Mapping[str, Any]) -> Environment:
    """Register ``env`` if it is a function, so that rl-zoo can make it."""
    if isinstance(env, str):
        spec = gym.spec(find_env(env))
        return Environment(spec, spec.id, spec.id)
    if not callable(env) or isinstance(env, gym.Env | gym.vector.VectorEnv | VecEnv):
        raise ValueError(f"Each trial needs its own environment, so pass an id or a function that makes one, not {env!r}.")
    made = env(**env_kwargs)
    with contextlib.closing(vectorize(made)) as vector:
        threshold = reward_threshold(vector)
    name = getattr(getattr(made.unwrapped, "spec", None), "id", None) or re.sub(r"\W", "", type(made.unwrapped).__name__)
    spec = gym.registry[FACTORY_ID] = EnvSpec(FACTORY_ID, env, threshold, order_enforce=False, disable_env_checker=True)
    layers = [type(layer).__name__ for layer in gym_layers(made)]
    description = f"{name} as {layers}, from {made.observation_space} to {made.action_space}"
    return Environment(spec, name, description, is_vector=not isinstance(made, gym.Env))


def make_plan(
    task: Task,
    objective: Objective,
    conf_file: str | os.PathLike | None,
    overrides: Mapping[str, Any],
    space: Mapping[str, Any] | None,
    narrow: Mapping[str, Any] | None,
    seed: int,
) -> Plan:
    """It builds the starting config's model, so that a mistake is one error now and not a failure in every trial."""
    start, origin = load_settings(task.algo, task.environment.spec.id, conf_file, overrides)
    given = {*overrides, *(start.keys() - {"n_timesteps"} if conf_file else ())}
    try:
        parse_yaml(dump_yaml(start), "The starting config")
    except Exception as error:
        raise ValueError(
            f"The starting config must be one that YAML can hold: plain values, or classes that can be imported. {error}"
        ) from None
    experiment = task.experiment(start, 0, device="cpu", vec_env_type="dummy")
    with contextlib.closing(experiment), contextlib.redirect_stdout(io.StringIO()):
        env = experiment.training_env(no_log=True)
        chosen = model_choices(experiment.new_model(env))
    start = {"policy": experiment.chosen_policy} | {key: value for key, value in start.items() if key != "policy" or value}
    dimensions = build_space(task.algo, start, env.action_space, space, narrow, chosen)
    for key in {"n_envs", "env_wrapper", "monitor_kwargs"} & {*given, *dimensions} if task.environment.is_vector else ():
        raise ValueError(f"`{key}` can't apply, since `env` makes a vectorised environment. Do that inside the function.")
    return Plan(task, objective, start, origin, dimensions, seed, chosen, given, {*(space or ()), *(narrow or ())})
