"""Gymnasium's ``VectorEnv``, in each of its autoreset modes."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import ClipReward, DictInfoToList, RecordEpisodeStatistics
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

from sb3_extra import DQN, REINFORCE, SDAC, Rainbow, resume
from sb3_extra.envs.idle import IDLE_KEY, TrueTransitions
from tests.envs import Counter, same_weights, tiny
from tests.saving.test_resume import crashed


class Ends(Counter):
    """Episodes of an odd length terminate, and the others are cut."""

    def step(self, action):
        obs, reward, _, ended, _ = super().step(action)
        return obs, reward, ended and self.length % 2 == 1, ended, {"t": self.t}


def around(wrapper):
    return lambda *args, **kwargs: wrapper(SyncVectorEnv(*args, **kwargs))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", [SyncVectorEnv, around(VectorWrapper), around(DictInfoToList), AsyncVectorEnv])
def test_only_true_transitions_are_stored(vector, mode):
    env = vector([partial(Ends, length=3), partial(Ends, length=4)], autoreset_mode=mode)
    model = DQN("MlpPolicy", env, buffer_size=100).learn(40)
    buffer = model.replay_buffer
    n_rows = buffer.size()
    assert n_rows >= 15 and {episode["r"] for episode in model.ep_info_buffer} == {3, 4}
    assert model._episode_num == len(model.ep_info_buffer)
    for column, length in enumerate((3, 4)):
        steps = np.arange(n_rows)
        batch = buffer.transitions(steps * 2 + column)
        assert batch.observations.ravel().tolist() == (1 + steps + steps // length).tolist()
        assert (batch.next_observations - batch.observations == 1).all() and (batch.rewards == 1).all()
        assert batch.dones.ravel().tolist() == ((steps % length == length - 1) & (length == 3)).tolist()
    env.close()


def test_gaps_close_in_order_however_far_one_environment_gets_ahead():
    rng, queue, rows = np.random.default_rng(0), TrueTransitions(), []
    idle = rng.random((200, 3)) < [0.5, 0.1, 0]
    for step, marks in enumerate(idle):
        infos = [{IDLE_KEY: True} if mark else {"step": step} for mark in marks]
        if (row := queue.next_row({"step": np.full(3, step)}, infos)) is not None:
            assert row[0]["step"].tolist() == [info["step"] for info in row[1]]
            rows.append(row[0]["step"])
    assert np.transpose(rows).tolist() == [np.flatnonzero(~column)[: (~idle[:, 0]).sum()].tolist() for column in idle.T]


@pytest.mark.parametrize("cls", [SDAC, REINFORCE])
def test_a_native_one_trains_and_is_evaluated(cls):
    model = cls("MlpPolicy", gym.make_vec("CartPole-v1", 4), seed=0).learn(200)
    assert min(episode["l"] for episode in model.ep_info_buffer) > 5
    assert min(evaluate_policy(model, model.env, 9, return_episode_rewards=True)[0]) > 5


@pytest.mark.filterwarnings("error:New episodes start")
@pytest.mark.parametrize("given_env", [True, False])
def test_a_resumed_run_keeps_the_transitions_that_were_waiting(given_env, tmp_path):
    make = partial(gym.make_vec, "CartPole-v1", 4)
    whole = tiny(Rainbow, make()).learn(600)
    resumed = resume(crashed(tiny(Rainbow, make()), tmp_path, 600, 500), make() if given_env else None)
    assert same_weights(resumed, whole) and np.array_equal(
        resumed.replay_buffer.observations, whole.replay_buffer.observations
    )


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_score_of_a_vector_wrapper_is_kept(mode):
    env = ClipReward(RecordEpisodeStatistics(SyncVectorEnv([Counter] * 2, autoreset_mode=mode)), 0, 0.1)
    assert DQN("MlpPolicy", env).learn(16).ep_info_buffer[0]["r"] == 7


@pytest.mark.parametrize("base_class", ["gymnasium", "stable_baselines3", "monitored"])
def test_supersuits_vectors(base_class):
    supersuit = pytest.importorskip("supersuit")
    agents = supersuit.pettingzoo_env_to_vec_env_v1(pair())
    env = supersuit.concat_vec_envs_v1(agents, 2, base_class=base_class.replace("monitored", "stable_baselines3"))
    model = DQN("MlpPolicy", VecMonitor(env) if base_class == "monitored" else env, seed=0).learn(28)
    batch = model.replay_buffer.sample(100)
    assert (batch.next_observations == batch.observations + 1).all() and not batch.dones.any()
    assert [episode["r"] for episode in model.ep_info_buffer] == [3] * 8


def pair():
    class Pair(pytest.importorskip("pettingzoo").ParallelEnv):
        """Both agents see the time, and are cut off after three steps."""

        metadata, render_mode, possible_agents = {}, None, ["a", "b"]

        def observation_space(self, agent):
            return Counter.observation_space

        def action_space(self, agent):
            return gym.spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.t, self.agents = -1, self.possible_agents
            return self.step({})[::4]

        def step(self, actions):
            self.t += 1
            outcomes = [(np.float32([self.t]), 1.0, False, self.t == 3, {}) for _ in self.agents]
            return tuple(dict(zip(self.agents, column, strict=True)) for column in zip(*outcomes, strict=True))

    return Pair()
