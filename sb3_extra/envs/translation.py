"""Between an environment's own spaces and those that SB3 knows.

Observations become a flat Dict, whose keys are the paths to the parts. Dict and Tuple actions become one MultiDiscrete.
"""

import copy
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.envs.masks import MASK_KEY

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


def with_wide_counts(space: Any) -> Any:
    """An equal space whose MultiDiscrete parts count in int64. SB3 adds up ``nvec`` in its own dtype, which may overflow."""
    if not any(isinstance(part, spaces.MultiDiscrete) and part.nvec.dtype != np.int64 for _, part in leaves(space)):
        return space
    for _, part in leaves(space := copy.deepcopy(space)):
        if isinstance(part, spaces.MultiDiscrete):
            part.nvec = part.nvec.astype(np.int64)
    return space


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

    def unflatten(self, obs: Any) -> Any:
        """The environment's own nesting again, with an empty tuple in the place of any text."""
        return build(self.own_space, lambda path, _: obs[flat_key(path)]) if self.is_needed else obs

    def read(self, obs: Any) -> Any:
        """:meth:`flatten` for what a user passes, which may also be a list of observations, or a mistake."""
        if type(obs) is np.ndarray and "" in self.paths and not self.paths[""]:
            return obs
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
            # Taxi and FrozenLake look the action up in a table, which takes a NumPy scalar and no array.
            return bins if bins.ndim or self.grids[()].is_box else bins[()]
        rows = np.atleast_2d(bins)
        batch = build(self.own_space, lambda path, _: self.grids[path].to_env(rows[:, self.columns[path]]))
        return row(batch, 0) if bins.ndim == 1 else batch

    def random(self, generator: np.random.Generator, mask: Any) -> Any:
        """One of the environment's actions, drawn uniformly from those that the mask allows, or from all without one."""
        draws = 1 + generator.random(sum(self.sizes))
        if mask is not None:
            draws *= self.masks(mask, 1)[0]
        bins = np.array([draws[start : start + size].argmax() for start, size in zip(self._starts, self.sizes, strict=True)])
        return self.to_env(bins) if self.is_needed else self.grids[()].to_env(bins[None])[0]

    def nearest(self, action: Any) -> np.ndarray:
        """The bins (batch, n) that are nearest to one of the environment's actions, or to a batch of them."""
        return np.hstack([grid.nearest(pick(action, path)) for path, grid in self.grids.items()])

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """Where each dimension's choices begin in a mask."""
        return np.cumsum([0, *self.sizes[:-1]])

    @functools.cached_property
    def _maskable(self) -> np.ndarray:
        """Which choices a mask need speak of. The bins of a Box are always legal."""
        return np.flatnonzero(np.repeat(~self.ordered, self.sizes))

    def masks(self, masks: Any, n_rows: int, may_be_empty: bool = False) -> np.ndarray:
        """Checked booleans of shape (n_rows, sum(sizes)), as a new array.

        :param masks: One mask, a list of them, or a batch in Gymnasium's form. A mask holds the choices of the discrete
            dimensions in turn, or has the form that the space's ``sample`` takes.
        """
        try:
            if isinstance(masks, list) and len(masks) == n_rows and _is_nested(masks[0]):
                legal = np.concatenate([self._legal(mask, 1) for mask in masks])
            else:
                legal = self._legal(masks, n_rows)
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"An action mask must hold {len(self._maskable)} booleans, one for each choice of each discrete dimension in "
                f"turn, or have the form that `sample` takes for {self.own_space}. For {n_rows} observation(s), got {masks!r}."
            ) from None
        if not may_be_empty and False in (has_any := np.logical_or.reduceat(legal, self._starts, axis=1)).ravel().tolist():
            index, dimension = np.argwhere(~has_any)[0]
            raise ValueError(
                f"The action mask of environment {index} has no legal action (in dimension {dimension}). "
                "End the episode when nothing can be done, or add an action that is always legal."
            )
        return legal

    def _legal(self, masks: Any, n_rows: int) -> np.ndarray:
        if masks is None:
            raise TypeError
        if not self.is_needed:
            return _part_legal(masks, self.own_space, self.sizes, n_rows)
        if isinstance(masks, Mapping) or (_is_nested(masks) and (isinstance(masks, tuple) or len(masks) != n_rows)):
            parts = [
                _part_legal(None if grid.is_box else pick(masks, path), space, grid.sizes.tolist(), n_rows)
                for (path, space), grid in zip(leaves(self.own_space), self.grids.values(), strict=True)
            ]
            return np.hstack(parts)
        given, legal = _booleans(masks, n_rows), np.ones((n_rows, sum(self.sizes)), bool)
        if given.shape == legal.shape:
            return given
        legal[:, self._maskable] = given.reshape(n_rows, len(self._maskable))
        return legal

    def mask_keys(self, keys: Collection[Any]) -> dict[str, int]:
        """Where a flattened observation with these keys must have its masks, and the number of choices in each."""
        if MASK_KEY in keys:
            return {MASK_KEY: len(self._maskable)}
        found: dict[str, int] = {}
        for path, grid in self.grids.items():
            key, sizes = flat_key((MASK_KEY, *path)), [] if grid.is_box else grid.sizes.tolist()
            if f"{key}/0" in keys:
                found |= {f"{key}/{dimension}": size for dimension, size in enumerate(sizes)}
            elif sizes:
                found[key] = sum(sizes)
        return found

    def masks_in(self, obs: Mapping[str, Any], n_rows: int | None = None) -> Any:
        """The masks (rows, discrete choices) in a flattened batch of arrays or tensors. Of a stack, the newest frame's.

        :param n_rows: Needed for one observation, which has no axis for them.
        """
        parts = []
        for key, n_choices in self.mask_keys(obs).items():
            part = obs[key] if isinstance(obs[key], th.Tensor) else np.asarray(obs[key])
            parts.append(part.reshape(n_rows or part.shape[0], -1)[:, -n_choices:] != 0)
        return th.cat(parts, 1) if isinstance(parts[0], th.Tensor) else np.concatenate(parts, 1)


def _is_nested(mask: Any) -> bool:
    """Whether a mask is made of further masks, and not of numbers."""
    if isinstance(mask, tuple | list):
        return mask[0] is None or isinstance(mask[0], np.ndarray | Mapping | tuple | list)
    return not isinstance(mask, np.ndarray) and isinstance(mask, Mapping)


def _booleans(mask: Any, n_rows: int) -> np.ndarray:
    """A new array (n_rows, choices), from one of any shape for each row. A mask of 0 and -inf would be read backwards."""
    array = np.asarray(mask)
    if (n_rows > 1 and len(array) != n_rows) or (array.dtype.kind not in "bu" and not array.min() >= 0):
        raise ValueError
    return array.reshape(n_rows, -1).astype(bool)


def _part_legal(mask: Any, space: Any, sizes: list[int], n_rows: int) -> np.ndarray:
    """The legal choices (n_rows, sum(sizes)) of a part that is no Dict or Tuple. Without a mask, all are."""
    if mask is None:
        return np.ones((n_rows, sum(sizes)), bool)
    # Gymnasium gives a MultiDiscrete a mask for each dimension, nested as its axes are.
    if len(sizes) > 1 and _is_nested(mask) and (isinstance(mask, tuple) or len(mask) != n_rows):
        dimensions = [pick(mask, index) for index in np.ndindex(space.shape)]
        return np.hstack([_part_legal(part, space, [size], n_rows) for part, size in zip(dimensions, sizes, strict=True)])
    legal = _booleans(mask, n_rows)
    if isinstance(space, spaces.MultiBinary) and legal.shape[1] == len(sizes) and np.asarray(mask).dtype != bool:
        # Gymnasium's mask of a MultiBinary has 0 or 1 for a bit that must be so, and 2 for one that is free.
        return (np.reshape(mask, (n_rows, -1, 1)) != (1, 0)).reshape(n_rows, -1)
    if legal.shape[1] != sum(sizes):
        raise ValueError
    return legal
