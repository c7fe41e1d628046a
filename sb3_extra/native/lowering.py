"""From the calls of a recording to loops, matrix products, and the calls that are left to torch."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch as th

from sb3_extra.common.trees import flatten, map_leaves
from sb3_extra.native import images, indexing, layers, pointwise, reductions  # noqa: F401 (They fill FORMS.)
from sb3_extra.native.code import FORMS, Code
from sb3_extra.native.machine import Processor
from sb3_extra.native.recording import Call, Recording, memory_of, schema_of, tensors_in
from sb3_extra.native.tasks import Node
from sb3_extra.native.values import Buffer, Unsupported, View, require

_TORCH_GRAIN = 32_768


@cache
def _form_of(operator: Any) -> Callable[..., None] | None:
    schema = schema_of(operator)
    names = f"{schema.name}.{schema.overload}", schema.name, schema.name.removesuffix("_")
    is_ordinary = operator.namespace == "aten" and not schema.has_out_argument
    return next((FORMS[name] for name in names if name in FORMS), None) if is_ordinary else None


def _values_read(call: Call) -> list[th.Tensor]:
    """Operators such as ``zeros_like`` and ``new_ones`` take only a shape or a dtype from their first argument."""
    name = schema_of(call.operator).name
    return tensors_in(call.args[name.endswith("_like") or name.startswith("new_") :], call.kwargs)


class TorchCall(Node):
    """An operator that torch runs, on the very tensors of the recording."""

    def __init__(self, call: Call, reads: set[Buffer], writes: set[Buffer]) -> None:
        self.name, self.reads, self.writes = schema_of(call.operator).name, reads, writes
        is_large = any(each.numel() > _TORCH_GRAIN for each in call.made + call.changed)
        #: Whether torch is likely to spread it over its own threads.
        self.takes_threads = is_large and not schema_of(call.operator).is_random
        self._run = partial(call.operator.op, *call.args, **call.kwargs)
        self._copies = [
            (index, old) for index, old in enumerate(flatten([call.result])) if any(old is new for new in call.made)
        ]
        if self.name in ("rand", "rand_like", "randn", "randn_like") and call.kwargs.get("generator") is None:
            self._run, self._copies = call.result.normal_ if "randn" in self.name else call.result.uniform_, []
        # A recurrent layer leaves a workspace for the backward pass only while gradients are on.
        if self.name == "mkldnn_rnn_layer":
            self._run = th.set_grad_enabled(call.result[3] is not None)(self._run)

    def __call__(self) -> None:
        result = self._run()
        if self._copies:
            results = flatten([result])
            for index, old in self._copies:
                old.copy_(results[index])


class _Lowering:
    def __init__(self, recording: Recording, processor: Processor) -> None:
        self.processor, self.nodes = processor, list[Node]()
        self.buffers: dict[int, Buffer] = {}
        changed = {memory_of(tensor) for call in recording.calls for tensor in call.changed}
        constants: set[int] = set()
        for call in recording.calls:
            schema, made = schema_of(call.operator), {memory_of(tensor): tensor for tensor in call.made}
            is_constant = not schema.is_random and not call.changed and changed.isdisjoint(made)
            if is_constant and constants.issuperset(map(memory_of, _values_read(call))):
                constants.update(made)
                continue
            self.buffers |= {memory: Buffer(tensor.untyped_storage().nbytes()) for memory, tensor in made.items()}
            if "empty" not in schema.name:
                self.nodes += self._native(call) or [self._in_torch(call)]
        for tensor in tensors_in(recording.result):
            self._pinned(tensor)

    def _buffer(self, tensor: th.Tensor) -> Buffer:
        if (memory := memory_of(tensor)) not in self.buffers:
            self.buffers[memory] = Buffer(0, tensor.untyped_storage())
        return self.buffers[memory]

    def _pinned(self, tensor: th.Tensor) -> Buffer:
        """For a tensor that Python sees, and that must therefore stay where it was recorded."""
        buffer = self._buffer(tensor)
        buffer.storage, buffer.address = tensor.untyped_storage(), memory_of(tensor)
        return buffer

    def _view(self, leaf: Any) -> Any:
        if not isinstance(leaf, th.Tensor):
            return leaf
        require(leaf.is_cpu)
        return View.of(leaf, self._buffer(leaf))

    def _native(self, call: Call) -> list[Node]:
        if (write := _form_of(call.operator)) is None:
            return []
        code = Code(self.processor)
        try:
            write(code, *map_leaves(self._view, [call.result, *call.arguments]))
        except Unsupported:
            return []
        return code.nodes

    def _in_torch(self, call: Call) -> Node:
        reads, writes = set(map(self._pinned, _values_read(call))), set(map(self._pinned, call.changed + call.made))
        return TorchCall(call, reads, writes)


def lower(recording: Recording, processor: Processor) -> list[Node]:
    """What depends on no tensor from outside, such as the result of ``arange``, stays as the recording computed it."""
    return _Lowering(recording, processor).nodes
