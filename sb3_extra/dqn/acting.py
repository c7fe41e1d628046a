"""How the DQN family picks actions: epsilon for each environment, bursts, weight noise and action masks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise

from sb3_extra.common.base.off_policy import ExtraOffPolicyAlgorithm
from sb3_extra.common.buffers import TransitionBuffer
from sb3_extra.common.buffers.replay import MASKS_KEY
from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.envs.dict_obs import by_key
from sb3_extra.common.envs.masks import LAST_MASK_KEY, check_masks
from sb3_extra.common.fast.optim import FlatOptimizer
from sb3_extra.common.fast.quick_mlp import QuickMLP
from sb3_extra.common.nets.grid_policy import to_batch
from sb3_extra.common.rl.support import Support
from sb3_extra.dqn.networks import QNetwork, action_values, among_legal, outputs_of


class EpsilonGreedy(ExtraOffPolicyAlgorithm):
    q_net: Any
    exploration_rate: float
    exploration_eval_eps: float | None
    _grid: ActionGrid
    _optimizer: FlatOptimizer
    _support: Support | None
    #: The masks of ``_last_obs``, once they have been asked for.
    _last_masks: np.ndarray | None = None

    def _on_new_env(self) -> None:
        self._last_masks = None
        if self._uses_masks and not issubclass(self.replay_buffer_class or TransitionBuffer, TransitionBuffer):
            raise ValueError("The environment has action masks, which `replay_buffer_class` can't store. Leave it out.")
        super()._on_new_env()

    def _start_episodes(self) -> None:
        self._last_masks = None
        super()._start_episodes()

    def _ask_masks(self) -> np.ndarray:
        assert self.env is not None
        return check_masks(self.env.env_method("action_masks"), self.n_envs, self._grid.sizes.tolist())

    def _make_quick_network(self) -> QuickMLP | None:
        network = self.q_net
        if type(network) is not QNetwork or not self._grid.is_even or self._uses_masks:
            return None
        return QuickMLP.of(network.preprocess, network.features_extractor, list(network.q_net), self.n_envs)

    def _best_bins(self, obs: Any, noisy: bool, masks: np.ndarray | None) -> np.ndarray:
        self.policy.set_training_mode(False)
        with th.inference_mode():
            legal = self._grid.spread(None if masks is None else self._as_tensor(masks))
            return (
                among_legal(action_values(outputs_of(self.q_net, obs, noisy), self._support), legal).argmax(-1).cpu().numpy()
            )

    def _best_bins_now(self) -> np.ndarray:
        if (quick := self._quick_network(self._optimizer.weights)) is not None:
            return self.q_net.best_bins(quick(self._last_obs))  # type: ignore[arg-type]
        return self._best_bins(self._as_tensor(self._last_obs), True, self._last_masks)

    def _mix(self, best: Callable[[], np.ndarray], n_rows: int, epsilon: float, masks: np.ndarray | None) -> np.ndarray:
        """Bins that are random with chance ``epsilon`` in each row, and otherwise the ``best``."""
        grid = self._grid
        explore = [np.random.random() < epsilon for _ in range(n_rows)] if epsilon > 0 else [False]
        if all(explore):
            return grid.random(n_rows, masks)
        return np.where(np.array(explore)[:, None], grid.random(n_rows, masks), best()) if any(explore) else best()

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._uses_masks and self._last_masks is None:
            self._last_masks = self._ask_masks()
        warming_up, masks = self.num_timesteps < learning_starts, self._last_masks
        choose = partial(self._mix, self._best_bins_now, n_envs, 1.0 if warming_up else self.exploration_rate, masks)
        actions = self._grid.to_env(self._with_bursts(choose, self._grid, warming_up, masks))
        return actions, actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self._last_masks is not None:
            new_masks = self._ask_masks()
            pairs = np.stack([self._last_masks, new_masks], axis=1)
            # After an episode's end, the new masks are the next episode's.
            for index in dones.nonzero()[0]:
                timed_out = infos[index].get("TimeLimit.truncated", False)
                pairs[index, 1] = np.ravel(infos[index].get(LAST_MASK_KEY, False)) if timed_out else True
            infos = [info | {MASKS_KEY: pair} for info, pair in zip(infos, pairs, strict=True)]
            self._last_masks = new_masks
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _predict(
        self, observation: Any, state: Any, episode_start: np.ndarray | None, deterministic: bool, action_masks: Any
    ) -> tuple[np.ndarray, Any]:
        """As in SB3, with sb3-contrib's ``action_masks``. Each row of a batch draws its own epsilon."""
        obs, several = to_batch(self.policy, observation)
        n_rows = len(next(iter(by_key(obs).values())))
        epsilon = self.exploration_rate if self.exploration_eval_eps is None else self.exploration_eval_eps
        best = partial(self._best_bins, obs, not deterministic, action_masks)
        actions = self._grid.to_env(self._mix(best, n_rows, 0 if deterministic else epsilon, action_masks))
        return actions if several else actions.squeeze(axis=0), state

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_grid", "_support", "_last_masks"]
