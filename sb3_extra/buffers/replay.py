"""The replay buffer that the off-policy algorithms use by default."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecNormalize

from sb3_extra.buffers.batches import Batch, Step, Transitions
from sb3_extra.buffers.frames import FrameStore, FrameView, Stacking
from sb3_extra.common.checks import check_int, check_number
from sb3_extra.common.trees import map_leaves
from sb3_extra.envs.dict_obs import by_key, map_obs, space_parts, unkeyed
from sb3_extra.fast.runtime import to_device


def stored_shapes(space: spaces.Space) -> Any:
    """SB3's ``get_obs_shape``, which takes every MultiDiscrete for a vector."""
    return unkeyed({key: part.shape or get_obs_shape(part) for key, part in space_parts(space).items()})


def _put(row: int, store: Any, next_store: Any, obs: Any, next_obs: Any) -> None:
    if type(store) is np.ndarray and type(obs) is type(next_obs) is np.ndarray and obs.ndim + 1 == store.ndim:
        store[row], next_store[row] = obs, next_obs
        return
    obs, next_obs = np.reshape(obs, store.shape[1:]), np.reshape(next_obs, store.shape[1:])
    if isinstance(store, FrameView):
        store.store.put(row, obs, next_obs)
    else:
        store[row], next_store[row] = obs, next_obs


@functools.lru_cache(maxsize=8)
def _discounting(n_steps: int, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``gamma ** k`` and ``gamma ** (k + 1)`` for each step k of a return, and the matrix whose row k keeps steps 0 to k."""
    powers = (gamma ** np.arange(n_steps)).astype(np.float32)
    return powers, powers * np.float32(gamma), np.tri(n_steps, dtype=np.float32)


class TransitionBuffer(ReplayBuffer):
    """SB3's ``ReplayBuffer`` for plain and Dict observations, with n-step returns, masks and frames stored once.

    :param optimize_memory_usage: Store an observation once for the two transitions that hold it.
    :param n_steps: The length of the returns. They stop at an episode's end and bootstrap across a time limit.
    :param frame_stacking: ``(n_frames, axis)`` of a stacked observation, or a dict of those by key.
    """

    #: Whether a row's chance of being drawn grows linearly from the oldest to the newest.
    favor_recent = False
    # These tables exist from the first step that has something for them.
    #: (rows, n_envs, 2, choices): the legal actions before and after each step.
    action_masks: np.ndarray | None = None
    memory_states: np.ndarray | None = None
    costs: np.ndarray | None = None
    #: Whether the policy would no longer have taken each action when it was last replayed. A return ends before such a one.
    off_policy: np.ndarray | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
        frame_stacking: Stacking | dict[str | None, Stacking] | None = None,
    ) -> None:
        check_int("n_steps", n_steps, 1)
        check_number("gamma", gamma, 0, 1)
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = optimize_memory_usage, handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        size, self.action_dim = (self.buffer_size, n_envs), math.prod(action_space.shape or ())
        self.obs_shape = stored_shapes(observation_space)
        observations: dict[Any, Any] = {}
        next_observations: dict[Any, Any] = {}
        for key, shape in by_key(self.obs_shape).items():
            dtype = (observation_space if key is None else observation_space[key]).dtype  # type: ignore[index]
            stacking = by_key(frame_stacking).get(key) or ((1, 0) if optimize_memory_usage and shape else None)
            if stacking is None:
                observations[key], next_observations[key] = np.zeros((*size, *shape), dtype), np.zeros((*size, *shape), dtype)
            else:
                store = FrameStore(*size, shape, dtype, stacking)
                observations[key], next_observations[key] = FrameView(store, 0), FrameView(store, 1)
        self.observations, self.next_observations = unkeyed(observations), unkeyed(next_observations)
        self.actions = np.zeros((*size, self.action_dim), self._maybe_cast_dtype(action_space.dtype))
        self.rewards, self.dones, self.timeouts = (np.zeros(size, np.float32) for _ in range(3))

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        row = self.pos
        if type(self.observations) is dict:
            for key, store in self.observations.items():
                _put(row, store, self.next_observations[key], obs[key], next_obs[key])
        else:
            _put(row, self.observations, self.next_observations, obs, next_obs)
        self.actions[row] = np.asarray(action).reshape(self.n_envs, self.action_dim)
        self.rewards[row] = reward
        self.dones[row] = done
        self.timeouts[row] = False
        for index, info in enumerate(infos):
            if info.get("TimeLimit.truncated"):
                self.timeouts[row, index] = self.handle_timeout_termination
        self._advance(row, 1)

    def add_step(self, step: Step) -> None:
        """``add``, with the masks, the LSTM's state and the costs."""
        row, costs = self.pos, None if step.costs is None else self._cost_table()
        self.add(*step[:6])
        if step.masks is not None:
            masks = self._mask_table(step.masks.shape[1])
            masks[row, :, 0], masks[row, :, 1] = step.masks, step.next_masks
        if step.memory is not None:
            if self.memory_states is None or self.memory_states.shape[1:] != step.memory.shape:
                self.memory_states = np.zeros((self.buffer_size, *step.memory.shape), np.float32)
            self.memory_states[row] = step.memory
        if costs is not None:
            costs[row] = step.costs

    def extend(self, steps: Transitions) -> None:
        """Add many steps at once to a buffer of one environment that has room for them."""
        n_rows = len(steps.rewards)
        rows, costs = slice(self.pos, self.pos + n_rows), None if steps.costs is None else self._cost_table()
        for key, store in by_key(self.observations).items():
            next_store = by_key(self.next_observations)[key]
            obs, next_obs = (np.reshape(by_key(side)[key], (n_rows, *store.shape[1:])) for side in steps[:2])
            if isinstance(store, FrameView):
                for row, pair in enumerate(zip(obs, next_obs, strict=True), self.pos):
                    store.store.put(row, *pair)
            else:
                store[rows], next_store[rows] = obs, next_obs
        self.actions[rows, 0] = np.reshape(steps.actions, (n_rows, self.action_dim))
        self.rewards[rows, 0], self.dones[rows, 0], self.timeouts[rows, 0] = steps.rewards, steps.dones, steps.timeouts
        self._advance(rows, n_rows)
        if steps.action_masks is not None:
            self._mask_table(steps.action_masks.shape[-1])[rows, 0] = steps.action_masks
        if costs is not None:
            costs[rows, 0] = steps.costs

    def _advance(self, rows: int | slice, n_rows: int) -> None:
        """Move past rows that were just written, and clear what the further tables held for them."""
        if self.action_masks is not None:
            self.action_masks[rows] = True
        if self.memory_states is not None:
            self.memory_states[rows] = 0
        if self.costs is not None:
            self.costs[rows] = 0
        if self.off_policy is not None:
            self.off_policy[rows] = False
        self.pos += n_rows
        if self.pos == self.buffer_size:
            self.pos, self.full = 0, True

    def _mask_table(self, n_choices: int) -> np.ndarray:
        if self.action_masks is None:
            self.action_masks = np.zeros((self.buffer_size, self.n_envs, 2, n_choices), bool)
            self.action_masks[: self.size()] = True
        return self.action_masks

    def _cost_table(self) -> np.ndarray:
        if self.costs is None:
            if self.size():
                raise ValueError("`cost_limit` needs the cost of each step, and some were stored without. Begin a new buffer.")
            self.costs = np.zeros_like(self.rewards)
        return self.costs

    def mark_off_policy(self, indices: np.ndarray, is_off_policy: np.ndarray | th.Tensor) -> None:
        if self.off_policy is None:
            self.off_policy = np.zeros(self.rewards.shape, bool)
        self.off_policy.put(indices, is_off_policy)

    def reset(self) -> None:
        super().reset()
        for view in by_key(self.observations).values():
            if isinstance(view, FrameView):
                view.store.clear()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Batch:  # type: ignore[override]
        return self.on_device(self.draw(1, batch_size, env))

    def draw(self, n_batches: int, batch_size: int, env: VecNormalize | None = None) -> Batch:
        """Several batches end to end, as NumPy arrays, for little more than the price of one."""
        if self.size() == 0:
            raise ValueError("The replay buffer is empty. Collect some steps before you sample from it.")
        return self.gather(self.draw_positions(n_batches * batch_size), env, n_batches)

    def draw_positions(self, n: int) -> np.ndarray:
        if self.favor_recent:
            ages = np.minimum(*np.random.randint(0, self.size(), (2, n)))
            return self._in_any_env((self.pos - 1 - ages) % self.buffer_size)
        return self._in_any_env(np.random.randint(0, self.size(), n))

    def chances(self, positions: np.ndarray) -> np.ndarray | float:
        """How likely each position is to be drawn, up to a factor."""
        return 1.0

    def importance_weights(self, positions: np.ndarray, n_batches: int) -> np.ndarray | None:
        """(positions, 1): what corrects for uneven chances in each of so many batches."""
        return None

    def _in_any_env(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.n_envs + np.random.randint(0, self.n_envs, len(rows)) if self.n_envs > 1 else rows

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Batch:  # type: ignore[override]
        return self.transitions(self._in_any_env(batch_inds), env)

    def transitions(self, indices: np.ndarray, env: VecNormalize | None = None) -> Batch:
        """The n-step transitions that start at the given positions, each of which is ``row * n_envs + env_index``."""
        return self.on_device(self.gather(indices, env))

    def gather(
        self,
        indices: np.ndarray,
        env: VecNormalize | None,
        n_batches: int = 1,
        look: Callable[[int, np.ndarray, VecNormalize | None], Any] | None = None,
    ) -> Batch:
        """:meth:`transitions` as NumPy arrays.

        :param look: Stands in for :meth:`observations_at`.
        """
        look, masks = look or self.observations_at, self.action_masks
        if self.n_steps == 1:
            window, last, discounts = indices[:, None], indices, None
        else:
            window, n_more = self._windows(indices)
            last = (indices + n_more * self.n_envs) % self.rewards.size
            powers, next_powers, up_to = _discounting(self.n_steps, self.gamma)
            is_inside, discounts = up_to.take(n_more, axis=0), next_powers.take(n_more)[:, None]

        def total(values: np.ndarray) -> np.ndarray:
            return values if discounts is None else ((values * is_inside) @ powers)[:, None]

        fields: tuple[Any, ...] = (
            look(0, indices, env),
            self.take(self.actions, indices),
            look(1, last, env),
            (self.dones.take(last) * (1 - self.timeouts.take(last)))[:, None],
            total(self._normalize_reward(self.rewards.take(window, mode="wrap"), env)),
            discounts,
            self.importance_weights(indices, n_batches),
            indices,
            None if masks is None else self.take(masks, indices)[:, 0],
            None if masks is None else self.take(masks, last)[:, 1],
            None,
            None if self.costs is None else total(self.costs.take(window, mode="wrap")),
        )
        return Batch(*fields)

    def _windows(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions of ``n_steps`` steps from each index on, before wrapping, and how many after the first one count."""
        window = indices[:, None] + np.arange(0, self.n_steps * self.n_envs, self.n_envs)
        stops = self.dones.take(window, mode="wrap") > 0
        if self.off_policy is not None:
            stops |= self.off_policy.take(window + self.n_envs, mode="wrap")
        stops[:, -1] = True
        n_newer_rows = (self.pos - 1 - indices // self.n_envs) % self.buffer_size
        return window, np.minimum(stops.argmax(axis=1), n_newer_rows)

    def take(self, store: Any, indices: np.ndarray) -> np.ndarray:
        if isinstance(store, FrameView):
            return store[np.divmod(indices, self.n_envs)]
        return store.reshape(-1, *store.shape[2:]).take(indices, axis=0)

    def observations_at(self, side: int, indices: np.ndarray, env: VecNormalize | None) -> Any:
        """The observations (side 0) or the next observations (side 1) at some positions, as the networks get them."""
        stores = self.next_observations if side else self.observations
        return self._normalize_obs(map_obs(lambda store: self.take(store, indices), stores), env)

    def on_device(self, batch: Batch) -> Batch:
        """A batch of arrays as one of tensors."""
        tensors = map_leaves(lambda part: part if part is None else self.tensor(part), batch._replace(indices=None))
        return tensors._replace(indices=batch.indices)

    def tensor(self, array: Any) -> th.Tensor:
        return to_device(array, self.device)
