"""What PettingZoo's two kinds of environment share: agents with one policy, and so with the same spaces."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from sb3_extra.envs.translation import SpaceError

#: The part of an observation that says whose it is, where the agents would otherwise see the same.
AGENT_KEY = "agent_index"


def has_agents(env: Any) -> bool:
    """Whether this is one of PettingZoo's environments."""
    return not isinstance(env, gym.Env | gym.vector.VectorEnv) and hasattr(env, "possible_agents") and hasattr(env, "step")


def agent_layers(env: Any) -> Iterator[Any]:
    """Each of PettingZoo's wrappers from the outside in, and then its environment."""
    while has_agents(env):
        yield env
        env = vars(env).get("env", vars(env).get("aec_env"))  # A wrapper's `getattr` would look into what it wraps.


def shared_spaces(env: Any) -> tuple[spaces.Space, spaces.Space]:
    """The observation space and the action space that every agent has."""
    first, *others = env.possible_agents
    for kind, space_of, padding in (
        ("observation", env.observation_space, "pad_observations_v0"),
        ("action", env.action_space, "pad_action_space_v0"),
    ):
        for other in others:
            if space_of(other) != space_of(first):
                raise SpaceError(
                    f"The agents share one policy, but the {kind} space of {first!r} is {space_of(first)}, and that of "
                    f"{other!r} is {space_of(other)}. Wrap the environment in SuperSuit's `{padding}`."
                )
    return env.observation_space(first), env.action_space(first)


def with_agent(observation: Any, index: Any) -> dict[str, Any]:
    """An observation, or its space, with the agent's index beside it. A Dict's parts keep their keys, as a mask must."""
    parts = dict(observation.items()) if isinstance(observation, dict | spaces.Dict) else {"observation": observation}
    return parts | {AGENT_KEY: index}
