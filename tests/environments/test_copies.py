"""A copy has the changes that were made after ``make``, and shares nothing with its original."""

import itertools
import pickle
import threading

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium.utils import EzPickle
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

from sb3_extra import A3C, DQN, REINFORCE
from sb3_extra.common.envs.copies import CopyError, checked_copy, dumps
from sb3_extra.common.evaluation.playing import copy_for_evaluation
from tests.envs import Counter, tiny


def trajectory(env):
    env.action_space.seed(0)
    return np.array([env.reset(seed=0)[0], *(env.step(env.action_space.sample())[0] for _ in range(5))])


@pytest.mark.parametrize(
    ("package", "name", "change"),
    [
        ("mujoco", "Hopper-v5", lambda core: core.model.body_mass.__imul__(3)),
        ("Box2D", "LunarLander-v3", lambda core: setattr(core, "gravity", -2.0)),
        ("Box2D", "BipedalWalker-v3", lambda core: setattr(core.world, "gravity", (0, -2))),
    ],
)
def test_a_changed_simulator_behaves_alike_in_its_copies(package, name, change):
    pytest.importorskip(package)
    env = gym.make(name)
    change(env.unwrapped)
    expected = trajectory(env)
    assert not np.allclose(expected, trajectory(gym.make(name)), atol=1e-3)
    for clone in (checked_copy(env), pickle.loads(dumps(env))):
        np.testing.assert_allclose(trajectory(clone), expected, atol=1e-3)


class Client(Counter, EzPickle):
    ids = itertools.count()

    def __init__(self):
        Counter.__init__(self)
        EzPickle.__init__(self)
        self.client_id, self.lock = next(self.ids), threading.Lock()


def test_a_rebuilt_environment_keeps_its_own_connection():
    env = Client()
    env.length = 3
    clone = checked_copy(env)
    assert clone.length == 3 and clone.client_id != env.client_id and clone.lock is not env.lock


class Forgetful:
    mass = 1.0

    def __reduce__(self):
        return Forgetful, ()


@pytest.mark.parametrize("make", [Counter, Client])
def test_a_part_that_forgets_is_found(make):
    env = make()
    env.body = Forgetful()
    env.body.mass = 2.0
    with pytest.raises(CopyError, match="Pass a function"):
        dumps(env)


def test_usual_libraries_pass_the_check():
    env = Counter()
    env.prices, env.net, env.rng = (
        pd.DataFrame({"a": [1.0, np.nan], "b": ["x", "y"]}),
        th.nn.Linear(2, 2),
        np.random.default_rng(),
    )
    env.prices.loc[0, "a"], env.prices["b"].iloc[1]
    assert checked_copy(env).prices.equals(env.prices)


def test_a_function_that_reads_the_environment_reads_the_copy():
    core = Counter()
    clone = checked_copy(gym.wrappers.TransformReward(core, lambda _: core.count))
    clone.reset()
    assert clone.step(0)[1] == 2 and core.count == 0


def test_a_function_makes_the_copy_which_gets_the_later_changes():
    made = []

    def make():
        made.append(env := Counter())
        env.lock, env.port, env.made = threading.Lock(), len(made), made
        return gym.wrappers.NormalizeObservation(env)

    model = REINFORCE("MlpPolicy", make).learn(8)
    made[0].length = 3
    statistics = [env.get_attr("obs_rms")[0] for env in (model.env, copy_for_evaluation(model))]
    assert [(env.port, env.length) for env in made] == [(1, 3), (2, 3)] and made[1].made is made
    assert statistics[0] is not statistics[1] and statistics[0].mean == statistics[1].mean > 0


def test_a_function_that_returns_one_instance_is_not_evaluated_in_it():
    env = Counter()
    assert copy_for_evaluation(DQN("MlpPolicy", lambda: env)).envs[0].unwrapped is not env


def test_workers_that_make_their_own_get_the_later_changes():
    model, lengths = A3C("MlpPolicy", Counter, n_workers=1, n_steps=8), set()
    model.env.envs[0].unwrapped.length = 3
    watch = ConvertCallback(lambda seen, _: lengths.update(i["episode"]["l"] for i in seen["infos"] if "episode" in i) or True)
    model.learn(16, watch)
    assert lengths == {3}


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


@pytest.mark.parametrize(
    "make",
    [
        lambda: VecMonitor(DummyVecEnv([OneArray])),
        lambda: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([OneArray], copy=False)),
    ],
)
def test_a_reused_array_is_not_stored_by_reference(make):
    batch = DQN("MlpPolicy", make(), buffer_size=50).learn(24).replay_buffer.sample(200)
    assert set((batch.next_observations - batch.observations).flatten().tolist()) == {1}


def test_a_reused_array_in_another_process_is_named():
    env = SubprocVecEnv([OneArray], "fork")
    with pytest.warns(UserWarning, match="same array"):
        tiny(DQN, env).learn(16)
    env.close()
