"""What a run holds outside its model and its environment."""

import copy
import pickle
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.checkpoint.progress import Progress
from sb3_extra.common.envs.layers import normalizer_statistics
from sb3_extra.common.evaluation.auto_learn import AutoRun


@dataclass
class RunState:
    algorithm: type[ExtraAlgorithm]
    #: The arguments of ``learn`` that don't concern the step count.
    learn_arguments: dict[str, Any]
    auto_run: AutoRun | None
    normalizer: dict[str, Any] | None
    progress: Progress
    action_noise: Any
    generators: dict[str, Any]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (callbacks := state.pop("callbacks", None)) is not None:  # Format 1.
            values = {owner: {name: pickle.dumps(value) for name, value in held.items()} for owner, held in callbacks.items()}
            state["progress"] = Progress(values)
        vars(self).update(state)

    @classmethod
    def of(cls, model: ExtraAlgorithm, progress: Progress) -> "RunState":
        normalizer = model.get_vec_normalize_env()
        generators = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": th.get_rng_state().numpy()}
        if model.device.type == "cuda":
            generators["cuda"] = th.cuda.get_rng_state(model.device).numpy()
        return cls(
            type(model),
            model._learn_arguments,
            model._auto_run,
            None if normalizer is None else normalizer_statistics(normalizer),
            progress,
            copy.deepcopy(model.action_noise),
            generators,
        )

    def restore_randomness(self, model: ExtraAlgorithm) -> None:
        if self.generators:
            random.setstate(self.generators["python"])
            np.random.set_state(self.generators["numpy"])
            th.set_rng_state(th.from_numpy(self.generators["torch"]))
        if model.device.type == "cuda" and "cuda" in self.generators:
            th.cuda.set_rng_state(th.from_numpy(self.generators["cuda"]), model.device)
        if self.action_noise is not None and type(self.action_noise).__name__ == type(model.action_noise).__name__:
            # In place, because the loop that is starting already holds this object.
            vars(model.action_noise).update(vars(self.action_noise))
