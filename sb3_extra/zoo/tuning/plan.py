"""Turn the arguments of ``tune`` into what is to be searched, and find their mistakes before anything is written."""

import contextlib
import dataclasses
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

from sb3_extra.envs.adapter import vectorize
from sb3_extra.envs.agents import has_agents
from sb3_extra.envs.layers import gym_layers
from sb3_extra.evaluation.budget import allowance, final_allowance, relative_cost
from sb3_extra.evaluation.thresholds import reward_threshold, time_limit
from sb3_extra.saving.migrations.zoo import upgrade_config
from sb3_extra.saving.secrets import find_secrets, without_secrets
from sb3_extra.zoo.config.configs import load_settings, refuse_member_settings
from sb3_extra.zoo.config.environments import default_timesteps, find_env, register_factory
from sb3_extra.zoo.config.settings import without_unset
from sb3_extra.zoo.config.yaml_io import dump_yaml, parse_yaml
from sb3_extra.zoo.tuning.objectives import Objective
from sb3_extra.zoo.tuning.spaces import Space, build_space, model_choices
from sb3_extra.zoo.tuning.trial import FACTORY_ID, Task

#: The most evaluations of a trial and the most episodes of each, by default.
MOST_BY_DEFAULT = 10
_EPISODES_FIRST = 3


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
    #: The lines of a study's setup that came from the caller, and not from this release's defaults.
    given: Collection[str]

    @property
    def secrets(self) -> Collection[str]:
        return find_secrets([self.start, self.task.eval_env_kwargs]).values()

    def derive_seed(self, purpose: str, index: int) -> int:
        """Seeds lie far apart, because a VecEnv gives its members consecutive ones."""
        stream = ("sampler", "search", "recheck").index(purpose)
        return int(np.random.SeedSequence([self.seed, stream, index]).generate_state(1)[0]) % 2**31

    def read_config(self, text: str, source: str, version: int) -> dict[str, Any]:
        """A trial's stored config, with the starting config's secrets put back."""
        return _with_secrets(upgrade_config(self.task.algo, parse_yaml(text, source), version), self.start)


def _with_secrets(stored: Any, own: Any) -> Any:
    if not (isinstance(stored, dict) and isinstance(own, dict)):
        return stored
    hidden = without_secrets(own)
    return {
        key: own[key] if key in own and hidden[key] == value else _with_secrets(value, own.get(key))
        for key, value in stored.items()
    }


def identify(env: Any, env_kwargs: Mapping[str, Any]) -> tuple[EnvSpec, str, str]:
    """The environment's spec, name and description. A function is registered, so that rl-zoo can make it."""
    if isinstance(env, str):
        spec = gym.spec(find_env(env))
        return spec, spec.id, spec.id
    if not callable(env) or isinstance(env, gym.Env | gym.vector.VectorEnv | VecEnv):
        raise ValueError(f"Each trial needs its own environment, so pass an id or a function that makes one, not {env!r}.")
    made = env(**env_kwargs)
    with contextlib.closing(vectorize(made)) as vector:
        threshold = reward_threshold(vector)
    name = getattr(getattr(made.unwrapped, "spec", None), "id", None) or re.sub(r"\W", "", type(made.unwrapped).__name__)
    spec = register_factory(FACTORY_ID, env, isinstance(made, gym.Env), threshold)
    spaces = vector if has_agents(made) else made
    layers = [type(layer).__name__ for layer in gym_layers(made)]
    return spec, name, f"{name} as {layers}, from {spaces.observation_space} to {spaces.action_space}"


def make_plan(
    task: Task,
    objective: Objective,
    conf_file: str | os.PathLike | None,
    overrides: Mapping[str, Any],
    space: Mapping[str, Any] | None,
    narrow: Mapping[str, Any] | None,
    seed: int,
    counts: Collection[str],
) -> Plan:
    """It builds the starting config's model, so that a mistake is one error now and not a failure in every trial.

    :param counts: Which of ``n_evaluations`` and ``eval_episodes`` the caller gave. The others are fitted to the budget.
    """
    start, origin = load_settings(task.algo, task.spec.id, conf_file, overrides)
    given = {*overrides, *(start if conf_file else ())}
    try:
        parse_yaml(dump_yaml(start), "The starting config")
    except Exception as error:
        raise ValueError(
            f"The starting config must be one that YAML can hold: plain values, or classes that can be imported. {error}"
        ) from None
    experiment = dataclasses.replace(task, device="cpu", vec_env="dummy").experiment(start, 0)
    with contextlib.closing(experiment), contextlib.redirect_stdout(io.StringIO()):
        model = experiment.new_model()
        start = {"policy": experiment.settings["policy"], "n_timesteps": default_timesteps(model)} | without_unset(start)
        if task.minutes:
            experiment.check_timed()
            del start["n_timesteps"]
        elif limit := time_limit(model.env):  # type: ignore[arg-type]
            trained, cost = start["n_timesteps"], relative_cost(model)
            steps = allowance(trained, cost) + final_allowance(trained, cost)
            task = _within(task, int(steps // limit), counts)
    chosen = model_choices(model)
    dimensions = build_space(task.algo, start, model.action_space, space, narrow, chosen)
    refuse_member_settings(task.spec.id, dimensions)
    lines = [*counts, *(f"starting `{key}`" for key in given)]
    lines += [f"space of `{name}`" for name in (*(space or ()), *(narrow or ()))]
    return Plan(task, objective, start, origin, dimensions, seed, chosen, lines)


def _within(task: Task, episodes: int, counts: Collection[str]) -> Task:
    """Set the counts that weren't given, so that a trial plays about so many episodes. Pruning needs two evaluations."""
    if "n_evaluations" not in counts:
        each = task.eval_episodes or _EPISODES_FIRST
        task = dataclasses.replace(task, n_evaluations=min(max(episodes // each, 2), MOST_BY_DEFAULT))
    if task.eval_episodes is None:
        task = dataclasses.replace(task, eval_episodes=min(max(episodes // task.n_evaluations, 1), MOST_BY_DEFAULT))
    return task
