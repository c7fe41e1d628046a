"""What a run's callbacks have gathered, such as a best score. Their settings are the business of the run that resumes."""

import hashlib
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

from sb3_extra.common.checkpoint import objects
from sb3_extra.common.saving.codec import is_plain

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
                if isinstance(child, BaseCallback) and all(child is not known for known in members):
                    members.append(child)
    return named


def move_first(callback: BaseCallback, root: BaseCallback) -> None:
    """Have the lists that hold a callback call it before the others."""
    for member in family(root).values():
        if isinstance(member, CallbackList):
            member.callbacks = sorted(
                member.callbacks, key=lambda child: all(callback is not each for each in family(child).values())
            )


def _keeps_progress(callback: BaseCallback) -> bool:
    return not hasattr(callback, "_keeps_no_progress") and not isinstance(callback, ProgressBarCallback)


def _settings(callback: BaseCallback) -> set[str]:
    return {name for cls in type(callback).__mro__[:-1] for name in inspect.signature(cls.__init__).parameters}  # type: ignore[misc]


def _label(owner: Any, name: Any) -> str:
    return f"`{owner.rpartition('-')[0].rpartition('.')[2]}.{name}`"


@dataclass
class Progress:
    """
    :param values: The pickled attributes of each callback.
    :param lost: The callbacks' attributes that can't be pickled.
    :param shared: Those that the environment holds too.
    """

    values: dict[str, dict[str, bytes]]
    in_place: list[objects.Place] = field(default_factory=list)
    lost: list[tuple[str, str]] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)

    def restore(self, root: BaseCallback) -> None:
        callbacks, lost = family(root), list(self.lost)
        states: dict[str, dict[str, Any]] = {
            owner: {} for owner in self.values if owner in callbacks and _keeps_progress(callbacks[owner])
        }
        for owner, state in states.items():
            for name, data in self.values[owner].items():
                try:
                    state[name] = objects.load(data, ())
                except Exception:  # Its class may be gone, or its device.
                    lost.append((owner, name))
        objects.restore(callbacks, states, self.in_place)
        if labels := [_label(owner, name) for owner, name in lost if owner in callbacks]:
            warnings.warn(f"{', '.join(labels)} can't be pickled, so it starts anew.", stacklevel=2)
        absent = self.values.keys() - callbacks.keys()
        if labels := [_label(owner, name) for owner in sorted(absent) for name in self.values[owner].keys() - _COUNTERS]:
            warnings.warn(f"The run had callbacks that `resume` didn't get, so {', '.join(labels)} is dropped.", stacklevel=2)


class ProgressWatch:
    """Made when training begins, to tell later what has changed."""

    def __init__(self, root: BaseCallback, model: Any) -> None:
        self.root, self.model = root, model
        states, self.first_parts = self._states(), self.parts()
        self.first_digests = {
            (owner, name): self._digest(self._pickle(value))
            for owner, state in states.items()
            for name, value in state.items()
        }

    def parts(self) -> dict[objects.Place, Any]:
        return objects.parts(self._states())

    def _is_link(self, value: Any) -> bool:
        """Whether it is code or a piece of the run, which the resumed run has its own of."""
        return isinstance(value, (*objects.MACHINERY, BaseBuffer)) or id(value) in self._network_ids

    def _states(self) -> dict[str, dict[str, Any]]:
        policy = self.model.policy
        optimizers = [part for part in vars(policy).values() if isinstance(part, th.optim.Optimizer)]
        self._network_ids = {id(part) for part in (*policy.modules(), *policy.parameters(), *optimizers)}
        return {
            owner: {
                name: value
                for name, value in vars(callback).items()
                if name not in ("locals", "globals")
                and not inspect.isroutine(value)
                and not any(map(self._is_link, value if isinstance(value, list | tuple) else [value]))
            }
            for owner, callback in family(self.root).items()
            if _keeps_progress(callback)
        }

    def _pickle(self, value: Any) -> bytes | None:
        is_link = self._is_link

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, obj: Any) -> Any:
                if is_link(obj) and not inspect.ismodule(obj):
                    raise pickle.PicklingError("its copy would be cut off from the run")
                return super().reducer_override(obj)

        try:
            Pickler(file := io.BytesIO()).dump(value)
        except Exception:  # An object can refuse to be pickled in any way that it likes.
            return None
        return file.getvalue()

    @staticmethod
    def _digest(data: bytes | None) -> bytes | None:
        return data and hashlib.blake2b(data).digest()

    def progress(self, env_parts: dict[objects.Place, Any]) -> Progress:
        """An attribute counts if it has changed. So do numbers that are no setting, since they may be from an earlier run."""
        states, callbacks = self._states(), family(self.root)
        progress = Progress({owner: {} for owner in states}, objects.lasting(self.first_parts, states))
        for owner, state in states.items():
            settings = _settings(callbacks[owner])
            for name, value in state.items():
                if (data := self._pickle(value)) is None:
                    progress.lost += [] if name in settings else [(owner, name)]
                elif self._digest(data) != self.first_digests.get((owner, name)) or (
                    name not in settings and not isinstance(value, str | os.PathLike | None) and is_plain(value)
                ):
                    progress.values[owner][name] = data
        in_env = set(map(id, env_parts.values()))
        progress.shared = sorted({_label(*place[:2]) for place, part in self.first_parts.items() if id(part) in in_env})
        return progress
