"""The replay buffer that the off-policy algorithms use by default."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize

from sb3_extra.common.buffers.frames import FrameStore, FrameView, Stacking
from sb3_extra.common.checks import check_int, check_number
from sb3_extra.common.envs.dict_obs import by_key, map_obs, space_parts, unkeyed
from sb3_extra.common.fast.runtime import to_device

#: The key in an ``info`` of the masks before and after the step, as one array of shape (2, choices).
MASKS_KEY = "action_mask_pair"
#: The key of the state that a policy with memory had before the step.
MEMORY_KEY = "memory_state"


class Batch(NamedTuple):
    """SB3's ``ReplayBufferSamples`` and more fields. ``dones`` is 1 at a termination, not at a time limit."""

    observations: PyTorchObs
    actions: th.Tensor
    next_observations: PyTorchObs
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor | None = None
    #: Importance weights of shape (batch, 1), and the positions to give to ``update_priorities``.
    weights: th.Tensor | None = None
    indices: np.ndarray | None = None
    #: The legal actions at each of the two observations. At the next one, none is legal if that is unknown.
    action_masks: th.Tensor | None = None
    next_action_masks: th.Tensor | None = None
    #: Of shape (batch, 1): the weight of staying near each action, which is 0 unless it was logged.
    imitation: th.Tensor | None = None

    def bootstrap_discounts(self, gamma: float) -> th.Tensor:
        """(batch, 1): the weight of the next observation's value, which is zero after a termination."""
        discounts = th.full_like(self.dones, gamma) if self.discounts is None else self.discounts
        return th.addcmul(discounts, discounts, self.dones, value=-1)


def stored_shapes(space: spaces.Space) -> Any:
    """SB3's ``get_obs_shape``, which takes every MultiDiscrete for a vector."""
    return unkeyed({key: part.shape or get_obs_shape(part) for key, part in space_parts(space).items()})


def _split(value: Any, n_batches: int) -> Any:
    if value is None:
        return [None] * n_batches
    if isinstance(value, dict):
        return [
            dict(zip(value, row, strict=True)) for row in zip(*(part.chunk(n_batches) for part in value.values()), strict=True)
        ]
    return value.chunk(n_batches) if isinstance(value, th.Tensor) else value.reshape(n_batches, -1)


def _put(row: int, store: Any, next_store: Any, obs: Any, next_obs: Any) -> None:
    if type(store) is np.ndarray and type(obs) is type(next_obs) is np.ndarray and obs.ndim + 1 == store.ndim:
        store[row], next_store[row] = obs, next_obs
        return
    obs, next_obs = np.reshape(obs, store.shape[1:]), np.reshape(next_obs, store.shape[1:])
    if isinstance(store, FrameView):
        store.store.put(row, obs, next_obs)
    else:
        store[row], next_store[row] = obs, next_obs


class TransitionBuffer(ReplayBuffer):
    """SB3's ``ReplayBuffer`` for plain and Dict observations, with n-step returns, masks and frames stored once.

    :param optimize_memory_usage: Store an observation once for the two transitions that hold it.
    :param n_steps: The length of the returns. They stop at an episode's end and bootstrap across a time limit.
    :param frame_stacking: ``(n_frames, axis)`` of a stacked observation, or a dict of those by key.
    """

    memory_states: np.ndarray | None = None
    #: Whether each action was not the greedy one when it was last replayed. A return ends before such an action.
    strays: np.ndarray | None = None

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
        self.action_masks: np.ndarray | None = None

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        row = self.pos
        if isinstance(self.observations, dict):
            for key, store in self.observations.items():
                _put(row, store, self.next_observations[key], obs[key], next_obs[key])
        else:
            _put(row, self.observations, self.next_observations, obs, next_obs)
        self.actions[row] = np.asarray(action).reshape(self.n_envs, self.action_dim)
        self.rewards[row] = reward
        self.dones[row] = done
        self.timeouts[row] = self.handle_timeout_termination and [info.get("TimeLimit.truncated", False) for info in infos]
        if MASKS_KEY in infos[0]:
            if self.action_masks is None:
                self.action_masks = np.zeros((self.buffer_size, self.n_envs, *infos[0][MASKS_KEY].shape), bool)
                self.action_masks[: self.size()] = True
            self.action_masks[row] = [info[MASKS_KEY] for info in infos]
        elif self.action_masks is not None:
            self.action_masks[row] = True
        if MEMORY_KEY in infos[0]:
            shape = (self.buffer_size, self.n_envs, len(infos[0][MEMORY_KEY]))
            if self.memory_states is None or self.memory_states.shape != shape:
                self.memory_states = np.zeros(shape, np.float32)
        if self.memory_states is not None:
            self.memory_states[row] = [info[MEMORY_KEY] for info in infos] if MEMORY_KEY in infos[0] else 0
        if self.strays is not None:
            self.strays[row] = False
        self.pos = (row + 1) % self.buffer_size
        self.full |= self.pos == 0

    def mark_strays(self, indices: np.ndarray, strays: th.Tensor) -> None:
        if self.strays is None:
            self.strays = np.zeros(self.rewards.shape, bool)
        self.strays.put(indices, strays.cpu().numpy())

    def reset(self) -> None:
        super().reset()
        for view in by_key(self.observations).values():
            if isinstance(view, FrameView):
                view.store.clear()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Batch:  # type: ignore[override]
        return self.sample_batches(1, batch_size, env)[0]

    def sample_batches(self, n_batches: int, batch_size: int, env: VecNormalize | None = None) -> list[Batch]:
        """Several batches for little more than the price of one."""
        if self.size() == 0:
            raise ValueError("The replay buffer is empty. Collect some steps before you sample from it.")
        batch = self._draw(n_batches, batch_size, env)
        if n_batches == 1:
            return [batch]
        return [Batch(*fields) for fields in zip(*(_split(field, n_batches) for field in batch), strict=True)]

    def _draw(self, n_batches: int, batch_size: int, env: VecNormalize | None) -> Batch:
        indices = self.draw_positions(n_batches * batch_size)
        return self.with_weights(self.transitions(indices, env), indices, n_batches)

    def draw_positions(self, n: int) -> np.ndarray:
        return self._in_any_env(np.random.randint(0, self.size(), n))

    def chances(self, positions: np.ndarray) -> np.ndarray | float:
        """How likely each position is to be drawn, up to a factor."""
        return 1.0

    def with_weights(self, batch: Batch, indices: np.ndarray, n_batches: int) -> Batch:
        """Add the positions, and what corrects for uneven chances."""
        return batch._replace(indices=indices)

    def _in_any_env(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.n_envs + np.random.randint(0, self.n_envs, len(rows)) if self.n_envs > 1 else rows

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Batch:  # type: ignore[override]
        return self.transitions(self._in_any_env(batch_inds), env)

    def transitions(
        self, indices: np.ndarray, env: VecNormalize | None = None, look: Callable[[int, np.ndarray], Any] | None = None
    ) -> Batch:
        """The n-step transitions that start at the given positions, each of which is ``row * n_envs + env_index``.

        :param look: Gives the networks' input for the observations (0) or the next observations (1) at some positions.
        """
        look = look or (lambda side, positions: map_obs(self.tensor, self.observations_at(side, positions, env)))
        if self.n_steps == 1:
            last, discounts = indices, None
            rewards = self._normalize_reward(self.rewards.take(indices), env)
        else:
            steps = np.arange(self.n_steps)
            window = (indices[:, None] + steps * self.n_envs) % self.rewards.size
            stops = self.dones.take(window) > 0
            stops |= window // self.n_envs == (self.pos - 1) % self.buffer_size
            if self.strays is not None:
                stops[:, :-1] |= self.strays.take(window[:, 1:])
            stops[:, -1] = True
            n_more = stops.argmax(axis=1)
            last = (indices + n_more * self.n_envs) % self.rewards.size
            powers = (self.gamma**steps).astype(np.float32)
            rewards = (self._normalize_reward(self.rewards.take(window), env) * (steps <= n_more[:, None])) @ powers
            discounts = self.tensor((powers * np.float32(self.gamma)).take(n_more)[:, None])
        masks = self.action_masks
        return Batch(
            look(0, indices),
            self.tensor(self.take(self.actions, indices)),
            look(1, last),
            self.tensor((self.dones.take(last) * (1 - self.timeouts.take(last)))[:, None]),
            self.tensor(rewards[:, None]),
            discounts,
            action_masks=None if masks is None else self.tensor(self.take(masks, indices)[:, 0]),
            next_action_masks=None if masks is None else self.tensor(self.take(masks, last)[:, 1]),
        )

    def take(self, store: Any, indices: np.ndarray) -> np.ndarray:
        if isinstance(store, FrameView):
            return store[np.divmod(indices, self.n_envs)]
        return store.reshape(-1, *store.shape[2:]).take(indices, axis=0)

    def observations_at(self, side: int, indices: np.ndarray, env: VecNormalize | None) -> Any:
        stores = self.next_observations if side else self.observations
        return self._normalize_obs(map_obs(lambda store: self.take(store, indices), stores), env)

    def tensor(self, array: Any) -> th.Tensor:
        return to_device(array, self.device)
