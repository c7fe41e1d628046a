"""Scores are in the task's own units, whatever the wrappers and their order."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import ClipReward, NormalizeObservation, NormalizeReward, TransformReward
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from sb3_extra import DQN
from sb3_extra.common.evaluation.playing import copy_for_evaluation, play, player, reward_threshold
from sb3_extra.common.evaluation.units import monitor_has_task_units
from tests.envs import Counter


def task():
    """Every episode scores 7."""
    env = Counter()
    env.spec = EnvSpec("Seven-v0", reward_threshold=6.5)
    return env


class Pay(gym.Wrapper):
    def __init__(self, env, pay):
        super().__init__(env)
        self.pay = pay

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, self.pay(reward, self.env.t), *rest


class Lives(gym.Wrapper):
    """As in Atari, the third step ends an episode for the learner while the game goes on."""

    is_over = True

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.is_over else (np.zeros(1, np.float32), {})

    def step(self, action):
        obs, reward, _, self.is_over, info = self.env.step(action)
        return obs, reward, self.unwrapped.t == 3, self.is_over, info


def vector():
    return gym.vector.SyncVectorEnv([task] * 2)


@pytest.mark.parametrize(
    ("make", "monitor_is_right"),
    [
        (lambda: NormalizeReward(task()), False),
        (lambda: NormalizeReward(Monitor(task())), True),
        (lambda: Monitor(ClipReward(TransformReward(task(), lambda reward: 1000 * reward), 0, 50)), False),
        (lambda: Pay(task(), lambda reward, t: reward / 100), None),
        (lambda: VecMonitor(VecNormalize(DummyVecEnv([task] * 2))), False),
        (lambda: VecNormalize(VecMonitor(DummyVecEnv([task] * 2))), True),
        (lambda: gym.wrappers.vector.NormalizeReward(vector()), False),
        (lambda: Lives(task()), None),
    ],
)
def test_a_change_of_units_changes_no_score(make, monitor_is_right):
    model = DQN("MlpPolicy", make(), buffer_size=50).learn(20)
    with player(model, 0, False) as play_copy:
        assert play_copy(3) == (pytest.approx([7] * 3), [7] * 3)
    assert reward_threshold(model.env) == 6.5
    assert monitor_is_right in (None, monitor_has_task_units(model.env))


@pytest.mark.parametrize(("pay", "score"), [(lambda reward, t: t, 28), (lambda reward, t: -reward, -7)])
def test_another_reward_is_another_task(pay, score):
    model = DQN("MlpPolicy", Pay(task(), pay))
    with player(model, 0, False) as play_copy:
        assert play_copy(1)[0] == [score]
    assert reward_threshold(model.env) is None


def test_a_copys_statistics_stand_still():
    model = DQN("MlpPolicy", NormalizeObservation(task()), buffer_size=50).learn(20)
    play(model, clone := copy_for_evaluation(model), 2)
    assert clone.get_attr("obs_rms")[0].count == model.env.get_attr("obs_rms")[0].count


def test_a_recurrent_state_comes_back_with_the_masks():
    seen = []

    class Remembers:
        def predict(self, obs, state, episode_start, deterministic, action_masks):
            seen.append((state, bool(episode_start[0]), action_masks.tolist()))
            return np.zeros(1, int), len(seen)

    env = Counter(length=2)
    env.action_masks = lambda: [1, 0]
    assert play(Remembers(), DummyVecEnv([lambda: env]), 2) == ([2, 2], [2, 2])
    assert seen == [(state, start, [[True, False]]) for state, start in [(None, True), (1, False), (2, True), (3, False)]]
