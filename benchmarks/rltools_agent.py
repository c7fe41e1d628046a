"""RLtools' SAC with its defaults, behind the few methods of an SB3 model that we measure by."""

import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

_MOST_STEPS = 100_000


class RLtoolsModel:
    """Its C++ is compiled here, before the clocks start, for one task in a process. It multiplies with the system's BLAS."""

    def __init__(self, make_env: Callable[[], gym.Env], seed: int, settings: dict[str, Any]) -> None:
        os.environ["RL_TOOLS_DISABLE_MKL"] = "1"  # It refuses to load MKL beside torch.
        import rltools

        def make_rescaled() -> gym.Env:
            env = gym.wrappers.RescaleAction(make_env(), np.float32(-1), np.float32(1))
            env.reset(seed=seed)
            return env

        self.rescale, self.num_timesteps = make_rescaled().action, 0
        self.state = rltools.SAC(make_rescaled, enable_evaluation=False, STEP_LIMIT=_MOST_STEPS, **settings).State(seed)

    def learn(self, total_timesteps: int, callback: BaseCallback) -> None:
        if total_timesteps > _MOST_STEPS:
            raise ValueError(f"RLtools is compiled for at most {_MOST_STEPS:,} steps. Give fewer --steps.")
        callback.model = self
        while self.num_timesteps < total_timesteps:
            self.state.step()
            self.num_timesteps += 1
            if not callback.on_step():
                return

    def predict(self, observations: np.ndarray, state: None = None, deterministic: bool = True) -> tuple[np.ndarray, None]:
        return np.array([self.rescale(self.state.action(np.float32(each))) for each in observations]), None

    def get_vec_normalize_env(self) -> None:
        return None
