"""A second environment is made only where that is harmless, and then has the changes that were made after ``make``."""

import itertools
import pickle
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils import EzPickle
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_extra.envs.adapter import vectorize
from sb3_extra.envs.copies import dumps, second_env
from sb3_extra.envs.layers import member_view
from tests.envs import Counter


def trajectory(env):
    env.seed(0), env.action_space.seed(0)
    return np.array([env.reset(), *(env.step(np.array([env.action_space.sample()]))[0] for _ in range(5))])


@pytest.mark.parametrize(
    ("package", "name", "change"),
    [
        ("gymnasium", "CartPole-v1", lambda core: setattr(core, "force_mag", 3.0)),
        ("mujoco", "Hopper-v5", lambda core: core.model.body_mass.__imul__(3)),
        ("Box2D", "LunarLander-v3", lambda core: setattr(core, "gravity", -2.0)),
        ("Box2D", "BipedalWalker-v3", lambda core: setattr(core.world, "gravity", (0, -2))),
    ],
)
def test_a_changed_simulator_behaves_alike_in_its_copy(package, name, change):
    pytest.importorskip(package)
    env = vectorize(name)
    change(env.envs[0].unwrapped)
    expected = trajectory(env)
    assert not np.allclose(expected, trajectory(vectorize(name)), atol=1e-3)
    np.testing.assert_allclose(trajectory(second_env(env)), expected, atol=1e-3)


@pytest.mark.parametrize(
    "source",
    [
        Counter,
        lambda: gym.wrappers.TransformAction(gym.make("CartPole-v1"), lambda action: action, None),
        lambda: gym.make("CartPole-v1", render_mode="human"),
        lambda: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([Counter])),
    ],
)
def test_the_users_own_code_gets_no_copy(source):
    assert second_env(vectorize(source)) is None


def test_a_copy_is_of_one_member_and_shares_nothing(tmp_path):
    env = VecFrameStack(VecNormalize(make_vec_env("Pendulum-v1", 3, monitor_dir=tmp_path)), 2)
    env.envs[2].unwrapped.g = 1.0
    env.reset()
    copy, count = second_env(env, 2), env.obs_rms.count
    assert copy.obs_rms.count == count and copy.get_attr("g") == [1.0] and copy.get_attr("results_writer") == [None]
    assert trajectory(copy).shape == (6, 1, 6) and env.obs_rms.count == count


def test_a_view_steps_one_member_in_its_own_process():
    env = VecFrameStack(SubprocVecEnv([Counter] * 2, "fork"), 2)
    assert trajectory(member_view(env, 1))[-1].tolist() == [[5, 6]] and env.get_attr("count") == [0, 6]
    env.close()


class Client(Counter, EzPickle):
    ids = itertools.count()

    def __init__(self):
        Counter.__init__(self)
        EzPickle.__init__(self)
        self.client_id, self.lock = next(self.ids), threading.Lock()


def test_a_rebuilt_environment_keeps_its_own_connection():
    env = Client()
    env.length = 3
    copy = pickle.loads(dumps(env))
    assert copy.length == 3 and copy.client_id != env.client_id and copy.lock is not env.lock
