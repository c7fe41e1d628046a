"""Gymnasium's ``VectorEnv``, in each of its autoreset modes."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_extra import DQN, REINFORCE, SDAC, Rainbow, resume
from sb3_extra.common.envs.idle import IDLE_KEY, TrueTransitions
from sb3_extra.common.evaluation.playing import player, reward_threshold
from tests.envs import Counter, same_weights, tiny
from tests.saving.test_resume import crashed


class Ends(Counter):
    """Episodes of an odd length terminate, and the others are cut."""

    def step(self, action):
        obs, reward, _, ended, _ = super().step(action)
        return obs, reward, ended and self.length % 2 == 1, ended, {"t": self.t}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", [SyncVectorEnv, lambda *a, **k: VectorWrapper(SyncVectorEnv(*a, **k)), AsyncVectorEnv])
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
    assert reward_threshold(model.env) == 475 and min(episode["l"] for episode in model.ep_info_buffer) > 5
    with player(model, 0, False) as play:
        returns, lengths = play(9)
    assert returns == lengths and len(returns) == 9 and min(returns) > 5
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
