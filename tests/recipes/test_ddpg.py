"""Decaying noise, the critic's own learning rate, and the recipe for a smoothed and delayed DDPG."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, DDPG, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env

from sb3_extra import CriticLearningRate, DecayingActionNoise
from tests.envs import RandomEnv


def make(algorithm, n_envs=1, **settings):
    env = make_vec_env(lambda: RandomEnv(action_space=spaces.Box(-1, 1, (400,))), n_envs)
    kwargs = {"net_arch": [4]} | settings.pop("policy_kwargs", {})
    return algorithm("MlpPolicy", env, buffer_size=200, batch_size=4, policy_kwargs=kwargs, seed=0, **settings)


@pytest.mark.parametrize("algorithm", [DDPG, TD3])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_noise_decays_to_its_floor_across_episodes_calls_and_a_zip(algorithm, n_envs, tmp_path):
    noise = DecayingActionNoise(np.zeros(400), sigma=0.2, final_sigma=0.02, decay_steps=30)
    model = make(algorithm, n_envs, action_noise=noise, learning_starts=0, gradient_steps=0)
    for parameter in model.actor.parameters():
        parameter.data.zero_()  # So that an action is its noise.
    env = model.learn(20 * n_envs).get_env()
    model.save(tmp_path / "agent")
    algorithm.load(tmp_path / "agent", env).learn(20 * n_envs, reset_num_timesteps=False)
    actions = np.array(env.get_attr("actions"))
    expected = np.interp(np.arange(40), [0, 30], [0.2, 0.02])
    np.testing.assert_allclose(actions.std(axis=2), np.tile(expected, (n_envs, 1)), rtol=0.15)
    assert len(np.unique(actions[:, 0, 0])) == n_envs


def test_each_dimension_has_its_own_sigma():
    noise = DecayingActionNoise([0, 5], [0.4, 0], [0.2, 0], decay_steps=2)
    assert noise()[1] == 5
    np.testing.assert_allclose(noise.sigma, [0.3, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0], 0.1, 0.2, 5), "final_sigma"),
        (([0], np.inf, 0.2, 5), "finite"),
        (([0], 0.2, 0.1, 0), "decay_steps"),
        ((0, 0.2, 0.1, 5), "each action dimension"),
        (([0, 0], [0.2] * 3, 0.1, 5), "shape"),
    ],
)
def test_bad_noise(arguments, message):
    with pytest.raises(ValueError, match=message):
        DecayingActionNoise(*arguments)


def largest_changes(model, steps, callback=None):
    before = [network.parameters_to_vector() for network in (model.actor, model.critic)]
    model.learn(steps, callback)
    return [
        np.abs(net.parameters_to_vector() - old).max() for net, old in zip((model.actor, model.critic), before, strict=True)
    ]


@pytest.mark.parametrize(("algorithm", "settings"), [(DDPG, {}), (TD3, {"policy_delay": 1}), (SAC, {})])
def test_the_critic_has_its_own_rate(algorithm, settings):
    # Adam's first step moves a weight by its learning rate.
    model = make(algorithm, learning_rate=1e-4, learning_starts=4, policy_kwargs={"activation_fn": th.nn.Tanh}, **settings)
    assert largest_changes(model, 5, CriticLearningRate(1e-2)) == pytest.approx([1e-4, 1e-2], rel=0.02)
    assert largest_changes(model, 5)[1] < 2e-4


def test_the_critics_schedule_stops_at_zero():
    model = make(DDPG, learning_starts=0, train_freq=8)
    assert largest_changes(model, 5, CriticLearningRate(lambda remaining: remaining))[1] == 0


def test_a_model_without_such_a_critic_is_refused():
    with pytest.raises(ValueError, match="A2C has no such critic"):
        A2C("MlpPolicy", RandomEnv()).learn(1, CriticLearningRate(0.1))


def test_td3_with_one_critic_and_neither_trick_is_ddpg():
    plain = {"policy_delay": 1, "target_noise_clip": 0.0}
    variants = [(DDPG, {}), (TD3, plain), (TD3, plain | {"policy_delay": 2}), (TD3, plain | {"target_noise_clip": 0.5})]
    ddpg, td3, delayed, smoothed = (
        make(algorithm, learning_starts=4, policy_kwargs={"n_critics": 1}, **settings).learn(10).policy.parameters_to_vector()
        for algorithm, settings in variants
    )
    assert np.array_equal(td3, ddpg) and not np.array_equal(delayed, ddpg) and not np.array_equal(smoothed, ddpg)
