"""Run an actor-critic policy on NumPy batches: act, estimate values, and find the gradient of the loss."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import policies
from torch import nn

from sb3_extra.common.trees import map_leaves
from sb3_extra.envs.dict_obs import map_obs
from sb3_extra.fast.runtime import to_device
from sb3_extra.fast.shortcuts import Shortcuts
from sb3_extra.nets.action_heads import ActionMap
from sb3_extra.nets.actor_critic import ActorCriticPolicy
from sb3_extra.nets.memory import Memory, Sequences
from sb3_extra.nets.obs_scaler import observe
from sb3_extra.rl.policy_gradient import Scores, Targets, policy_gradient_loss


def _differs_in_training(module: nn.Module) -> bool:
    """Of torch's own modules, the norms with running statistics and the random ones."""
    return isinstance(module, nn.RReLU) or type(module).__module__.endswith((".batchnorm", ".instancenorm", ".dropout"))


def cut_off_obs(info: dict[str, Any]) -> Any:
    """The last observation of an episode that a time limit ended, as a batch of one. None after a termination."""
    if not info.get("TimeLimit.truncated") or info.get("terminal_observation") is None:
        return None
    return map_obs(lambda part: np.array(part)[None], info["terminal_observation"])


def chunks(n_rows: int, size: int) -> Iterator[tuple[np.ndarray, int]]:
    """All rows in batches of one size, so that one recording serves. Each comes with the count of rows that aren't padding."""
    for start in range(0, n_rows, size):
        yield np.minimum(np.arange(start, start + size), n_rows - 1), min(size, n_rows - start)


def views(flat: th.Tensor, like: list[Any]) -> list[th.Tensor]:
    """The parts of a flat tensor, in the shapes of ``like``."""
    parts = flat.split([tensor.numel() for tensor in like]) if like else []
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def scaling_statistics(policy: policies.BasePolicy) -> list[th.Tensor]:
    """The buffers that :meth:`PolicyRunner.observe` changes."""
    is_ours, saved = isinstance(policy, ActorCriticPolicy), policy.state_dict(keep_vars=True)
    return [tensor for name, tensor in saved.items() if is_ours and name.startswith(("preprocess.", "value_unit."))]


class PolicyRunner:
    """Runs any ``ActorCriticPolicy``, ours or SB3's. A state is that of the policy's memory, and None without one.

    It has no state of its own to save.
    """

    def __init__(self, policy: policies.ActorCriticPolicy, shortcuts: bool) -> None:
        self.policy = policy
        self.ours = policy if isinstance(policy, ActorCriticPolicy) else None
        self.memory: Memory | None = None if self.ours is None else self.ours.memory
        self.action_map = ActionMap(policy.action_space, policy.squash_output)
        # gSDE's noise is a new tensor at each draw, which a recording would miss.
        self.shortcuts = Shortcuts(policy, shortcuts and self.ours is not None and not policy.use_sde)
        self._descents: Any = None
        self._result: Any = None

    def check(self, *optimizers: th.optim.Optimizer) -> None:
        """Call before a run of calls, since others may have changed the policy.

        :param optimizers: The one that :meth:`step` is to use, if that will be called.
        """
        if self.policy.training:
            self.policy.set_training_mode(False)
        if (descents := self.shortcuts.check(*optimizers)) is not self._descents:  # The policy has changed.
            self._descents = descents
            self._has_modes = any(map(_differs_in_training, self.policy.modules()))
        self._acting = self.shortcuts.forward(self._act)

    @property
    def can_take_chunks(self) -> bool:
        """Whether the policy is known to treat each row by itself, and alike in training and in evaluation."""
        return self.shortcuts.can_record and self.memory is None and not self._has_modes

    def blank_state(self, n_envs: int) -> np.ndarray | None:
        return None if self.memory is None else self.memory.blank(n_envs)

    def renew_noise(self, n_envs: int, step: int, sde_sample_freq: int) -> None:
        """Draw gSDE's noise if it is due.

        :param step: Counted from the rollout's start.
        """
        if step == 0 or (sde_sample_freq > 0 and step % sde_sample_freq == 0):
            self.policy.reset_noise(n_envs)

    def act(self, obs: Any, state: np.ndarray | None, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, Any]:
        """Sampled raw actions, what the environment takes for them, and the next state."""
        result = self._acting(obs if state is None else Sequences.step(obs, state), masks)
        if result is not self._result:  # A recording on the CPU writes into the same tensors each time.
            raw, actions, state = result
            parts = raw, self.action_map(raw.cpu()) if actions is None else actions, state
            self._arrays: list[Any] = [None if part is None else part.cpu().numpy() for part in parts]
            self._result = None if actions is None else result
        raw, actions, state = self._arrays
        return raw.copy(), actions.copy(), None if state is None else state.copy()

    def _act(self, obs: Any, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor | None, th.Tensor | None]:
        if self.ours:
            raw, state = self.ours.choose(obs, False, masks)
        else:  # As in SB3's A2C, whose distributions take any action but a Discrete one as a flat row.
            raw, state = self.policy(obs)[0], None
            raw = raw if isinstance(self.policy.action_space, spaces.Discrete) else raw.reshape(len(raw), -1)
        return raw, self.action_map(raw) if raw.is_cpu else None, state

    def _run(self, function: Callable[..., Any], is_regular: bool, *inputs: Any) -> Any:
        """Call a function of tensors with arrays.

        :param is_regular: Whether the same shapes will keep coming, so that a recording pays.
        """
        if is_regular:
            return self.shortcuts.update(function)(*inputs)
        return function(*map_leaves(lambda leaf: None if leaf is None else to_device(leaf, self.policy.device), inputs))

    def values(self, inputs: Any, is_regular: bool) -> np.ndarray:
        return self._run(self._values, is_regular, inputs).cpu().numpy().astype(np.float64)

    @th.no_grad()
    def _values(self, obs: Any) -> th.Tensor:
        return self.policy.predict_values(obs).flatten()

    def gradient(
        self, inputs: Any, actions: np.ndarray, masks: np.ndarray | None, targets: Targets, is_regular: bool
    ) -> tuple[th.Tensor, th.Tensor]:
        """The loss's gradient for all trained parameters as one flat tensor, and its terms. The next call overwrites both."""
        switches = not self.can_take_chunks and len(actions) > 1  # BatchNorm has no statistics for a single step.
        if switches:
            self.policy.set_training_mode(True)
        result = self._run(self._gradient, is_regular, inputs, actions, masks, targets)
        if switches:
            self.policy.set_training_mode(False)
        return result

    def _trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.policy.parameters() if parameter.requires_grad]

    def _gradient(self, obs: Any, actions: th.Tensor, masks: th.Tensor | None, targets: Targets) -> tuple[th.Tensor, ...]:
        loss, terms = policy_gradient_loss(self.score(obs, actions, masks), targets)
        parts = th.autograd.grad(loss, self._trained(), allow_unused=True, materialize_grads=True)
        return th.cat([part.reshape(-1) for part in parts]), terms

    def score(self, obs: Any, raw_actions: th.Tensor, masks: th.Tensor | None) -> Scores:
        if self.ours and self.ours.action_unit is not None:
            return Scores(*self.ours.evaluate_clipped_actions(obs, raw_actions))
        values, log_probs, entropies = self.policy.evaluate_actions(obs, raw_actions, *([] if masks is None else [masks]))
        return Scores(values.flatten(), log_probs, -log_probs if entropies is None else entropies)

    def step(self, gradient: th.Tensor) -> None:
        """One step of the policy's optimizer along a result of :meth:`gradient`."""
        self.shortcuts.update(self._step)(gradient)

    def _step(self, gradient: th.Tensor) -> None:
        parts = dict(zip(trained := self._trained(), views(gradient, trained), strict=True))
        self._descents[0].step([parts[parameter] for parameter in self._descents[0].trained])

    def observe(self, obs: Any, rewards: np.ndarray, gamma: float) -> None:
        """Add a batch to the statistics by which the policy scales its observations and values."""
        if self.ours:
            observe(self.ours.preprocess, obs)
        if self.ours and self.ours.value_unit is not None:
            self.ours.value_unit.observe(rewards, gamma)

    def return_unit(self) -> float:
        return float(self.ours.value_unit.size) if self.ours and self.ours.value_unit is not None else 1.0
