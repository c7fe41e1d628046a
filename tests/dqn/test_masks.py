import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_extra import DQN, Rainbow, export
from sb3_extra.envs import adapter
from tests.dqn.helpers import loss_and_errors
from tests.envs import tiny


class Masked(gym.Env):
    """The observation is the mask. An illegal action is an error, and episodes end by a time limit."""

    def __init__(self, sizes=(4,)):
        self.sizes = sizes
        self.action_space = spaces.Discrete(sizes[0], start=3) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)
        self.observation_space = spaces.Box(0, 1, (sum(sizes),))

    def _draw(self):
        self.masks = [self.np_random.permutation(size) <= self.np_random.integers(size - 1) for size in self.sizes]
        return self.action_masks().astype(np.float32)

    def action_masks(self):
        return np.concatenate(self.masks)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._draw(), {}

    def step(self, action):
        assert all(mask[choice] for mask, choice in zip(self.masks, np.ravel(action - self.action_space.start), strict=True))
        self.t += 1
        return self._draw(), 1.0, False, self.t == 5, {}


@pytest.mark.parametrize("sizes", [(4,), (2, 5)])
@pytest.mark.parametrize(("cls", "switches"), [(DQN, {"munchausen": True}), (DQN, {}), (Rainbow, {})])
def test_no_masked_action_in_warm_up_training_or_evaluation(cls, switches, sizes, monkeypatch, capsys):
    monkeypatch.setattr(cls, "default_timesteps", 64)
    model = tiny(cls, make_vec_env(lambda: Masked(sizes), 2), **switches).learn()
    assert "scored 5" in capsys.readouterr().out and np.isfinite(model.logger.name_to_value["train/loss"])
    batch = model.replay_buffer.transitions(np.arange(64))
    assert batch.action_masks.equal(batch.observations > 0) and batch.next_action_masks.equal(batch.next_observations > 0)


@pytest.mark.parametrize("switches", [{}, {"double_q": True}, {"munchausen": True}])
def test_the_target_ignores_illegal_actions(switches):
    model = tiny(DQN, Masked(), **switches).learn(64)
    batch = model.replay_buffer.transitions(np.arange(64))
    batch = model.replay_buffer.transitions(np.flatnonzero(~batch.next_action_masks[:, 0] & ~batch.action_masks[:, 0]))
    before = loss_and_errors(model, batch)[0]
    for network in (model.q_net, model.q_net_target):
        network.q_net[-1].bias.data[0] += 100
    assert loss_and_errors(model, batch)[0] == before


def test_a_transition_whose_last_mask_is_hidden_is_left_out(monkeypatch):
    # As with SubprocVecEnv, whose environments are out of reach.
    monkeypatch.setattr(adapter, "record_last_masks", lambda env: None)
    model = tiny(DQN, DummyVecEnv([Masked]), prioritized_replay=True).learn(24)
    losses = [loss_and_errors(model, model.replay_buffer.transitions(np.array([row])))[0] for row in range(10)]
    assert [loss == 0 for loss in losses] == [False, False, False, False, True] * 2


def test_predict_and_export_obey_masks():
    model, masks = tiny(DQN, Masked(), exploration_final_eps=0.5).learn(24), np.eye(4, dtype=bool)
    obs = np.zeros((4, 4), np.float32)
    assert model.predict(obs, action_masks=masks)[0].tolist() == [3, 4, 5, 6]
    assert model.predict(obs[0], deterministic=True, action_masks=masks[2])[0] == 5
    assert export(model).module()(th.tensor(obs), th.tensor(masks)).tolist() == [3, 4, 5, 6]
    with pytest.raises(ValueError, match="action_masks="):
        model.predict(obs)


@pytest.mark.parametrize(
    ("mask", "message"), [([False] * 4, "environment 0 has no legal action"), ([True] * 3, "hold 4 booleans")]
)
def test_bad_masks(mask, message):
    model = tiny(DQN, env := Masked()).learn(8)
    with pytest.raises(ValueError, match=message):
        model.predict(np.zeros(4, np.float32), action_masks=mask)
    env._draw, env.action_masks = lambda: np.zeros(4, np.float32), lambda: mask
    with pytest.raises(ValueError, match=message):
        model.learn(8)
