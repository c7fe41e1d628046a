import re

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_extra import DQN, SDAC, Rainbow, load, resume
from sb3_extra.rl.imitation import conservative_loss, imitation_loss
from tests.envs import Counter, RandomEnv, has_trained, same_weights, tiny, weights
from tests.logged.helpers import logged, play
from tests.saving.test_resume import crashed


def test_the_losses_are_those_of_their_papers():
    th.manual_seed(0)
    values, bins, rows = 100 + th.randn(5, 2, 4), th.randint(3, (5, 2)), th.rand(5, 1)
    legal, temperature = th.tensor([True, True, True, False]).expand(5, 2, 4), 0.01 * values.mean()
    gaps = temperature * (values[..., :3] / temperature).logsumexp(-1) - values.gather(-1, bins[..., None])[..., 0]
    assert conservative_loss(values, legal, bins, rows, None) == pytest.approx((gaps * rows).mean().item(), rel=1e-3)
    labels = th.tensor([0.0, -0.5, -2.0]).softmax(0)
    loss = imitation_loss(th.tensor([[[0.5, 0.3, 0.2, 0.0]]]).log(), th.tensor([[0]]), th.ones(1, 1), ordered=True)
    assert loss == pytest.approx(-(labels @ th.tensor([0.5, 0.3, 0.2]).log()).item())


class Untried(gym.Env):
    """One step that costs something. Only actions 1 and 2 are in the log, and the cue says which is the cheaper."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, action_space, unit):
        self.action_space, self.unit, self.actions = action_space, unit, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return np.float32([500 + 100 * self.cue]), {}

    def step(self, action):
        self.actions.append(np.ravel(action)[0])
        return np.float32([0]), -self.unit * (1 + 3 * abs(self.actions[-1] - 1 - self.cue)), True, False, {}


@pytest.mark.parametrize(
    ("cls", "space", "unit", "settings"),
    [
        (SDAC, spaces.Discrete(5), 1000, {}),
        (Rainbow, spaces.Discrete(5), 0.001, {}),
        (DQN, spaces.Discrete(5), 1, {"normalize_observations": True}),
    ],
)
def test_offline_learning_picks_the_best_of_the_logged_actions_and_learn_goes_on_from_there(cls, space, unit, settings):
    rng, env = np.random.default_rng(0), Untried(space, unit)
    episodes = play(Untried(space, unit), 200, lambda _: rng.integers(1, 3))
    model = tiny(cls, env, batch_size=64, learning_rate=5e-3, policy_kwargs={"net_arch": [32, 32]}, **settings)
    model.add_demonstrations(episodes).learn_offline(300)
    assert model.predict(np.float32([[500], [600]]), deterministic=True)[0].tolist() == [1, 2]
    assert (model._n_updates, model.num_timesteps, env.actions) == (300, 0, [])
    model.learn(64)
    assert np.isin(env.actions, (1, 2)).mean() > 0.75


def test_offline_learning_stays_near_continuous_actions():
    space, rng = spaces.Box(-4, 6, (1,)), np.random.default_rng(0)
    episodes = play(Untried(space, 1), 200, lambda obs: np.float32(obs / 100 - 4 + rng.normal(0, 0.5)))
    model = tiny(SDAC, Untried(space, 1), batch_size=64, learning_rate=5e-3, policy_kwargs={"net_arch": [32, 32]})
    actions = model.add_demonstrations(episodes).learn_offline(300).predict(np.float32([[500], [600]]), deterministic=True)[0]
    np.testing.assert_allclose(actions.ravel(), [1, 2], atol=0.4)


@pytest.mark.parametrize(("settings", "n_logged"), [({}, 4), ({"share": 0.25}, 2)])
def test_demonstrations_keep_their_share_of_each_batch_while_the_buffer_wraps(settings, n_logged, monkeypatch):
    log = [[(np.float32([1e6]), 0, 1.0, np.float32([1e6]), True, False)] * 10]
    model = tiny(DQN, make_vec_env(Counter, 2), buffer_size=60, prioritized_replay=True)
    model.add_demonstrations([log[0][:4]], **settings).add_demonstrations([log[0][4:]])
    batches, update = [], model._update
    monkeypatch.setattr(model, "_update", lambda descents, batch: batches.append(batch) or update(descents, batch))
    model.learn(160)
    is_logged = [batch.observations == 1e6 for batch in batches]
    # The warm-up of 16 steps has become as many offline updates.
    assert [int(rows.sum()) for rows in is_logged[:16] + is_logged[-10:]] == [8] * 16 + [n_logged] * 10
    assert batches[0].imitation.min() == 1 and batches[-1].imitation == pytest.approx(is_logged[-1] * (10 / 70) ** 2)
    assert len(model.replay_buffer.priorities.ravel()) == 60 and len(logged(model).rewards) == 10


def test_a_buffer_that_was_filled_by_hand_serves_offline(capsys):
    model = tiny(Rainbow, RandomEnv(), verbose=1)
    with pytest.raises(ValueError, match="add demonstrations"):
        model.learn_offline(1)
    for _ in range(20):
        model.replay_buffer.add(np.zeros((1, 3)), np.zeros((1, 3)), np.array([2]), -np.ones(1), np.ones(1), [{}])
    assert model.learn_offline(60).predict(np.zeros(3), deterministic=True)[0] == 2
    assert re.search(r"n_updates +\| 60 ", capsys.readouterr().out)


def test_demonstrations_go_with_hindsight_and_with_masks():
    class Masked(RandomEnv):
        def action_masks(self):
            return [True, True, False]

    for cls, env, settings in ((SDAC, BitFlippingEnv(3), {"replay_buffer_class": HerReplayBuffer}), (Rainbow, Masked(), {})):
        model = tiny(cls, env, **settings).add_demonstrations(play(env, 3, lambda _: 1)).learn_offline(2)
        before = weights(model)
        assert has_trained(model.learn(48), before)


def test_a_policy_with_memory_takes_whole_batches_from_each_buffer_in_turn(monkeypatch):
    model = DQN("MlpLstmPolicy", RandomEnv(), batch_size=8, learning_starts=0, policy_kwargs={"lstm_hidden_size": 4}, seed=0)
    kinds, update = set(), model.add_demonstrations(play(RandomEnv(), 3))._update
    monkeypatch.setattr(
        model, "_update", lambda descents, batch: kinds.add(batch.imitation is None) or update(descents, batch)
    )
    model.learn(64)
    assert kinds == {True, False}


@pytest.mark.parametrize("cls", [SDAC, Rainbow])
def test_a_logged_sequence_starts_from_what_the_policy_recalls_of_its_episode(cls):
    episodes, sizes = play(RandomEnv(), 4), {"lstm_hidden_size": 4, "net_arch": [8]}
    model = cls("MlpLstmPolicy", RandomEnv(), batch_size=8, learning_rate=0.05, policy_kwargs=sizes, seed=0)
    log = model.add_demonstrations(episodes).learn_offline(2)._replay.demonstrations
    expected, before, policy = [], log.buffer.memory_states, model.policy
    for episode in episodes:
        state = None
        for obs, *_ in episode:
            expected.append(np.zeros(8) if state is None else np.ravel(state))
            with th.no_grad():
                state = policy.in_context(th.tensor(obs[None]), state, None, policy.collecting_network)[1]
    model.train(max(map(len, episodes)))
    np.testing.assert_allclose(log.buffer.memory_states[: len(expected), 0], expected, atol=1e-5)
    assert not np.allclose(before[: len(expected), 0], expected, atol=1e-3)


@pytest.mark.parametrize("cls", [SDAC, Rainbow])
def test_demonstrations_are_part_of_a_checkpoint(cls, tmp_path):
    def make():
        return tiny(cls, RandomEnv()).add_demonstrations(play(RandomEnv(), 4), share=0.3)

    assert same_weights(resume(crashed(make(), tmp_path, 64, 50)), make().learn(64))


@pytest.mark.parametrize("cls", [SDAC, DQN, Rainbow])
def test_a_loaded_model_goes_on_from_its_own_policy(cls, tmp_path):
    space = spaces.Discrete(20)
    model = tiny(cls, Untried(space, 1), learning_rate=0.02, learning_starts=100)
    model.add_demonstrations(play(Untried(space, 1), 20, lambda _: 7)).learn_offline(100)
    model._is_informed = False  # As if it had learnt online.
    model.save(tmp_path / "model")
    with pytest.warns(UserWarning, match="`add_demonstrations` again"):
        load(tmp_path / "model", env := Untried(space, 1)).learn(96)
    assert np.mean(np.equal(env.actions, 7)) > 0.7
    if cls is DQN:
        load(tmp_path / "model", env := Untried(space, 1), exploration_initial_eps=1.0).learn(96)
        assert np.mean(np.equal(env.actions, 7)) < 0.3
