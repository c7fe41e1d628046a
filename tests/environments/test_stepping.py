"""Our steps give what SB3's give, and nothing that the environment does later changes them."""

import contextlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor

from sb3_extra import DQN
from sb3_extra.envs.finite import FiniteGuard
from tests.envs import DICT, VECTOR, Counter, RandomEnv

FORKED = partial(SubprocVecEnv, start_method="fork")


@pytest.mark.parametrize("space", [VECTOR, DICT])
@pytest.mark.parametrize("kind", [DummyVecEnv, FORKED])
def test_a_step_equals_sb3s(kind, space):
    ours, stock = envs = [kind([partial(RandomEnv, space)] * 2) for _ in range(2)]
    ours.seed(0), stock.seed(0)
    guard = FiniteGuard(ours, None)
    np.testing.assert_equal(guard.reset(0), stock.reset())
    for actual, expected in [(guard.step(np.arange(2), 0), stock.step(np.arange(2))) for _ in range(30)]:
        np.testing.assert_equal(actual, expected)
    for env in envs:
        env.close()


class OneArray(Counter):
    def __init__(self):
        super().__init__(length=3)
        self.array = np.zeros(1, np.float32)

    def reset(self, **kwargs):
        self.array[:] = super().reset(**kwargs)[0]
        return self.array, {}

    def step(self, action):
        self.array[:], *rest = super().step(action)
        return self.array, *rest


class OwnStep(DummyVecEnv):
    def step_wait(self):
        obs, rewards, dones, infos = super().step_wait()
        return obs, 2 * rewards, dones, infos


@pytest.mark.parametrize(
    ("make", "reward"),
    [
        (lambda: VecMonitor(DummyVecEnv([OneArray])), 1),
        (lambda: OwnStep([OneArray]), 2),
        (lambda: VecFrameStack(FORKED([OneArray] * 2), 1), 1),
        (lambda: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([OneArray], copy=False)), 1),
    ],
)
def test_a_reused_array_is_not_stored_by_reference(make, reward):
    with contextlib.closing(make()) as env:
        batch = DQN("MlpPolicy", env, buffer_size=50).learn(24).replay_buffer.sample(200)
    assert (batch.next_observations == batch.observations + 1).all() and (batch.rewards == reward).all()


def two_objectives():
    return gym.wrappers.TransformReward(Counter(), lambda reward: np.array([reward, 0]))


@pytest.mark.parametrize(
    "make",
    [
        two_objectives,
        lambda: DummyVecEnv([two_objectives]),
        lambda: FORKED([two_objectives]),
        lambda: gym.wrappers.vector.TransformReward(gym.vector.SyncVectorEnv([Counter] * 2), np.diag),
    ],
)
def test_a_reward_of_several_numbers_is_refused_by_name(make):
    with contextlib.closing(make()) as env, pytest.raises(ValueError, match="reward must be one number"):
        DQN("MlpPolicy", env).learn(4)
