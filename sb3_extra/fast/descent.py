"""An optimizer's step and a target network's move, in a form that can be recorded."""

from collections.abc import Sequence

import torch as th
from torch import nn
from torch.optim import optimizer as optimizers
from torch.optim.adam import adam

_ADAM_STATE = "exp_avg", "exp_avg_sq", "step"


class Descent:
    """Steps a stock optimizer. Plain Adam and AdamW take one fused call on their own state, and any other its ``step``.

    Make a new one when the optimizer's state or the set of trained parameters is replaced.

    :param fuse: False always takes ``step``.
    """

    def __init__(self, optimizer: th.optim.Optimizer, fuse: bool, for_compiler: bool = False) -> None:
        self.optimizer, self.for_compiler = optimizer, for_compiler
        self.groups = [[part for part in group["params"] if part.requires_grad] for group in optimizer.param_groups]
        self.trained = [part for group in self.groups for part in group]
        self.is_fused = fuse and self._is_plain()
        if not self.is_fused:
            return
        # A tensor, so that a recording follows the schedule.
        self._rates = [optimizer.param_groups[0]["params"][0].new_zeros(()) for _ in self.groups]
        self._rates_set: list[float] = []
        self._gradients = {part: th.zeros_like(part) for part in self.trained}
        for part in self.trained:
            state = optimizer.state[part]
            state["step"] = state.get("step", th.zeros(())).to(part.device, th.float32)
            for moment in _ADAM_STATE[:2]:
                state.setdefault(moment, th.zeros_like(part))

    def hooks(self) -> list[dict]:
        own = self.optimizer._optimizer_step_pre_hooks, self.optimizer._optimizer_step_post_hooks
        return [*own, optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks]

    def _is_plain(self) -> bool:
        options = ("amsgrad", "maximize", "differentiable")
        return (
            type(self.optimizer) in (th.optim.Adam, th.optim.AdamW)
            and "step" not in vars(self.optimizer)
            and not any(self.hooks())
            and not any(group[option] for group in self.optimizer.param_groups for option in options)
            and all((part.is_cpu or part.is_cuda) and not part._post_accumulate_grad_hooks for part in self.trained)
        )

    def follow_rates(self) -> None:
        """Call before a run of steps, outside any recording."""
        if self.is_fused and (rates := [float(group["lr"]) for group in self.optimizer.param_groups]) != self._rates_set:
            self._rates_set = rates
            for tensor, rate in zip(self._rates, rates, strict=True):
                tensor.fill_(rate)

    def minimize(self, loss: th.Tensor, max_norm: float | None = None, max_value: float | None = None) -> None:
        """One step down the gradient of ``loss``, clipped by element and then by norm. A loss that isn't finite makes none."""
        if not self.trained:
            return
        if self.is_fused:
            self.step(th.autograd.grad(loss, self.trained, allow_unused=True), max_norm, max_value, (loss - loss).isnan())
            return
        self.optimizer.zero_grad()
        loss.backward(inputs=self.trained)
        if not loss.is_cpu or loss.isfinite():  # On a GPU, looking would wait for the device.
            self.step([part.grad for part in self.trained], max_norm, max_value)

    @th.no_grad()
    def step(
        self,
        gradients: Sequence[th.Tensor | None],
        max_norm: float | None = None,
        max_value: float | None = None,
        diverged: th.Tensor | None = None,
    ) -> None:
        """The second half of :meth:`minimize`, for gradients of ``trained`` that are known already."""
        found = {part: gradient for part, gradient in zip(self.trained, gradients, strict=True) if gradient is not None}
        if max_value is not None:
            found = {part: gradient.clamp(-max_value, max_value) for part, gradient in found.items()}
        if max_norm is not None:
            factor = (max_norm / (nn.utils.get_total_norm(list(found.values())) + 1e-6)).clamp(max=1.0)
            found = {part: gradient * factor for part, gradient in found.items()}
        for part in self.trained:
            part.grad = self._gradients[part].copy_(found[part]) if self.is_fused and part in found else found.get(part)
        if not self.is_fused:
            self.optimizer.step()
            return
        for group, parts, rate in zip(self.optimizer.param_groups, self.groups, self._rates, strict=True):
            parts = [part for part in parts if part in found]
            means, squares, steps = ([self.optimizer.state[part][name] for part in parts] for name in _ADAM_STATE)
            options = {name: group[name] for name in ("weight_decay", "decoupled_weight_decay", "eps", "amsgrad", "maximize")}
            options |= {"lr": rate, "beta1": group["betas"][0], "beta2": group["betas"][1]}
            if self.for_compiler:  # It can't see into the fused kernel. This form looks at no value either.
                grads = [found[part] if diverged is None else found[part].masked_fill(diverged, 0) for part in parts]
                adam(parts, grads, means, squares, [], steps, foreach=False, differentiable=True, **options)
            else:
                grads = [self._gradients[part] for part in parts]
                skips = None if diverged is None else diverged.float()
                adam(parts, grads, means, squares, [], steps, fused=True, found_inf=skips, **options)


@th.no_grad()
def move_target(online: nn.Module, target: nn.Module, tau: float, apart_from: nn.Module | None = None) -> None:
    """Move a target network towards its online twin, and copy BatchNorm's statistics, as SB3 does.

    :param apart_from: A part of ``online`` whose twin is moved with another network.
    """
    skipped = set() if apart_from is None else set(apart_from.parameters())
    pairs = [pair for pair in zip(target.parameters(), online.parameters(), strict=True) if pair[1] not in skipped]
    if pairs:
        th._foreach_lerp_([pair[0] for pair in pairs], [pair[1] for pair in pairs], tau)
    for (name, value), copy in zip(online.named_buffers(), target.buffers(), strict=True):
        if "running_" in name:
            copy.copy_(value)
