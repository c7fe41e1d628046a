"""The one copy of the weights and of the optimizer's statistics, to which all gradients are applied."""

from typing import Any

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

# These treat each number by itself, so one step on a flat tensor equals a step on each parameter.
_ELEMENTWISE = (th.optim.RMSprop, RMSpropTFLike, th.optim.Adam, th.optim.AdamW, th.optim.SGD)


def views(flat: th.Tensor, like: list[th.Tensor]) -> list[th.Tensor]:
    """The parts of a flat tensor, in the shapes of ``like``."""
    parts = flat.split([tensor.numel() for tensor in like]) if like else []
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def saved_buffers(policy: BasePolicy) -> list[th.Tensor]:
    """The buffers that training may change, such as BatchNorm's statistics."""
    saved = policy.state_dict().keys()
    return [buffer for name, buffer in policy.named_buffers() if name in saved]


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
    optimizer.step()
    optimizer.zero_grad()
    for group, settings in zip(optimizer.param_groups, groups, strict=True):
        group.update(settings)
    for parameter, value in zip(fresh, before, strict=True):
        parameter.data.copy_(value)
        if "step" in optimizer.state[parameter]:
            optimizer.state[parameter]["step"] *= 0


class Store:
    """A few flat CPU tensors, which shared memory can hold. Nothing is locked, so a killed worker blocks nobody."""

    def __init__(self, policy: BasePolicy, n_workers: int) -> None:
        _create_state(policy)
        parameters, optimizer = list(policy.parameters()), policy.optimizer
        states = [optimizer.state.get(parameter, {}) for parameter in parameters]
        names = {name for state in states for name, value in state.items() if th.is_tensor(value)}
        self.weights = pack([parameter.data for parameter in parameters])
        self.buffers = pack(saved_buffers(policy), th.float64)
        self.state = {name: pack([state[name] for state in states if name in state]) for name in names}
        self.groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        self.trainable = [parameter.requires_grad for parameter in parameters]
        self.is_flat = (
            type(optimizer) in _ELEMENTWISE
            and all(self.trainable)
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
        self.own = [*parameters, *buffers, *(state[name] for state, name, _ in pairs)]
        self.stored = [*views(store.weights, parameters), *views(store.buffers, buffers), *(part for *_, part in pairs)]

    def pull(self) -> None:
        th._foreach_copy_(self.own, self.stored)

    def push(self) -> None:
        th._foreach_copy_(self.stored, self.own)


class Applier:
    """Steps the store with a stock optimizer. It takes over that of ``policy``, which must be on the CPU."""

    def __init__(self, store: Store, policy: BasePolicy) -> None:
        self.store, self.optimizer, self._applied = store, policy.optimizer, store.applied.numpy()
        for group, settings in zip(self.optimizer.param_groups, store.groups, strict=True):
            group.update(settings)
        _create_state(policy)
        for state, name, part in store.state_pairs(policy):
            state[name] = part
        parameters, states = list(policy.parameters()), dict(self.optimizer.state)
        self.optimizer.state.clear()
        if store.is_flat:
            self._grad = store.weights.grad = th.zeros_like(store.weights)
            shared = {name: flat[0] if name == "step" else flat for name, flat in store.state.items()}
            self.optimizer.state[store.weights] = states.get(parameters[0], {}) | shared
            self.optimizer.param_groups[0]["params"] = [store.weights]
            if isinstance(self.optimizer, th.optim.Adam):  # One pass over the memory, with no temporary tensors.
                self.optimizer.param_groups[0].update(fused=True, foreach=False)
            return
        twins: dict[th.Tensor, th.Tensor] = dict(
            zip(parameters, views(store.weights, [p.data for p in parameters]), strict=True)
        )
        trained = [twin for parameter, twin in twins.items() if parameter.requires_grad]
        self._grad = pack(trained)
        for twin, grad in zip(trained, views(self._grad, trained), strict=True):
            twin.grad = grad
        self.optimizer.state.update({twins[parameter]: state for parameter, state in states.items()})
        for group in self.optimizer.param_groups:
            group["params"] = [twins[parameter] for parameter in group["params"]]

    def apply(self, worker: int, gradient: th.Tensor, buffers: th.Tensor | None, learning_rate: float) -> None:
        self._grad.copy_(gradient)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        if buffers is not None:
            self.store.buffers.copy_(buffers)
        self._applied[worker] += 1
