"""Divide the model's ``VecEnv`` among the workers, and rebuild its wrappers around each share."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import gymnasium as gym
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_extra.common.envs.copies import Changes
from sb3_extra.common.envs.door import make_member
from sb3_extra.common.envs.layers import all_layers, gym_layers, is_single, log_writers, members, source_of, vec_layers
from sb3_extra.common.envs.masks import RecordLastMask, record_last_masks
from sb3_extra.common.envs.translated import VecTranslated

# Wrappers whose state for each environment is rebuilt by a reset, or by _resize_stack.
_DIVISIBLE = (
    VecTranslated,
    vec_env.VecNormalize,
    vec_env.VecFrameStack,
    vec_env.VecTransposeImage,
    vec_env.VecMonitor,
    vec_env.VecCheckNan,
    vec_env.VecExtractDictObs,
)


class TemplateVecEnv(DummyVecEnv):
    """What the checkpoints of format 1 hold for a single environment."""

    is_single = True
    source = property(lambda self: self.factory)


def undivided_layers(env: VecEnv) -> list[VecEnv]:
    """Those that only one worker can have, from the outside in."""
    *wrappers, base = vec_layers(env)
    unknown = [layer for layer in wrappers if not isinstance(layer, _DIVISIBLE)]
    return unknown if isinstance(base, DummyVecEnv | SubprocVecEnv) else [*unknown, base]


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
            f"{', '.join(cls.__name__ for cls in _DIVISIBLE)}. Use a Gymnasium wrapper on each environment, or `n_workers=1`."
        )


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
    """One worker's environments. Under fork it is inherited as it is, and otherwise pickled."""

    def __init__(self, env: VecEnv, index: int, n_workers: int) -> None:
        *wrappers, base = vec_layers(env)
        is_template = is_single(env)
        size = 1 if is_template else env.num_envs // n_workers
        self.first_index = index * size
        part = slice(None) if is_template else slice(self.first_index, self.first_index + size)
        self.factory = source_of(env) if is_template else None
        self.members = [] if self.factory else members(env)[part]
        self.changes = Changes(env, list(gym_layers(members(env)[0]))) if self.factory else None
        self.pipes = list(_pipes(base)[part]) if isinstance(base, SubprocVecEnv) else []
        self.whole = None if isinstance(base, DummyVecEnv | SubprocVecEnv) else base
        self.records_masks = any(is_wrapped(member, RecordLastMask) for member in members(env))
        self.spaces = base.observation_space, base.action_space
        self.wrappers = [
            (type(layer), {name: value for name, value in vars(layer).items() if name not in ("venv", "class_attributes")})
            for layer in reversed(wrappers)
        ]
        self.writers = log_writers(env)
        # A factory may ask for an id that the user's script registered, and a new process has not run that script.
        specs = [member.unwrapped.spec for member in members(env)] if self.factory else []
        self.specs = {spec.id: gym.registry[spec.id] for spec in specs if spec is not None and spec.id in gym.registry}

    def build(self, rows: list[tuple[int, dict[str, Any]]]) -> VecEnv:
        """Call in the worker. What monitors would write to their files is appended to ``rows``."""
        env = self._build_base()
        if self.records_masks:
            record_last_masks(env)
        if self.changes is not None:
            self.changes.apply(list(gym_layers(members(env)[0])))
        for cls, state in self.wrappers:
            wrapper: Any = object.__new__(cls)
            vars(wrapper).update(state)
            VecEnvWrapper.__init__(wrapper, env, state["observation_space"], state["action_space"])
            if isinstance(wrapper, vec_env.VecFrameStack):
                _resize_stack(wrapper.stacked_obs, env.num_envs)
            env = wrapper
        for layer in all_layers(env):
            if (writer := vars(layer).get("results_writer")) is not None and writer in self.writers:
                vars(layer)["results_writer"] = RowRelay(self.writers.index(writer), rows)
        return env

    def _build_base(self) -> VecEnv:
        if self.whole is not None:
            return self.whole
        if self.factory is not None:
            gym.registry.update(self.specs)
            return DummyVecEnv([lambda: make_member(self.factory)])
        if not self.pipes:
            return DummyVecEnv([lambda member=member: member for member in self.members])  # type: ignore[misc]
        env = object.__new__(SubprocVecEnv)
        vars(env).update(remotes=self.pipes, waiting=False, closed=False)
        for pipe in self.pipes:
            _drain(pipe, None)
        VecEnv.__init__(env, len(self.pipes), *self.spaces)
        return env


def _resize_stack(stack: Any, n_envs: int) -> None:
    for part in getattr(stack, "sub_stacked_observations", {"": stack}).values():
        part.stacked_obs = part.stacked_obs[:n_envs].copy()


def _drain(pipe: Any, timeout: float | None) -> None:
    """Discard the answers that a killed worker left unread. Only this question has a bool for its answer."""
    pipe.send(("has_attr", "spec"))
    while pipe.poll(timeout) and not isinstance(pipe.recv(), bool):
        pass


def _pipes(env: SubprocVecEnv) -> Any:
    return getattr(env.remotes, "lent", env.remotes)


@dataclass
class _LentPipes:
    lent: Any

    def __getitem__(self, index: Any) -> NoReturn:
        raise RuntimeError("A3C's workers are using this SubprocVecEnv, so a callback can't. Read `locals['infos']` instead.")


@contextlib.contextmanager
def lend(env: VecEnv) -> Iterator[None]:
    """Keep the parent off the pipes of a ``SubprocVecEnv`` while the workers talk through them."""
    base = env.unwrapped
    if not isinstance(base, SubprocVecEnv):
        yield
        return
    pipes = base.remotes
    vars(base)["remotes"] = _LentPipes(pipes)
    try:
        yield
    finally:
        base.remotes = pipes
        for pipe in pipes:
            with contextlib.suppress(EOFError, OSError):
                _drain(pipe, 5.0)
