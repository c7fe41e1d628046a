"""Bring logged data from any source into the form in which a model's replay buffer stores its own steps."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_extra.buffers.batches import Transitions
from sb3_extra.buffers.packing import read_buffer
from sb3_extra.buffers.tools import all_transitions, check_fits
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.envs.adapter import Adapter
from sb3_extra.envs.dict_obs import by_key, space_parts, take_rows, unkeyed
from sb3_extra.envs.layers import all_layers
from sb3_extra.envs.translation import Actions, flat_key, leaves
from sb3_extra.logged import sources
from sb3_extra.logged.checking import check_finite, check_inside, clipped, naming_steps
from sb3_extra.logged.forms import SOURCES, read_file, tables_of
from sb3_extra.logged.masks import Sides, mask_pairs, masks_in_observations, masks_in_table
from sb3_extra.logged.tables import Table
from sb3_extra.logged.wrappers import normalizers_of, pass_through, wrappers_of

_NUMBER, _FLAG = spaces.Box(-np.inf, np.inf, (), np.float32), spaces.Discrete(2)
_RUNNING_WRAPPERS: Any = (NormalizeObservation, NormalizeReward, vector.NormalizeObservation, vector.NormalizeReward)


@dataclass(frozen=True)
class LogForm:
    """How a model sees and stores its steps.

    :param observation_space: The model's, after all wrappers.
    :param grid: The policy's bins.
    :param normalizer: The ``VecNormalize`` whose raw values the model's replay buffer stores.
    :param ignores_masks: Whether the model was told to ignore them. Otherwise it may yet find some in an ``info``.
    """

    env: VecEnv | None
    observation_space: spaces.Space
    adapter: Adapter
    grid: ActionGrid
    stored_action_space: spaces.Space
    normalizer: VecNormalize | None
    ignores_masks: bool
    needs_costs: bool

    @property
    def actions(self) -> Actions:
        return self.adapter.actions

    @property
    def stores_scaled_values(self) -> bool:
        return any(layer is not self.normalizer for layer in normalizers_of(self.env))


def read_log(source: Any, form: LogForm, allow_pickle: bool = False) -> list[Transitions]:
    """Runs of checked steps, in the last of which an episode ends. No ``VecNormalize`` has scaled them."""
    if form.env is not None:
        _refuse_running_wrappers(form.env)
    if isinstance(source, str | os.PathLike):
        source = _open(Path(source), allow_pickle)
    if isinstance(source, ReplayBuffer):
        runs = [_from_buffer(source, form)] if source.size() else []
    else:
        if hasattr(source, "iterate_episodes"):
            sources.check_same_actions(source, form.actions.own_space)
        runs = []
        for table in tables_of(source):
            with naming_steps(table.locate):
                runs += _from_table(table, form)
    if not runs:
        raise ValueError("`source` holds no steps.")
    if form.needs_costs and any(run.costs is None for run in runs):
        raise ValueError('`cost_limit` needs the cost of each logged step: a column `costs`, or info["cost"].')
    return runs if form.needs_costs else [run._replace(costs=None) for run in runs]


def _refuse_running_wrappers(env: VecEnv) -> None:
    for kind in _RUNNING_WRAPPERS:
        if any(isinstance(layer, kind) for layer in all_layers(env)) or env.env_is_wrapped(kind)[0]:
            raise ValueError(
                f"The environment has Gymnasium's {kind.__name__}, and a log doesn't say whether or by what statistics it was "
                "scaled. Take that wrapper off, or use SB3's VecNormalize in its place, and pass the log in raw units."
            )


def _open(path: Path, allow_pickle: bool) -> Any:
    if (columns := read_file(path)) is not None:
        return columns
    if not (path.is_file() or Path(f"{path}.pkl").is_file() or path.suffix == ".pkl"):
        return sources.open_dataset(path.as_posix())
    try:
        return read_buffer(path, allow_pickle)
    except ValueError as error:
        raise ValueError(f"{error} {SOURCES}") from error


def _from_buffer(source: ReplayBuffer, form: LogForm) -> Transitions:
    check_fits(source, form.observation_space, form.stored_action_space, "The buffer")
    if form.stores_scaled_values:
        raise ValueError(
            "With VecNormalize inside another wrapper, a replay buffer holds values that were scaled by statistics which it "
            "doesn't keep. Make VecNormalize the outermost wrapper, or pass the raw episodes."
        )
    rows = all_transitions(source)

    def locate(index: int) -> str:
        ends = np.flatnonzero(rows.dones[:index])
        return f"episode {len(ends)}, step {index - 1 - ends.max(initial=-1)}"

    with naming_steps(locate):
        for name, column in zip(("observation", "next_observation", "action", "reward"), rows, strict=False):
            for part in by_key(column).values():
                check_finite(name, part)
        if isinstance(space := form.stored_action_space, spaces.Box):
            rows = rows._replace(actions=clipped("action", rows.actions.reshape(-1, *space.shape), space))
        else:
            check_inside("action", rows.actions, space)
        if form.ignores_masks:
            return rows._replace(action_masks=None)
        return rows if rows.action_masks is not None else _with_masks(rows, form, (None, None))


def _with_masks(rows: Transitions, form: LogForm, sides: Sides) -> Transitions:
    if form.adapter.mask_source == "observation":
        sides = masks_in_observations(rows, form.actions)
    elif not form.adapter.uses_masks and sides[0] is None and sides[1] is None:
        return rows
    return rows._replace(action_masks=mask_pairs(rows, form.actions, sides))


def _from_table(table: Table, form: LogForm) -> list[Transitions]:
    """One run of steps, or none if the table has no whole step."""
    if not (size := table.n_steps):
        return []
    actions = {path: table.read("action", part, path) for path, part in leaves(form.actions.own_space)}
    rewards, (terminated, dones) = table.read("reward", _NUMBER), _ends(table)
    space, wrappers = _entry(table, form)
    if "next_observation" in table:
        obs, next_obs = _observations(table, "observation", space), _observations(table, "next_observation", space)
        is_whole = np.ones(size, bool)
        _refuse_reused_arrays(table, space, obs, next_obs, dones)
        dones[:-1] |= _differs(take_rows(obs, slice(1, None)), take_rows(next_obs, slice(-1)))  # No return may cross a gap.
    else:
        seen = _observations(table, "observation", space, spare=1)
        n_seen = min(map(len, by_key(seen).values()))
        obs, next_obs = take_rows(seen, slice(size)), take_rows(seen, np.minimum(np.arange(1, size + 1), n_seen - 1))
        # The row after a time limit begins the next episode, so where that step led is unknown.
        is_whole = terminated | ~dones
        is_whole[-1] |= n_seen > size

    costs = table.read("cost", _NUMBER, spare=1)[-size:] if form.needs_costs and "cost" in table else None
    rows = Transitions(obs, next_obs, _stored(actions, form), rewards, dones, dones & ~terminated, None, costs)
    if not form.ignores_masks and not form.actions.ordered.all():
        rows = _with_masks(rows, form, masks_in_table(table, form.actions))
    obs, next_obs = (_as_stored(side, form) for side in pass_through(wrappers, obs, next_obs, dones))
    dones[:-1] |= ~is_whole[1:]
    rows = rows._replace(observations=obs, next_observations=next_obs, timeouts=dones & ~terminated)
    if not is_whole.all():
        rows = Transitions._make(None if part is None else take_rows(part, is_whole) for part in rows)
    return [rows] if is_whole.any() else []


def _observations(table: Table, field: str, space: spaces.Space, spare: int = 0) -> Any:
    return unkeyed({flat_key(path) if path else None: table.read(field, part, path, spare) for path, part in leaves(space)})


def _ends(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Whether each step terminated its episode, and whether the episode ends there in any way."""
    flags = {field: table.read(field, _FLAG) > 0 for field in ("timeout", "done") if field in table}
    if "terminal" in table or "done" not in flags:
        terminated = table.read("terminal", _FLAG) > 0
    elif "timeout" in flags:
        terminated = flags["done"] & ~flags["timeout"]
    else:
        raise ValueError(
            "The log's `dones` don't say whether an episode terminated or met a time limit. Add `timeouts`, or call the "
            "column `terminals` if no episode met one."
        )
    dones = np.any([terminated, *flags.values()], axis=0)
    dones[-1] = True
    if "episode" in table:
        names = np.asarray(table.values("episode"))
        changes = names[1:] != names[:-1]
        if "next_observation" not in table and changes.sum() >= len(set(names.tolist())):
            raise ValueError("The log mixes the rows of several episodes, and has no `next_observations`. Sort it by episode.")
        dones[:-1] |= changes
    return terminated, dones


def _entry(table: Table, form: LogForm) -> tuple[spaces.Space, list[Any]]:
    """The space that the log is in, and the wrappers that its observations have yet to pass."""

    def fits(space: spaces.Space) -> bool:
        try:
            return all(np.shape(table.values("observation", path)[0]) == part.shape for path, part in leaves(space))
        except ValueError:
            return False

    wrappers = wrappers_of(form.env)
    space, own = form.adapter.observations.own_space, form.adapter.observations
    if wrappers and not (own.is_needed and fits(space)):
        space = wrappers[0].venv.observation_space
    if not form.stores_scaled_values and space != form.observation_space and not fits(space) and fits(form.observation_space):
        return form.observation_space, []
    return space, wrappers


def _differs(first: Any, second: Any) -> np.ndarray:
    changes = [part != by_key(second)[key] for key, part in by_key(first).items()]
    return np.any([change.any(tuple(range(1, change.ndim))) for change in changes], axis=0)


def _refuse_reused_arrays(table: Table, space: spaces.Space, obs: Any, next_obs: Any, dones: np.ndarray) -> None:
    """An environment may write each observation into one array. A log that didn't copy it holds only later values."""
    going_on = np.flatnonzero(~dones)
    if not len(going_on):
        return

    def is_one_array(field: str) -> bool:
        if not isinstance(table.whole(field), list | tuple):
            return False
        columns = [table.values(field, path) for path, _ in leaves(space)]
        pairs = ((column[index], column[index + 1]) for index in going_on for column in columns)
        return all(isinstance(one, np.ndarray) and np.may_share_memory(one, other) for one, other in pairs)

    stands_still = not _differs(obs, next_obs)[going_on].any()
    moves_between = stands_still and _differs(take_rows(obs, going_on), take_rows(obs, going_on + 1)).any()
    if moves_between or is_one_array("observation") or is_one_array("next_observation"):
        raise ValueError(
            "The log's observations were overwritten: those of an episode are one array, or each equals its next one. "
            "The environment probably writes into the array that it returns, so log copies. Nothing was added."
        )


def _stored(actions: dict[Any, np.ndarray], form: LogForm) -> np.ndarray:
    if form.actions.is_needed:
        return np.hstack([form.actions.grids[path].nearest(part) for path, part in actions.items()])
    values, space = actions[()].reshape(len(actions[()]), -1), form.actions.own_space
    if not isinstance(space, spaces.Box):
        return values
    if space.dtype.kind != "f":
        return form.grid.to_stored(form.grid.nearest(values))
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    return np.clip(2 * (values - low) / np.where(high > low, high - low, 1) - 1, -1, 1)


def _as_stored(obs: Any, form: LogForm) -> Any:
    """Shrink and transpose images, where the model has no environment whose wrappers would."""
    parts = by_key(obs if form.adapter.pictures is None else form.adapter.pictures.convert(obs))
    shapes = {key: part.shape for key, part in space_parts(form.observation_space).items()}
    return unkeyed({key: part if part.shape[1:] == shapes[key] else np.moveaxis(part, -1, 1) for key, part in parts.items()})
