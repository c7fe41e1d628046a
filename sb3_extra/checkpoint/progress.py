"""What a run's callbacks have gathered, such as a best score. Their settings are the business of the run that resumes."""

import contextlib
import inspect
import io
import os
import pickle
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch as th
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback

from sb3_extra.checkpoint import objects
from sb3_extra.common.trees import flatten
from sb3_extra.saving.codec import is_plain

_COUNTERS = {"n_calls", "num_timesteps"}


def family(root: BaseCallback) -> dict[str, BaseCallback]:
    """A callback and all those inside it, each named by its class and by how many of that class came before it."""
    members, counts, named = [root], Counter[str](), {}
    for member in members:  # It grows as it is walked.
        kind = type(member).__qualname__
        counts[kind] += 1
        named[f"{kind}-{counts[kind]}"] = member
        for value in vars(member).values():
            for child in value if isinstance(value, list | tuple) else [value]:
                if isinstance(child, BaseCallback) and id(child) not in map(id, members):
                    members.append(child)
    return named


def move_first(callback: BaseCallback, root: BaseCallback) -> None:
    """Have the lists that hold a callback call it before the others."""
    for member in family(root).values():
        if isinstance(member, CallbackList):
            member.callbacks = sorted(member.callbacks, key=lambda child: id(callback) not in map(id, family(child).values()))


def _keeps_progress(callback: BaseCallback) -> bool:
    return getattr(callback, "keeps_progress", True) and not isinstance(callback, ProgressBarCallback)


def _settings(callback: BaseCallback) -> set[str]:
    return {name for cls in type(callback).__mro__[:-1] for name in inspect.signature(cls.__init__).parameters}  # type: ignore[misc]


def _is_numbers(value: Any) -> bool:
    """Text, at any depth, is a setting such as a path or a token, and not something that was gathered."""
    return value is not None and is_plain(value) and not any(isinstance(leaf, str | os.PathLike) for leaf in flatten([value]))


def _label(owner: Any, name: Any) -> str:
    return f"`{owner.rpartition('-')[0].rpartition('.')[2]}.{name}`"


@dataclass
class Progress:
    """
    :param values: The pickled attributes of each callback.
    :param in_place: The parts that others may hold too.
    :param shared: The attributes that the environment holds too.
    """

    values: dict[str, dict[str, bytes]]
    in_place: list[objects.Place] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)

    def restore(self, root: BaseCallback) -> None:
        callbacks = family(root)
        states = {
            owner: {name: objects.load(data) for name, data in values.items()}
            for owner, values in self.values.items()
            if owner in callbacks and _keeps_progress(callbacks[owner])
        }
        objects.restore(callbacks, states, self.in_place)
        absent = self.values.keys() - callbacks.keys()
        if labels := [_label(owner, name) for owner in sorted(absent) for name in self.values[owner].keys() - _COUNTERS]:
            warnings.warn(f"The run had callbacks that `resume` didn't get, so {', '.join(labels)} is dropped.", stacklevel=2)


class ProgressWatch:
    """Made when training begins, to tell later what has changed."""

    def __init__(self, root: BaseCallback, policy: th.nn.Module) -> None:
        optimizers = [part for part in vars(policy).values() if isinstance(part, th.optim.Optimizer)]
        self.root, self.networks = root, {id(part): part for part in (*policy.modules(), *policy.parameters(), *optimizers)}
        self.first_parts, self.first_values = self.parts(), self._values()

    def parts(self) -> dict[objects.Place, Any]:
        return objects.parts(self._states())

    def _states(self) -> dict[str, dict[str, Any]]:
        """Each callback's attributes, apart from code and pieces of the run, which a resumed run has its own of."""
        return {
            owner: {
                name: value
                for name, value in vars(callback).items()
                if name not in ("locals", "globals") and not inspect.isroutine(value) and not self._is_link(value)
            }
            for owner, callback in family(self.root).items()
            if _keeps_progress(callback)
        }

    def _is_link(self, value: Any) -> bool:
        return isinstance(value, (*objects.MACHINERY, BaseBuffer)) or id(value) in self.networks

    def _values(self) -> dict[tuple[str, str], bytes]:
        """The attributes that can be pickled, and that hold no piece of the run."""
        is_link, values = self._is_link, {}

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, obj: Any) -> Any:
                if is_link(obj) and not inspect.ismodule(obj):
                    raise pickle.PicklingError("its copy would be cut off from the run")
                return super().reducer_override(obj)

        for owner, state in self._states().items():
            for name, value in state.items():
                with contextlib.suppress(Exception):  # An open file or a lock can refuse in any way that it likes.
                    Pickler(file := io.BytesIO()).dump(value)
                    values[owner, name] = file.getvalue()
        return values

    def progress(self, env_parts: dict[objects.Place, Any]) -> Progress:
        """What has changed since training began, and the numbers that are no setting, which may be from an earlier run."""
        states, callbacks, in_env = self._states(), family(self.root), set(map(id, env_parts.values()))
        values: dict[str, dict[str, bytes]] = {owner: {} for owner in states}
        for (owner, name), data in self._values().items():
            has_changed = data != self.first_values.get((owner, name))
            if has_changed or (_is_numbers(states[owner][name]) and name not in _settings(callbacks[owner])):
                values[owner][name] = data
        shared = sorted({_label(*place[:2]) for place, part in self.first_parts.items() if id(part) in in_env})
        return Progress(values, objects.lasting(self.first_parts, states), shared)
