"""The one copy of the weights and of the optimizer's statistics, to which all gradients are applied."""

import inspect
import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from sb3_extra.base.policy_runner import scaling_statistics, views

# These treat each number by itself, so one step on a flat tensor equals a step on each parameter.
_ELEMENTWISE = (th.optim.RMSprop, RMSpropTFLike, th.optim.Adam, th.optim.AdamW, th.optim.SGD)


def saved_buffers(policy: BasePolicy) -> list[th.Tensor]:
    """The buffers that training may change, such as BatchNorm's statistics. The parent keeps the scaling's."""
    saved, scaling = policy.state_dict().keys(), set(scaling_statistics(policy))
    return [buffer for name, buffer in policy.named_buffers() if name in saved and buffer not in scaling]


def step_hooks(optimizer: th.optim.Optimizer) -> dict[str, Any]:
    """By their names on the optimizer."""
    return {name: getattr(optimizer, name) for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")}


def pack(tensors: list[th.Tensor], dtype: th.dtype | None = None) -> th.Tensor:
    """A flat copy on the CPU."""
    return (
        th.cat([tensor.detach().reshape(-1).to("cpu", dtype) for tensor in tensors]) if tensors else th.zeros(0, dtype=dtype)
    )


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

    def __init__(self, policy: BasePolicy, n_workers: int, shortcuts: bool = True) -> None:
        _create_state(policy)
        parameters, optimizer = list(policy.parameters()), policy.optimizer
        states = [optimizer.state.get(parameter, {}) for parameter in parameters]
        names = {name for state in states for name, value in state.items() if th.is_tensor(value)}
        self.weights = pack([parameter.data for parameter in parameters])
        self.buffers = pack(saved_buffers(policy), th.float64)
        self.state = {name: pack([state[name] for state in states if name in state]) for name in names}
        self.is_flat = (
            shortcuts
            and type(optimizer) in _ELEMENTWISE
            and not any(step_hooks(optimizer).values())
            and all(parameter.requires_grad for parameter in parameters)
            and len({float(state.get("step", 0)) for state in states}) == 1
            and [len(group["params"]) for group in optimizer.param_groups] == [len(parameters)]
        )
        #: Each worker counts its own gradients, so that no increment is lost.
        self.applied = th.zeros(n_workers, dtype=th.int64)

    def share_memory(self) -> None:
        for tensor in (self.weights, self.buffers, self.applied, *self.state.values()):
            tensor.share_memory_()

    def version(self) -> int:
        """How many gradients have been applied."""
        return sum(self.applied.tolist())

    def state_pairs(self, policy: BasePolicy) -> list[tuple[dict[str, Any], str, th.Tensor]]:
        """Each entry of the state of ``policy``'s optimizer, with the view of this store that belongs to it."""
        states = [policy.optimizer.state.get(parameter, {}) for parameter in policy.parameters()]
        pairs = []
        for name, flat in self.state.items():
            owners = [state for state in states if name in state]
            one_count = self.is_flat and name == "step"
            parts = [flat[0]] * len(owners) if one_count else views(flat, [state[name] for state in owners])
            pairs += [(state, name, part) for state, part in zip(owners, parts, strict=True)]
        return pairs


class Mirror:
    """Copies between a store and the model's own policy, which therefore stands still while a callback uses it."""

    def __init__(self, store: Store, policy: BasePolicy) -> None:
        parameters, buffers, pairs = [p.data for p in policy.parameters()], saved_buffers(policy), store.state_pairs(policy)
        self.store, self.scaling = store, scaling_statistics(policy)
        self.own = [*parameters, *buffers, *(state[name] for state, name, _ in pairs)]
        self.stored = [*views(store.weights, parameters), *views(store.buffers, buffers), *(part for *_, part in pairs)]

    def pull(self) -> None:
        th._foreach_copy_(self.own, self.stored)

    def push(self) -> None:
        th._foreach_copy_(self.stored, self.own)


class Applier:
    """Steps the store with the optimizer of ``policy``, which must be a copy on the CPU."""

    def __init__(self, store: Store, policy: BasePolicy) -> None:
        self.store, self.optimizer, self._applied = store, policy.optimizer, store.applied.numpy()
        # torch's question whether a CUDA graph is being captured would start CUDA, at hundreds of MB for each worker.
        for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
            setattr(self.optimizer, name, lambda: None)
        for state, name, part in store.state_pairs(policy):
            state[name] = part
        parameters: list[th.Tensor] = list(policy.parameters())
        if store.is_flat:
            shared = {name: flat[0] if name == "step" else flat for name, flat in store.state.items()}
            state = self.optimizer.state[parameters[0]] | shared
            self.optimizer.state.clear()
            parameters = self.optimizer.param_groups[0]["params"] = [store.weights.detach()]
            self.optimizer.state[parameters[0]] = state
            if isinstance(self.optimizer, th.optim.Adam):  # One pass over the memory, with no temporary tensors.
                self.optimizer.param_groups[0].update(fused=True, foreach=False)
        #: What the optimizer steps, and the memory to lend it meanwhile.
        self._shared = [] if store.is_flat else list(zip(parameters, views(store.weights, parameters), strict=True))
        trained = parameters if store.is_flat else [parameter for parameter in parameters if parameter.requires_grad]
        self._gradient = pack(trained)
        for parameter in parameters:
            parameter.grad = None
        for parameter, gradient in zip(trained, views(self._gradient, trained), strict=True):
            parameter.grad = gradient

    def apply(self, worker: int, update: Update) -> int:
        """Returns the gradient's staleness: how many others were applied since its weights were read."""
        staleness = self.store.version() - update.version
        self._gradient.copy_(th.from_numpy(update.gradient))
        for group in self.optimizer.param_groups:
            # Late feedback overshoots. Steps in inverse proportion to the delay keep it stable.
            group["lr"] = update.learning_rate / (1 + staleness / (update.staleness_tolerance or math.inf))
        own = [parameter.data for parameter, _ in self._shared]
        for parameter, shared in self._shared:
            parameter.data = shared
        self.optimizer.step()
        for (parameter, _), data in zip(self._shared, own, strict=True):
            parameter.data = data
        if update.buffers.size:
            self.store.buffers.copy_(th.from_numpy(update.buffers))
        self._applied[worker] += 1
        return staleness
