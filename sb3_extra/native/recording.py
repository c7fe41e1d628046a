"""Run a torch function once, and note its operators: those of the backward pass and of the optimizer too."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch as th
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_extra.common.trees import flatten, map_leaves

_LOOKS_AT_VALUES = {th.Tag.data_dependent_output, th.Tag.dynamic_output_shape}


def tensors_in(*trees: Any) -> list[th.Tensor]:
    return [leaf for leaf in flatten(trees) if isinstance(leaf, th.Tensor)]


def memory_of(tensor: th.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def alias(leaf: Any) -> Any:
    """The same memory, safe from autograd and from a later change of shape in place."""
    return leaf.detach() if isinstance(leaf, th.Tensor) else leaf


class Schema(NamedTuple):
    name: str
    overload: str
    #: Each argument's name, with its default.
    defaults: dict[str, Any]
    #: The positions of the arguments that the operator may write to.
    written: list[int]
    has_out_argument: bool
    is_view: bool
    is_random: bool
    looks_at_values: bool


@cache
def schema_of(operator: Any) -> Schema:
    name, arguments, tags = operator.overloadpacket.__name__, operator._schema.arguments, set(operator.tags)
    written = [position for position, argument in enumerate(arguments) if argument.is_write]
    return Schema(
        name,
        operator._overloadname,
        {argument.name: argument.default_value for argument in arguments},
        # BatchNorm's schema doesn't say that it moves the running statistics.
        [3, 4] if name == "native_batch_norm" and not written else written,
        any(argument.is_out for argument in arguments),
        name != "lift_fresh" and (operator.is_view or th.Tag.inplace_view in tags),
        th.Tag.nondeterministic_seeded in tags,
        bool(_LOOKS_AT_VALUES & tags),
    )


class Call(NamedTuple):
    operator: Any
    args: tuple
    kwargs: dict[str, Any]
    result: Any
    #: The tensors among the arguments that it changed.
    changed: list[th.Tensor]
    #: The results that lie in memory of their own.
    made: list[th.Tensor]

    @property
    def arguments(self) -> list[Any]:
        return _in_order(schema_of(self.operator), self.args, self.kwargs)


def _in_order(schema: Schema, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(name, default) for name, default in list(schema.defaults.items())[len(args) :])]


class Recording(TorchDispatchMode):
    """Calls a function. It keeps every tensor of that call alive, so that an address tells their memories apart."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        #: False once Python has seen a value, since the function may then go another way next time.
        self.can_replay = True
        self._made: set[int] = set()
        self._undo: list[Callable[[], Any]] = []
        with self:
            result = function()
        self.result = map_leaves(alias, result)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or else a first `predict` would import torch's compiler, which takes seconds.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = schema_of(operator), kwargs or {}
        if schema.looks_at_values:
            is_plain_index = schema.name == "index" and all(each.dtype in (th.int64, th.int32) for each in tensors_in(args[1]))
            self.can_replay &= is_plain_index
        if schema.is_view or not self.can_replay:
            return operator(*args, **kwargs)
        arguments = _in_order(schema, args, kwargs) if schema.written or schema.is_random else []
        changed = tensors_in([arguments[position] for position in schema.written])
        self._undo += [partial(each.detach().copy_, each.clone()) for each in changed if memory_of(each) not in self._made]
        if schema.is_random:
            generator = next((each for each in arguments if isinstance(each, th.Generator)), th.default_generator)
            self._undo.append(partial(generator.set_state, generator.get_state()))
        result = operator(*args, **kwargs)
        if schema.name == "lift_fresh":  # A tensor from Python's numbers. The function may change it, so it is a copy.
            operator, args = th.ops.aten.clone.default, (result.clone(),)
        args, kwargs, kept = map_leaves(alias, (args, kwargs, result))
        given = set(map(memory_of, tensors_in(args, kwargs)))
        made = [each for each in tensors_in(kept) if each.numel() and memory_of(each) not in given]
        self._made.update(map(memory_of, made))
        if made or changed:
            self.calls.append(Call(operator, args, kwargs, kept, map_leaves(alias, changed), made))
        return result

    @th.no_grad()
    def undo(self) -> None:
        """Put back the tensors that were there before the call, and the CPU's random generator."""
        for step in reversed(self._undo):
            step()
