"""A learning rate of its own for the critic of SB3's actor-critic algorithms."""

from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate

from sb3_extra.common.checks import check_schedule


class CriticLearningRate(BaseCallback):
    """Trains the critic of SB3's DDPG, TD3 or SAC at this rate. The model's ``learning_rate`` then holds for the rest.

    The model and its zip stay plain SB3 ones, so pass the callback to every ``learn``.

    :param learning_rate: A number, or a function of the remaining progress as in SB3.
    """

    def __init__(self, learning_rate: float | Schedule) -> None:
        super().__init__()
        check_schedule("learning_rate", learning_rate)
        self.schedule = FloatSchedule(learning_rate)
        self._hook: Any = None

    def _on_training_start(self) -> None:
        optimizer = getattr(getattr(self.model, "critic", None), "optimizer", None)
        if not isinstance(optimizer, th.optim.Optimizer):
            raise ValueError(
                f"CriticLearningRate needs SB3's DDPG, TD3 or SAC. {type(self.model).__name__} has no such critic."
            )
        self._on_training_end()
        # SB3 sets every optimizer's rate at the start of train(), after the last call of any callback.
        self._hook = optimizer.register_step_pre_hook(self._set_rate)

    def _set_rate(self, optimizer: th.optim.Optimizer, *_: Any) -> None:
        rate = self.schedule(max(1 - self.model.num_timesteps / self.locals["total_timesteps"], 0.0))
        update_learning_rate(optimizer, rate)
        self.logger.record("train/critic_learning_rate", rate)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        if self._hook is not None:
            self._hook.remove()
