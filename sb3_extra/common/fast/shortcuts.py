"""Decide when a policy's functions may be replayed from a recording, and when they must simply be called."""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from sb3_extra.common.fast.descent import Descent
from sb3_extra.common.fast.recording import capture, leaves, map_leaves, record
from sb3_extra.common.fast.runtime import to_device

# These modules keep no state in Python, so what they did once is what they will do again.
_STOCK_MODULES = ("torch.nn.modules.", "stable_baselines3.", "sb3_extra.")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# A recording costs as much as several plain calls. More than this many mean that a setting keeps changing.
_MOST_RECORDINGS = 32
_tensor_traits = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def _on_device(device: th.device, leaf: Any) -> Any:
    return to_device(leaf, device) if isinstance(leaf, np.ndarray) else leaf


def _call(function: Callable[..., Any], device: th.device, *inputs: Any) -> Any:
    return function(*map_leaves(partial(_on_device, device), inputs))


class _Snapshot:
    """All that a recording takes for granted about a policy and its optimizers, in a form that is quick to compare."""

    def __init__(self, policy: nn.Module, descents: list[Descent]) -> None:
        modules, optimizers = list(policy.modules()), [descent.optimizer for descent in descents]
        hooks = [getattr(module, name) for module in modules for name in _HOOKS]
        hooks += [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        states = [state for optimizer in optimizers for state in optimizer.state.values()]
        self.parameters = list(policy.parameters())
        self.tensors = [*self.parameters, *policy.buffers()]
        self.optimizer_tensors = leaves(states)
        self.is_stock = (
            all(type(module).__module__.startswith(_STOCK_MODULES) and "forward" not in vars(module) for module in modules)
            and not any(hooks)
            and not any(part._backward_hooks for part in self.parameters)
        )
        self._hooks = hooks + [table for descent in descents for table in descent.hooks()]
        tables = [table for module in modules for table in (module._modules, module._parameters, module._buffers) if table]
        self._tables = tables + states
        self._optimizers = optimizers
        constants = [(vars(module), name) for module in modules for name in getattr(module, "__constants__", ())]
        self._constants = [(table, name) for table, name in constants if isinstance(table.get(name), float)]
        self._taken = self._take()

    def _take(self) -> tuple:
        return (
            list(map(id, chain.from_iterable(map(dict.values, self._tables)))),  # type: ignore[arg-type]
            list(map(th.Tensor.data_ptr, self.tensors)),
            list(map(_tensor_traits, self.parameters)),
            sum(map(len, self._hooks)),
            [table[name] for table, name in self._constants],
            [(id(optimizer.state), len(optimizer.state), "step" in vars(optimizer)) for optimizer in self._optimizers],
            [{**group, "lr": 0, "params": len(group["params"])} for each in self._optimizers for group in each.param_groups],
            th.get_num_threads(),
        )

    def holds(self, optimizers: tuple[th.optim.Optimizer, ...]) -> bool:
        return self._optimizers == list(optimizers) and self._take() == self._taken


class _Replayed:
    """A function of tensors, with one recording for each shape of its inputs. NumPy arrays will do for tensors."""

    def __init__(self, function: Callable[..., Any], device: th.device, begin: Callable[..., tuple[Any, Callable]]) -> None:
        self.function, self.device, self.begin = function, device, begin
        self.recordings: dict[tuple, tuple[list[Any], Callable[[], Any]]] = {}

    def __call__(self, *inputs: Any) -> Any:
        given = leaves(inputs)
        key = tuple([None if leaf is None else (leaf.shape, leaf.dtype) for leaf in given])
        if (recording := self.recordings.get(key)) is None:
            return self._record(key, inputs)
        for write, leaf in zip(recording[0], given, strict=False):
            if leaf is not None:
                write(leaf)
        return recording[1]()

    def _record(self, key: tuple, inputs: tuple) -> Any:
        if len(self.recordings) >= _MOST_RECORDINGS:
            return _call(self.function, self.device, *inputs)
        own = map_leaves(lambda leaf: None if leaf is None else _on_device(self.device, leaf).clone(), inputs)
        result, replay = self.begin(partial(self.function, *own))
        self.recordings[key] = list(map(self._writer, leaves(own), leaves(inputs))), replay
        return result

    def _writer(self, own: Any, given: Any) -> Any:
        if not isinstance(given, np.ndarray):
            return None if own is None else own.copy_
        return partial(own.numpy().__setitem__, ...) if own.is_cpu else lambda array: own.copy_(to_device(array, own.device))


class Shortcuts:
    """Runs a policy's acting and updates from recordings, for as long as that does exactly what calling them would.

    A module of the user's, a hook, or an optimizer other than plain Adam makes it call them. It has no state to save.

    :param enabled: False always calls them, and leaves each step to the optimizer's ``step``.
    :param compile: Hand updates to ``torch.compile``.
    """

    def __init__(self, policy: nn.Module, enabled: bool = True, compile: bool = False) -> None:
        self.policy, self.enabled, self.compile = policy, enabled, compile
        self.forget()

    def __reduce__(self) -> tuple:
        return Shortcuts, (self.policy, self.enabled, self.compile)  # A copy must not replay into the original's tensors.

    def forget(self) -> None:
        self._snapshot: _Snapshot | None = None
        self._functions: dict[Hashable, Callable[..., Any]] = {}

    def check(self, *optimizers: th.optim.Optimizer) -> list[Descent]:
        """Call before a run of calls, always with all the optimizers. Returns what steps each of them."""
        if self._snapshot is None or not self._snapshot.holds(optimizers):
            self.forget()
            self._descents = [Descent(optimizer, self.enabled, self.compile) for optimizer in optimizers]
            self._snapshot = _Snapshot(self.policy, self._descents)
            self._device = self._snapshot.parameters[0].device
            self._can_record = self.enabled and self._snapshot.is_stock and self._device.type in ("cpu", "cuda")
        for descent in self._descents:
            descent.follow_rates()
        return self._descents

    def forward(self, function: Callable[..., Any], *constants: Hashable) -> Callable[..., Any]:
        """``function(*constants, *inputs)`` as a function of the inputs, which are arrays, tensors or None, nested at will.

        It has no gradients. It must give tensors, which the next call overwrites. Only its effects on tensors are repeated.
        """
        key = function, constants
        return self._functions.get(key) or self._prepare(key, th.no_grad()(partial(function, *constants)), self._can_record)

    def update(self, function: Callable[..., Any], *constants: Hashable) -> Callable[..., Any]:
        """:meth:`forward` for a function that steps optimizers, by the objects that :meth:`check` gave."""
        key = function, constants
        return self._functions.get(key) or self._prepare(
            key,
            partial(function, *constants),
            self._can_record and all(each.is_fused for each in self._descents),
            self.compile,
        )

    def _prepare(self, key: Hashable, bound: Callable, can_record: bool, compile: bool = False) -> Callable[..., Any]:
        if len(self._functions) >= _MOST_RECORDINGS:
            return partial(_call, bound, self._device)
        ready: Callable[..., Any]
        if can_record:
            ready = _Replayed(bound, self._device, self._begin_compiled if compile else self._begin)
        else:
            ready = partial(_call, th.compile(bound, dynamic=False) if compile else bound, self._device)
        self._functions[key] = ready
        return ready

    def _begin(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
        on_cpu = self._device.type == "cpu"
        # With several threads, NumPy's and torch's would wait for each other.
        result, replay = record(function, with_numpy=on_cpu and th.get_num_threads() == 1)
        return result, replay if on_cpu or replay is function else capture(function)

    def _begin_compiled(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
        """Trace the forward pass, the backward pass and the optimizer into one graph. Tracing runs it, which is undone."""
        assert self._snapshot is not None
        state = [tensor.detach() for tensor in (*self._snapshot.tensors, *self._snapshot.optimizer_tensors)]
        before, results = [tensor.clone() for tensor in state], []

        def traced() -> list[th.Tensor]:
            results.append(function())
            return [leaf for leaf in leaves(results) if leaf is not None]

        with th.random.fork_rng([] if self._device.type == "cpu" else [self._device]):
            compiled = th.compile(make_fx(traced)(), dynamic=False)
        for tensor, value in zip(state, before, strict=True):
            tensor.copy_(value)

        @th.no_grad()
        def run() -> Any:
            values = iter(compiled())
            return map_leaves(lambda leaf: None if leaf is None else next(values), results[0])

        return run(), run if self._device.type == "cpu" else capture(run)
