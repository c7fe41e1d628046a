"""Treat plain and Dict observations alike."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces


def space_parts(space: spaces.Space) -> dict[Any, spaces.Space]:
    """A Dict space's parts by key, and any other space under the key None."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def by_key(value: Any) -> dict[Any, Any]:
    """A Dict observation as it is, and any other under the key None."""
    return value if isinstance(value, dict) else {None: value}


def unkeyed(parts: dict[Any, Any]) -> Any:
    """The reverse of :func:`by_key`."""
    return parts.get(None, parts)


def map_obs(function: Callable[[Any], Any], obs: Any) -> Any:
    """Apply a function to an observation, or to each part of a Dict one."""
    return {key: function(part) for key, part in obs.items()} if isinstance(obs, dict) else function(obs)


def take_rows(obs: Any, rows: Any) -> Any:
    return {key: part[rows] for key, part in obs.items()} if isinstance(obs, dict) else obs[rows]


def join_obs(batches: Sequence[Any]) -> Any:
    """Concatenate batches of observations."""
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)
