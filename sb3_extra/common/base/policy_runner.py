"""Run an actor-critic policy on NumPy batches: act, estimate values, and score actions for the loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common import policies

from sb3_extra.common.envs.dict_obs import map_obs
from sb3_extra.common.fast.recording import map_leaves
from sb3_extra.common.fast.runtime import to_device
from sb3_extra.common.fast.shortcuts import Shortcuts
from sb3_extra.common.nets.action_heads import ActionMap
from sb3_extra.common.nets.actor_critic import ActorCriticPolicy
from sb3_extra.common.nets.memory import Memory, Sequences
from sb3_extra.common.nets.obs_scaler import observe
from sb3_extra.common.rl.policy_gradient import Scores


def cut_off_obs(info: dict[str, Any]) -> Any:
    """The last observation of an episode that a time limit ended, as a batch of one. None after a termination."""
    if not info.get("TimeLimit.truncated") or info.get("terminal_observation") is None:
        return None
    return map_obs(lambda part: np.array(part)[None], info["terminal_observation"])


class PolicyRunner:
    """Runs any ``ActorCriticPolicy``, ours or SB3's. A state is that of the policy's memory, and None without one."""

    def __init__(self, policy: policies.ActorCriticPolicy, shortcuts: bool) -> None:
        self.policy = policy
        self.ours = policy if isinstance(policy, ActorCriticPolicy) else None
        self.memory: Memory | None = None if self.ours is None else self.ours.memory
        self.action_map = ActionMap(policy.action_space, policy.squash_output)
        # gSDE's noise is a new tensor at each draw, which a recording would miss.
        self.shortcuts = Shortcuts(policy, shortcuts and self.ours is not None and not policy.use_sde)

    def begin_rollout(self) -> None:
        self.policy.set_training_mode(False)
        self.shortcuts.check()

    def blank_state(self, n_envs: int) -> np.ndarray | None:
        return None if self.memory is None else self.memory.blank(n_envs)

    def one_step(self, obs: Any, state: np.ndarray | None) -> Any:
        """The policy's input for observations that each have their own state."""
        return obs if state is None else Sequences.step(obs, state)

    def renew_noise(self, n_envs: int, step: int, sde_sample_freq: int) -> None:
        """:param step: Counted from the rollout's start."""
        if self.policy.use_sde and (step == 0 or (sde_sample_freq > 0 and step % sde_sample_freq == 0)):
            self.policy.reset_noise(n_envs)

    def act(self, obs: Any, state: np.ndarray | None, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, Any]:
        """Sampled raw actions, what the environment takes for them, and the next state."""
        raw, actions, state = self.shortcuts.forward(self._act)(self.one_step(obs, state), masks)
        if actions is None:
            raw = raw.cpu()
            actions = self.action_map(raw)
        return raw.numpy().copy(), actions.numpy().copy(), None if state is None else state.cpu().numpy().copy()

    def _act(self, obs: Any, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor | None, th.Tensor | None]:
        raw, state = self.ours.choose(obs, False, masks) if self.ours else (self.policy._predict(obs), None)
        return raw, self.action_map(raw) if raw.is_cpu else None, state

    def call(self, function: Callable[..., Any], is_regular: bool) -> Callable[..., Any]:
        """A function of tensors as one of arrays.

        :param is_regular: Whether the same few shapes will keep coming, so that a recording pays.
        """
        return self.shortcuts.update(function) if is_regular else partial(self._call_plainly, function)

    def _call_plainly(self, function: Callable[..., Any], *inputs: Any) -> Any:
        device = self.policy.device
        return function(*map_leaves(lambda leaf: None if leaf is None else to_device(leaf, device), inputs))

    def values(self, inputs: Any, is_regular: bool = False) -> np.ndarray:
        return self.call(self._values, is_regular)(inputs).cpu().numpy().astype(np.float64)

    @th.no_grad()
    def _values(self, obs: Any) -> th.Tensor:
        return self.policy.predict_values(obs).flatten()

    def score(self, obs: Any, raw_actions: th.Tensor, masks: th.Tensor | None) -> Scores:
        if self.ours and self.ours.action_unit is not None:
            return Scores(*self.ours.evaluate_clipped_actions(obs, raw_actions))
        values, log_probs, entropies = self.policy.evaluate_actions(obs, raw_actions, *([] if masks is None else [masks]))
        return Scores(values.flatten(), log_probs, -log_probs if entropies is None else entropies)

    def observe(self, obs: Any, rewards: np.ndarray, gamma: float) -> None:
        """Add a batch to the statistics by which the policy scales its observations and values."""
        if self.ours:
            observe(self.ours.preprocess, obs)
        if self.ours and self.ours.value_unit is not None:
            self.ours.value_unit.observe(rewards, gamma)

    def return_unit(self) -> float:
        return float(self.ours.value_unit.size) if self.ours and self.ours.value_unit is not None else 1.0


def scaling_statistics(policy: policies.BasePolicy) -> list[th.Tensor]:
    """The buffers that :meth:`PolicyRunner.observe` changes."""
    is_ours, saved = isinstance(policy, ActorCriticPolicy), policy.state_dict(keep_vars=True)
    return [tensor for name, tensor in saved.items() if is_ours and name.startswith(("preprocess.", "value_unit."))]
