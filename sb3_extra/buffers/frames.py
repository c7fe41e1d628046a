"""Storage for stacked observations that keeps each frame once."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_extra.buffers.packing import Filled, unpack
from sb3_extra.common.records import record
from sb3_extra.envs.dict_obs import space_parts
from sb3_extra.envs.layers import gym_layers, members, vec_layers

#: How many frames an observation stacks, and along which axis (0 or -1).
Stacking = tuple[int, int]

# Below this size, the references to a frame outweigh the saving.
_SMALLEST_FRAME_BYTES = 64


def detect_stacking(env: VecEnv) -> dict[str | None, Stacking]:
    """The stacking of each observation key (None for a plain space) that is worth storing once."""
    found: dict[str | None, Stacking] = {}
    for key, part in space_parts(env.observation_space).items():
        if not isinstance(part, spaces.Box):
            continue
        for layer in vec_layers(env):
            if isinstance(layer, VecFrameStack):
                stack = layer.stacked_obs if key is None else layer.stacked_obs.sub_stacked_observations.get(key)
                if stack is not None:
                    # VecTransposeImage moves a last axis to the front.
                    moved = part.shape != stack.stacked_observation_space.shape
                    found.setdefault(key, (stack.n_stack, 0 if stack.channels_first or moved else -1))
        for member in members(env)[:1]:
            for wrapper in gym_layers(member):
                if isinstance(wrapper, FrameStackObservation):
                    found.setdefault(key, (wrapper.stack_size, 0))
        if key in found:
            n_frames, axis = found[key]
            if part.shape[axis] % n_frames or np.prod(part.shape) * part.dtype.itemsize < n_frames * _SMALLEST_FRAME_BYTES:  # type: ignore[union-attr]
                del found[key]
    return found


@record
class FrameStore:
    """A pool of frames, and for each transition the slots of its observation's frames and its next observation's.

    Frames are shared only where their bytes are equal, so samples are exact whatever the wrappers do at resets,
    lost lives and time limits. Slot 0 is the blank frame with which stacks are padded.
    """

    def __init__(self, n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: Any, stacking: Stacking) -> None:
        self.n_frames, self.axis = stacking
        if self.axis not in (0, -1) or shape[self.axis] % self.n_frames:
            raise ValueError(f"`frame_stacking` is {stacking}, but observations of shape {shape} can't be split that way.")
        self.shape, self.n_envs = shape, n_envs
        frame_shape = list(shape)
        frame_shape[self.axis] //= self.n_frames
        # An episode's start takes one frame more. The operating system lends no memory until a slot is written.
        self.pool = np.zeros((n_rows * n_envs * 11 // 10 + 4 * self.n_frames, *frame_shape), dtype)
        self.slots = np.zeros((n_rows, n_envs, 2, self.n_frames), np.int32)
        self.n_used = 1
        self.free: list[int] = []

    def clear(self) -> None:
        self.slots[:] = 0
        self.n_used, self.free = 1, []

    def __getstate__(self) -> dict[str, Any]:
        n_rows = np.flatnonzero(self.slots.any(axis=(1, 2, 3))).max(initial=-1) + 1
        return vars(self) | {"pool": Filled.of(self.pool, self.n_used), "slots": Filled.of(self.slots, int(n_rows))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(unpack(state))

    @property
    def bytes_per_transition(self) -> int:
        return self.pool[0].nbytes + self.slots[0, 0].nbytes

    def put(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        """Store one transition of each environment in the row after the one last written."""
        pairs = np.stack([obs, next_obs], axis=1).astype(self.pool.dtype, copy=False)
        if self.axis == 0:
            frames = pairs.reshape(self.n_envs, 2, self.n_frames, *self.pool.shape[1:])
        else:
            frames = np.moveaxis(pairs.reshape(self.n_envs, 2, *self.shape[:-1], self.n_frames, -1), -2, 2)
        for env, (stack, next_stack) in enumerate(frames):
            dropped = set(self.slots[row, env].ravel().tolist())
            first = self._intern(stack, self.slots[row - 1, env, 1].tolist())
            self.slots[row, env] = first, self._intern(next_stack, [*first[1:], 0])
            # A frame is shared by a run of neighbouring rows, so it is unused once the oldest row doesn't name it.
            kept = self.slots[[row, (row + 1) % len(self.slots)], env].ravel().tolist()
            self.free += sorted(dropped.difference(kept, [0]))

    def _intern(self, stack: np.ndarray, guesses: list[int]) -> list[int]:
        """The slot of each frame: the guess, the frame before it, the blank one, or else a new slot."""
        slots: list[int] = []
        for frame, guess in zip(stack, guesses, strict=True):
            data = frame.tobytes()
            slot = next((slot for slot in (guess, *slots[-1:], 0) if self.pool[slot].tobytes() == data), None)
            if slot is None:
                slot = self._allocate()
                self.pool[slot] = frame
            slots.append(slot)
        return slots

    def _allocate(self) -> int:
        if self.free:
            return self.free.pop()
        if self.n_used == len(self.pool):
            grown = np.zeros((self.n_used * 3 // 2, *self.pool.shape[1:]), self.pool.dtype)
            grown[: self.n_used] = self.pool
            self.pool = grown
        self.n_used += 1
        return self.n_used - 1


@record
class FrameView:
    """One side of a :class:`FrameStore`, to be read like SB3's array of shape (rows, n_envs, *observation shape)."""

    def __init__(self, store: FrameStore, side: int) -> None:
        self.store, self.side = store, side

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.store.slots.shape[:2], *self.store.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        index = index if isinstance(index, tuple) else (index,)
        store = self.store
        slots = store.slots[:, :, self.side][index[:2]]
        frames = store.pool.take(slots, axis=0)
        if store.axis == -1:
            frames = np.moveaxis(frames, slots.ndim - 1, -2)
        return frames.reshape(*slots.shape[:-1], *store.shape)[(slice(None),) * (slots.ndim - 1) + index[2:]]
