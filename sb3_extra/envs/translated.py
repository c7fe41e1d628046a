"""The wrappers that put a translation, and masks from any source, between an environment and an algorithm."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_extra.envs.masks import LAST_MASK_KEY, MASK_KEY, WAY_OUT
from sb3_extra.envs.translation import Actions, Observations, leaves, row


class FlatObservations(gym.ObservationWrapper):
    """SB3's vectorised environments can't hold nested or text observations, so each environment flattens its own."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.own_observations = Observations(env.observation_space)
        self.observation_space = self.own_observations.space

    def observation(self, observation: Any) -> Any:
        return self.own_observations.flatten(observation)


class VecTranslated(VecEnvWrapper):
    """Gives a ``VecEnv`` SB3's spaces, and ``env_method("action_masks")`` over those actions. A reset renews all its state."""

    #: Whether the environment's Dict of actions has its keys in another order than the model's.
    is_reordered = False

    def __init__(self, venv: VecEnv, observations: Observations, actions: Actions) -> None:
        super().__init__(venv, observations.space, actions.space)
        self.own_observations, self.own_actions = observations, actions
        self.is_reordered = [path for path, _ in leaves(venv.action_space)] != [*actions.grids]
        #: Where the environment has its masks: "method", "info", "observation", or None for nowhere.
        self.mask_source: str | None = None
        self.current_masks: Any = []

    def reset(self) -> Any:
        obs = self.own_observations.flatten(self.venv.reset())
        self.keep_masks(obs, self.unwrapped.reset_infos)
        return obs

    def step_async(self, actions: Any) -> None:
        """Takes bins, or the environment's own actions as ``predict`` returns them."""
        if self.own_actions.is_needed:
            batch = actions if isinstance(actions, dict | tuple) else self.own_actions.to_env(np.asarray(actions))
            actions = [row(batch, index) for index in range(self.num_envs)]
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        obs, newest = self.own_observations.flatten(obs), list(infos)
        for index in dones.nonzero()[0].tolist():
            info, newest[index] = infos[index], self.unwrapped.reset_infos[index]
            if "terminal_observation" in info:
                info["terminal_observation"] = self.own_observations.flatten(info["terminal_observation"])
            if self.mask_source and info.get("TimeLimit.truncated") and (last := self._last_mask(info)) is not None:
                info[LAST_MASK_KEY] = self.own_actions.masks([last], 1, may_be_empty=True)[0]
        self.keep_masks(obs, newest)
        return obs, rewards, dones, infos

    def _last_mask(self, info: dict[str, Any]) -> Any:
        if self.mask_source == "observation":
            return self.own_actions.masks_in(info["terminal_observation"], 1)
        return info.get(MASK_KEY if self.mask_source == "info" else LAST_MASK_KEY)

    def keep_masks(self, obs: Any, infos: list[dict[str, Any]]) -> None:
        """Note the masks that came with each environment's newest observation."""
        if self.mask_source == "observation":
            self.current_masks = self.own_actions.masks_in(obs)
        elif self.mask_source == "info":
            try:
                self.current_masks = [info[MASK_KEY] for info in infos]
            except KeyError:
                raise ValueError(
                    f'The masks are to come from info["{MASK_KEY}"], which every reset() and step() must then give, but one '
                    f"gave only {next(list(info) for info in infos if MASK_KEY not in info)}. {WAY_OUT}"
                ) from None

    def masks(self) -> np.ndarray:
        """The legal choices now, of shape (n_envs, choices)."""
        masks = self.venv.env_method("action_masks") if self.mask_source == "method" else self.current_masks
        if self.is_reordered and self.mask_source != "observation" and not isinstance(masks[0], Mapping | tuple):
            raise ValueError(
                "The environment's Dict of actions has its keys in another order than the model's, so a flat mask could mean "
                "either. Give the mask as a dictionary with the action's keys, or build the Dict in the order of training."
            )
        return self.own_actions.masks(masks, self.num_envs)

    def has_attr(self, attr_name: str) -> bool:
        return (attr_name == "action_masks" and self.mask_source is not None) or self.venv.has_attr(attr_name)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name != "action_masks" or self.mask_source is None:
            return self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        return list(self.masks()[list(self._get_indices(indices))])
