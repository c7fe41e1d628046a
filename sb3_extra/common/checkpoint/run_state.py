"""What a run holds outside its model and its environment."""

import copy
import inspect
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.envs.layers import normalizer_statistics
from sb3_extra.common.evaluation.auto_learn import AutoRun
from sb3_extra.common.saving.codec import NeedsTrust, encode


def _family(callback: BaseCallback) -> Iterator[tuple[str, BaseCallback]]:
    """A callback and all those inside it, each named by its class and by how many of that class came before it."""
    family, counts = [callback], Counter[str]()
    for member in family:  # It grows as it is walked.
        kind = type(member).__qualname__
        counts[kind] += 1
        yield f"{kind}-{counts[kind]}", member
        for value in vars(member).values():
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, BaseCallback) and child not in family:
                    family.append(child)


def _progress(callback: BaseCallback) -> dict[str, Any]:
    """The plain attributes that a callback has gathered, such as a best score. Its settings are the new run's business."""
    settings = {name for cls in type(callback).__mro__[:-1] for name in inspect.signature(cls.__init__).parameters}  # type: ignore[misc]
    progress = {}
    for name, value in vars(callback).items():
        if name in settings or name in ("locals", "globals") or value is None or isinstance(value, str):
            continue
        try:
            encode(value)
        except NeedsTrust:
            continue
        progress[name] = value
    return progress


@dataclass
class RunState:
    algorithm: type[ExtraAlgorithm]
    #: The arguments of ``learn`` that don't concern the step count.
    learn_arguments: dict[str, Any]
    auto_run: AutoRun | None
    normalizer: dict[str, Any] | None
    callbacks: dict[str, dict[str, Any]]
    action_noise: Any
    generators: dict[str, Any]

    @classmethod
    def of(cls, model: ExtraAlgorithm, root_callback: BaseCallback) -> "RunState":
        normalizer = model.get_vec_normalize_env()
        generators = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": th.get_rng_state().numpy()}
        if model.device.type == "cuda":
            generators["cuda"] = th.cuda.get_rng_state(model.device).numpy()
        return cls(
            type(model),
            model._learn_arguments,
            model._auto_run,
            None if normalizer is None else normalizer_statistics(normalizer),
            {
                name: _progress(callback)
                for name, callback in _family(root_callback)
                if not hasattr(callback, "_keeps_no_progress")
            },
            copy.deepcopy(model.action_noise),
            generators,
        )

    def restore_callbacks(self, root_callback: BaseCallback) -> None:
        for name, callback in _family(root_callback):
            vars(callback).update(self.callbacks.get(name, {}))

    def restore_randomness(self, model: ExtraAlgorithm) -> None:
        random.setstate(self.generators["python"])
        np.random.set_state(self.generators["numpy"])
        th.set_rng_state(th.from_numpy(self.generators["torch"]))
        if model.device.type == "cuda" and "cuda" in self.generators:
            th.cuda.set_rng_state(th.from_numpy(self.generators["cuda"]), model.device)
        if self.action_noise is not None and model.action_noise is not None:
            # In place, because the loop that is starting already holds this object.
            vars(model.action_noise).update(vars(self.action_noise))
