"""Parameters, gradients and Adam's moments in flat tensors, so that a step is a handful of calls.

The modules and the optimizer stay stock torch objects whose tensors are views of the flat ones, so their
``state_dict``s have the usual shape. ``link`` restores the views after anything that replaces tensors, such as
``to``, ``load_from_vector`` or an optimizer's ``load_state_dict``.
"""

from collections.abc import Callable, Iterable

import torch as th
from torch import nn


def views(flat: th.Tensor, like: list[th.Tensor]) -> list[th.Tensor]:
    """The parts of a flat tensor, in the shapes of ``like``."""
    parts = flat.split([tensor.numel() for tensor in like]) if like else []
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def flatten(tensors: list[th.Tensor]) -> tuple[th.Tensor, list[th.Tensor]]:
    """A flat copy of the tensors, and a view of it in the shape of each."""
    flat = th.cat([tensor.detach().reshape(-1) for tensor in tensors])
    return flat, views(flat, tensors)


class FlatParameters:
    """Keeps parameters as views of the one tensor ``data``."""

    data: th.Tensor

    def __init__(self, parameters: Iterable[th.Tensor]) -> None:
        self.parameters = list(parameters)
        self._addresses: list[int] = []
        self.link()

    def link(self) -> bool:
        """Make the parameters views again if they no longer are, and return whether that was needed."""
        if list(map(th.Tensor.data_ptr, self.parameters)) == self._addresses:
            return False
        self.data, views = flatten(self.parameters)
        for parameter, view in zip(self.parameters, views, strict=True):
            parameter.data = view
        self._addresses = list(map(th.Tensor.data_ptr, views))
        return True


class TargetTracker:
    """Moves a target network towards its online twin, and copies BatchNorm's statistics."""

    def __init__(self, online: FlatParameters, target_parameters: Iterable[th.Tensor], modules: tuple[nn.Module, nn.Module]):
        self.online, self.target = online, FlatParameters(target_parameters)
        pairs = zip(modules[0].modules(), modules[1].modules(), strict=True)
        self._norms = [pair for pair in pairs if any("running_" in name for name, _ in pair[0].named_buffers(recurse=False))]

    def update(self, tau: float) -> None:
        self.online.link()
        self.target.link()
        self.target.data.lerp_(self.online.data, tau)
        for source, target in self._norms:
            for value, copy in zip(source.buffers(recurse=False), target.buffers(recurse=False), strict=True):
                copy.copy_(value)


class FlatOptimizer:
    """Steps a stock optimizer. Plain Adam and AdamW take one fused call, and any other takes its own ``step``."""

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.weights = FlatParameters(parameter for group in optimizer.param_groups for parameter in group["params"])
        self._trained: list[th.Tensor] = []
        self._grads: list[th.Tensor] = []
        self._state: object = None
        self._fused = False

    def link(self) -> None:
        """Call before a run of steps."""
        moved = self.weights.link()
        trained = [parameter for parameter in self.weights.parameters if parameter.requires_grad]
        same = len(trained) == len(self._trained) and all(p.grad is g for p, g in zip(trained, self._grads, strict=True))
        # load_state_dict gives the optimizer a new state object.
        if same and not moved and self._state is self.optimizer.state:
            return
        self._trained, self._state = trained, self.optimizer.state
        self.grad, self._grads = flatten([th.zeros_like(parameter) for parameter in trained])
        self.optimizer.zero_grad()  # A parameter that has been frozen must not keep its last gradient.
        for parameter, grad in zip(trained, self._grads, strict=True):
            parameter.grad = grad
        self._seed = self.grad.new_ones(())
        self._fused = self._can_fuse()
        if self._fused:
            self._steps = self._share_state("step", lambda parameter: th.zeros((), dtype=th.float32))
            self._step, self._one = self._steps[0], th.ones_like(self._steps)
            self._mean = self._share_state("exp_avg", th.zeros_like)
            self._square = self._share_state("exp_avg_sq", th.zeros_like)

    def _can_fuse(self) -> bool:
        optimizer, group = self.optimizer, self.optimizer.param_groups[0]
        steps = {float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in self._trained}
        return (
            type(optimizer) in (th.optim.Adam, th.optim.AdamW)
            and len(optimizer.param_groups) == len(steps) == 1
            and len(self._trained) == len(self.weights.parameters)
            and not any(group.get(option) for option in ("amsgrad", "maximize", "capturable", "differentiable"))
            and self.grad.device.type in ("cpu", "cuda")
        )

    def _share_state(self, name: str, initial: Callable[[th.Tensor], th.Tensor]) -> th.Tensor:
        states = [self.optimizer.state[parameter] for parameter in self._trained]
        tensors = [state.get(name, initial(parameter)) for state, parameter in zip(states, self._trained, strict=True)]
        flat, views = flatten([tensor.to(self.grad.device) for tensor in tensors])
        for state, view in zip(states, views, strict=True):
            state[name] = view
        return flat

    def minimize(self, loss: th.Tensor, max_norm: float | None = None, max_value: float | None = None) -> None:
        """One step down the gradient of ``loss``."""
        grads = th.autograd.grad(loss, self._trained, self._seed, allow_unused=True)
        th._foreach_copy_(
            self._grads, [th.zeros_like(old) if new is None else new for new, old in zip(grads, self._grads, strict=True)]
        )
        self.step(max_norm, max_value)

    def step(self, max_norm: float | None = None, max_value: float | None = None) -> None:
        """One step down the gradient that the parameters hold, clipped by element and then by norm."""
        if max_value is not None:
            self.grad.clamp_(-max_value, max_value)
        if max_norm is not None:
            square = th.dot(self.grad, self.grad)
            if not square.is_cpu or square.item() > max_norm**2:  # On a GPU, looking would wait for the device.
                self.grad.mul_((max_norm / (square.sqrt() + 1e-6)).clamp_(max=1.0))
        if not self._fused:
            self.optimizer.step()
            return
        group = self.optimizer.param_groups[0]
        self._steps.add_(self._one)
        (th._fused_adamw_ if group["decoupled_weight_decay"] else th._fused_adam_)(
            [self.weights.data],
            [self.grad],
            [self._mean],
            [self._square],
            [],
            [self._step],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
