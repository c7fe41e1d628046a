"""A trained policy as one self-contained graph, for ``torch.export`` or ONNX."""

import copy
import importlib.util
import os
import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.utils import _pytree as pytree

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.envs.dict_obs import by_key, space_parts
from sb3_extra.common.envs.translation import build, flat_key, leaves, pick
from sb3_extra.common.nets.memory import Sequences
from sb3_extra.common.nets.observations import ByKey
from sb3_extra.common.saving.environment import normalizer_of
from sb3_extra.common.saving.files import atomic_write


class _Standardize(nn.Module):
    """What ``VecNormalize`` does to an observation."""

    mean: th.Tensor
    std: th.Tensor

    def __init__(self, statistics: RunningMeanStd, normalizer: VecNormalize, space: spaces.Space) -> None:
        super().__init__()
        if statistics.mean.shape != space.shape:
            raise ValueError(
                "A wrapper reshapes the observations after VecNormalize, so its scaling can't go inside the export. "
                "Load the model without an environment and export that, then scale the observations yourself."
            )
        self.register_buffer("mean", th.tensor(statistics.mean))
        self.register_buffer("std", th.tensor(np.sqrt(statistics.var + normalizer.epsilon)))
        self.limit = float(normalizer.clip_obs)

    def forward(self, obs: th.Tensor) -> th.Tensor:
        return ((obs.double() - self.mean) / self.std).float().clamp(-self.limit, self.limit)


class _Deterministic(nn.Module):
    """From the environment's own observations, and then masks and a state if the model needs them, to its own actions."""

    def __init__(self, model: ExtraAlgorithm) -> None:
        super().__init__()
        # A copy with tensors of its own: views of one flat tensor would each be saved with all of it.
        self.policy: Any = copy.deepcopy(model.policy, {id(getattr(model.policy, "action_dist", None)): None}).cpu().eval()
        for parameter in self.policy.parameters():
            parameter.data, parameter.grad, parameter.requires_grad = parameter.data.clone(), None, False
        normalizer, self.space = model.get_vec_normalize_env(), model.observation_space
        statistics = by_key(normalizer.obs_rms) if normalizer is not None and normalizer.norm_obs else {}
        scalers: dict[Any, nn.Module] = {
            key: _Standardize(statistics[key], normalizer, part) if normalizer and key in statistics else nn.Identity()
            for key, part in space_parts(self.space).items()
        }
        self.scale = ByKey(scalers) if isinstance(self.space, spaces.Dict) else scalers[None]
        self.observations, self.actions = model._observations, model._actions
        self.grids = nn.ModuleList(self.actions.grids.values() if self.actions.is_needed else ())
        self.reads_masks = model.action_masks == "observation"
        self.takes_masks = model._uses_masks and not self.reads_masks
        self.memory = getattr(self.policy, "memory", None)
        # A mask has no columns for the bins of a Box.
        is_free = np.repeat(self.actions.ordered, self.actions.sizes)
        self.register_buffer("is_free", th.tensor(is_free))
        self.register_buffer("mask_column", th.tensor((np.cumsum(~is_free) - 1).clip(0)))

    def example(self) -> tuple[dict[str, Any], list[str]]:
        """Inputs by name, and the names of the tensors in them. Two rows, since one would be taken for a constant size."""

        def zeros(_: Any, part: Any) -> th.Tensor:
            return th.from_numpy(np.zeros((2, *part.shape), part.dtype))

        space = self.observations.own_space
        observation = build(space, zeros)
        if isinstance(space, spaces.Dict):
            observation = {key: part for key, part in observation.items() if any(leaves(space[key]))}
        others: dict[str, Any] = (
            {"action_masks": th.ones(2, int((~self.get_buffer("is_free")).sum()), dtype=th.bool)} if self.takes_masks else {}
        )
        others |= {} if self.memory is None else {"state": th.zeros(2, self.memory.state_size)}
        return {"observation": observation} | others, [
            *(flat_key(path) or "observation" for path, _ in leaves(space)),
            *others,
        ]

    def forward(self, observation: Any, action_masks: Any = None, state: Any = None) -> Any:
        if not self.takes_masks and state is None:
            state, action_masks = action_masks, None
        if self.observations.is_needed:
            observation = {key: pick(observation, path) for key, path in self.observations.paths.items()}
            for key, part in observation.items():
                if part.shape[1:] != self.space[key].shape:  # type: ignore[index]
                    observation[key] = part.permute(0, 3, 1, 2)
        if self.reads_masks:
            parts = pytree.tree_leaves(self.actions.masks_in(observation))
            action_masks = th.cat([part.flatten(1) != 0 for part in parts if part is not None], 1)
        masks = [] if action_masks is None else [action_masks[:, self.mask_column] | self.is_free]
        observation = self.scale(observation)
        if self.memory is None:
            return self._own(self.policy.deterministic_action(observation, *masks))
        action, state = self.policy.deterministic_action(Sequences.step(observation, state), *masks)
        return self._own(action), state

    def _own(self, action: th.Tensor) -> Any:
        if not self.actions.is_needed:
            return action
        grids = dict(zip(self.actions.grids, self.grids, strict=True))
        return build(self.actions.own_space, lambda path, _: grids[path](action[:, self.actions.columns[path]]))


def export(model: ExtraAlgorithm, path: str | os.PathLike | None = None) -> th.export.ExportedProgram:
    """Export ``predict(deterministic=True)``, from a batch of raw observations to the environment's actions.

    Observation scaling is inside, that of the model's ``VecNormalize`` too. Images have their channels first, except in an
    observation that is nested or has text: that is taken as the environment gives it, without the text.

    A model trained with masks takes them second, unless they are in the observation. A recurrent one takes its state last,
    zeros at an episode's start, and returns ``(action, next_state)``.

    :param path: Also write it there: ONNX if the name ends in ``.onnx``, and ``torch.export``'s format for ``.pt2``.
    """
    suffix = None if path is None else os.path.splitext(path)[1]
    if suffix not in (None, ".onnx", ".pt2"):
        raise ValueError(f"`path` must end in .onnx or .pt2, which chooses the format. Got {str(path)!r}.")
    if suffix == ".onnx" and importlib.util.find_spec("onnxscript") is None:
        raise ImportError("Writing ONNX needs two more packages: pip install onnx onnxscript")
    if not hasattr(model.policy, "deterministic_action"):
        raise ValueError(f"{type(model.policy).__name__} doesn't derive from one of sb3_extra's policies, which export needs.")
    if model.env is None and getattr(normalizer_of(model), "norm_obs", False):
        warnings.warn(
            "The model was trained under VecNormalize and has no environment now, so the export takes scaled observations. "
            "For one that takes raw ones, pass `load` an `env` in a new VecNormalize.",
            stacklevel=2,
        )
    module = _Deterministic(model)
    inputs, names = module.example()
    shapes = pytree.tree_map(lambda _: {0: th.export.Dim.DYNAMIC}, tuple(inputs.values()))
    program = th.export.export(module, tuple(inputs.values()), dynamic_shapes=shapes)
    outputs = [flat_key(("action", *path)) for path in model._actions.grids] + ["next_state"] * ("state" in inputs)
    if path is not None:
        with atomic_write(path) as file:
            if suffix == ".pt2":
                th.export.save(program, file)
            else:
                graph: Any = th.onnx.export(program, input_names=names, output_names=outputs, dynamo=True, verbose=False)
                file.write(graph.model_proto.SerializeToString())
    return program
