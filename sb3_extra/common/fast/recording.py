"""Run a torch function once while noting its operators, and from then on replay those alone.

A replay writes into the tensors of the first run, so it needs no autograd, no modules, no views and no allocation. That
is what a CUDA graph does, and on a GPU it is one.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_extra.common.fast.routines import Step, numpy_steps, torch_step

# Operators whose result doesn't depend on the values in any tensor.
_CONSTANTS = {"arange", "full", "linspace", "ones", "scalar_tensor", "zeros"}
_CONSTANTS |= {form.format(name) for name in ("full", "ones", "zeros") for form in ("new_{}", "{}_like")}


def leaves(tree: Any) -> list[Any]:
    """All that is inside nested tuples, lists and dictionaries."""
    found = []
    for part in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(part, (tuple, list, dict)):
            found += leaves(part)
        else:
            found.append(part)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, part) for key, part in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(map_leaves(function, part) for part in tree)
    return function(tree)


def _memory(*trees: Any) -> set[int]:
    return {leaf.untyped_storage().data_ptr() for leaf in leaves(trees) if isinstance(leaf, th.Tensor)}


def _alias(leaf: Any) -> Any:
    """The same memory, safe from autograd and from a later change of shape in place."""
    return leaf.detach() if isinstance(leaf, th.Tensor) else leaf


class _Entry(NamedTuple):
    steps: Sequence[Step]
    #: The memory that a constant fills. It is filled again only if something else writes there.
    constant: set[int]


class _Recorder(TorchDispatchMode):
    def __init__(self, with_numpy: bool) -> None:
        super().__init__()
        self.with_numpy, self.can_replay = with_numpy, True
        self.entries: list[_Entry] = []
        self.written: set[int] = set()
        #: Keeps every result alive, so that no two have one address.
        self.results: list[Any] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        self.results.append(result)
        # Python has seen a value, so it may go another way next time.
        if {th.Tag.data_dependent_output, th.Tag.dynamic_output_shape} & set(operator.tags):
            masks = [leaf for leaf in leaves(args) if getattr(leaf, "dtype", None) == th.bool]
            self.can_replay &= operator is th.ops.aten.index.Tensor and not masks
        if self.can_replay and th.Tag.inplace_view not in operator.tags:
            self._note(operator, *map_leaves(_alias, (args, kwargs, result)))
        return result

    def _note(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, schema = operator.overloadpacket.__name__, operator._schema
        if name == "lift_fresh":  # A tensor made from Python's numbers.
            self.entries.append(_Entry([partial(result.copy_, result.clone())], _memory(result)))
            return
        if schema.is_mutable:
            given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
            self.written |= _memory([given.get(argument.name) for argument in schema.arguments if argument.is_write])
        elif "empty" in name or _memory(result) <= _memory(args, kwargs):  # A view is still there at the replay.
            return
        steps = numpy_steps(name, args, kwargs, result) if self.with_numpy else None
        if steps is not None and not schema.is_mutable:
            for step in steps:  # So that the first run rounds exactly as the later ones, which an exact resume needs.
                step()
        self.entries.append(
            _Entry(steps or [torch_step(operator, args, kwargs, result)], _memory(result) if name in _CONSTANTS else set())
        )

    def steps(self) -> Iterator[Step]:
        for entry in self.entries:
            if not entry.constant or entry.constant & self.written:
                yield from entry.steps


def record(function: Callable[[], Any], with_numpy: bool) -> tuple[Any, Callable[[], Any]]:
    """Call the function. Return its result, and what does the same work again on the tensors as they are by then.

    A function that looks at a value is simply called again.

    :param with_numpy: Use NumPy's routines where they are quicker. All tensors must be on the CPU.
    """
    with np.errstate(all="ignore"), _Recorder(with_numpy) as recorder:
        result = function()
    if not recorder.can_replay:
        return result, function
    steps, result = list(recorder.steps()), map_leaves(_alias, result)

    @np.errstate(all="ignore")
    def replay() -> Any:
        for step in steps:
            step()
        return result

    return result, replay


def capture(function: Callable[[], Any]) -> Callable[[], Any]:
    """The function as a CUDA graph. It must have run before, and capturing doesn't run it."""
    graph = th.cuda.CUDAGraph()
    with th.cuda.graph(graph, capture_error_mode="thread_local"):
        result = map_leaves(_alias, function())

    def replay() -> Any:
        graph.replay()
        return result

    return replay
