"""Batches for a policy with memory, from the same buffer. S counts sequences, and T their steps."""

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_extra.buffers.batches import Batch
from sb3_extra.buffers.replay import TransitionBuffer
from sb3_extra.envs.dict_obs import by_key, map_obs, unkeyed
from sb3_extra.nets.memory import Sequences


def sample_sequences(
    buffer: TransitionBuffer, batch_size: int, length: int, burn_in: int, state_size: int, env: VecNormalize | None
) -> Batch:
    """A batch of arrays whose observations are ``Sequences``. Each transition is as likely to be in it as without them.

    The buffer draws a few transitions in its own way. Around each, a stretch of ``length`` steps is laid at random and
    cut to its episode, and the batch's items are drawn from those stretches in the same way. A sequence begins up to
    ``burn_in`` steps before its stretch, from the state that the policy had there when it acted.
    """
    per_sequence = min((length + 1) // 2, batch_size)
    anchors = buffer.draw_positions(-(-batch_size // per_sequence))
    n_sequences, oldest = len(anchors), buffer.pos if buffer.full else 0
    envs = anchors[:, None] % buffer.n_envs

    # A time counts rows from the oldest one.
    def time_of(positions: np.ndarray) -> np.ndarray:
        return (positions // buffer.n_envs - oldest) % buffer.buffer_size

    def position_at(times: np.ndarray) -> np.ndarray:
        return (times + oldest) % buffer.buffer_size * buffer.n_envs + envs

    steps = np.arange(burn_in + length + buffer.n_steps - 1)
    anchor_steps = burn_in + np.random.randint(0, length, (n_sequences, 1))
    times = time_of(anchors)[:, None] - anchor_steps + steps
    exists = (times >= 0) & (times < buffer.size())
    ends = exists & (buffer.dones.take(position_at(times)) > 0)
    episodes = ends.cumsum(1) - ends
    belongs = exists & (episodes == np.take_along_axis(episodes, anchor_steps, 1))

    stretch = slice(burn_in, burn_in + length)
    positions = position_at(times[:, stretch])
    running = (belongs[:, stretch] * buffer.chances(positions)).cumsum(1)
    marks = (np.arange(per_sequence) + np.random.random((n_sequences, 1))) / per_sequence * running[:, -1:]
    indices = np.take_along_axis(positions, (running[:, None] > marks[..., None]).argmax(2), 1).ravel()[:batch_size]

    starts = np.take_along_axis(times, belongs.argmax(1)[:, None], 1)
    # A short sequence repeats its last step.
    covered = position_at(starts + np.minimum(steps, belongs.sum(1, keepdims=True) - 1)).T
    first, later = by_key(buffer.observations_at(0, covered[0], env)), by_key(buffer.observations_at(1, covered.ravel(), env))
    joined = unkeyed({key: np.concatenate([part, later[key]]) for key, part in first.items()})
    observations = map_obs(lambda part: part.reshape(-1, n_sequences, *part.shape[1:]), joined)
    stored = buffer.memory_states
    is_stored = stored is not None and stored.shape[2] == state_size
    state = buffer.take(stored, covered[0]) if is_stored else np.zeros((n_sequences, state_size), np.float32)

    def look(side: int, positions: np.ndarray, _: object) -> Sequences:
        columns = np.arange(batch_size) // per_sequence
        rows = (time_of(positions) - starts[columns, 0] + side) * n_sequences + columns
        return Sequences(observations, state, rows)

    return buffer.gather(indices, env, look=look)
