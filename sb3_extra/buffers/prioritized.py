"""Prioritized experience replay (arXiv 1511.05952)."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_extra.buffers.replay import TransitionBuffer
from sb3_extra.buffers.sum_tree import SumTree
from sb3_extra.common.checks import check_number


class PrioritizedReplayBuffer(TransitionBuffer):
    """Samples each transition in proportion to ``(|error| + eps) ** alpha``. New ones get the top priority so far.

    A batch has ``weights``, which are ``probability ** -beta`` over the batch's largest, and ``indices``, to be given
    to :meth:`update_priorities`. The other arguments are those of SB3's ``ReplayBuffer``, ``n_steps`` and ``gamma``.

    :param beta: The weights' exponent at the start. It rises linearly to 1 as ``progress_remaining`` falls to 0.
    """

    def __init__(self, *args: Any, alpha: float = 0.5, beta: float = 0.4, eps: float = 1e-6, **kwargs: Any) -> None:
        check_number("alpha", alpha, 0)
        check_number("beta", beta, 0, 1)
        check_number("eps", eps, 0, above=True)
        super().__init__(*args, **kwargs)
        self.alpha, self.initial_beta, self.eps = alpha, beta, eps
        self.progress_remaining = 1.0
        self._forget_priorities()

    def _forget_priorities(self) -> None:
        self.tree = SumTree(self.rewards.size)
        self.top_priority = 0.0
        self._n_new_rows = 0

    @property
    def beta(self) -> float:
        return 1.0 - (1.0 - self.initial_beta) * self.progress_remaining

    @property
    def priorities(self) -> np.ndarray:
        """The sampling weight of each transition, of shape (rows, n_envs). Read it, don't write to it."""
        self._enter_new_rows()
        return self.tree.weights[: self.rewards.size].reshape(self.rewards.shape)

    def _advance(self, rows: int | slice, n_rows: int) -> None:
        super()._advance(rows, n_rows)
        self._n_new_rows += n_rows

    def reset(self) -> None:
        super().reset()
        self._forget_priorities()

    def _enter_new_rows(self) -> None:
        """The tree learns of new transitions when it is next used: one pass for a rollout, not one for each step."""
        if self._n_new_rows:
            first = self.pos - min(self._n_new_rows, self.buffer_size)
            self.tree.set(np.arange(first * self.n_envs, self.pos * self.n_envs) % self.rewards.size, self.top_priority or 1.0)
            self._n_new_rows = 0

    def draw_positions(self, n: int) -> np.ndarray:
        self._enter_new_rows()
        return self.tree.sample(n)

    def chances(self, positions: np.ndarray) -> np.ndarray:
        return self.tree.weights.take(positions)

    def importance_weights(self, positions: np.ndarray, n_batches: int) -> np.ndarray:
        priorities = self.chances(positions).reshape(n_batches, -1)
        weights = (priorities.min(axis=1, keepdims=True) / priorities) ** self.beta
        return weights.astype(np.float32).reshape(-1, 1)

    def update_priorities(self, indices: np.ndarray, errors: np.ndarray | th.Tensor) -> None:
        """Set the priorities of a sampled batch from its errors, one for each index."""
        if isinstance(errors, th.Tensor):
            errors = errors.detach().cpu().numpy()
        priorities = (np.abs(errors, dtype=np.float64).reshape(-1) + self.eps) ** self.alpha
        top = float(priorities.max())
        if len(priorities) != len(indices) or not math.isfinite(top):
            raise ValueError(
                f"`errors` must be {len(indices)} finite numbers, one for each index, but there are {len(priorities)} "
                f"and the largest is {top}. If training has diverged, lower `learning_rate`."
            )
        self._enter_new_rows()
        if not self.top_priority:
            # The first errors tell the task's scale, which the transitions so far had to do without.
            self.tree.set(np.arange(self.size() * self.n_envs), top)
        self.top_priority = max(self.top_priority, top)
        self.tree.set(indices, priorities)

    def __getstate__(self) -> dict[str, Any]:
        priorities = self.priorities
        return vars(self) | {"tree": priorities}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.tree = SumTree(self.rewards.size)
        indices = np.arange(self.size() * self.n_envs)
        self.tree.set(indices, state["tree"].take(indices))
