"""With no switch set, our DQN is SB3's."""

import inspect

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

import sb3_extra
from sb3_extra import DQN, PrioritizedReplayBuffer, Rainbow
from tests.envs import VECTOR, RandomEnv, policy_for, tiny, weights

LARGE_IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
SETTINGS = {"buffer_size": 200, "learning_starts": 10, "batch_size": 8, "target_update_interval": 12, "seed": 1}


def test_arguments_defaults_and_attributes():
    theirs, ours = ([(p.name, p.default) for p in inspect.signature(cls).parameters.values()] for cls in (sb3.DQN, DQN))
    assert ours[: len(theirs)] == theirs
    stock, model = (cls("MlpPolicy", "CartPole-v1", seed=3).learn(8) for cls in (sb3.DQN, DQN))
    assert [name for name in vars(stock) if not hasattr(model, name)] == []
    assert model.exploration_schedule(0.95) == stock.exploration_schedule(0.95)
    th.testing.assert_close(weights(model), weights(stock))


@pytest.mark.parametrize(
    ("space", "extra"),
    [
        (VECTOR, {"max_grad_norm": 0.05}),
        (VECTOR, {"n_steps": 3}),
        (VECTOR, {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}),
        (LARGE_IMAGE, {}),
        (spaces.Dict(image=LARGE_IMAGE, vector=VECTOR), {}),
    ],
)
def test_sb3s_files_load_and_give_sb3s_update(space, extra, tmp_path):
    stock = sb3.DQN(policy_for(space), make_vec_env(lambda: RandomEnv(space), 2), **SETTINGS, **extra).learn(48)
    stock.save(tmp_path / "model")
    stock.save_replay_buffer(tmp_path / "buffer")
    model = sb3_extra.load(tmp_path / "model", make_vec_env(lambda: RandomEnv(space), 2))
    model.load_replay_buffer(tmp_path / "buffer")
    model.set_logger(stock.logger)
    assert type(model) is DQN and model.num_timesteps == 48
    for seed in range(3):
        losses = []
        for each in (stock, model):
            np.random.seed(seed)
            each.train(1, 8)
            losses.append(each.logger.name_to_value["train/loss"])
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    th.testing.assert_close(weights(model), weights(stock), atol=2e-6, rtol=1e-4)
    assert model.learn(16, reset_num_timesteps=False).replay_buffer.size() == 32


def test_sb3s_buffer_gains_priorities_and_shared_frames(tmp_path):
    env = VecFrameStack(make_vec_env(lambda: RandomEnv(LARGE_IMAGE)), 4)
    stock = sb3.DQN("CnnPolicy", env, buffer_size=50).learn(40)
    stock.save_replay_buffer(tmp_path / "buffer")
    model = tiny(Rainbow, env)
    model.load_replay_buffer(tmp_path / "buffer")
    assert isinstance(model.replay_buffer, PrioritizedReplayBuffer) and model.replay_buffer.observations.store.n_used < 60
    np.testing.assert_array_equal(model.replay_buffer.next_observations[:40], stock.replay_buffer.next_observations[:40])


class Doubling(sb3.dqn.MlpPolicy):
    """A custom policy that was written for SB3."""

    def make_q_net(self):
        network = super().make_q_net()
        network.register_forward_hook(lambda _, __, values: 2 * values)
        return network


def test_a_custom_policy_for_sb3_trains():
    model = DQN(Doubling, RandomEnv(), double_q=True, **SETTINGS)
    before = weights(model)
    assert not before["q_net.q_net.0.weight"].equal(model.learn(32).q_net.q_net[0].weight)
    with pytest.raises(ValueError, match="`dueling` needs a policy"):
        DQN(Doubling, RandomEnv(), dueling=True)
