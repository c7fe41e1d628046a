"""Whether a task has goals that hindsight replay can use."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

_GOALS = "achieved_goal", "desired_goal"


def _rewards_for(env: VecEnv, observations: dict[str, np.ndarray]) -> np.ndarray:
    goals = [observations[key] for key in _GOALS]
    return np.asarray(env.env_method("compute_reward", *goals, [{} for _ in goals[0]], indices=[0])[0])


def has_goals(env: VecEnv) -> bool:
    """Whether the environment can say what a batch of steps would have paid for other goals, as hindsight replay needs."""
    space = env.observation_space
    if not isinstance(space, spaces.Dict) or not set(_GOALS) <= set(space) or not env.has_attr("compute_reward"):
        return False
    goals = {key: np.zeros((3, *(space[key].shape or ())), space[key].dtype) for key in _GOALS}
    try:
        return _rewards_for(env, goals).shape == (3,)
    except (KeyError, TypeError, ValueError, IndexError, NotImplementedError):  # It takes no batch, or needs the infos.
        return False


def check_goal_rewards(env: VecEnv, buffer: DictReplayBuffer) -> None:
    """Raise if the rewards that were paid aren't those that hindsight replay would compute."""
    rows = slice(min(buffer.size(), 1000))
    computed = _rewards_for(env, {key: buffer.next_observations[key][rows, 0] for key in _GOALS})
    if np.isclose(computed, buffer.rewards[rows, 0], 1e-3, 1e-6).mean() < 0.9:
        raise ValueError(
            "The environment has goals, but its rewards are not those of its `compute_reward`, so hindsight replay would "
            "learn another task. Make the two agree, or pass `replay_buffer_class=DictReplayBuffer` to do without it."
        )
