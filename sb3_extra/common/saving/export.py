"""A trained policy as one self-contained graph, for ``torch.export`` or ONNX."""

import copy
import importlib.util
import os
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.envs.dict_obs import by_key, space_parts, unkeyed
from sb3_extra.common.nets.observations import ByKey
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
    def __init__(self, model: ExtraAlgorithm) -> None:
        super().__init__()
        # A copy with tensors of its own: views of one flat tensor would each be saved with all of it.
        self.policy: Any = copy.deepcopy(model.policy, {id(getattr(model.policy, "action_dist", None)): None}).cpu().eval()
        for parameter in self.policy.parameters():
            parameter.data, parameter.grad, parameter.requires_grad = parameter.data.clone(), None, False
        normalizer, space = model.get_vec_normalize_env(), model.observation_space
        statistics = by_key(normalizer.obs_rms) if normalizer is not None and normalizer.norm_obs else {}
        scalers: dict[Any, nn.Module] = {
            key: _Standardize(statistics[key], normalizer, part) if normalizer and key in statistics else nn.Identity()
            for key, part in space_parts(space).items()
        }
        self.scale = ByKey(scalers) if isinstance(space, spaces.Dict) else scalers[None]

    def forward(self, observation: Any, action_masks: th.Tensor | None = None) -> th.Tensor:
        return self.policy.deterministic_action(self.scale(observation), *([] if action_masks is None else [action_masks]))


def export(model: ExtraAlgorithm, path: str | os.PathLike | None = None) -> th.export.ExportedProgram:
    """Export ``predict(deterministic=True)``, from a batch of raw observations to the environment's actions.

    Observation scaling is inside, that of the model's ``VecNormalize`` too. Observations are those of
    ``model.observation_space``, so images have their channels first. A model trained with masks takes them second.

    :param path: Also write it there: ONNX if the name ends in ``.onnx``, and ``torch.export``'s format for ``.pt2``.
    """
    suffix = None if path is None else os.path.splitext(path)[1]
    if suffix not in (None, ".onnx", ".pt2"):
        raise ValueError(f"`path` must end in .onnx or .pt2, which chooses the format. Got {str(path)!r}.")
    if suffix == ".onnx" and importlib.util.find_spec("onnxscript") is None:
        raise ImportError("Writing ONNX needs two more packages: pip install onnx onnxscript")
    if not hasattr(model.policy, "deterministic_action"):
        raise ValueError(f"{type(model.policy).__name__} doesn't derive from one of sb3_extra's policies, which export needs.")
    # Two rows, because a batch of one would be taken for a constant size.
    parts = {
        key: th.from_numpy(np.zeros((2, *(part.shape or ())), part.dtype))
        for key, part in space_parts(model.observation_space).items()
    }
    inputs: list[Any] = [unkeyed(parts)]
    names = ["observation" if key is None else key for key in parts]
    if model._uses_masks:
        inputs.append(th.ones(2, int(model.policy.grid.sizes.sum()), dtype=th.bool))  # type: ignore[union-attr,operator]
        names.append("action_masks")
    any_size = {0: th.export.Dim.DYNAMIC}
    shapes = tuple(dict.fromkeys(value, any_size) if isinstance(value, dict) else any_size for value in inputs)
    program = th.export.export(_Deterministic(model), tuple(inputs), dynamic_shapes=shapes)
    if path is not None:
        with atomic_write(path) as file:
            if suffix == ".pt2":
                th.export.save(program, file)
            else:
                graph: Any = th.onnx.export(program, input_names=names, output_names=["action"], dynamo=True, verbose=False)
                file.write(graph.model_proto.SerializeToString())
    return program
