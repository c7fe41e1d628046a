"""A Gymnasium ``VectorEnv`` as one of SB3's ``VecEnv``."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_extra.envs.atari import ClipAndKeep, with_whole_scores
from sb3_extra.envs.dict_obs import by_key, map_obs, take_rows
from sb3_extra.envs.idle import IDLE_KEY, TrueTransitions
from sb3_extra.envs.masks import MASK_KEY
from sb3_extra.envs.teams import Team
from sb3_extra.envs.translation import Observations, row


class RewardError(ValueError):
    """The environment's reward is not one number."""

    def __str__(self) -> str:
        return (
            f"The environment's reward must be one number, and is {self.args[0]!r}. Turn it into a float, as a weighted sum "
            "if it has several parts, with gymnasium.wrappers.TransformReward."
        )


def _split(info: Any, n_envs: int) -> list[dict[str, Any]]:
    """Each environment's ``info``, from a list, or from a dictionary of batches in which ``_key`` says who has ``key``."""
    if not isinstance(info, dict):
        return [dict(each) for each in info]
    infos: list[dict[str, Any]] = [{} for _ in range(n_envs)]
    for key, value in info.items():
        if str(key).startswith("_") or key == "final_obs":  # That one is nested as the observations are.
            continue
        rows = _split(value, n_envs) if isinstance(value, dict) else value
        if not (isinstance(rows, list | tuple) or np.ndim(rows)) or len(rows) != n_envs:
            rows = [value] * n_envs
        for index in np.flatnonzero(info.get(f"_{key}", np.ones(n_envs))):
            infos[index][key] = rows[index].copy() if isinstance(rows[index], np.ndarray) else rows[index]
    return infos


class GymVecEnv(VecEnv):
    """Takes all three of Gymnasium's autoreset modes, flattens the observations, and reports episodes as ``Monitor`` does."""

    masks: list[Any]
    clipper: ClipAndKeep | None = None

    def __init__(self, vector: gym.vector.VectorEnv) -> None:
        # With a smaller batch, ale-py and EnvPool return whichever environments are ready.
        core: Any = vector.unwrapped
        if getattr(core, "is_async", False) or getattr(core, "batch_size", vector.num_envs) < vector.num_envs:
            raise ValueError("This vector environment steps only some of its environments at a time. Leave `batch_size` out.")
        self.vector = vector = with_whole_scores(vector)
        # SuperSuit's vectors declare the spaces of one environment, and reset within the step that ends an episode.
        is_supersuit = not hasattr(vector, "single_observation_space")
        self.single_observation_space = vector.observation_space if is_supersuit else vector.single_observation_space
        self.own_observations = Observations(self.single_observation_space)
        # The attribute comes first, since environments of one class can share their metadata.
        mode = getattr(core, "autoreset_mode", None) or vector.metadata.get("autoreset_mode")
        self.mode = AutoresetMode.SAME_STEP if is_supersuit else AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.started = time.time()
        clipper = self._holder("rewards_before_clipping")
        self.clipper = clipper if isinstance(clipper, ClipAndKeep) else None
        action_space = vector.action_space if is_supersuit else vector.single_action_space
        super().__init__(vector.num_envs, self.own_observations.space, action_space)

    def _read(self, obs: Any) -> Any:
        """Flat, and a copy, since the environment may write the next observation into the same array."""
        return map_obs(np.array, self.own_observations.flatten(obs))

    def reset(self) -> Any:
        arguments: dict[str, Any] = {"seed": self._seeds[0], "options": self._options[0] or None}
        obs, info = self.vector.reset(**{name: value for name, value in arguments.items() if value is not None})
        self._reset_seeds()
        self._reset_options()
        self.obs, self.reset_infos = self._read(obs), _split(info, self.num_envs)
        self.returns, self.lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        #: The environments that will spend the next step on their reset.
        self.idle = np.zeros(self.num_envs, bool)
        #: Kept here, since it belongs to the running episodes: a reset drops it, and a checkpoint saves it.
        self.transitions = TrueTransitions()
        return map_obs(np.copy, self.obs)

    def step_async(self, actions: Any) -> None:
        if isinstance(actions, list):
            actions = concatenate(self.action_space, actions, create_empty_array(self.action_space, self.num_envs))  # type: ignore[arg-type]
        self.actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, terminated, truncated, info = self.vector.step(self.actions)
        if np.shape(rewards) != (self.num_envs,):
            raise RewardError(rewards[0])
        obs, rewards, infos = self._read(obs), np.where(self.idle, 0, rewards), _split(info, self.num_envs)
        ended = np.logical_or(terminated, truncated) & ~self.idle
        self.returns += rewards if self.clipper is None else self.clipper.rewards_before_clipping
        self.lengths += ~self.idle
        for index in self.idle.nonzero()[0].tolist():
            self.reset_infos[index] = infos[index]
            infos[index] = {IDLE_KEY: True, "terminal_observation": self._row(self.obs, index)}
        for index in ended.nonzero()[0].tolist():
            last = self._row(obs, index)
            if self.mode is AutoresetMode.SAME_STEP:
                self.reset_infos[index] = infos[index]
                last, infos[index] = self._before_reset(info, index, last)
            infos[index] |= {"terminal_observation": last, "TimeLimit.truncated": not terminated[index]}
            self._end_episode(index, infos[index])
        dones = ended | self.idle
        if self.mode is AutoresetMode.NEXT_STEP:
            # Until the new episode shows, the state before the last stands in for it: that one has a legal action.
            self._replace(obs, self.obs, ended)
            self.idle = ended
        elif self.mode is AutoresetMode.DISABLED and ended.any():
            first, info = self.vector.reset(options={"reset_mask": ended.copy()})
            self._replace(obs, self._read(first), ended)
            news = zip(self.reset_infos, _split(info, self.num_envs), ended, strict=True)
            self.reset_infos = [new if is_new else old for old, new, is_new in news]
        self.obs = obs
        return map_obs(np.copy, obs), rewards.astype(np.float32), dones, infos

    def _before_reset(self, batch_info: Any, index: int, obs: Any) -> tuple[Any, dict[str, Any]]:
        """The last observation and ``info`` of an episode, from a step that has also begun the next one."""
        mixed = self.reset_infos[index]
        if isinstance(batch_info, dict) and "final_obs" in batch_info:
            obs = row(batch_info["final_obs"], index)
        else:  # A list of infos. SuperSuit's have SB3's key.
            obs = mixed.pop("final_obs", mixed.pop("terminal_observation", obs))
        # Outside `final_info`, a mask is the next episode's. A vector wrapper writes this episode's statistics there.
        info = mixed.get("final_info", {key: value for key, value in mixed.items() if key != MASK_KEY})
        return self._read(obs), info | ({"episode": mixed["episode"]} if "episode" in mixed else {})

    def _end_episode(self, index: int, info: dict[str, Any]) -> None:
        """Report it, unless a wrapper has or it is only one agent's part. Beneath a clipper, ours is the whole score."""
        if self.clipper is not None or ("episode" not in info and not isinstance(self.vector, Team)):
            info["episode"] = {"r": float(self.returns[index]), "l": int(self.lengths[index]), "t": time.time() - self.started}
        self.returns[index] = self.lengths[index] = 0

    @staticmethod
    def _row(obs: Any, index: int) -> Any:
        return map_obs(np.array, take_rows(obs, index))

    @staticmethod
    def _replace(obs: Any, source: Any, rows: np.ndarray) -> None:
        for key, part in by_key(obs).items():
            part[rows] = by_key(source)[key][rows]

    def _holder(self, name: str) -> Any:
        """The outermost vectorised layer that has this attribute, or None."""
        layer: Any = self.vector
        while isinstance(layer, gym.vector.VectorWrapper) and not hasattr(layer, name):
            layer = layer.env
        return layer if hasattr(layer, name) else None

    @property
    def _pool(self) -> Any:
        """What holds separate environments, if they aren't natively vectorised."""
        return self.vector.unwrapped if isinstance(self.vector.unwrapped, SyncVectorEnv | AsyncVectorEnv) else None

    def _pick(self, values: Any, indices: VecEnvIndices) -> list[Any]:
        return [values[index] for index in self._get_indices(indices)]

    def _is_in_members(self, name: str) -> bool:
        return self._pool is not None and all(self._pool.call("has_wrapper_attr", name))

    def has_attr(self, attr_name: str) -> bool:
        return attr_name == "own_observations" or self._holder(attr_name) is not None or self._is_in_members(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name != "own_observations" and self._is_in_members(attr_name):
            return self._pick(self._pool.call("get_wrapper_attr", attr_name), indices)
        return self._pick([getattr(self._holder(attr_name) or self, attr_name)] * self.num_envs, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._refuse_a_part(indices)
        if self._is_in_members(attr_name):
            self._pool.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(self._holder(attr_name) or self.vector.unwrapped, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        is_mask = method_name == "action_masks"
        if not is_mask:
            self._refuse_a_part(indices)
        if (holder := self._holder(method_name)) is None and self._pool is not None:
            results = self._pool.call(method_name, *args, **kwargs)
        else:
            result = getattr(holder, method_name)(*args, **kwargs)
            results = [row(result, index) if is_mask else result for index in range(self.num_envs)]
        if is_mask:
            # An episode's last state may have no legal action, and an idle environment ignores its action anyway.
            results = self.masks = [self.masks[index] if self.idle[index] else mask for index, mask in enumerate(results)]
        return self._pick(results, indices)

    def _refuse_a_part(self, indices: VecEnvIndices) -> None:
        if len({*self._get_indices(indices)}) < self.num_envs:
            raise ValueError("A VectorEnv can only be called or changed as a whole. Leave `indices` out.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._pick([wrapper_class is Monitor] * self.num_envs, indices)

    def get_images(self) -> Any:
        return self.vector.render()

    def close(self) -> None:
        self.vector.close()


def without_idle_steps(env: VecEnv, *step: Any) -> tuple[Any, ...] | None:
    """:meth:`TrueTransitions.next_row` for a step of any ``VecEnv``."""
    base = env.unwrapped
    return base.transitions.next_row(*step) if isinstance(base, GymVecEnv) else step
