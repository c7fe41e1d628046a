"""Step the environments, and turn each step into the transitions that a buffer stores."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_extra.buffers import Step
from sb3_extra.buffers.tools import add_step
from sb3_extra.envs.adapter import Adapter
from sb3_extra.envs.dict_obs import by_key
from sb3_extra.envs.finite import FiniteGuard
from sb3_extra.envs.idle import IDLE_KEY
from sb3_extra.envs.vector import GymVecEnv, without_idle_steps
from sb3_extra.nets.memory import Sequences


def _costs_in(infos: list[dict[str, Any]]) -> np.ndarray:
    costs = [0.0 if IDLE_KEY in info else info.get("cost") for info in infos]
    found = np.array(costs, np.float32)  # None becomes NaN.
    if found.size != len(infos) or not np.isfinite(found).all():
        raise ValueError(f'`cost_limit` needs one finite number in `info["cost"]` at every step, but got {costs}.')
    return found.ravel()


class Collector:
    """Holds what goes with the current observations: their action masks, and the state of the policy's LSTM before them."""

    def __init__(self) -> None:
        #: None until :meth:`attach`.
        self.env: Any = None
        self.masks: np.ndarray | None = None
        self.memory: np.ndarray | None = None
        #: What the acting network takes for the current observations.
        self.network_input: Any = None

    def get_state(self) -> dict[str, Any]:
        """The masks are not part of it, since the environments can be asked again."""
        return {"memory": self.memory}

    def set_state(self, state: dict[str, Any]) -> None:
        self.masks, self.memory = None, state["memory"]

    def attach(
        self, env: VecEnv, guard: FiniteGuard, normalizer: VecNormalize | None, adapter: Adapter, reads_costs: bool
    ) -> None:
        """:param normalizer: The wrapper whose raw values are stored in place of those that the model sees."""
        self.env, self.guard, self.normalizer, self.adapter = env, guard, normalizer, adapter
        self.reads_costs, self.may_idle = reads_costs, isinstance(env.unwrapped, GymVecEnv)

    def look(self, obs: Any, recall: Callable[[Sequences], Any] | None) -> None:
        """Set ``network_input`` and ``masks``. An LSTM moves on at every step, whoever chooses the action.

        :param recall: For a policy with an LSTM, gives what stands for the observations, and the state after them.
        """
        if self.masks is None and self.adapter.mask_source is not None:
            self.masks = self.adapter.current_masks(self.env)
        if recall is None:
            self.network_input = obs
        else:
            self.network_input, state = recall(Sequences.step(obs, self.memory))
            self._next_memory = state.cpu().numpy()

    def advance(
        self, obs: Any, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> Step:
        """Move on to the new observations, and return the transitions that led to them. All values are the raw ones."""
        next_obs, masks, memory, ended = new_obs, self.masks, self.memory, dones.nonzero()[0].tolist()
        next_masks = self.masks = None if masks is None else self.adapter.current_masks(self.env)
        if memory is not None:
            self.memory = self._next_memory * ~dones[:, None]
        if ended:  # There, the new observation and its mask belong to the next episode.
            next_obs, next_masks = copy.deepcopy((next_obs, next_masks))
        for index in ended:
            info = infos[index]
            if (last := info.get("terminal_observation")) is not None:
                for key, value in by_key(last if self.normalizer is None else self.normalizer.unnormalize_obs(last)).items():
                    by_key(next_obs)[key][index] = value
            if next_masks is not None:
                last_mask = self.adapter.last_mask(info) if info.get("TimeLimit.truncated") else True
                next_masks[index] = False if last_mask is None else last_mask
        costs = _costs_in(infos) if self.reads_costs else None
        return Step._make((obs, next_obs, actions, rewards, dones, infos, masks, next_masks, memory, costs))

    def store(self, step: Step, buffer: ReplayBuffer) -> None:
        """Add the step, apart from what a ``VectorEnv`` spent on a reset."""
        if self.may_idle:
            extras = {name: value for name, value in zip(Step._fields[6:], step[6:], strict=True) if value is not None}
            if (row := without_idle_steps(self.env, *step[:5], extras, step.infos)) is None:
                return
            *arrays, extras, infos = row
            step = Step(*arrays, infos, **extras)  # type: ignore[call-arg]
        add_step(buffer, step)
