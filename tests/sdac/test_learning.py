"""Problems with a known answer."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.envs import TrapCheese
from sb3_extra import SDAC
from tests.envs import Counter

SMALL = {"policy_kwargs": {"net_arch": [32, 32]}, "learning_rate": 3e-3, "learning_starts": 200, "seed": 0}
ZERO = np.zeros(1, np.float32)


def cheese(change):
    return gym.wrappers.TransformReward(TrapCheese(), change)


def mass_near(model, value, width, action=None):
    returns, probabilities = model.return_distribution(ZERO, action, raw=True)
    return probabilities[np.abs(returns - value) < width].sum()


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (0.01, 0), (1000, 0), (1, -5), (1, 5)])
def test_trap_cheese_and_its_distribution_in_any_units(factor, offset):
    model = SDAC("MlpPolicy", cheese(lambda reward: factor * (reward + offset)), **SMALL).learn(1000)
    assert abs(model.predict(ZERO, deterministic=True)[0][0]) >= 0.9
    actions, probabilities = model.action_probabilities(ZERO)
    assert probabilities[np.abs(actions) >= 0.9].sum() > 0.9
    for outcome in (0, 1):
        assert mass_near(model, factor * (outcome + offset), 0.3 * factor) == pytest.approx(0.5, abs=0.15)
    assert mass_near(model, factor * (offset - 1), 0.3 * factor, action=[0.0]) > 0.9


def test_returns_are_in_the_tasks_units_behind_vec_normalize(tmp_path):
    env = VecNormalize(make_vec_env(lambda: cheese(lambda reward: 100 * reward)), norm_obs=False)
    SDAC("MlpPolicy", env, **SMALL).learn(1600).save(tmp_path / "model")
    returns, probabilities = SDAC.load(tmp_path / "model").return_distribution(ZERO, raw=True)
    assert returns @ probabilities == pytest.approx(50, abs=10)


def test_a_rare_reward_is_found():
    class Needle(TrapCheese):
        def step(self, action):
            return ZERO, 0.001 * (action[0] == -1), True, False, {}

    assert SDAC("MlpPolicy", Needle(), **SMALL).learn(1000).predict(ZERO, deterministic=True)[0] < -0.99


@pytest.mark.parametrize(("terminates", "bonus", "expected"), [(False, 0, 5.0), (True, 0, 1.8), (True, 10, 9.8)])
def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(terminates, bonus, expected):
    class TwoSteps(Counter):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0] * 0, {}

        def step(self, action):
            ended = super().step(action)[3]
            return ZERO + (self.t % 2), 1.0, ended and terminates, ended and not terminates, {}

    model = SDAC("MlpPolicy", TwoSteps(length=2), gamma=0.8, tau=0.2, terminal_bonus=bonus, **SMALL).learn(1000)
    returns, probabilities = model.return_distribution(ZERO, raw=True)
    assert returns @ probabilities == pytest.approx(expected, rel=0.06)


def test_uneven_multi_discrete_choices():
    class Combination(TrapCheese):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.MultiDiscrete([2, 5, 3], start=[0, -2, 7])

        def step(self, action):
            return ZERO, float((action == [1, -1, 7]).sum()), True, False, {}

    model = SDAC("MlpPolicy", Combination(), **SMALL).learn(800)
    assert model.predict(ZERO, deterministic=True)[0].tolist() == [1, -1, 7]
    probabilities = model.action_probabilities(ZERO)[1]
    assert probabilities[0, 2:].sum() == probabilities[2, 3:].sum() == 0


def test_a_mixed_action_finds_the_tool_and_its_force():
    class Tools(TrapCheese):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Dict(tool=spaces.Discrete(3), force=spaces.Box(0, 300, (1,)))

        def step(self, action):
            return ZERO, (action["tool"] == 1) - abs(action["force"][0] - 210) / 100, True, False, {}

    action = SDAC("MlpPolicy", Tools(), **SMALL).learn(800).predict(ZERO, deterministic=True)[0]
    assert action["tool"] == 1 and action["force"][0] == pytest.approx(210, abs=20)


def test_hindsight_solves_bit_flipping():
    env = make_vec_env(lambda: BitFlippingEnv(n_bits=6, continuous=False, max_steps=6), seed=0)
    model = SDAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, gamma=0.9, **SMALL).learn(3000)
    assert model.n_steps == 1
    returns, _ = evaluate_policy(model, env, 30, return_episode_rewards=True)
    assert np.mean(np.array(returns) > -6) > 0.8


def test_hand_set_ends_that_lose_mass_are_reported():
    with pytest.warns(UserWarning, match="v_min.*v_max"):
        model = SDAC("MlpPolicy", cheese(lambda reward: 50 * reward), v_min=-1, v_max=1, **SMALL).learn(1300)
    assert model.policy.support.ends.tolist() == [-1, 1]
    assert model.logger.name_to_value["train/clamped_mass"] > 0.3
