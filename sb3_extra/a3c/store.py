"""The one copy of the weights and of the optimizer's statistics, to which all gradients are applied."""

import inspect
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import update_learning_rate

from sb3_extra.base.policy_runner import scaling_statistics, views
from sb3_extra.fast.descent import Descent
from sb3_extra.native.program import Program
from sb3_extra.native.recording import Recording


def saved_buffers(policy: BasePolicy) -> list[th.Tensor]:
    """The buffers that training may change, such as BatchNorm's statistics. The parent keeps the scaling's."""
    saved, scaling = policy.state_dict().keys(), set(scaling_statistics(policy))
    return [buffer for name, buffer in policy.named_buffers() if name in saved and buffer not in scaling]


def _optimizer_state(policy: BasePolicy) -> list[th.Tensor]:
    states = [policy.optimizer.state.get(parameter, {}) for parameter in policy.parameters()]
    return [value for state in states for value in state.values() if th.is_tensor(value)]


def pack(tensors: Sequence[th.Tensor], dtype: th.dtype | None = None) -> th.Tensor:
    """A flat copy on the CPU."""
    parts = [tensor.detach().reshape(-1).to("cpu", dtype) for tensor in tensors]
    return th.cat(parts) if parts else th.zeros(0, dtype=dtype)


def _create_state(policy: BasePolicy) -> None:
    """torch makes an optimizer's statistics at its first step, so take one with no gradient and undo it."""
    optimizer = policy.optimizer
    fresh = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad and not optimizer.state.get(p)]
    if not fresh:
        return
    before, groups = [parameter.detach().clone() for parameter in fresh], [dict(group) for group in optimizer.param_groups]
    optimizer.zero_grad()
    for parameter in fresh:
        parameter.grad = th.zeros_like(parameter)
    for group in optimizer.param_groups:
        group.update({"weight_decay": 0.0} if "weight_decay" in group else {})
    with th.no_grad():
        inspect.unwrap(type(optimizer).step)(optimizer)  # Beneath the wrapper that calls hooks.
    optimizer.zero_grad()
    for group, settings in zip(optimizer.param_groups, groups, strict=True):
        group.update(settings)
    for parameter, value in zip(fresh, before, strict=True):
        parameter.data.copy_(value)
        if "step" in optimizer.state[parameter]:
            optimizer.state[parameter]["step"] *= 0


class Update(NamedTuple):
    """What a worker made of a rollout.

    :param buffers: The policy's, after the rollout.
    :param version: That of the store when the weights were read.
    """

    gradient: np.ndarray
    buffers: np.ndarray
    version: int
    learning_rate: float
    staleness_tolerance: float | None


class Store:
    """A few flat CPU tensors, which shared memory can hold. Nothing is locked, so a killed worker blocks nobody."""

    def __init__(self, policy: BasePolicy, n_workers: int) -> None:
        _create_state(policy)
        self.weights, self.state = pack(list(policy.parameters())), pack(_optimizer_state(policy))
        self.buffers = pack(saved_buffers(policy), th.float64)
        #: Each worker counts its own gradients, so that no increment is lost.
        self.applied = th.zeros(n_workers, dtype=th.int64)

    def share_memory(self) -> None:
        for tensor in (self.weights, self.state, self.buffers, self.applied):
            tensor.share_memory_()

    def version(self) -> int:
        """How many gradients have been applied."""
        return sum(self.applied.tolist())


class Mirror:
    """Copies between a store and the model's own policy, which therefore stands still while a callback uses it."""

    def __init__(self, store: Store, policy: BasePolicy) -> None:
        weights, state, buffers = [part.data for part in policy.parameters()], _optimizer_state(policy), saved_buffers(policy)
        self.store, self.scaling, self.own = store, scaling_statistics(policy), [*weights, *state, *buffers]
        self.stored = [*views(store.weights, weights), *views(store.state, state), *views(store.buffers, buffers)]

    def pull(self) -> None:
        th._foreach_copy_(self.own, self.stored)

    def push(self) -> None:
        th._foreach_copy_(self.stored, self.own)


class Applier:
    """Steps the store with the optimizer of ``policy``, which must be a copy on the CPU.

    :param shortcuts: Whether plain Adam's step may run as native code.
    """

    def __init__(self, store: Store, policy: BasePolicy, shortcuts: bool) -> None:
        self.store, self.parameters, self.optimizer = store, list(policy.parameters()), policy.optimizer
        # torch's question whether a CUDA graph is being captured would start CUDA, at hundreds of MB for each worker.
        for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
            setattr(self.optimizer, name, lambda: None)
        state = _optimizer_state(policy)
        for tensor, shared in zip(state, views(store.state, state), strict=True):
            tensor.data = shared
        self._descent = Descent(self.optimizer, shortcuts)
        self._program: Program | None = None
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        self._gradient = pack(trained)
        self._gradients = dict(zip(trained, views(self._gradient, trained), strict=True))

    def apply(self, worker: int, update: Update) -> int:
        """Returns the gradient's staleness: how many others were applied since its weights were read."""
        staleness = self.store.version() - update.version
        # Late feedback overshoots. Steps in inverse proportion to the delay keep it stable.
        update_learning_rate(self.optimizer, update.learning_rate / (1 + staleness / (update.staleness_tolerance or math.inf)))
        self._descent.follow_rates()
        self._gradient.numpy()[:] = update.gradient
        if self._program is not None:
            self._program()
        elif self._descent.is_fused:  # `record` would undo this first step, and with it what other workers did meanwhile.
            self._program = Program(Recording(self._step))
        else:
            self._step()
        self.store.buffers.numpy()[:] = update.buffers
        self.store.applied.numpy()[worker] += 1
        return staleness

    def _step(self) -> None:
        """The parameters lie in the store for this step alone, so that a rollout sees no other worker's steps."""
        own = [parameter.data for parameter in self.parameters]
        for parameter, shared in zip(self.parameters, views(self.store.weights, own), strict=True):
            parameter.data = shared
        self._descent.step([self._gradients[parameter] for parameter in self._descent.trained])
        for parameter, data in zip(self.parameters, own, strict=True):
            parameter.data = data
