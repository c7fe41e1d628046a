"""The state of a run's random generators."""

import random
from typing import Any

import numpy as np
import torch as th


def get_generators(device: th.device) -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": th.get_rng_state().numpy()}
    return states | ({"cuda": th.cuda.get_rng_state(device).numpy()} if device.type == "cuda" else {})


def set_generators(states: dict[str, Any], device: th.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    th.set_rng_state(th.from_numpy(states["torch"]))
    if device.type == "cuda" and "cuda" in states:
        th.cuda.set_rng_state(th.from_numpy(states["cuda"]), device)
