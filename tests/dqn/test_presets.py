"""The presets' defaults, and the switches that they rest on."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_extra import DQN, DoubleDQN, Rainbow
from sb3_extra.buffers import TransitionBuffer
from sb3_extra.dqn import MlpPolicy
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.exploration.counts import Counts
from sb3_extra.training.schedules import LinearDecay
from tests.envs import DICT, IMAGE, VECTOR, Counter, RandomEnv, policy_for, tiny

ATARI = spaces.Box(0, 255, (36, 40, 1), np.uint8)
ZERO = np.zeros(1, np.float32)
GREEDY = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0, "gradient_steps": 0}


def rainbow(space=VECTOR, cls=Rainbow, **settings):
    return cls(policy_for(space), RandomEnv(space), buffer_size=9, **settings)


@pytest.mark.parametrize(
    ("space", "rate", "budget"),
    [
        (VECTOR, 2e-3, 200_000),
        (spaces.Box(0, 1, (4, 100)), 2e-3, 200_000),
        (IMAGE, 1.5e-3, 500_000),
        (DICT, 1.5e-3, 500_000),
        (ATARI, 1.5e-3, 2_000_000),
    ],
)
def test_defaults_follow_the_observations(space, rate, budget):
    model = rainbow(space)
    assert (model.lr_schedule(1), model.default_timesteps, model.buffer_size) == (rate, budget, 9)


def test_a_budget_of_the_users_wins():
    class Brief(Rainbow):
        default_timesteps = 7

    assert (Rainbow.default_timesteps, rainbow(IMAGE, Brief).default_timesteps) == (200_000, 7)


def test_a_subclass_of_our_policy_gets_the_same_network_unless_it_builds_its_own():
    class Own(MlpPolicy):
        pass

    class Linear(MlpPolicy):
        def make_q_net(self):
            return nn.Linear(3, 3)

    assert not DoubleDQN(Linear, RandomEnv(), learning_starts=8).learn(64).normalize_returns

    def count(policy, **settings):
        return sum(isinstance(part, nn.LayerNorm) for part in Rainbow(policy, RandomEnv(), **settings).q_net.modules())

    assert [count("MlpPolicy"), count(Own), count(Own, layer_norm=False)] == [2, 2, 0]
    assert count("MlpPolicy", policy_kwargs={"net_arch": []}) == 0


class Lottery(Counter):
    """One step. Action 0 pays 1, and action 1 pays 20 every tenth time, all times ``unit``."""

    def __init__(self, unit=1.0):
        super().__init__(spaces.Discrete(2))
        self.unit, self.n_tickets = unit, 0

    def reset(self, *, seed=None, options=None):
        return ZERO, {}

    def step(self, action):
        self.n_tickets += int(action)
        return ZERO, self.unit * (20.0 * (self.n_tickets % 10 == 0) if action else 1.0), True, False, {}


def on_the_lottery(cls, unit=1.0, **settings):
    settings |= {"learning_starts": 400, "gradient_steps": 32, "policy_kwargs": {"net_arch": [32]}, "seed": 0}
    return cls("MlpPolicy", Lottery(unit), LinearDecay(0.03, 0), **settings).learn(800)


@pytest.mark.parametrize(("unit", "distribution"), [(1e-4, None), (1e4, None), (1e-4, "quantile")])
def test_a_preset_learns_the_mean_in_any_unit(unit, distribution):
    values = on_the_lottery(DoubleDQN, unit, distribution=distribution, advantage_learning=0).q_net(th.zeros(1, 1))
    assert (values[0] / unit).tolist() == pytest.approx([1, 2], abs=0.3)


def test_priorities_leave_the_chances_as_they_are():
    returns, chances = on_the_lottery(Rainbow).return_distribution(ZERO, 1, raw=True)
    assert chances[returns > 10].sum() == pytest.approx(0.1, abs=0.02)


def test_a_new_value_unit_keeps_the_values():
    model, obs = tiny(DoubleDQN, RandomEnv()).learn(32), th.randn(4, 3)
    before, size = model.q_net(obs), model.policy.unit.size.item()
    model.policy.unit.fit(0, 1000 * size, model.q_net.output_weights())
    assert model.policy.unit.size > 10 * size and th.allclose(model.q_net(obs), before, atol=1e-6)


def test_values_grow_as_fast_with_many_environments():
    def value(n_envs):
        env = make_vec_env(lambda: TransformObservation(Counter(), lambda obs: obs * 0, None), n_envs)
        model = DoubleDQN("MlpPolicy", env, 0.03, learning_starts=0, n_steps=1, policy_kwargs={"net_arch": [8]}, seed=0)
        return model.learn(640).q_net(th.zeros(1, 1)).max().item()

    assert 4 < value(1) == pytest.approx(value(64), rel=0.25)


@pytest.mark.parametrize("cls", [Rainbow, DoubleDQN])
def test_the_units_of_rewards_and_observations_change_nothing(cls):
    def values(factor, offset):
        env = TransformReward(RandomEnv(spaces.Box(-1, 1, (3,), np.float64)), lambda reward: reward * factor)
        model = tiny(cls, TransformObservation(env, lambda obs: obs + offset, None)).learn(96)
        return model.q_net(th.eye(3, dtype=th.float64) + offset).detach() / factor

    for units in ((1000, 0), (0.001, 500)):
        th.testing.assert_close(values(*units), values(1, 0), atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize(("settings", "least", "most"), [({}, 0.05, 0.3), ({"min_anneal_steps": 0}, 0.001, 0.02)])
def test_a_run_that_goes_on_still_explores(settings, least, most):
    env = RandomEnv(spaces.Box(0, 0, (1,)), spaces.Discrete(20))
    model = tiny(Rainbow, env, gradient_steps=0, untried_bonus=0, exploration_initial_eps=0.01, **settings).learn(24)
    model.burst_rate = 0.04  # Often enough to count
    model.learn(800, reset_num_timesteps=False)
    assert least < 1 - np.bincount(env.actions[200:]).max() / len(env.actions[200:]) < most


def test_the_learning_rate_falls_over_each_call():
    model, rates = tiny(DQN, RandomEnv(), learning_rate=LinearDecay(0.1, 0.02), learning_starts=0), []
    for calls in range(2):
        model.learn(32, lambda *_: rates.append(model.policy.optimizer.param_groups[0]["lr"]) or True, 4, "run", not calls)
    assert rates[8::8] == pytest.approx([0.08, 0.06, 0.04, 0.02, 0.08, 0.06, 0.04])


def test_a_return_ends_before_an_off_policy_action():
    buffer = TransitionBuffer(12, spaces.Discrete(9), spaces.Discrete(2), "cpu", n_envs=2, n_steps=3, gamma=0.5)
    for t in range(6):
        buffer.add(np.full(2, t), np.full(2, t + 1), np.zeros(2), np.ones(2), np.zeros(2), [{}, {}])
    buffer.mark_off_policy(np.array([4, 6]), th.tensor([True, False]))  # The first environment's steps 2 and 3.
    batch = buffer.transitions(np.array([0, 2, 4, 1]))
    assert batch.next_observations.ravel().tolist() == [2, 2, 5, 3]
    assert batch.rewards.ravel().tolist() == [1.5, 1, 1.75, 1.75]
    assert batch.discounts.ravel().tolist() == [0.25, 0.5, 0.125, 0.125]


class Corridor(Counter):
    """Three steps, at each of which action 1 pays 1."""

    observation_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return self.t, float(action), self.t == 3, False, {}


@pytest.mark.parametrize(("cut_returns", "expected"), [(True, [2, 3]), (False, [1, 2])])
def test_cut_returns_value_the_greedy_policy_from_random_play(cut_returns, expected):
    settings = {"learning_starts": 0, "batch_size": 64, "gradient_steps": 4, "target_update_interval": 16, "gamma": 1.0}
    settings |= {"learning_rate": LinearDecay(0.03, 0), "exploration_final_eps": 1.0, "loss": "mse"}
    model = tiny(DQN, Corridor(), n_steps=3, cut_returns=cut_returns, **settings).learn(600)
    assert model.q_net(th.tensor([0]))[0].tolist() == pytest.approx(expected, abs=0.2)


def test_each_action_is_soon_tried_where_an_observation_recurs():
    def n_tried(bonus):
        env = RandomEnv(spaces.Discrete(1), spaces.Discrete(10))
        tiny(DQN, env, untried_bonus=bonus, min_anneal_steps=1000, **GREEDY).learn(16)
        return len(np.unique(env.actions[:10]))

    assert (n_tried(0), n_tried(1.5)) == (1, 10)


def test_counts_tell_observations_and_dimensions_apart():
    counts, obs = Counts.none(ActionGrid(spaces.MultiDiscrete([2, 2]))), {"a": np.array([1, 1, 2]), "b": np.zeros((3, 2))}
    slots = counts.find(obs)
    assert counts.bonus(slots, 1.0) is None
    for _ in range(300):
        counts.add(slots[:1], np.array([[0, 1]]))
    tries = np.array([[[255, 0], [0, 255]]] * 2 + [[[0, 0], [0, 0]]])
    np.testing.assert_allclose(counts.bonus(counts.find(obs), 2.0), 2 / np.sqrt(tries + 0.1), rtol=1e-5)
