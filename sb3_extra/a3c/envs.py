"""Divide the model's ``VecEnv`` among the workers."""

import contextlib
import pickle
import types
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_extra.common.trees import flatten
from sb3_extra.envs.adapter import make_member
from sb3_extra.envs.layers import (
    DIVISIBLE,
    all_layers,
    gym_layers,
    is_single,
    log_writers,
    members,
    rewrap,
    source_of,
    undivided_layers,
)

_PLAIN = (int, float, str, np.generic, np.ndarray)


def check_divisible(env: VecEnv, n_workers: int) -> None:
    if not is_single(env) and env.num_envs % n_workers:
        raise ValueError(
            f"`n_workers={n_workers}` doesn't fit a VecEnv of {env.num_envs} environment(s), since every worker owns an equal "
            f"share. Leave `n_workers` out for one worker each, build the VecEnv with a multiple of {n_workers} "
            "environments, or pass an id, a factory or a single environment."
        )
    if (unknown := undivided_layers(env)) and n_workers > 1:
        raise ValueError(
            f"A3C can't divide a {type(unknown[0]).__name__} among workers. It knows DummyVecEnv, SubprocVecEnv, "
            f"{', '.join(cls.__name__ for cls in DIVISIBLE)}. Use a Gymnasium wrapper on each environment, or `n_workers=1`."
        )


def _layers(member: gym.Env) -> list[dict[str, Any]]:
    """The attributes of the environment, and then those of each wrapper."""
    return [vars(layer) for layer in gym_layers(member)][::-1]


def checksums(env: VecEnv) -> list[dict[str, int]]:
    """Of the attributes that are made of numbers, texts and arrays, in each layer of an environment that a function made."""

    def is_plain(value: Any) -> bool:
        parts = (part for part in flatten([value]) if part is not None)
        return all(isinstance(part, _PLAIN) and np.asarray(part).dtype != object for part in parts)

    layers = [] if source_of(env) is None else _layers(members(env)[0])
    return [{name: zlib.crc32(pickle.dumps(value)) for name, value in layer.items() if is_plain(value)} for layer in layers]


def _changes(env: VecEnv, as_made: list[dict[str, int]]) -> list[dict[str, Any]]:
    """For each layer, the plain attributes whose :func:`checksums` are no longer these."""
    layers = zip(_layers(members(env)[0]), checksums(env), as_made, strict=False)
    return [{name: layer[name] for name in now if now[name] != before.get(name)} for layer, now, before in layers]


@dataclass
class RowRelay:
    """Stands in for a monitor's file, which only the parent writes."""

    writer: int
    rows: list[tuple[int, dict[str, Any]]]

    def write_row(self, row: dict[str, Any]) -> None:
        self.rows.append((self.writer, dict(row)))

    def close(self) -> None:
        """The file stays open in the parent."""


class EnvShare:
    """One worker's environments. Under fork it is inherited as it is, and otherwise pickled.

    :param as_made: For a worker that is to make its own environment, the :func:`checksums` that the model's had when
        it was made. The attributes that have changed since are changed in the worker's too.
    """

    def __init__(self, env: VecEnv, index: int, n_workers: int, as_made: list[dict[str, int]] | None = None) -> None:
        base, size = env.unwrapped, 1 if is_single(env) else env.num_envs // n_workers
        self.first_index = index * size
        part = slice(None) if is_single(env) else slice(self.first_index, self.first_index + size)
        self.factory = source_of(env) if as_made else None
        self.changes = _changes(env, as_made) if as_made else []
        self.members = [] if self.factory else members(env)[part]
        self.pipes = list(_pipes(base)[part]) if isinstance(base, SubprocVecEnv) else []
        self.whole = None if isinstance(base, DummyVecEnv | SubprocVecEnv) else base
        self.spaces = base.observation_space, base.action_space
        #: The wrappers, around a stand-in for the environments.
        self.wrappers = rewrap(env, types.SimpleNamespace(num_envs=size))  # type: ignore[arg-type]
        self.writers = log_writers(env)
        # A factory may ask for an id that the user's script registered, and a new process has not run that script.
        specs = [member.unwrapped.spec for member in members(env)] if self.factory else []
        self.specs = {spec.id: gym.registry[spec.id] for spec in specs if spec is not None and spec.id in gym.registry}

    def build(self, rows: list[tuple[int, dict[str, Any]]]) -> VecEnv:
        """Call in the worker. What monitors would write to their files is appended to ``rows``."""
        env = rewrap(self.wrappers, self._build_base())
        for layer in all_layers(env):
            if (writer := vars(layer).get("results_writer")) is not None and writer in self.writers:
                vars(layer)["results_writer"] = RowRelay(self.writers.index(writer), rows)
        return env

    def _build_base(self) -> VecEnv:
        if self.whole is not None:
            return self.whole
        if self.factory is not None:
            gym.registry.update(self.specs)
            self.members = [make_member(self.factory)]
            for layer, changes in zip(_layers(self.members[0]), self.changes, strict=False):
                layer.update(changes)
        if not self.pipes:
            return DummyVecEnv([lambda member=member: member for member in self.members])  # type: ignore[misc]
        env = object.__new__(SubprocVecEnv)
        vars(env).update(remotes=self.pipes, waiting=False, closed=False)
        for pipe in self.pipes:
            _drain(pipe, None)
        VecEnv.__init__(env, len(self.pipes), *self.spaces)
        return env


def _drain(pipe: Any, timeout: float | None) -> None:
    """Discard the answers that a killed worker left unread. Only this question has a bool for its answer."""
    pipe.send(("has_attr", "spec"))
    while pipe.poll(timeout) and not isinstance(pipe.recv(), bool):
        pass


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "A3C's workers are using the environments, each in its own process, so a callback can't reach them. Read "
        "`locals['infos']` instead, and make any change between two calls of `learn`."
    )


@dataclass
class _LentPipes:
    lent: Any
    __getitem__ = _refuse


def _pipes(env: SubprocVecEnv) -> Any:
    return env.remotes.lent if isinstance(env.remotes, _LentPipes) else env.remotes


@contextlib.contextmanager
def lend(env: VecEnv) -> Iterator[None]:
    """While the workers run, refuse calls that would not reach their environments, or would get into their pipes."""
    base: Any = env.unwrapped
    pipes = base.remotes if isinstance(base, SubprocVecEnv) else []
    # A worker that gets a vector environment whole asks it for its masks.
    methods = ["set_attr", "env_method"] if isinstance(base, DummyVecEnv) else ["set_attr"]
    vars(base).update(dict.fromkeys(methods, _refuse) | ({"remotes": _LentPipes(pipes)} if pipes else {}))
    try:
        yield
    finally:
        for name in methods:
            delattr(base, name)
        if pipes:
            base.remotes = pipes
        for pipe in pipes:
            with contextlib.suppress(EOFError, OSError):
                _drain(pipe, 5.0)
