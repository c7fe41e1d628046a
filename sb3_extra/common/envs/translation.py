"""Between an environment's own spaces and those that SB3 knows.

Observations become a flat Dict, whose keys are the paths to the parts. Dict and Tuple actions become one MultiDiscrete.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.envs.masks import MASK_KEY, check_masks

ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
Path = tuple[Any, ...]

_WAYS_ROUND = {
    spaces.Graph: "pad the nodes and edges to a fixed number, as Boxes",
    spaces.Sequence: "pad or cut it to a fixed length, as a Box",
    spaces.OneOf: "make it a Dict of all the alternatives, with a Discrete that says which one holds",
    spaces.Text: "encode it as numbers",
}


class SpaceError(ValueError, AssertionError):
    """A space that the algorithm can't use. SB3 raises ``AssertionError`` for one, and callers catch that."""


def leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each part that is no Dict or Tuple, with the keys and positions that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def build(space: spaces.Space, leaf: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Dictionaries and tuples nested as the space is, which hold ``leaf(path, part)``."""
    if isinstance(space, spaces.Dict):
        return {key: build(part, leaf, (*path, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(build(part, leaf, (*path, index)) for index, part in enumerate(space))
    return leaf(path, space)


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def flat_key(path: Path) -> str:
    return "/".join(map(str, path))


def describe(root: str, path: Path) -> str:
    """The part as the user would write it, such as ``observation['arm'][0]``."""
    return root + "".join(f"[{key!r}]" for key in path)


def is_text(space: spaces.Space) -> bool:
    """Whether its values are strings, as are those of ``Text`` and of MiniGrid's missions."""
    return space.dtype is not None and np.dtype(space.dtype).kind in "US"


def without_text(space: Any) -> spaces.Space:
    """Each text part becomes an empty Tuple, which keeps the other parts' places and can be saved without pickle."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, without_text(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(without_text, space))
    return spaces.Tuple(()) if is_text(space) else space


def _array_parts(root: str, space: spaces.Space) -> dict[Path, Any]:
    parts = dict(leaves(space))
    wrapper = f"gymnasium.wrappers.Transform{root.title()}"
    for path, part in parts.items():
        if not isinstance(part, ARRAYS):
            way = next((way for kind, way in _WAYS_ROUND.items() if isinstance(part, kind)), "make it a Box or a Discrete")
            raise SpaceError(
                f"`{describe(root, path)}` is a {type(part).__name__} space, which a network of a fixed size can't take. "
                f"Wrap the environment in {wrapper}, and {way}."
            )
    if not parts:
        raise SpaceError(f"The {root} has no numbers, only text or nothing. Encode it as numbers with {wrapper}.")
    return parts


class Observations:
    """Flattens one observation or a batch. Plain spaces and flat Dicts stay as they are."""

    def __init__(self, space: spaces.Space) -> None:
        self.own_space = without_text(space)
        parts = _array_parts("observation", self.own_space)
        for path, part in parts.items():
            if isinstance(part, spaces.MultiDiscrete) and part.nvec.ndim > 1:
                raise SpaceError(
                    f"`{describe('observation', path)}` is a MultiDiscrete with several axes, which SB3's buffers can't "
                    "hold. Wrap the environment in gymnasium.wrappers.FlattenObservation, or make that part a Box."
                )
        self.paths = {flat_key(path): path for path in parts}
        self.is_needed = () not in parts and not (isinstance(space, spaces.Dict) and {(key,) for key in space} == {*parts})
        self.space = spaces.Dict([(flat_key(path), part) for path, part in parts.items()]) if self.is_needed else space
        if len(self.paths) < len(parts):
            raise SpaceError(f"Two parts of the observation have the same name once joined by '/', in {space}. Rename one.")

    def flatten(self, obs: Any) -> Any:
        if not self.is_needed or (isinstance(obs, dict) and obs.keys() == self.paths.keys()):
            return obs
        return {key: np.array(pick(obs, path), self.space[key].dtype) for key, path in self.paths.items()}  # type: ignore[index]

    def read(self, obs: Any) -> Any:
        """:meth:`flatten` for what a user passes, which may also be a list of observations, or a mistake."""
        is_pair = isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict)
        if is_pair and not _is_nested_like(obs, self.own_space):
            raise ValueError("This is the tuple that reset() returns. Use `obs, info = env.reset()` and pass `obs`.")
        if not isinstance(self.space, spaces.Dict) or (isinstance(obs, dict) and obs.keys() == self.space.keys()):
            return obs
        if isinstance(obs, list) and obs and all(_is_nested_like(item, self.own_space, tuple) for item in obs):
            items = [self.flatten(item) for item in obs]
            return {key: np.stack([item[key] for item in items]) for key in self.space}
        if not _is_nested_like(obs, self.own_space):
            raise ValueError(f"The observation doesn't have the parts of {self.own_space}: {obs!r}.")
        return self.flatten(obs)


def _is_nested_like(value: Any, space: spaces.Space, sequence: Any = tuple | list) -> bool:
    if isinstance(space, spaces.Dict):
        return isinstance(value, dict) and all(
            _is_nested_like(value.get(key), part) for key, part in space.items() if any(leaves(part))
        )
    if isinstance(space, spaces.Tuple):
        fits = isinstance(value, sequence) and len(value) == len(space)
        return not space or (fits and all(map(_is_nested_like, value, space)))
    return value is not None and not isinstance(value, dict)


def count_rows(obs: Any, space: spaces.Space) -> int:
    """How many observations of one of SB3's spaces these are."""
    path, part = next(leaves(space))
    return np.size(pick(obs, path)) // math.prod(part.shape)


class _DictBatch(dict):
    """Gymnasium's batch of Dict actions, from which SB3's ``DummyVecEnv`` can also take a row by its number."""

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return row(self, key)


class _Choice(np.ndarray):
    """One Discrete action: an array of no dimensions, as in SB3, which Taxi or FrozenLake can also look up in a table."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.item())

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def row(batch: Any, index: int) -> Any:
    """One item of a batch that has Gymnasium's form: dictionaries and tuples of arrays."""
    if isinstance(batch, dict):
        return {key: row(part, index) for key, part in batch.items()}
    return tuple(row(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]


class Actions:
    """Dict and Tuple actions as one MultiDiscrete, in which each dimension of a Box has ``n_bins`` choices."""

    def __init__(self, space: spaces.Space, n_bins: int) -> None:
        self.own_space, self.n_bins, parts = space, n_bins, _array_parts("action", space)
        for path, part in parts.items():
            if isinstance(part, spaces.Box) and not part.is_bounded():
                raise SpaceError(
                    f"`{describe('action_space', path)}` of `env` must have finite bounds, not {part}. Declare the range "
                    "that is useful, or wrap the environment in gymnasium.wrappers.TransformAction with a bounded Box."
                )
        self.is_needed = () not in parts
        self.grids = {path: ActionGrid(part, n_bins) for path, part in parts.items()}
        grids = self.grids.values()
        #: The number of choices in each dimension, and whether they are the bins of a Box, so that neighbours are alike.
        self.sizes: list[int] = np.concatenate([grid.sizes for grid in grids]).tolist()
        self.ordered = np.concatenate([[grid.is_box] * grid.n_dims for grid in grids])
        self.space = spaces.MultiDiscrete(self.sizes) if self.is_needed else space
        ends = np.cumsum([grid.n_dims for grid in grids]).tolist()
        self.columns = {path: slice(end - self.grids[path].n_dims, end) for path, end in zip(parts, ends, strict=True)}

    def to_env(self, bins: np.ndarray) -> Any:
        """The environment's action for bins of shape (n,), or Gymnasium's batch of them for (batch, n)."""
        if not self.is_needed:
            return bins.view(_Choice) if isinstance(bins, np.ndarray) and bins.ndim == 0 else bins
        rows = np.atleast_2d(bins)
        batch = build(self.own_space, lambda path, _: self.grids[path].to_env(rows[:, self.columns[path]]))
        return row(batch, 0) if bins.ndim == 1 else _DictBatch(batch) if isinstance(batch, dict) else batch

    def nearest(self, action: Any) -> np.ndarray:
        """The bins (batch, n) that are nearest to one of the environment's actions, or to a batch of them."""
        return np.hstack([grid.nearest(pick(action, path)) for path, grid in self.grids.items()])

    def masks(self, masks: Any, n_rows: int, may_be_empty: bool = False) -> np.ndarray:
        """Checked booleans of shape (n_rows, sum(sizes)).

        :param masks: A row for each observation, with the choices of the discrete parts in turn, or nested like the action.
        """
        if self.is_needed and isinstance(masks, Mapping | tuple):
            parts = [pick(masks, path) for path, grid in self.grids.items() if not grid.is_box]
            masks = np.hstack([_side_by_side(part, n_rows) for part in parts])
        elif isinstance(masks, list) and masks and isinstance(masks[0], Mapping | tuple) and len(masks) == n_rows:
            return np.concatenate([self.masks(mask, 1, may_be_empty) for mask in masks])
        elif isinstance(masks, tuple) and len(masks) == len(self.sizes) and np.ndim(masks[0]):
            masks = _side_by_side(masks, n_rows)
        if not self.ordered.any() or np.size(masks) == n_rows * sum(self.sizes):
            return check_masks(masks, n_rows, self.sizes, may_be_empty)
        full = np.ones((n_rows, sum(self.sizes)), bool)
        sizes = np.compress(~self.ordered, self.sizes).tolist()
        full[:, np.repeat(~self.ordered, self.sizes)] = check_masks(masks, n_rows, sizes, may_be_empty)
        return full

    def masks_in(self, obs: Mapping[str, Any]) -> Any:
        """The part of a flattened observation that is its mask."""
        if MASK_KEY in obs:
            return obs[MASK_KEY]
        return build(self.own_space, lambda path, _: obs.get(flat_key((MASK_KEY, *path))))


def _side_by_side(mask: Any, n_rows: int) -> np.ndarray:
    """Gymnasium gives a MultiDiscrete a tuple of masks, one for each dimension."""
    if isinstance(mask, tuple) and np.ndim(mask[0]):
        return np.hstack([_side_by_side(part, n_rows) for part in mask])
    return np.reshape(mask, (n_rows, -1))
