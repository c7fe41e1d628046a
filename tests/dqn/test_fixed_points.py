"""Each variant, on an MDP small enough to solve exactly."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.optimize import brentq
from scipy.special import log_softmax

from sb3_extra import DQN
from sb3_extra.fast.descent import move_target

GAMMA = 0.8
# For each state and action, the equally likely (next state, reward) pairs. None ends the episode.
OUTCOMES = [
    [[(None, 2.0), (None, 2.0)], [(1, 0.0), (1, 0.0)]],
    [[(0, -1.0), (0, -1.0)], [(2, 1.0), (2, 1.0)]],
    [[(None, 0.0), (None, 8.0)], [(None, 3.0), (None, 3.0)]],
]
OPTIMAL = [1, 1, 0]
RETURNS = [[[2], [0.8, 5.92]], [[-0.36, 3.736], [1, 7.4]], [[0, 8], [3]]]


class Small(gym.Env):
    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}


def fixed_point(munchausen=None):
    values = np.zeros((3, 2))
    for _ in range(500):
        bonus, future = np.zeros((3, 2)), values.max(1)
        if munchausen:
            scale, temperature = munchausen
            log_policy = log_softmax(values / temperature, axis=1)
            bonus = scale * np.clip(temperature * log_policy, -1, 0)
            future = (np.exp(log_policy) * (values - temperature * log_policy)).sum(1)
        targets = [
            [np.mean([r + (0 if s is None else GAMMA * future[s]) for s, r in pairs]) for pairs in row] for row in OUTCOMES
        ]
        values = bonus + targets
    return values


def trained(n_updates=500, **switches):
    """Train on a buffer that holds each outcome equally often. Episodes go on by the optimal policy for n-step returns."""
    policy_kwargs = {"net_arch": [32]}
    rate = switches.pop("rate", 0.03)
    model = DQN(
        "MlpPolicy", Small(), lambda left: rate * left, 999, gamma=GAMMA, policy_kwargs=policy_kwargs, seed=0, **switches
    )
    model.learn(0)
    for first_state, first_action, luck in np.ndindex(3, 2, 2):
        state, action = first_state, first_action
        while state is not None:
            following, reward = OUTCOMES[state][action][luck]
            model.replay_buffer.add(state, following or 0, action, reward, following is None, [{}])
            state, action = following, OPTIMAL[following or 0]
    for update in range(0, n_updates, 5):
        model._current_progress_remaining = model._annealing_remaining = 1 - update / n_updates
        model.train(5, 128)
        move_target(model.q_net, model.q_net_target, 0.5)
    assert model.predict(np.arange(3), deterministic=True)[0].tolist() == OPTIMAL
    return model


def values_of(model):
    return model.q_net(th.arange(3)).detach().numpy()


def test_the_listed_returns_are_those_of_the_optimal_values():
    np.testing.assert_allclose([[np.mean(returns) for returns in row] for row in RETURNS], fixed_point())


@pytest.mark.parametrize(
    "switches",
    [
        {},
        {"double_q": True},
        {"dueling": True},
        {"noisy": True},
        {"n_steps": 3},
        {"normalize_returns": True},
        {"prioritized_replay": True},
        {"double_q": True, "dueling": True, "noisy": True, "n_steps": 2, "prioritized_replay": True},
    ],
    ids=str,
)
def test_values_converge_to_the_optimal_ones(switches):
    np.testing.assert_allclose(values_of(trained(loss="mse", **switches)), fixed_point(), atol=0.2)


def test_advantage_learning_keeps_the_best_values_and_widens_the_gaps():
    best = fixed_point().max(1, keepdims=True)
    expected = best - (best - fixed_point()) / (1 - 0.6)
    np.testing.assert_allclose(values_of(trained(loss="mse", advantage_learning=0.6)), expected, atol=0.25)


@pytest.mark.parametrize("distribution", ["categorical", "quantile"])
def test_the_reported_returns_hold_no_widened_gap(distribution):
    model = trained(distribution=distribution, advantage_learning=0.6)
    reported = [model.return_distribution(np.arange(3), action, raw=True) for action in range(2)]
    means = np.transpose([pmfs @ returns for returns, pmfs in reported])
    assert (fixed_point() - values_of(model))[np.arange(3), 1 - np.array(OPTIMAL)].min() > 0.4
    np.testing.assert_allclose(means, fixed_point(), atol=0.2)


def test_munchausen_converges_to_its_own_fixed_point():
    expected = fixed_point((0.9, 0.5))
    assert np.abs(expected - fixed_point()).max() > 0.8
    np.testing.assert_allclose(values_of(trained(loss="mse", munchausen=True, munchausen_tau=0.5)), expected, atol=0.2)


def test_munchausen_has_the_same_mean_with_a_distribution():
    model = trained(distribution="categorical", munchausen=True, munchausen_tau=0.5)
    np.testing.assert_allclose(values_of(model), fixed_point((0.9, 0.5)), atol=0.25)


RAINBOW = {"double_q": True, "dueling": True, "noisy": True, "n_steps": 3, "prioritized_replay": True}


@pytest.mark.parametrize("switches", [{}, RAINBOW], ids=["alone", "rainbow"])
def test_categorical_converges_to_the_true_distribution(switches):
    model = trained(distribution="categorical", **switches)
    atoms, pmfs = model.policy.support.atoms.numpy(), model.q_net.outputs(th.arange(3)).softmax(-1).detach().numpy()
    for state, action in np.ndindex(3, 2):
        returns = RETURNS[state][action]
        for value in returns:
            assert pmfs[state, action, np.abs(atoms - value) < 0.5].sum() == pytest.approx(1 / len(returns), abs=0.06)


def test_quantiles_converge_to_the_fixed_point_of_the_quantile_huber_loss():
    levels, expected = (np.arange(4) + 0.5) / 4, np.zeros((3, 2, 4))

    def slope(guess, level, targets):
        return (np.abs(level - (targets < guess)) * np.clip(targets - guess, -1, 1)).sum()

    for _ in range(5):
        for state, action in np.ndindex(3, 2):
            pairs = OUTCOMES[state][action]
            targets = np.array([r + (np.zeros(4) if s is None else GAMMA * expected[s, OPTIMAL[s]]) for s, r in pairs])
            expected[state, action] = [brentq(slope, -20, 20, (level, targets)) for level in levels]
    # Huber's rounding pulls each quantile less than one unit in from the true ones, which are 0, 0, 8 and 8.
    assert np.abs(expected[2, 0] - [0, 0, 8, 8]).max() < 1
    quantiles = trained(distribution="quantile", n_atoms=4).q_net.outputs(th.arange(3)).detach()
    np.testing.assert_allclose(quantiles, expected, atol=0.3)


class Casino(gym.Env):
    """The first step pays nothing. In the second, each of 20 bets pays pure noise. Every true value is 0."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(20)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.betting = False
        return 0, {}

    def step(self, action):
        ended, self.betting = self.betting, True
        return 1, 3 * self.np_random.normal() * ended, ended, False, {}


def test_plain_dqn_overestimates_and_double_q_does_not():
    def bias(double_q):
        # Each round fits fresh bets, so the online network's errors are independent of the target's.
        rounds = dict.fromkeys(("buffer_size", "train_freq", "target_update_interval"), 160)
        settings = {
            "gradient_steps": 100,
            "batch_size": 128,
            "exploration_final_eps": 1.0,
            "learning_starts": 0,
            "loss": "mse",
        }
        model = DQN(
            "MlpPolicy", Casino(), 0.3, policy_kwargs={"net_arch": []}, double_q=double_q, seed=0, **rounds, **settings
        )
        return np.mean([model.learn(160, reset_num_timesteps=False).q_net(th.tensor([0])).mean().item() for _ in range(20)])

    assert bias(False) > 2 and abs(bias(True)) < 0.6
