"""A trained policy as one self-contained graph, for ``torch.export`` or ONNX."""

import copy
import importlib.util
import io
import json
import os
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.utils import _pytree as pytree

from sb3_extra.base.algorithm import ExtraAlgorithm
from sb3_extra.envs.dict_obs import by_key, space_parts, unkeyed
from sb3_extra.envs.translation import build, describe, flat_key, leaves, pick
from sb3_extra.exporting.onnx_file import onnx_bytes
from sb3_extra.nets.memory import Sequences
from sb3_extra.saving.files import atomic_write
from sb3_extra.saving.statistics import Statistics
from sb3_extra.saving.write import VERSIONS

_MEANINGS = {
    "action_masks": "True for each legal choice, with the discrete dimensions side by side",
    "state": "The memory before this observation: zeros at an episode's start, and then the last next_state",
    "next_state": "The memory after this observation",
}


class _Standardize(nn.Module):
    """(x - mean) / sqrt(variance + epsilon) for one part of an observation, clipped to the limit if there is one."""

    mean: th.Tensor
    std: th.Tensor

    def __init__(self, key: Any, moments: dict[str, Any], epsilon: float, limit: float | None) -> None:
        super().__init__()
        self.register_buffer("mean", th.tensor(moments["mean"], dtype=th.float64))
        self.register_buffer("std", th.tensor(np.sqrt(moments["var"] + epsilon), dtype=th.float64))
        self.key, self.limit = key, limit

    def forward(self, obs: Any) -> Any:
        parts = by_key(obs)
        scaled = ((parts[self.key].double() - self.mean) / self.std).float()
        return unkeyed(parts | {self.key: scaled if self.limit is None else scaled.clamp(-self.limit, self.limit)})


def _normalization(statistics: Statistics, space: spaces.Space) -> nn.Sequential:
    """What the wrappers do to an observation, from the innermost out. Of several environments, those of the first."""
    moments = (statistics.gym or {}).get("obs_rms", [[]])[0]
    steps, later = [_Standardize(None, each, statistics.gym_epsilon, None) for each in moments[::-1]], statistics.after_gym
    if (normalizer := statistics.normalizer()) is not None and normalizer.norm_obs:
        for key, running in by_key(normalizer.obs_rms).items():
            steps.append(_Standardize(key, vars(running), normalizer.epsilon, float(normalizer.clip_obs)))
        later = later or statistics.after_vec_normalize
    shapes = {key: part.shape for key, part in space_parts(space).items()}
    if later or any(step.mean.shape != shapes.get(step.key) for step in steps):
        raise ValueError(
            f"{' and '.join(later) or 'A wrapper'} may change the observations once they are normalised, so the "
            "normalisation can't go inside the export. With `normalize=False`, it takes them as the last wrapper gives them."
        )
    return nn.Sequential(*steps)


class _Deterministic(nn.Module):
    """From the environment's own observations, and then masks and a state if the model needs them, to its own actions."""

    def __init__(self, model: ExtraAlgorithm, statistics: Statistics) -> None:
        super().__init__()
        # A copy with tensors of its own: views of one flat tensor would each be saved with all of it.
        self.policy: Any = copy.deepcopy(model.policy, {id(getattr(model.policy, "action_dist", None)): None}).cpu().eval()
        for parameter in self.policy.parameters():
            parameter.data, parameter.grad, parameter.requires_grad = parameter.data.clone(), None, False
        adapter, self.space = model.adapter, model.observation_space
        self.normalize, self.pictures = _normalization(statistics, self.space), copy.deepcopy(adapter.pictures)
        self.observations, self.actions = adapter.observations, adapter.actions
        self.grids = nn.ModuleList(self.actions.grids.values() if self.actions.is_needed else ())
        self.reads_masks = adapter.mask_source == "observation"
        self.takes_masks = adapter.uses_masks and not self.reads_masks
        self.memory = getattr(self.policy, "memory", None)
        # A mask has no columns for the bins of a Box.
        is_free = np.repeat(self.actions.ordered, self.actions.sizes)
        self.n_choices = int((~is_free).sum())
        self.register_buffer("is_free", th.tensor(is_free))
        self.register_buffer("mask_column", th.tensor((np.cumsum(~is_free) - 1).clip(0)))

    def example(self) -> dict[str, Any]:
        """The inputs by name. They have two rows, since one would be taken for a constant size."""
        space = self.observations.own_space
        observation = build(space, lambda _, part: th.from_numpy(np.zeros((2, *part.shape), part.dtype)))
        if isinstance(space, spaces.Dict):
            observation = {key: part for key, part in observation.items() if any(leaves(space[key]))}
        inputs = {"observation": observation}
        inputs |= {"action_masks": th.ones(2, self.n_choices, dtype=th.bool)} if self.takes_masks else {}
        return inputs | ({} if self.memory is None else {"state": th.zeros(2, self.memory.state_size)})

    def forward(self, observation: Any, action_masks: Any = None, state: Any = None) -> Any:
        if not self.takes_masks and state is None:
            state, action_masks = action_masks, None
        if self.observations.is_needed:
            observation = {key: pick(observation, path) for key, path in self.observations.paths.items()}
        if self.pictures is not None:
            observation = self.pictures(observation)
        parts, shapes = by_key(observation), {key: part.shape for key, part in space_parts(self.space).items()}
        # onnxruntime has few operators for narrow types, and the policy computes in float32.
        parts = {key: part.float() if part.dtype.itemsize < 4 else part for key, part in parts.items()}
        observation = unkeyed(
            {key: part if part.shape[1:] == shapes[key] else part.permute(0, 3, 1, 2) for key, part in parts.items()}
        )
        if self.reads_masks:
            action_masks = self.actions.masks_in(observation)
        masks = [] if action_masks is None else [action_masks[:, self.mask_column] | self.is_free]
        observation = self.normalize(observation)
        if self.memory is None:
            return self._own(self.policy.deterministic_action(observation, *masks))
        action, state = self.policy.deterministic_action(Sequences.step(observation, state), *masks)
        return self._own(action), state

    def _own(self, action: th.Tensor) -> Any:
        if not self.actions.is_needed:
            return action
        grids = dict(zip(self.actions.grids, self.grids, strict=True))
        return build(self.actions.own_space, lambda path, _: grids[path](action[:, self.actions.columns[path]]))


def _description(module: _Deterministic, inputs: dict[str, Any]) -> dict[str, Any]:
    """The name, the meaning, the type and the shape of each tensor that goes in or comes out."""

    def parts(root: str, space: spaces.Space, prefix: tuple[str, ...]) -> list[tuple[str, str]]:
        return [(flat_key((*prefix, *path)) or root, f"{describe(root, path)}, from {part}") for path, part in leaves(space)]

    outputs = parts("action", module.actions.own_space, ("action",))
    outputs += [("next_state", _MEANINGS["next_state"])] * ("state" in inputs)
    others = [(name, _MEANINGS[name]) for name in list(inputs)[1:]]
    named: list[tuple[str, str]] = []
    for name, meaning in parts("observation", module.observations.own_space, ()):
        while name in dict([*named, *others, *outputs]):
            name = f"observation/{name}"
        named.append((name, meaning))
    sides = {"inputs": ([*named, *others], inputs), "outputs": (outputs, module(*inputs.values()))}
    return {
        side: [
            {
                "name": name,
                "meaning": meaning,
                "dtype": str(tensor.dtype)[len("torch.") :],
                "shape": ["batch", *tensor.shape[1:]],
            }
            for (name, meaning), tensor in zip(entries, pytree.tree_leaves(tensors), strict=True)
        ]
        for side, (entries, tensors) in sides.items()
    }


def export(
    model: ExtraAlgorithm, path: str | os.PathLike | None = None, *, normalize: bool = True
) -> th.export.ExportedProgram:
    """Export ``predict(deterministic=True)``, from a batch of raw observations to the environment's actions.

    Observation scaling is inside, also that of ``VecNormalize`` and ``NormalizeObservation``. Images have their channels
    first, unless the model shrinks them or the observation is nested: those come as the environment gives them, without text.

    A model trained with masks takes them second, unless they are in the observation. A recurrent one takes its state last,
    zeros at an episode's start, and returns ``(action, next_state)``.

    :param path: Also write it there: ONNX if the name ends in ``.onnx``, and ``torch.export``'s format for ``.pt2``.
    :param normalize: False leaves out what those two wrappers do, so that the graph takes their results.
    """
    suffix = None if path is None else os.path.splitext(path)[1]
    if suffix not in (None, ".onnx", ".pt2"):
        raise ValueError(f"`path` must end in .onnx or .pt2, which chooses the format. Got {str(path)!r}.")
    if suffix == ".onnx" and importlib.util.find_spec("onnxscript") is None:
        raise ImportError("Writing ONNX needs two more packages: pip install onnx onnxscript")
    if not hasattr(model.policy, "deterministic_action"):
        raise ValueError(f"{type(model.policy).__name__} doesn't derive from one of sb3_extra's policies, which export needs.")
    module = _Deterministic(model, (model.get_statistics() if normalize else None) or Statistics())
    inputs = module.example()
    shapes = pytree.tree_map(lambda _: {0: th.export.Dim.DYNAMIC}, tuple(inputs.values()))
    program = th.export.export(module, tuple(inputs.values()), dynamic_shapes=shapes)
    if path is None:
        return program
    description = {"algorithm": type(model).__name__, "versions": VERSIONS, **_description(module, inputs)}
    description["observations"] = "raw" if normalize else "as the environment's wrappers give them"
    # torch's writer aborts the process when a write fails, so it writes to memory.
    content = io.BytesIO()
    if suffix == ".pt2":
        th.export.save(program, content, extra_files={"description.json": json.dumps(description)})
    else:
        content.write(onnx_bytes(program, description))
    with atomic_write(path) as file:
        file.write(content.getbuffer())
    return program
