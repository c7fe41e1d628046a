"""The opponents that a policy provides for itself: its present weights, and a pool of earlier ones."""

import copy
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.policies import BasePolicy

#: Takes a policy, an observation, its mask and the policy's memory, and gives the action and the next memory.
Act = Callable[[BasePolicy, Any, Any, Any], tuple[Any, Any]]
Weights = list[th.Tensor]

_POOL_SIZE, _FIRST_INTERVAL = 16, 500


class Pool:
    """Earlier weights, evenly spread over the run. When it is full, every other one goes and the interval doubles."""

    def __init__(self) -> None:
        self.members: list[Weights] = []
        self.n_steps, self.interval = 0, _FIRST_INTERVAL

    def count_steps(self, n_steps: int, policy: BasePolicy) -> None:
        self.n_steps += n_steps
        if self.n_steps >= (len(self.members) + 1) * self.interval:
            self.members.append([tensor.to("cpu", copy=True) for tensor in policy.state_dict().values()])
            if len(self.members) == _POOL_SIZE:
                self.members, self.interval = self.members[1::2], 2 * self.interval


class SelfPlayer:
    """Moves by the policy that is being trained, or by a member of the pool. One copy of the policy serves all members."""

    def __init__(self, policy: BasePolicy, act: Act) -> None:
        self.policy, self.act = policy, act
        self._copy: BasePolicy | None = None
        self._member: Weights | None = None

    def move(self, member: Weights | None, obs: Any, mask: Any, memory: Any) -> tuple[Any, Any]:
        """The action and the next memory. Without a member, the present weights choose."""
        return self.act(self.policy if member is None else self._with_weights(member), obs, mask, memory)

    def _with_weights(self, member: Weights) -> BasePolicy:
        if self._copy is None:
            # SB3's distribution holds the tensors of its last call, which can't be copied. No deterministic move needs it.
            self._copy = copy.deepcopy(self.policy, {id(getattr(self.policy, "action_dist", None)): None})
        if member is not self._member:
            for tensor, saved in zip(self._copy.state_dict().values(), member, strict=True):
                tensor.copy_(saved)
            self._member = member
        return self._copy
