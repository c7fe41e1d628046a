"""The steps of the DQN family, and of the calibration that it shares with SDAC."""

from typing import Any

import numpy as np
import torch as th

from sb3_extra.saving.migrations.chain import MOVED, SavedModel, SavedPolicy, step

MOVED["sb3_extra.common.base.beliefs"] = "sb3_extra.risk.distribution"

_LAYERS = "q_net.q_net."


@step(2, SavedModel)
def _to_format_3(saved: SavedModel) -> None:
    if saved.algorithm not in ("SDAC", "DQN"):
        return
    data, weights = saved.data, saved.tensors["policy"]
    weight_sum = data.pop("_calibrated_weights")
    if saved.algorithm == "DQN":
        weight_sum -= _settle_dqn(data, weights, saved.tensors["policy.optimizer"])
    if data["_calibration"] is not None:
        scaling = sum(_size(tensor) for name, tensor in weights.items() if name.startswith("preprocess."))
        data["_calibrated_for"] = [weight_sum, scaling, data["gamma"], data["cvar"]]


def _settle_dqn(data: dict[str, Any], weights: dict[str, Any], optimizer: dict[str, Any]) -> float:
    """Returns the size of the weights that are dropped."""
    data["normalize_returns"] = False
    for switch, name, value in (
        (data["distribution"], "n_atoms", 32),
        (not data["distribution"], "loss", "huber"),
        (data["noisy"], "noisy_std", 0.25),
        (data["munchausen"], "munchausen_alpha", 0.9),
        (data["munchausen"], "munchausen_tau", 0.03),
    ):
        if switch and data[name] is None:
            data[name] = value
    for name in ("_stuck", "burst_when_stuck"):
        data.pop(name, None)
    if (counts := data.pop("_counts")) is not None:
        data["_part_states"]["counts"] = dict(counts)

    if (rows := _real_rows(data["action_space"], data["dueling"], data["n_atoms"] or 1)) is None:
        return 0.0
    before = sum(map(_size, weights.values()))
    for index in optimizer["param_groups"][-1]["params"][-4 if data["noisy"] else -2 :]:
        moments = optimizer["state"].get(index, {})
        moments.update({name: value[rows] for name, value in moments.items() if np.shape(value)[:1] == rows.shape})
    _drop_padding(weights, rows)
    return before - sum(map(_size, weights.values()))


@step(2, SavedPolicy)
def _policy_to_format_3(saved: SavedPolicy) -> None:
    if "DQNPolicy" not in saved.bases or (space := saved.arguments.get("action_space")) is None:
        return
    if (rows := _real_rows(space, saved.arguments["dueling"], saved.arguments["n_atoms"])) is not None:
        _drop_padding(saved.weights, rows)


def _size(tensor: th.Tensor) -> float:
    return float(tensor.double().abs().sum())


def _real_rows(action_space: Any, dueling: bool, n_outputs: int) -> th.Tensor | None:
    """Format 2 padded each action dimension to the widest. These rows of the last layer were no padding. None if all."""
    sizes = np.ravel(getattr(action_space, "nvec", 1))
    is_real = (np.arange(sizes.max()) < sizes[:, None]).ravel()
    return None if is_real.all() else th.as_tensor(np.append([True] * dueling, is_real).astype(bool).repeat(n_outputs))


def _drop_padding(weights: dict[str, Any], rows: th.Tensor) -> None:
    last = max(int(name.split(".")[2]) for name in weights if name.startswith(_LAYERS))
    for name in [name for name in weights if name.startswith((f"{_LAYERS}{last}.", f"q_net_target.q_net.{last}."))]:
        weights[name] = weights[name][rows]
