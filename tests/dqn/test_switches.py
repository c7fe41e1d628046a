import io
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_extra import (
    DQN,
    DoubleDQN,
    DuelingDoubleDQN,
    DuelingDQN,
    FittedCNN,
    ImpalaCNN,
    PooledCNN,
    PrioritizedReplayBuffer,
    Rainbow,
    RenderedPixels,
    load,
)
from sb3_extra.buffers import tools
from sb3_extra.dqn.networks import Head, NoisyLinear
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.rl.returns import quantile_loss
from tests.dqn.helpers import loss_and_errors
from tests.envs import DICT, IMAGE, VECTOR, RandomEnv, has_trained, same_weights, tiny, weights

FLAGS = (False, True)
COMBINATIONS = [
    {"dueling": dueling, "noisy": noisy, "prioritized_replay": priorities, "n_steps": n_steps, **target, **head}
    for dueling, noisy, priorities, n_steps, target, head in itertools.product(
        FLAGS,
        FLAGS,
        FLAGS,
        (1, 3),
        ({}, {"double_q": True}, {"munchausen": True}),
        ({}, {"loss": "mse"}, {"distribution": "categorical", "n_atoms": 5}, {"distribution": "quantile", "n_atoms": 5}),
    )
]
SAMPLE = list(range(3, len(COMBINATIONS), 11))


def test_the_sample_has_every_pair_of_switches():
    def pairs(indices):
        return {pair for index in indices for pair in itertools.combinations(COMBINATIONS[index].items(), 2)}

    assert pairs(SAMPLE) == pairs(range(len(COMBINATIONS)))


@pytest.mark.parametrize("index", SAMPLE)
def test_a_combination_trains_saves_and_loads(index):
    space = (VECTOR, IMAGE, DICT, VECTOR, spaces.Discrete(4))[index % 5]
    actions = spaces.MultiDiscrete([2, 3]) if index % 7 < 3 else spaces.Discrete(3)
    extractor = {"cnn_output_dim": 4} if space is DICT else {"features_dim": 4} if space is IMAGE else {}
    env = make_vec_env(lambda: RandomEnv(space, actions), 2)
    model = tiny(DQN, env, policy_kwargs={"features_extractor_kwargs": extractor}, **COMBINATIONS[index])
    before = weights(model)
    model.learn(32).save(file := io.BytesIO())
    loaded, obs = load(file, allow_pickle=False), env.reset()
    assert has_trained(model, before) and same_weights(model, loaded)
    assert np.isfinite(model.logger.name_to_value["train/loss"])
    np.testing.assert_array_equal(loaded.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])


@pytest.mark.parametrize("double_q", FLAGS)
def test_the_branching_loss_against_a_loop(double_q):
    env = RandomEnv(action_space=spaces.MultiDiscrete([2, 4]))
    model = tiny(DQN, env, double_q=double_q, dueling=True, loss="mse", prioritized_replay=True, learning_rate=0.05).learn(64)
    batch, expected, errors = model.replay_buffer.sample(16), 0.0, []
    now, online, target = (
        network(obs).detach().split((2, 4), 1)
        for network, obs in (
            (model.q_net, batch.observations),
            (model.q_net, batch.next_observations),
            (model.q_net_target, batch.next_observations),
        )
    )
    for item in range(16):
        future = [target[d][item, (online if double_q else target)[d][item].argmax()] for d in range(2)]
        wanted = batch.rewards[item] + 0.99 * (1 - batch.dones[item]) * np.mean(future)
        gaps = th.cat([now[d][item, batch.actions[item, d]] - wanted for d in range(2)])
        expected += batch.weights[item].item() * gaps.square().mean().item() / 16
        errors.append(gaps.abs().mean())
    loss, actual_errors = loss_and_errors(model, batch)
    assert loss == pytest.approx(expected, rel=1e-5) and batch.weights.min() < 1
    np.testing.assert_allclose(actual_errors, errors, atol=1e-5)


def test_the_quantile_loss_is_sb3_contribs():
    quantiles, targets = 3 * th.randn(2, 6, 7)
    th.testing.assert_close(
        quantile_loss(quantiles[:, None], targets[:, None]).mean(), quantile_huber_loss(quantiles, targets)
    )


@pytest.mark.parametrize("sizes", [(2, 4), (3, 3)])
def test_dueling_values_average_to_the_value_head(sizes):
    model, obs = tiny(DQN, RandomEnv(action_space=spaces.MultiDiscrete(sizes)), dueling=True), th.randn(5, 3)
    means = [values.mean(1) for values in model.q_net(obs).split(sizes, 1)]
    th.testing.assert_close(means, [model.q_net.q_net(obs)[:, 0]] * 2)


def test_uneven_dimensions_take_the_weights_of_their_choices_alone():
    uneven, flat = (
        tiny(Rainbow, RandomEnv(action_space=each)) for each in (spaces.MultiDiscrete([9, 2, 2]), spaces.Discrete(13))
    )
    assert [part.shape for part in uneven.policy.parameters()] == [part.shape for part in flat.policy.parameters()]


def test_the_average_over_uneven_dimensions_against_a_loop():
    head = Head(ActionGrid(spaces.MultiDiscrete([2, 3])), None, 1.0)
    outputs, chances = th.randn(1, 5, 4), th.tensor([[[0.3, 0.7, 0], [0.2, 0.2, 0.6]]])
    expected = (chances[0, 0, :2] @ outputs[0, :2] + chances[0, 1] @ outputs[0, 2:]) / 2
    th.testing.assert_close(head.average(outputs, chances)[0], expected)


def test_noise_has_the_factorised_variance():
    th.manual_seed(0)
    layer, inputs = NoisyLinear(4, 300, 0.5), th.tensor([[1.0, -2.0, 0.0, 3.0]])
    # f(x) = sign(x) sqrt|x| of a standard normal has the variance sqrt(2 / pi).
    expected = 0.25**2 * (14 * 2 / np.pi + np.sqrt(2 / np.pi))
    draws = th.stack([layer(inputs, noisy=True) for _ in range(1000)])
    assert (draws - layer(inputs)).square().mean().item() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("space", [spaces.Discrete(1), IMAGE], ids=["one state", "image"])
def test_noise_is_on_while_collecting_and_off_when_deterministic(space):
    env = RandomEnv(spaces.Box(0, 0, (1,)) if space.shape == () else space)
    model = tiny(Rainbow, env, learning_starts=0, gradient_steps=0, burst_rate=0, noisy=True, noisy_std=3.0).learn(40)
    obs = env.reset()[0]
    assert len({int(action) for action in env.actions}) > 1 and len({int(model.predict(obs)[0]) for _ in range(30)}) > 1
    assert len({int(model.predict(obs, deterministic=True)[0]) for _ in range(30)}) == 1


def test_epsilon_is_drawn_for_each_row_and_has_an_evaluation_value():
    model, obs = tiny(DQN, RandomEnv(action_space=spaces.Discrete(10))), np.zeros((3000, 3), np.float32)
    best, model.exploration_rate = model.predict(obs[0], deterministic=True)[0], 0.5
    assert (model.predict(obs)[0] != best).mean() == pytest.approx(0.45, abs=0.03)
    model.exploration_eval_eps = 0.05
    assert (model.predict(obs)[0] != best).mean() == pytest.approx(0.045, abs=0.015)


def test_exponential_decay():
    model = tiny(DQN, RandomEnv(), exploration_decay="exponential", exploration_final_eps=0.01, exploration_fraction=0.5)
    assert [model.exploration_schedule(left) for left in (1, 0.75, 0.5, 0)] == pytest.approx([1, 0.1, 0.01, 0.01])


def test_epsilon_and_beta_go_on_through_a_second_learn():
    model, rates = tiny(DQN, RandomEnv(), exploration_fraction=1.0, prioritized_replay=True, priority_beta=0.4).learn(40), []
    model.learn(40, callback=lambda *_: rates.append(model.exploration_rate) or True, reset_num_timesteps=False)
    assert rates == pytest.approx([0.05] * 40) and model.replay_buffer.beta == 1


def test_presets_are_dqn_with_other_defaults():
    switches = [tiny(cls, RandomEnv()) for cls in (DoubleDQN, DuelingDQN, DuelingDoubleDQN, Rainbow)]
    assert [(model.double_q, model.dueling) for model in switches] == [
        (True, False),
        (False, True),
        (True, True),
        (True, True),
    ]
    rainbow = switches[-1]
    assert rainbow.burst_rate and rainbow.prioritized_replay and rainbow.n_steps > 1 and rainbow.distribution == "categorical"
    plain = Rainbow("MlpPolicy", RandomEnv(), 0.5, distribution=None, noisy=False, prioritized_replay=False, loss="mse")
    assert plain.learning_rate == 0.5 and plain.policy.support is None


@pytest.mark.parametrize("extractor", [FittedCNN, PooledCNN, ImpalaCNN])
@pytest.mark.parametrize("shape", [(10, 10, 4), (10, 10, 10), (4, 20, 24), (7, 7), (2, 2, 1), (84, 84, 4)])
def test_networks_fit_any_image(extractor, shape):
    env = RandomEnv(spaces.Box(0, 1, shape, bool))
    model = DQN("CnnPolicy", env, buffer_size=9, policy_kwargs={"features_extractor_class": extractor})
    assert model.q_net(th.ones(2, *shape)).shape == (2, 3)
    assert model.q_net.features_extractor.cnn[0].in_channels == {2: 1, 3: min(shape[0], shape[-1])}[len(shape)]


def test_pixels_from_any_environment(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    env = RenderedPixels(gym.make("CartPole-v1", render_mode="rgb_array"), size=(40, 60))
    frame = env.reset(seed=0)[0]
    expected = (env.render() @ [0.299, 0.587, 0.114]).reshape(40, 10, 60, 10).mean((1, 3))
    assert env.observation_space.contains(frame) and np.abs(frame[..., 0] - expected).max() <= 1
    assert tiny(Rainbow, VecFrameStack(make_vec_env(lambda: env), 4)).learn(24).observation_space.shape == (4, 40, 60)
    with pytest.raises(ValueError, match="rgb_array"):
        RenderedPixels(gym.make("CartPole-v1"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"munchausen": True, "double_q": True}, "munchausen.*double_q=False"),
        ({"loss": "mse", "distribution": "quantile"}, "Leave `loss` out"),
        ({"distribution": "c51"}, "distribution.*'categorical'"),
        ({"n_atoms": 11}, "n_atoms.*no effect"),
        ({"v_min": 0, "distribution": "quantile"}, "v_min.*no effect"),
        ({"noisy_std": 0.1}, "noisy_std.*no effect"),
        ({"munchausen_tau": 0.1}, "munchausen_tau.*no effect"),
        ({"priority_beta": 0.1}, "priority_beta.*no effect"),
        ({"exploration_decay": "exponential", "exploration_final_eps": 0}, "exploration_final_eps.*above 0"),
        ({"replay_buffer_class": PrioritizedReplayBuffer, "prioritized_replay": False}, "Leave one of them out"),
        ({"n_steps": 2, "replay_buffer_kwargs": {"n_steps": 3}}, "Give it once"),
        ({"policy_kwargs": {"activation_fn": "rellu"}}, "Did you mean 'relu'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        DQN("MlpPolicy", RandomEnv(), **settings)


def test_box_actions_point_to_sdac():
    with pytest.raises(AssertionError, match="SDAC"):
        Rainbow("MlpPolicy", "Pendulum-v1")


def test_a_run_that_would_outgrow_memory_is_refused_before_it_starts(monkeypatch):
    monkeypatch.setattr(tools, "_machine_memory", lambda: 100_000)
    model = tiny(DQN, RandomEnv(IMAGE)).learn(40)
    with pytest.raises(MemoryError, match="Set `buffer_size` to 90 or less"):
        model.learn(100)
    assert model.num_timesteps == 40
