"""The action masks before and after each logged step."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_extra.buffers.batches import Transitions
from sb3_extra.envs.dict_obs import by_key, map_obs
from sb3_extra.envs.translation import Actions
from sb3_extra.logged.checking import WrongStep, first, numbers
from sb3_extra.logged.tables import Table

#: The masks before and after each step. Either is None if the log lacks it.
Sides = tuple[Any, Any]


def masks_in_observations(rows: Transitions, actions: Actions) -> Sides:
    before, after = (actions.masks(actions.masks_in(side), len(rows.rewards), True) for side in rows[:2])
    return before, after


def masks_in_table(table: Table, actions: Actions) -> Sides:
    size = table.n_steps
    sides: list[Any] = [None, None]
    for side, field in enumerate(("action_mask", "next_action_mask")):
        if field in table:
            values = table.values(field)
            if isinstance(values, Mapping) or not isinstance(values[0], Mapping | tuple):
                values = map_obs(functools.partial(numbers, field, shape=None), values)
            n_rows = len(next(iter(by_key(values).values())))
            if n_rows not in (size, size + 1):
                raise WrongStep(0, f"`{field}` has {n_rows} values for {size} rewards")
            sides[side] = masks = actions.masks(list(values) if isinstance(values, tuple) else values, n_rows, True)
            if n_rows > size:
                return masks[:-1], masks[1:]
    return sides[0], sides[1]


def mask_pairs(rows: Transitions, actions: Actions, sides: Sides = (None, None)) -> np.ndarray:
    """(steps, 2, choices). In a log without masks, a target takes the next logged action, which alone is known to be legal."""
    (before, after), dones = sides, rows.dones[:, None] > 0
    bins = rows.actions.astype(np.int64) if actions.is_needed else actions.nearest(rows.actions)
    taken = np.zeros((len(bins), sum(actions.sizes)), bool)
    np.put_along_axis(taken, bins + np.cumsum([0, *actions.sizes[:-1]]), True, axis=1)
    if after is None:
        legal = taken | np.repeat(actions.ordered, actions.sizes) if before is None else before
        after = np.roll(legal, -1, axis=0) & ~dones
        before = np.ones_like(taken) if before is None else before
    elif before is None:
        before = np.roll(after | dones, 1, axis=0)
    if (index := first(taken & ~before)) is not None:
        raise WrongStep(index, "the action is one that its mask forbids. Mend the log, or pass `action_masks=False`")
    return np.stack([before, after | (rows.dones > rows.timeouts)[:, None]], axis=1)
