"""The checks of DQN's own arguments. One that would have no effect is an error."""

from dataclasses import dataclass
from typing import Any

import torch as th

from sb3_extra.common.checks import check_choice, check_flag, check_int, check_number
from sb3_extra.common.nets.recurrent import WithMemory
from sb3_extra.common.rl.support import check_support
from sb3_extra.dqn.policies import CnnPolicy, our_policy

# What None stands for. These values are part of the file format.
N_ATOMS, NOISY_STD, MUNCHAUSEN_ALPHA, MUNCHAUSEN_TAU = 32, 0.25, 0.9, 0.03


@dataclass
class ExponentialSchedule:
    """Like SB3's ``LinearSchedule``, but the value falls by the same factor at each step."""

    start: float
    end: float
    end_fraction: float

    def __call__(self, progress_remaining: float) -> float:
        return self.start * (self.end / self.start) ** min((1 - progress_remaining) / self.end_fraction, 1)


def can_shift(model: Any) -> bool:
    is_image, policy = len(model.observation_space.shape or ()) > 1, our_policy(model.policy_class)
    return is_image and issubclass(policy, CnnPolicy) and not issubclass(policy, WithMemory)


def chooses_optimizer(model: Any) -> bool:
    """Whether ``policy_kwargs`` names another optimizer than the stock Adam, or a weight decay."""
    arguments = model.policy_kwargs
    is_adam = arguments.get("optimizer_class", th.optim.Adam) is th.optim.Adam
    return not is_adam or "weight_decay" in (arguments.get("optimizer_kwargs") or {})


def add_weight_decay(model: Any) -> None:
    """Make the stock Adam an AdamW. Another optimizer would add the decay to its gradient, or ignore it."""
    optimizer = model.policy.optimizer
    is_stock = type(optimizer) is th.optim.Adam and not any(group["weight_decay"] for group in optimizer.param_groups)
    if chooses_optimizer(model) or not is_stock:
        raise ValueError("The policy has its own optimizer or decay. Set the decay there, and pass `weight_decay=0`.")
    for group in optimizer.param_groups:
        group.update(weight_decay=model.weight_decay, decoupled_weight_decay=True)


def check_settings(model: Any) -> None:
    for name in ("double_q", "dueling", "noisy", "munchausen", "burst_when_stuck", "layer_norm"):
        check_flag(name, getattr(model, name))
    check_choice("distribution", model.distribution, (None, "categorical", "quantile"))
    check_choice("loss", model.loss, (None, "huber", "mse"))
    check_choice("exploration_decay", model.exploration_decay, ("linear", "exponential"))
    check_int("target_update_interval", model.target_update_interval, 1)
    check_number("exploration_fraction", model.exploration_fraction, 0)
    check_int("min_anneal_steps", model.min_anneal_steps, 0)
    check_int("image_shift", model.image_shift, 0)
    check_number("learning_rate_decay", model.learning_rate_decay, 0, 1)
    check_number("advantage_learning", model.advantage_learning, 0, 0.99)
    check_number("weight_decay", model.weight_decay, 0)
    check_number("untried_bonus", model.untried_bonus, 0)
    for name in ("exploration_initial_eps", "exploration_final_eps"):
        check_number(name, getattr(model, name), 0, 1, above=model.exploration_decay == "exponential")
    for name in ("exploration_eval_eps", "munchausen_alpha"):
        if getattr(model, name) is not None:
            check_number(name, getattr(model, name), 0, 1)
    for name in ("max_grad_norm", "max_grad_value", "noisy_std", "munchausen_tau"):
        if getattr(model, name) not in (None, float("inf")):
            check_number(name, getattr(model, name), 0, above=True)
    check_support(N_ATOMS if model.n_atoms is None else model.n_atoms, model.v_min, model.v_max)

    if model.munchausen and model.double_q:
        raise ValueError("`munchausen` averages over next actions, so `double_q` has none to pick. Pass `double_q=False`.")
    if model.cvar != 1 and model.distribution is None:
        raise ValueError('`cvar` needs the distribution of returns. Use Rainbow, or pass `distribution="categorical"`.')
    if model.image_shift and not can_shift(model):
        raise ValueError('`image_shift` needs one image to move, and "CnnPolicy" without an LSTM. Pass `image_shift=0`.')
    if model.loss is not None and model.distribution is not None:
        raise ValueError(f"`distribution={model.distribution!r}` has a loss of its own. Leave `loss` out.")
    for names, switch, is_on in (
        (("n_atoms",), "a `distribution`", model.distribution is not None),
        (("v_min", "v_max"), '`distribution="categorical"`', model.distribution == "categorical"),
        (("noisy_std",), "`noisy=True`", model.noisy),
        (("munchausen_alpha", "munchausen_tau"), "`munchausen=True`", model.munchausen),
    ):
        for name in names:
            if getattr(model, name) is not None and not is_on:
                raise ValueError(f"`{name}` has no effect without {switch}. Set that too, or leave `{name}` out.")
