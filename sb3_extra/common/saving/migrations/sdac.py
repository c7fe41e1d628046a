"""SDAC's steps."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_extra.common.saving.migrations.chain import SavedModel, SavedPolicy, step

_ACTORS, _CRITICS = ("actor.", "actor_target."), ("critic.", "critic_target.")
_PUBLISHED_ONLY = "action_embedding", "entropy_floor", "exploration_modes", "exploration_interval", "novelty_rate"


@step(2, SavedModel)
def _to_format_3(saved: SavedModel) -> None:
    """Format 2 chose the embedding and the actor's objective apart. The embedding decides which update goes on."""
    if saved.algorithm != "SDAC":
        return
    data, weights = saved.data, saved.tensors["policy"]
    data.pop("_target_entropy", None)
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
        saved.arguments.pop("ent_coef", None)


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
    for name in [name for name in weights if ".bodies." in name and name.endswith("num_batches_tracked")]:
        del weights[name]
    if (space := arguments.get("action_space")) is None:
        return
    counts = _bin_counts(space, arguments["n_bins"])
    last = max(int(name.split(".")[2]) for name in weights if name.startswith("actor.layers."))
    for name in (f"{actor}layers.{last}.{kind}" for actor in _ACTORS for kind in ("weight", "bias")):
        weights[name] = weights[name][_unpadded(counts)]
    if arguments["action_embedding"] == "one_hot" or (is_pathwise and not hasattr(space, "low")):
        kept = _unpadded(np.where(arguments["ordered"], 1, counts) if is_pathwise else counts)
        for name, tensor in list(weights.items()):
            if name.endswith("action_in.weight"):
                weights[name] = tensor[:, kept]
            elif name.startswith(_CRITICS) and name.endswith(("gains.logs", ".0.linear.weight")):
                weights[name] = th.cat([tensor[..., : -len(kept)], tensor[..., -len(kept) :][..., kept]], -1)


def _change_optimizer(optimizer: dict[str, Any], prefix: str, old: dict[str, th.Tensor], new: dict[str, th.Tensor]) -> None:
    """Adam's moments start anew in a network whose weights have changed their shapes."""
    before, after = (
        sorted(tensor.shape for name, tensor in weights.items() if name.startswith(prefix) and not _is_buffer(name))
        for weights in (old, new)
    )
    if before != after:
        group = optimizer["param_groups"][0]
        optimizer["state"], group["params"] = {}, list(range(len(group["params"]) + len(after) - len(before)))
