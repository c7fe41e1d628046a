"""SDAC's steps."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_extra.saving.migrations.chain import SavedModel, SavedPolicy, step

_ACTORS, _CRITICS = ("actor.", "actor_target."), ("critic.", "critic_target.")
_KINDS = "weight", "bias"
_PUBLISHED_ONLY = "action_embedding", "entropy_floor", "exploration_modes", "exploration_interval", "novelty_rate"


@step(2, SavedModel)
def _to_format_3(saved: SavedModel) -> None:
    """Format 2 chose the embedding and the actor's objective apart. The embedding decides which update goes on."""
    if saved.algorithm != "SDAC":
        return
    data, weights = saved.data, saved.tensors["policy"]
    for name in ("_target_entropy", "_may_search", "_search_rate", "batch_norm"):
        data.pop(name, None)
    data |= {"novelty_bonus": 0.0, "_steps_per_update": 2, "_chose_hindsight": False}
    explorer, space = data.pop("_explorer"), data["action_space"]
    if data["action_embedding"] == "auto":
        data["action_embedding"] = "square_wave" if hasattr(space, "low") else "one_hot"
    old = dict(weights)
    _change_weights(weights, data | {"ordered": _ordered(data.get("_own_action_space") or space)})
    for network in ("actor", "critic"):
        _change_optimizer(saved.tensors[f"policy.{network}_optimizer"], f"{network}.", old, weights)
    if data.get("_calibrated_for"):
        data["_calibrated_for"][0] += _size(weights) - _size(old)

    if data["action_embedding"] == "value":
        data |= {"update": "pathwise"} | dict.fromkeys(_PUBLISHED_ONLY)
        data["ent_coef"] = data["ent_coef"] if isinstance(data["ent_coef"], str) else "auto"
    else:
        data |= {"update": "published", "entropy_floor": data["entropy_floor"] or (0.5, 0.0)}
        data["ent_coef"] = 0.5 if isinstance(data["ent_coef"], str) else data["ent_coef"]
        if explorer is not None:
            data["_part_states"]["explorer"] = dict(explorer)


@step(2, SavedPolicy)
def _policy_to_format_3(saved: SavedPolicy) -> None:
    if "SDACPolicy" in saved.bases:
        _change_weights(saved.weights, saved.arguments)
        saved.arguments = {name: value for name, value in saved.arguments.items() if name not in ("ent_coef", "batch_norm")}
        saved.arguments.setdefault("n_critics", 2)


def _size(weights: dict[str, th.Tensor]) -> float:
    """The sum of the parameters' sizes, by which a calibration knows its policy."""
    own = (tensor for name, tensor in weights.items() if name.startswith(_ACTORS + _CRITICS) and not _is_buffer(name))
    return sum(float(tensor.double().abs().sum()) for tensor in own)


def _is_buffer(name: str) -> bool:
    return name.endswith(("running_mean", "running_var", "num_batches_tracked"))


def _ordered(space: Any) -> list[bool]:
    if parts := getattr(space, "spaces", None):
        return [each for part in (parts.values() if isinstance(parts, dict) else parts) for each in _ordered(part)]
    is_ordered = hasattr(space, "low") and (space.dtype.kind == "f" or (space.high.astype(float) - space.low >= 10).all())
    return [bool(is_ordered)] * math.prod(space.shape or ())


def _bin_counts(space: Any, n_bins: int) -> np.ndarray:
    if not hasattr(space, "low"):
        return (
            np.full(math.prod(space.shape), 2)
            if type(space).__name__ == "MultiBinary"
            else np.ravel(vars(space).get("nvec", 1) * vars(space).get("n", 1))
        )
    low, high = (end.astype(float).reshape(-1, 1) for end in (space.low, space.high))
    values = low + (high - low) * (np.arange(n_bins) / (n_bins - 1))
    return np.array(
        [len(np.unique(row)) for row in (values if space.dtype.kind == "f" else np.rint(values)).astype(space.dtype)]
    )


def _unpadded(counts: np.ndarray) -> th.Tensor:
    """Format 2 gave each action dimension as many outputs and inputs as the widest. These were no padding."""
    return th.as_tensor((np.arange(counts.max()) < counts[:, None]).ravel())


def _change_weights(weights: dict[str, th.Tensor], arguments: dict[str, Any]) -> None:
    is_pathwise = "actor.gains.logs" in weights
    for actor in _ACTORS:
        # Without a temperature, no dip in the policy counted as shallow.
        heat = weights.pop(f"{actor}heat", th.tensor(math.log(1e3) / 3))
        weights |= {f"{actor}temperature_weight": heat} if is_pathwise else {}
    space = arguments["action_space"]
    counts = _bin_counts(space, arguments["n_bins"])
    for name in (f"{actor}layers.{_count(weights, 'actor.layers.') - 1}.{kind}" for actor in _ACTORS for kind in _KINDS):
        weights[name] = weights[name][_unpadded(counts)]
    if arguments["action_embedding"] == "square_wave":
        is_kept = th.ones(len(counts) * 2 * (counts.max() // 2 + 1), dtype=th.bool)
    else:
        is_kept = _unpadded(np.where(hasattr(space, "low") or arguments["ordered"], 1, counts) if is_pathwise else counts)
    for critic in _CRITICS:
        if f"{critic}gains.logs" in weights:
            _fold_batch_norm(weights, critic, len(is_kept))
        weights[f"{critic}action_in.weight"] = weights[f"{critic}action_in.weight"][:, is_kept]
        if is_pathwise:
            weights[f"{critic}gains.logs"] = th.zeros(weights[f"{critic}obs_in.weight"].shape[1] + int(is_kept.sum()))


def _count(weights: dict[str, th.Tensor], prefix: str) -> int:
    """The length of a list of modules."""
    return len({name.removeprefix(prefix).split(".")[0] for name in weights if name.startswith(prefix)})


def _fold_batch_norm(weights: dict[str, th.Tensor], critic: str, action_dim: int) -> None:
    """Turn critics with BatchNorm and gains into plain ones that give the same returns."""
    gains, folded = (4 * (1.25 * weights.pop(f"{critic}gains.logs")).tanh()).exp(), []
    for which in range(_count(weights, f"{critic}heads.")):
        layers = []
        for depth in range(_count(weights, body := f"{critic}bodies.{which}.")):
            weights.pop(f"{body}{depth}.norm.num_batches_tracked", None)
            names = "linear.weight", "norm.weight", "norm.bias", "norm.running_mean", "norm.running_var"
            weight, scale, shift, mean, variance = (weights.pop(f"{body}{depth}.{name}") for name in names)
            factor = scale / (variance + 1e-5).sqrt()
            layers.append(((weight if depth else weight * gains).T * factor, shift - mean * factor))
        weight, bias = (weights.pop(f"{critic}heads.{which}.{kind}") for kind in _KINDS)
        (first, first_bias), *rest = *layers, (weight.T, bias)
        folded.append([(first[:-action_dim], first_bias), (first[-action_dim:], 0 * first_bias), *rest])
    for index, layers_at_depth in enumerate(zip(*folded, strict=True)):
        name = ("obs_in", "action_in")[index] if index < 2 else f"layers.{index - 2}"
        weight, bias = map(th.stack, zip(*layers_at_depth, strict=True))
        weights |= {f"{critic}{name}.weight": weight, f"{critic}{name}.bias": bias[:, None]}


def _change_optimizer(optimizer: dict[str, Any], prefix: str, old: dict[str, th.Tensor], new: dict[str, th.Tensor]) -> None:
    """Adam's moments start anew in a network whose weights have changed their shapes."""
    before, after = (
        sorted(tensor.shape for name, tensor in weights.items() if name.startswith(prefix) and not _is_buffer(name))
        for weights in (old, new)
    )
    if before != after:
        group = optimizer["param_groups"][0]
        optimizer["state"], group["params"] = {}, list(range(len(group["params"]) + len(after) - len(before)))
