"""Bring logged data from any source into the form in which a model's replay buffer stores its own steps."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from sb3_extra.common.buffers.replay import MASKS_KEY, TransitionBuffer
from sb3_extra.common.buffers.tools import cut_episodes, transfer
from sb3_extra.common.envs.dict_obs import by_key, join_obs, map_obs, space_parts, take_rows, unkeyed
from sb3_extra.common.envs.layers import vec_layers
from sb3_extra.common.envs.translation import flat_key, leaves, pick
from sb3_extra.common.logged import sources
from sb3_extra.common.logged.checking import Locate, check_finite, check_inside, fault, stacked
from sb3_extra.common.saving.environment import normalizer_of

_FIELDS = "(observation, action, reward, next_observation, terminated, truncated)"
_SOURCES = f"The source must be a Minari dataset or its id, a saved replay buffer, or episodes, each a list of {_FIELDS}."
_REWARD, _FLAG = spaces.Box(-np.inf, np.inf, (), np.float32), spaces.Discrete(2)


def read_log(source: Any, model: Any) -> TransitionBuffer:
    """A full buffer of one environment, in which every episode has ended. ``model`` is not changed."""
    if model.env is None and normalizer_of(model) is not None:
        raise ValueError("The model was trained under VecNormalize, which must scale the log too. Pass `env` to `load`.")
    if isinstance(source, str | os.PathLike):
        source = _open(os.fspath(source), model)
    if isinstance(source, ReplayBuffer):
        return _from_buffer(source, model)
    if hasattr(source, "iterate_episodes"):
        source = sources.dataset_episodes(source)
    if not isinstance(source, Iterable) or isinstance(source, Mapping):
        raise TypeError(f"{_SOURCES} Got a {type(source).__name__}.")
    episodes = [_Episode(index, steps, model) for index, episode in enumerate(source) if (steps := _steps(index, episode))]
    buffer = _new_buffer(sum(len(episode.rewards) for episode in episodes), model)
    for episode in episodes:
        for step in episode.steps():
            buffer.add(*step)
    return buffer


def _open(name: str, model: Any) -> Any:
    if not (Path(name).is_file() or Path(f"{name}.pkl").is_file() or name.endswith(".pkl")):
        return sources.open_dataset(name)
    try:
        return model._replay.read(name)
    except ValueError as error:
        raise ValueError(f"{error} {_SOURCES}") from error


def _steps(number: int, episode: Any) -> list[Any]:
    steps = list(episode) if isinstance(episode, Iterable) else [episode]
    for index, step in enumerate(steps):
        if not (isinstance(step, tuple | list) or getattr(step, "dtype", None) == np.dtype(object)) or len(step) != 6:
            raise fault((number, index), f"a step must be {_FIELDS}, not {step!r}. `source` is a list of lists of those")
    observations = [step[field] for step in steps for field in (0, 3)]
    if len(steps) > 1 and isinstance(steps[0][0], np.ndarray | dict) and len(set(map(id, observations))) == 1:
        warnings.warn(
            "All the observations of a logged episode are one object, so they all have its last value. If the environment "
            "writes into that, log copies.",
            stacklevel=2,
        )
    return steps


def _new_buffer(size: int, model: Any) -> TransitionBuffer:
    if not size:
        raise ValueError("`source` holds no steps.")
    return model._replay.build_plain(size)


def _from_buffer(source: ReplayBuffer, model: Any) -> TransitionBuffer:
    model._replay.check_fits(source, "The buffer")
    buffer = _new_buffer(source.size() * source.n_envs, model)

    def locate(index: int) -> tuple[int, int]:
        ends = np.flatnonzero(buffer.dones[:index])
        return len(ends), int(index - 1 - ends.max(initial=-1))

    # Wider than the stored type, so that nothing wrong is rounded into the space.
    dtype, buffer.actions = buffer.actions.dtype, buffer.actions.astype(np.float64)
    transfer(source, buffer)
    cut_episodes(buffer)
    for name, stores in (("observation", buffer.observations), ("next_observation", buffer.next_observations)):
        for store in by_key(stores).values():
            if isinstance(store, np.ndarray):
                check_finite(name, store, locate)
    check_finite("reward", buffer.rewards, locate)
    check_finite("action", buffer.actions, locate)
    check_inside("action", buffer.actions[: buffer.size()], buffer.action_space, locate)
    buffer.actions = buffer.actions.astype(dtype)
    return buffer


def _fits(obs: Any, space: spaces.Space) -> bool:
    try:
        return all(np.shape(pick(obs, path)) == part.shape for path, part in leaves(space))
    except (LookupError, TypeError, ValueError):
        return False


class _Episode:
    """Checked arrays, with the observations as they leave the ``VecEnv`` wrappers."""

    def __init__(self, number: int, steps: list[Any], model: Any) -> None:
        def locate(index: int) -> tuple[int, int]:
            return number, index

        obs, actions, rewards, next_obs, terminated, truncated = zip(*steps, strict=True)
        self.model, self.actions = model, self._stored_actions(actions, model, locate)
        self.rewards = stacked("reward", rewards, _REWARD, locate)[()]
        self.terminated = stacked("terminated", terminated, _FLAG, locate)[()] > 0
        self.dones = self.terminated | (stacked("truncated", truncated, _FLAG, locate)[()] > 0)
        space, wrappers = self._entry(obs[0])
        self.obs, self.next_obs = (
            self._flat(stacked(name, items, space, locate))
            for name, items in (("observation", obs), ("next_observation", next_obs))
        )
        # No return may run across a gap in the log, or past its end.
        for key, part in by_key(self.obs).items():
            self.dones[:-1] |= (part[1:] != by_key(self.next_obs)[key][:-1]).reshape(len(part) - 1, part[0].size).any(1)
        self.dones[-1] = True
        for wrapper in wrappers:
            self._pass_through(wrapper)
        self.obs, self.next_obs = self._channels_first(self.obs), self._channels_first(self.next_obs)

    @staticmethod
    def _stored_actions(actions: Any, model: Any, locate: Locate) -> np.ndarray:
        translation, stored_space = model._actions, model._replay.action_space
        parts = stacked("action", actions, translation.own_space, locate)
        if translation.is_needed:
            return np.hstack([translation.grids[path].nearest(part) for path, part in parts.items()])
        values, space = parts[()].reshape(len(actions), -1), model.action_space
        if not isinstance(stored_space, spaces.Box):
            return values
        if space.dtype.kind != "f":
            return model._grid.to_stored(model._grid.nearest(values))
        low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        return np.clip(2 * (values - low) / np.where(high > low, high - low, 1) - 1, -1, 1)

    def _entry(self, first: Any) -> tuple[spaces.Space, list[Any]]:
        """The space that the log is in, and the wrappers that its observations have yet to pass, from the inside out."""
        model = self.model
        if _fits(first, model._observations.own_space) and model._observations.is_needed:
            return model._observations.own_space, []
        layers = [] if model.env is None else list(vec_layers(model.env))
        kinds = VecFrameStack | VecTransposeImage | VecNormalize
        wrappers = [layer for layer in reversed(layers) if isinstance(layer, kinds) and layer is not model._replay.normalizer]
        space = wrappers[0].venv.observation_space if wrappers else model.observation_space
        if _fits(first, model.observation_space) and not _fits(first, space):
            return model.observation_space, []
        return (model._observations.own_space if model._observations.is_needed and not wrappers else space), wrappers

    def _flat(self, parts: dict[Any, np.ndarray]) -> Any:
        if () in parts:
            return parts[()]
        return {flat_key(path) if self.model._observations.is_needed else path[0]: part for path, part in parts.items()}

    def _pass_through(self, wrapper: Any) -> None:
        if isinstance(wrapper, VecFrameStack):
            self._stack_frames(wrapper)
        elif isinstance(wrapper, VecNormalize):
            self.obs, self.next_obs = wrapper.normalize_obs(self.obs), wrapper.normalize_obs(self.next_obs)
            self.rewards = wrapper.normalize_reward(self.rewards)
        else:
            self.obs, self.next_obs = wrapper.transpose_observations(self.obs), wrapper.transpose_observations(self.next_obs)

    def _stack_frames(self, wrapper: VecFrameStack) -> None:
        model_stack = wrapper.stacked_obs
        stacks = getattr(model_stack, "sub_stacked_observations", {None: model_stack})
        order = unkeyed({key: "first" if part.channels_first else "last" for key, part in stacks.items()})
        stack: Any = StackedObservations(1, model_stack.n_stack, wrapper.venv.observation_space, order)  # type: ignore[arg-type]
        before, after = list[Any](), list[Any]()
        for index in range(len(self.rewards)):
            rows = slice(index, index + 1)
            is_start = index == 0 or self.dones[index - 1]
            before.append(map_obs(np.copy, stack.reset(take_rows(self.obs, rows))) if is_start else after[-1])
            after.append(map_obs(np.copy, stack.update(take_rows(self.next_obs, rows), np.zeros(1, bool), [{}])[0]))
        self.obs, self.next_obs = join_obs(before), join_obs(after)

    def _channels_first(self, obs: Any) -> Any:
        shapes = {key: part.shape for key, part in space_parts(self.model.observation_space).items()}
        return unkeyed(
            {key: part if part.shape[1:] == shapes[key] else np.moveaxis(part, -1, 1) for key, part in by_key(obs).items()}
        )

    def steps(self) -> Iterator[tuple[Any, ...]]:
        """The arguments of ``ReplayBuffer.add``."""
        translation, masks = self.model._actions, None
        if self.model.action_masks == "observation":
            sides = [
                translation.masks(translation.masks_in(obs), len(self.rewards), True) for obs in (self.obs, self.next_obs)
            ]
            masks = np.stack([sides[0], sides[1] | self.terminated[:, None]], axis=1)
        for index, done in enumerate(self.dones):
            rows = slice(index, index + 1)
            info = {"TimeLimit.truncated": done and not self.terminated[index]} | (
                {} if masks is None else {MASKS_KEY: masks[index]}
            )
            obs, next_obs = take_rows(self.obs, rows), take_rows(self.next_obs, rows)
            yield obs, next_obs, self.actions[rows], self.rewards[rows], self.dones[rows], [info]
