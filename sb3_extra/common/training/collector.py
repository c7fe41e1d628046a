"""Step the environments, and turn each step into the transitions that a buffer stores."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_extra.common.buffers import Step
from sb3_extra.common.buffers.tools import add_step
from sb3_extra.common.envs.dict_obs import by_key
from sb3_extra.common.envs.idle import IDLE_KEY
from sb3_extra.common.envs.masks import LAST_MASK_KEY, check_masks
from sb3_extra.common.envs.vector import GymVecEnv, without_idle_steps
from sb3_extra.common.nets.memory import Sequences


def _costs_in(infos: list[dict[str, Any]]) -> np.ndarray:
    costs = [0.0 if IDLE_KEY in info else info.get("cost") for info in infos]
    found = np.array(costs, np.float32)  # None becomes NaN.
    if found.size != len(infos) or not np.isfinite(found).all():
        raise ValueError(f'`cost_limit` needs one finite number in `info["cost"]` at every step, but got {costs}.')
    return found.ravel()


class Collector:
    """Holds what goes with the current observations: their action masks, and the state of the policy's LSTM before them."""

    def __init__(self) -> None:
        self.masks: np.ndarray | None = None
        self.memory: np.ndarray | None = None
        #: What the acting network takes for the current observations.
        self.network_input: Any = None

    def get_state(self) -> dict[str, Any]:
        """The masks are not part of it, since the environments can be asked again."""
        return {"memory": self.memory}

    def set_state(self, state: dict[str, Any]) -> None:
        self.masks, self.memory = None, state["memory"]

    def begin_rollout(
        self, env: VecEnv, normalizer: VecNormalize | None, mask_sizes: Sequence[int] | None, reads_costs: bool
    ) -> None:
        """
        :param normalizer: The wrapper whose raw values are stored in place of those that the model sees.
        :param mask_sizes: The number of choices in each action dimension, or None to ask for no masks.
        """
        self.env, self.normalizer, self.mask_sizes, self.reads_costs = env, normalizer, mask_sizes, reads_costs
        self.may_idle = isinstance(env.unwrapped, GymVecEnv)
        if mask_sizes is None or self.masks is None:
            self.masks = self._ask_masks()

    def _ask_masks(self) -> np.ndarray | None:
        sizes = self.mask_sizes
        return None if sizes is None else check_masks(self.env.env_method("action_masks"), self.env.num_envs, sizes)

    def look(self, obs: Any, recall: Callable[[Sequences], Any] | None) -> None:
        """Set ``network_input``. An LSTM moves on at every step, whoever chooses the action.

        :param recall: For a policy with an LSTM, gives what stands for the observations, and the state after them.
        """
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
        next_masks = self.masks = None if masks is None else self._ask_masks()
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
                next_masks[index] = np.ravel(info.get(LAST_MASK_KEY, False)) if info.get("TimeLimit.truncated") else True
        costs = _costs_in(infos) if self.reads_costs else None
        return Step(obs, next_obs, actions, rewards, dones, infos, masks, next_masks, memory, costs)

    def store(self, step: Step, buffer: ReplayBuffer) -> None:
        """Add the step, apart from what a ``VectorEnv`` spent on a reset."""
        if self.may_idle:
            extras = {name: value for name, value in zip(Step._fields[6:], step[6:], strict=True) if value is not None}
            if (row := without_idle_steps(self.env, *step[:5], extras, step.infos)) is None:
                return
            *arrays, extras, infos = row
            step = Step(*arrays, infos, **extras)  # type: ignore[call-arg]
        add_step(buffer, step)
