"""Decide when a policy's functions may be replayed from a recording, and when they must simply be called."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_extra.common.trees import flatten, map_leaves
from sb3_extra.fast.descent import Descent
from sb3_extra.fast.recording import Function, Graphs, record
from sb3_extra.fast.runtime import to_device
from sb3_extra.fast.snapshot import Snapshot

# A recording costs as much as dozens of plain calls. More than this many mean that a setting keeps changing.
_MOST_RECORDINGS = 32
# So does a policy that has changed more than so often, less once for every so many checks that it passed.
_MOST_CHANGES, _CHECKS_TO_FORGIVE = 8, 16


def _on_device(device: th.device, leaf: Any) -> Any:
    return to_device(leaf, device) if isinstance(leaf, np.ndarray) else leaf


def _call(function: Callable[..., Any], device: th.device, *inputs: Any) -> Any:
    return function(*map_leaves(partial(_on_device, device), inputs))


def _flatten(parts: Any, arrays: list[Any], layout: list[Any]) -> None:
    """Gather the arrays and tensors, and all else that tells one call's inputs from another's."""
    for part in parts:
        if part is None:
            layout.append(None)
        elif isinstance(part, (tuple, list)):
            _flatten(part, arrays, layout)
        elif isinstance(part, dict):
            layout += part
            _flatten(part.values(), arrays, layout)
        else:
            arrays.append(part)
            layout += part.shape, part.dtype


class _Replayed:
    """A function of tensors, with one recording for each shape of its inputs. NumPy arrays will do for tensors."""

    def __init__(self, function: Callable[..., Any], device: th.device, begin: Callable[..., tuple[Any, Function]]) -> None:
        self.function, self.device, self.begin = function, device, begin
        self.recordings: dict[tuple, tuple[list[Any], Function]] = {}

    def __call__(self, *inputs: Any) -> Any:
        given: list[Any] = []
        layout: list[Any] = []
        _flatten(inputs, given, layout)
        if (recording := self.recordings.get(key := tuple(layout))) is None:
            return self._record(key, inputs, given)
        for write, array in zip(recording[0], given, strict=False):
            write(array)
        return recording[1]()

    def _record(self, key: tuple, inputs: tuple, given: list[Any]) -> Any:
        if len(self.recordings) >= _MOST_RECORDINGS:
            return _call(self.function, self.device, *inputs)
        with th.inference_mode(False):  # Its tensors could not be written to later.
            own = map_leaves(lambda leaf: None if leaf is None else self._own_copy(leaf), inputs)
            result, replay = self.begin(partial(self.function, *own))
        self.recordings[key] = list(map(self._writer, [leaf for leaf in flatten(own) if leaf is not None], given)), replay
        return result

    def _own_copy(self, given: Any) -> th.Tensor:
        tensor = to_device(np.array(given), self.device) if isinstance(given, np.ndarray) else given.detach()
        return tensor.clone(memory_format=th.contiguous_format)

    def _writer(self, own: th.Tensor, given: Any) -> Callable[[Any], Any]:
        if not isinstance(given, np.ndarray):
            return own.copy_
        return partial(own.numpy().__setitem__, ...) if own.is_cpu else lambda array: own.copy_(to_device(array, own.device))


class Shortcuts:
    """Runs a policy's acting and updates from recordings, for as long as that does exactly what calling them would.

    A module of the user's, a hook, or an optimizer other than plain Adam makes it call them. It has no state to save.

    :param enabled: False always calls them, and leaves each step to the optimizer's ``step``.
    :param compile: Hand updates to ``torch.compile``.
    :param unused: Parts of the policy that its functions never call, and that are therefore not watched.
    """

    #: Whether functions are replayed, as of the last :meth:`check`.
    can_record: bool

    def __init__(
        self, policy: nn.Module, enabled: bool = True, compile: bool = False, unused: Sequence[nn.Module] = ()
    ) -> None:
        self.policy, self.enabled, self.compile, self.unused = policy, enabled, compile, unused
        self._changes = 0.0
        self.forget()

    def __reduce__(self) -> tuple:
        # A copy must not replay into the original's tensors.
        return Shortcuts, (self.policy, self.enabled, self.compile, self.unused)

    def forget(self) -> None:
        self._snapshot: Snapshot | None = None
        self._graphs: Graphs | None = None
        self._functions: dict[Hashable, Callable[..., Any]] = {}

    def check(self, *optimizers: th.optim.Optimizer) -> list[Descent]:
        """Call before a run of calls, always with all the optimizers. Returns what steps each of them."""
        if self._snapshot is None or not self._snapshot.holds(optimizers):
            self._changes = min(self._changes + (self._snapshot is not None), 2 * _MOST_CHANGES)
            self._start(optimizers)
        elif self._changes:
            self._changes = max(self._changes - 1 / _CHECKS_TO_FORGIVE, 0)
            if self._keeps_changing and not self._changes:
                self._start(optimizers)
        for descent in self._descents:
            descent.follow_rates()
        return self._descents

    @th.inference_mode(False)
    def _start(self, optimizers: tuple[th.optim.Optimizer, ...]) -> None:
        self.forget()
        self._descents = [Descent(optimizer, self.enabled, self.compile) for optimizer in optimizers]
        self._snapshot = snapshot = Snapshot(self.policy, self._descents, self.unused)
        self._device = next((each.device for each in snapshot.tensors if not each.is_cpu), th.device("cpu"))
        self._keeps_changing = self._changes > _MOST_CHANGES
        is_usable = self.enabled and snapshot.is_stock and not self._keeps_changing
        self.can_record = is_usable and self._device.type in ("cpu", "cuda")

    def forward(self, function: Callable[..., Any], *constants: Hashable) -> Callable[..., Any]:
        """``function(*constants, *inputs)`` as a function of the inputs, which are arrays, tensors or None, nested at will.

        It has no gradients. It must give tensors, which the next call overwrites. Only its effects on tensors are repeated.
        """
        key = function, constants
        return self._functions.get(key) or self._prepare(key, th.no_grad()(partial(function, *constants)), self.can_record)

    def update(self, function: Callable[..., Any], *constants: Hashable) -> Callable[..., Any]:
        """:meth:`forward` for a function that steps optimizers, by the objects that :meth:`check` gave."""
        key = function, constants
        return self._functions.get(key) or self._prepare(
            key,
            partial(function, *constants),
            self.can_record and all(each.is_fused for each in self._descents),
            self.compile,
        )

    def _prepare(self, key: Hashable, bound: Callable, can_record: bool, compile: bool = False) -> Callable[..., Any]:
        if len(self._functions) >= _MOST_RECORDINGS:
            return partial(_call, bound, self._device)
        ready: Callable[..., Any]
        if can_record:
            if self._device.type == "cuda":
                self._graphs = self._graphs or Graphs(self._device)
            begin = self._begin_compiled if compile else record if self._graphs is None else self._graphs.record
            ready = _Replayed(bound, self._device, begin)
        else:
            ready = partial(_call, th.compile(bound, dynamic=False) if compile else bound, self._device)
        self._functions[key] = ready
        return ready

    def _begin_compiled(self, function: Function) -> tuple[Any, Function]:
        """Trace the forward pass, the backward pass and the optimizer into one graph. Tracing runs it, which is undone."""
        from torch.fx.experimental.proxy_tensor import make_fx

        assert self._snapshot is not None
        state = [tensor.detach() for tensor in self._snapshot.tensors]
        before, results = [tensor.clone() for tensor in state], []

        def traced() -> list[th.Tensor]:
            results.append(function())
            return [leaf for leaf in flatten(results) if leaf is not None]

        with th.random.fork_rng([] if self._device.type == "cpu" else [self._device]):
            compiled = th.compile(make_fx(traced)(), dynamic=False)
        for tensor, value in zip(state, before, strict=True):
            tensor.copy_(value)

        @th.no_grad()
        def run() -> Any:
            values = iter(compiled())
            return map_leaves(lambda leaf: None if leaf is None else next(values), results[0])

        return run(), run if self._graphs is None else self._graphs.capture(run)
