"""All that a recording takes for granted about a policy and its optimizers, in a form that is quick to compare."""

from collections.abc import Iterable
from itertools import repeat, starmap
from operator import attrgetter, contains, getitem, is_

import torch as th
from torch import nn

from sb3_extra.fast.descent import Descent
from sb3_extra.native.recording import tensors_in

# These modules keep no state in Python, so what they did once is what they will do again.
_STOCK_MODULES = ("torch.nn.modules.", "stable_baselines3.", "sb3_extra.")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_traits = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_address = th.Tensor.data_ptr


class Snapshot:
    """It holds on to all that it compares, so that no new object can pass for an old one."""

    def __init__(self, policy: nn.Module, descents: list[Descent], unused: Iterable[nn.Module] = ()) -> None:
        modules = [module for _, module in policy.named_modules(set(unused))]
        own = [each for module in modules for each in (*module.parameters(recurse=False), *module.buffers(recurse=False))]
        self._optimizers = tuple(descent.optimizer for descent in descents)
        states = [state for optimizer in self._optimizers for state in optimizer.state.values()]
        #: The weights, the buffers and the optimizers' state.
        self.tensors = [*dict.fromkeys(own), *tensors_in(states)]
        self._trained = [
            part for optimizer in self._optimizers for group in optimizer.param_groups for part in group["params"]
        ]
        self._attributes = list(map(vars, modules))
        hooks = [getattr(module, name) for module in modules for name in _HOOKS]
        hooks += [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        self.is_stock = all(type(module).__module__.startswith(_STOCK_MODULES) for module in modules) and not (
            any(hooks) or self._has_own_forward() or any(part._backward_hooks for part in self._trained)
        )
        self._hooks = hooks + [table for descent in descents for table in descent.hooks()]
        tables: list = [table for module in modules for table in (module._modules, module._parameters, module._buffers)]
        self._tables = [table for table in tables if table] + states
        self._copies = list(map(dict, self._tables))
        # Tensors of one element compare by their values, so they are also compared by identity.
        self._places = [(table, name) for table in self._tables for name in table if _is_single(table[name])]
        self._singles = list(starmap(getitem, self._places))
        self._numbers = [(table, name) for table in self._attributes for name in table if isinstance(table[name], float)]
        self._states = [optimizer.state for optimizer in self._optimizers]
        self._taken = self._take()

    def _has_own_forward(self) -> bool:
        return any(map(contains, self._attributes, repeat("forward")))

    def _take(self) -> tuple:
        taken: tuple = list(map(_address, self.tensors)), any(self._hooks), self._has_own_forward(), th.get_num_threads()
        for optimizer, state in zip(self._optimizers, self._states, strict=True):
            groups = [{**group, "lr": 0, "params": len(group["params"])} for group in optimizer.param_groups]
            taken += groups, optimizer.state is state, len(state), "step" in vars(optimizer)
        return taken, list(map(_traits, self._trained)), list(starmap(getitem, self._numbers))

    def holds(self, optimizers: tuple[th.optim.Optimizer, ...]) -> bool:
        try:
            return (
                self._optimizers == optimizers
                and self._tables == self._copies
                and all(map(is_, starmap(getitem, self._places), self._singles))
                and self._take() == self._taken
            )
        except (RuntimeError, KeyError):  # A tensor was replaced, and so compared by its values, or a number was deleted.
            return False


def _is_single(value: object) -> bool:
    return isinstance(value, th.Tensor) and value.numel() == 1
