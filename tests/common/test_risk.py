"""``cvar``, ``return_distribution`` and ``calibrate``, on problems whose answer is known."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.stats import norm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_extra
from sb3_extra import DQN, SDAC, Rainbow
from sb3_extra.rl import calibration, risk
from tests.envs import RandomEnv, tiny


@pytest.mark.parametrize("cvar", [0.01, 0.1, 0.37, 1.0])
def test_the_tails_mean_is_that_of_the_worst_samples(cvar):
    rng = np.random.default_rng(0)
    atoms, counts = np.linspace(-3, 5, 7), rng.multinomial(100, np.ones(7) / 7)
    samples = np.repeat(atoms, counts)
    expected = samples[: round(100 * cvar)].mean()
    assert risk.tail_mean(th.tensor(counts / 100), th.tensor(atoms), cvar).item() == pytest.approx(expected)
    assert risk.quantile_tail_mean(th.tensor(samples), cvar).item() == pytest.approx(expected)


def test_the_actors_gradient_is_that_of_the_expected_tail_plus_a_pull_towards_better_actions():
    th.manual_seed(0)
    returns, logits, legal = 3 * th.randn(4, 9), th.randn(4, requires_grad=True), th.tensor([True, True, True, False])
    logs = logits.masked_fill(~legal, -1e9).log_softmax(0)
    loss = risk.tail_loss(logs.expand(100_000, 1, 4), legal, 0.3, lambda bins: returns[bins[:, 0]])
    tails, chances = risk.tail_mean(returns.softmax(-1), th.linspace(0, 1, 9), 0.3), logs.exp()
    slow = -chances @ tails
    for other, first, second in itertools.product(range(3), repeat=3):
        gain = (tails[other] - (tails[first] + tails[second]) / 2).relu() * chances[first] * chances[second] / 3
        slow = slow - gain.detach() * logs[other]
    found, expected = (th.autograd.grad(each, logits, retain_graph=True)[0] for each in (loss, slow))
    assert th.dist(found, expected) < 0.03 * expected.norm()


def test_quantiles_survive_their_way_through_atoms():
    quantiles = np.array([[1], [3]]) * norm.ppf(at := risk.levels(50))
    atoms, pmf = risk.on_atoms(quantiles)
    np.testing.assert_allclose(pmf.sum(1), 1)
    np.testing.assert_allclose(risk.quantiles_of(atoms, pmf, at), quantiles, atol=atoms[1] - atoms[0])


# For each step and action: the usual reward, and that of every fourth time. The first step is a gamble either way.
PAYS = np.array([[(-2, -6), (0, -5)], [(0, 0), (3, -1)], [(0, 0), (2, -4)]])


class Bets(gym.Env):
    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self):
        self.made = np.zeros((3, 2), int)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return 0, {}

    def step(self, action):
        self.made[self.t, action] += 1
        reward, self.t = PAYS[self.t, action, int(self.made[self.t, action] % 4 == 0)], self.t + 1
        return self.t % 3, float(reward), self.t == 3, False, {}


def true_tail(actions, cvar):
    """Of the return from the last steps, by listing its equally likely outcomes."""
    pays = [PAYS[step - len(actions), action, [0, 0, 0, 1]] for step, action in enumerate(actions)]
    outcomes = sorted(map(sum, itertools.product(*pays)))
    return np.mean(outcomes[: round(cvar * len(outcomes))])


def best_by_own_tail(cvar):
    actions = []
    for _ in PAYS:
        actions = max([0, *actions], [1, *actions], key=lambda each: true_tail(each, cvar))
    return actions


def test_the_bets_tell_a_states_own_tail_from_the_episodes():
    assert [best_by_own_tail(cvar) for cvar in (1, 0.5, 0.25)] == [[1, 1, 1], [1, 1, 0], [1, 0, 0]]
    assert true_tail([1, 1, 0], 0.25) > true_tail([1, 0, 0], 0.25)


@pytest.mark.parametrize(
    ("cls", "settings", "cvar"),
    [(Rainbow, {}, 1.0), (Rainbow, {}, 0.5), (Rainbow, {"distribution": "quantile"}, 0.25), (SDAC, {}, 0.5), (SDAC, {}, 0.25)],
)
def test_each_state_chooses_by_its_own_tail(cls, settings, cvar, tmp_path):
    data = {
        "n_steps": 1,
        "tau": 1.0,
        "target_update_interval": 1,
        "learning_starts": 400,
        "learning_rate": 1e-2,
        "prioritized_replay": False,
        "gamma": 1.0,
    }
    model = cls("MlpPolicy", Bets(), cvar=cvar, seed=0, policy_kwargs={"net_arch": [32]}, **data | settings).learn(400)
    for rate in [1e-2] * 14 + [1e-3] * 6:
        model.learning_rate = rate
        model.train(25, 128)
        model._on_step()  # Moves Rainbow's target.
    model.save(tmp_path / "model")
    model = sb3_extra.load(tmp_path / "model", allow_pickle=False)
    assert model.predict(np.arange(3), deterministic=True)[0].tolist() == best_by_own_tail(cvar)
    # SDAC's critic follows an actor that keeps some entropy.
    slack = 1 if cls is SDAC else 0.5
    assert np.dot(*model.return_distribution(0, raw=True)) == pytest.approx(true_tail(best_by_own_tail(cvar), 1), abs=slack)


@pytest.mark.parametrize(("cls", "cvar", "message"), [(SDAC, 0, "cvar"), (Rainbow, 10, "cvar"), (DQN, 0.1, "Rainbow")])
def test_a_cvar_that_cannot_work_is_refused(cls, cvar, message):
    with pytest.raises(ValueError, match=message):
        cls("MlpPolicy", Bets(), cvar=cvar)


class Noise(Bets):
    """Each of the two steps pays 1000 + 100 * N(0, 1), whatever the action."""

    def step(self, action):
        self.t += 1
        return 1, 1000 + 100 * self.np_random.normal(), self.t == 2, False, {}


def test_calibration_gives_the_true_quantiles_whatever_the_critic_predicts(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_UPDATES", 300)
    env = VecNormalize(make_vec_env(Noise, 8), norm_obs=False)
    model = tiny(SDAC, env, gamma=0.5).learn(64)
    with pytest.raises(ValueError, match=r"not been calibrated.*calibrate\(\).*raw=True"):
        model.return_distribution(0)
    model.calibrate()
    model.save(tmp_path / "model")
    at = np.array([0.05, 0.5, 0.95])
    found = risk.quantiles_of(*sb3_extra.load(tmp_path / "model", allow_pickle=False).return_distribution(np.arange(2)), at)
    np.testing.assert_allclose(
        [norm.cdf(found[0], 1500, np.hypot(100, 50)), norm.cdf(found[1], 1000, 100)], [at, at], atol=0.04
    )
    with pytest.raises(ValueError, match="own action"):
        model.return_distribution(0, 1 - model.predict(0, deterministic=True)[0])
    for stale in (sb3_extra.load(tmp_path / "model", gamma=0.9), model.learn(64)):
        with pytest.raises(ValueError, match="has changed since"):
            stale.return_distribution(0)


@pytest.mark.parametrize("distribution", ["categorical", "quantile"])
def test_the_plots_axis_fits_the_mass(distribution):
    model, obs = tiny(Rainbow, RandomEnv(), distribution=distribution).learn(32), np.zeros(3, np.float32)
    if distribution == "categorical":
        model.q_net.q_net[-1].bias.data[3] += 30
    atoms, pmf = model.return_distribution(obs, raw=True)
    low, high = model.plot_distributions(obs).axes[0].get_xlim()
    inside = (atoms > low) & (atoms < high)
    assert pmf[inside].sum() > 0.99 and (inside.sum() <= 3 or distribution == "quantile")
