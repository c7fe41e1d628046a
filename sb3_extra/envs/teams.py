"""A PettingZoo ``ParallelEnv`` as a vector environment, in which each agent is a stream of its own transitions."""

import copy
import itertools
import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from sb3_extra.envs.agents import shared_spaces, with_agent
from sb3_extra.envs.idle import IDLE_KEY
from sb3_extra.envs.translation import build, is_text, pick, row

_RESETS_TO_COMPARE = 5


def _agents_look_alike(env: Any) -> bool:
    """Whether two agents start with the same observation every time, so that one policy can't give them different roles."""
    return all(
        any(data_equivalence(*pair, exact=True) for pair in itertools.combinations(_of_agents(env, env.reset()[0]), 2))
        for _ in range(_RESETS_TO_COMPARE)
    )


def _of_agents(env: Any, values: dict[Any, Any]) -> list[Any]:
    return [values[agent] for agent in env.agents]


class Team(gym.vector.VectorEnv):
    """Has a row for each possible agent. A row without an agent takes idle steps, from which nothing learns.

    An episode's score is the mean return of the agents that took part. One row reports it, when the last agent has left.

    :param names_agents: Add each agent's index to its observation. None does so if two agents start out looking alike.
    """

    def __init__(self, env: Any, names_agents: bool | None = None) -> None:
        self.game, self.render_mode = env, getattr(env.unwrapped, "render_mode", None)
        self.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        space, self.single_action_space = shared_spaces(env)
        self.indices = {agent: index for index, agent in enumerate(env.possible_agents)}
        self.num_envs, self.started = len(self.indices), time.time()
        self.names_agents = _agents_look_alike(env) if names_agents is None else names_agents
        named = spaces.Dict(list(with_agent(space, spaces.Discrete(self.num_envs)).items()))
        self.single_observation_space = named if self.names_agents else space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        #: The transitions so far of each row and of each agent.
        self.row_counts, self.agent_counts = [0] * self.num_envs, dict.fromkeys(self.indices, 0)

    def _seat(self, newcomers: list[Any]) -> None:
        """Give the busiest agents the rows with the fewest transitions, since a buffer takes as many from every row."""
        free = sorted({*range(self.num_envs)} - {*self.rows.values()}, key=lambda index: (self.row_counts[index], index))
        self.rows.update(zip(sorted(newcomers, key=lambda agent: -self.agent_counts[agent]), free, strict=False))

    def _own(self, agent: Any, observations: dict[Any, Any]) -> Any:
        return with_agent(observations[agent], self.indices[agent]) if self.names_agents else observations[agent]

    def _batch(self, observations: dict[Any, Any], infos: dict[Any, Any]) -> tuple[Any, list[dict[str, Any]]]:
        """An empty row shows what some agent sees, which is sure to be valid and to have a legal action."""
        agents = [next(iter(self.rows))] * self.num_envs
        for agent, index in self.rows.items():
            agents[index] = agent
        own = [self._own(agent, observations) for agent in agents]

        def stack(path: Any, part: Any) -> np.ndarray:
            return np.array([pick(each, path) for each in own], object if is_text(part) else part.dtype)

        return build(self.single_observation_space, stack), [dict(infos.get(agent, {})) for agent in agents]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, infos = self.game.reset(seed=seed, options=options)
        #: The row of each agent that is present, and the return of each that has acted.
        self.rows: dict[Any, int] = {}
        self.returns: dict[Any, float] = {}
        self.length = 0
        self._seat(self.game.agents)
        return self._batch(observations, infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        acted = dict(self.rows)
        observations, paid, terminations, truncations, infos = self.game.step(
            {agent: row(actions, index) for agent, index in acted.items()}
        )
        rewards, terminated, truncated = np.zeros(self.num_envs), np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool)
        ends: dict[int, dict[str, Any]] = {index: {"final_info": {IDLE_KEY: True}} for index in range(self.num_envs)}
        self.length += 1
        for agent, index in acted.items():
            rewards[index] = reward = paid[agent]
            self.returns[agent] = self.returns.get(agent, 0.0) + float(reward)
            self.row_counts[index] += 1
            self.agent_counts[agent] += 1
            truncated[index] = truncations[agent]
            terminated[index] = terminations[agent] or not (truncations[agent] or agent in self.game.agents)
            ends[index] = {}
            if terminated[index] or truncated[index]:
                del self.rows[agent]
                last = {"final_obs": self._own(agent, observations)} if agent in observations else {}
                ends[index] = copy.deepcopy(last | {"final_info": infos.get(agent, {})})
        self._seat([agent for agent in self.game.agents if agent not in acted and not terminations.get(agent)])
        if self.rows:
            batch, row_infos = self._batch(observations, infos)
        else:
            score = float(np.mean([*self.returns.values()]))
            ends[min(acted.values())]["final_info"]["episode"] = {
                "r": score,
                "l": self.length,
                "t": time.time() - self.started,
            }
            batch, row_infos = self.reset()
        return batch, rewards, terminated, truncated, [info | ends[index] for index, info in enumerate(row_infos)]

    def render(self) -> Any:
        return [self.game.render()]

    def close_extras(self, **kwargs: Any) -> None:
        self.game.close()
