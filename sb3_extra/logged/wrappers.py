"""What a model's ``VecEnv`` wrappers do to its own steps, done to a log."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_extra.envs.dict_obs import by_key, space_parts, unkeyed
from sb3_extra.envs.layers import vec_layers
from sb3_extra.rl.returns import discounted_sums


def wrappers_of(env: VecEnv | None) -> list[Any]:
    """Those that change observations or rewards in a known way, from the inside out."""
    layers = [] if env is None else vec_layers(env)
    return [layer for layer in layers if isinstance(layer, VecFrameStack | VecTransposeImage | VecNormalize)][::-1]


def normalizers_of(env: VecEnv | None) -> list[VecNormalize]:
    return [layer for layer in wrappers_of(env) if isinstance(layer, VecNormalize)]


def pass_through(wrappers: list[Any], obs: Any, next_obs: Any, dones: np.ndarray) -> tuple[Any, Any]:
    """Stack and transpose observations, but leave them unscaled, since the statistics go on changing.

    A stack outside a ``VecNormalize`` begins an episode with zeros that no statistics touch. Here those are NaN.
    """
    scaled_keys: set[Any] = set()
    for wrapper in wrappers:
        if isinstance(wrapper, VecNormalize):
            scaled_keys |= _statistics(wrapper).keys()
        elif isinstance(wrapper, VecTransposeImage):
            obs, next_obs = wrapper.transpose_observations(obs), wrapper.transpose_observations(next_obs)
        else:
            before, after = dict(by_key(obs)), dict(by_key(next_obs))
            for key, space in space_parts(wrapper.observation_space).items():
                stack = wrapper.stacked_obs if key is None else wrapper.stacked_obs.sub_stacked_observations[key]
                blank = np.array(np.nan if key in scaled_keys and space.dtype.kind == "f" else 0, space.dtype)  # type: ignore[union-attr]
                frames = _recent_frames(before[key].astype(space.dtype), dones, stack.n_stack, blank)
                before[key] = np.concatenate(frames, stack.stack_dimension)
                after[key] = np.concatenate([*frames[1:], after[key].astype(space.dtype)], stack.stack_dimension)
            obs, next_obs = unkeyed(before), unkeyed(after)
    return obs, next_obs


def _recent_frames(frames: np.ndarray, dones: np.ndarray, n_frames: int, blank: np.ndarray) -> list[np.ndarray]:
    """For each step, the last ``n_frames`` of its episode, oldest first."""
    recent, starts = [frames], np.roll(dones, 1)
    for _ in range(n_frames - 1):
        recent.insert(0, np.roll(recent[0], 1, axis=0))
        recent[0][starts] = blank
    return recent


def _statistics(normalizer: VecNormalize) -> dict[Any, Any]:
    return by_key(normalizer.obs_rms) if normalizer.norm_obs else {}


def normalize_stacks(normalizer: VecNormalize, obs: Any) -> Any:
    """``normalizer.normalize_obs`` for each frame of a batch from :func:`pass_through`."""
    parts = dict(by_key(obs))
    for key, statistics in _statistics(normalizer).items():
        n_frames = np.floor_divide(parts[key].shape[1:], statistics.mean.shape)
        mean, variance = np.tile(statistics.mean, n_frames), np.tile(statistics.var, n_frames)
        scaled = ((parts[key] - mean) / np.sqrt(variance + normalizer.epsilon)).clip(-normalizer.clip_obs, normalizer.clip_obs)
        parts[key] = np.nan_to_num(scaled).astype(np.float32)
    return unkeyed(parts)


def update_statistics(normalizers: list[VecNormalize], obs: Any, rewards: np.ndarray, dones: np.ndarray) -> None:
    """Move the statistics as playing these steps would have.

    :param normalizers: From the inside out.
    """
    for normalizer in normalizers:
        if normalizer.training:
            for key, statistics in _statistics(normalizer).items():
                newest = by_key(obs)[key][(..., *(slice(-size, None) for size in statistics.mean.shape))]
                for start in range(0, len(newest), 1000):
                    statistics.update(newest[start : start + 1000].astype(np.float64))
            # VecNormalize sums rewards from the episode's start on.
            goes_on = np.roll(dones, 1) == 0
            normalizer.ret_rms.update(discounted_sums(rewards[::-1], normalizer.gamma * goes_on[::-1]))
        if normalizer is not normalizers[-1]:
            obs, rewards = normalize_stacks(normalizer, obs), normalizer.normalize_reward(rewards)
