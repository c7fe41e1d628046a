"""``cost_limit``: the multiplier alone, and then on a task whose best policy is known."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.env_util import make_vec_env

from sb3_extra import DQN, SDAC, Rainbow, ResumeCallback, load, resume
from sb3_extra.rl.multiplier import Multiplier
from tests.dqn.test_masks import Masked
from tests.envs import RandomEnv, same_weights, tiny
from tests.saving.test_resume import Crash


def control(limit, reward_unit=1.0, cost_unit=1.0):
    """A policy that lags behind λ, and whose mean cost is 20 / (1 + λ)². Returns that cost and λ after each episode."""
    multiplier, rng, followed, history = Multiplier(), np.random.default_rng(0), 0.0, []
    for _ in range(600):
        multiplier.see_steps([reward_unit] * 40, [0.5 * cost_unit] * 40)
        followed += 0.1 * (multiplier.weight * cost_unit / reward_unit - followed)
        cost = 20 / (1 + followed) ** 2
        multiplier.see_episode(cost * rng.gamma(25, 1 / 25) * cost_unit, 20, limit * cost_unit, 1)
        history.append((cost, followed))
    return np.transpose(history)


@pytest.mark.parametrize("limit", [0.2, 5, 15])
def test_the_cost_settles_just_under_the_limit(limit):
    costs = control(limit)[0][-200:]
    assert 0.93 * limit < costs.mean() < limit and costs.max() < 1.05 * limit


def test_a_limit_that_is_met_anyway_takes_no_reward():
    assert control(30)[1][-1] < 1e-6


def test_the_units_change_nothing():
    np.testing.assert_allclose(control(5, 1e4, 1e-3), control(5), rtol=1e-6)


PAYS, COSTS = (3, 1, 4, 2), (1, 2, 1, 3)


class Crossings(gym.Env):
    """At each of four crossings, action 1 takes a shortcut. It pays at once, and its cost comes with the next step."""

    observation_space, action_space = spaces.Discrete(10), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = self.owed = 0
        return 0, {}

    def step(self, action):
        cost, takes = self.owed, int(action) * (self.t < 4)
        pay, self.owed, self.t = takes * PAYS[self.t % 4], takes * COSTS[self.t % 4], self.t + 1
        return min(self.t, 4) * 2 + takes, float(pay), self.t == 5, False, {"cost": cost}


def test_learn_finds_the_best_return_within_the_limit():
    plans = [np.array(plan) for plan in itertools.product((0, 1), repeat=4)]
    best = max(plan @ PAYS for plan in plans if plan @ COSTS <= 2.5)
    model = Rainbow("MlpPolicy", Crossings(), learning_starts=300, cost_limit=2.5, seed=0, policy_kwargs={"net_arch": [32]})
    model.default_timesteps = 4000
    report = model.learn(progress_bar=False).report
    assert (report.score, report.cost) == (best, 2) and best < sum(PAYS)


class Costly(gym.Wrapper):
    def __init__(self, env, cost=None):
        super().__init__(env)
        self.cost = cost

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(np.sum(np.abs(action))) if self.cost is None else self.cost}


@pytest.mark.parametrize(("cls", "actions"), [(Rainbow, spaces.MultiDiscrete([2, 5])), (SDAC, spaces.Box(-1, 3, (2,)))])
def test_every_other_episode_is_the_deterministic_policys(cls, actions):
    env = make_vec_env(lambda: Costly(gym.wrappers.TimeLimit(RandomEnv(action_space=actions), 3)), 2)
    model = tiny(cls, env, cost_limit=1, burst_rate=1.0, normalize_observations=False).learn(32)
    model.change_settings(gradient_steps=0)
    seen = []

    def note(local, _):
        best = model.predict(model._last_obs, deterministic=True)[0]
        seen.extend(zip(model._cost_meter.is_greedy, np.isclose(best, local["actions"], atol=1e-5).all(1), strict=True))
        return True

    model._cost_meter.is_greedy = [True, False]
    model.learn(96, note, reset_num_timesteps=False)
    is_greedy, is_best = np.transpose(seen)
    assert is_best[is_greedy].all() and not is_best[~is_greedy].all() and 0.35 < is_greedy.mean() < 0.65


def test_masks_and_memory_and_a_zip(tmp_path):
    settings = {"learning_starts": 16, "batch_size": 8, "train_freq": 8, "sequence_length": 4, "burn_in": 2, "seed": 0}
    model = Rainbow("MlpLstmPolicy", Costly(Masked()), buffer_size=99, cost_limit=1, **settings).learn(64)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert model._multiplier.n_episodes and model._replay.cost_weight > 0
    assert (loaded.cost_limit, loaded._multiplier) == (1, model._multiplier)


def test_a_resumed_run_is_the_same_run(tmp_path):
    whole, cut = (tiny(Rainbow, Crossings(), cost_limit=1) for _ in range(2))
    whole.set_random_seed(0)
    whole.learn(120)
    cut.set_random_seed(0)
    with pytest.raises(ZeroDivisionError):
        cut.learn(120, [ResumeCallback(tmp_path, every_steps=32), Crash(80)])
    resumed = resume(tmp_path, Crossings())
    assert same_weights(resumed, whole) and resumed._multiplier == whole._multiplier


def test_the_critic_learns_from_the_reward_less_the_weighted_cost(monkeypatch):
    monkeypatch.setattr(Multiplier, "weight", 0.5)
    settings = {"cls": DQN, "learning_starts": 40, "gradient_steps": 5, "distribution": "categorical"}
    limited = tiny(env=Costly(RandomEnv(), 4.0), cost_limit=1, **settings).learn(48)
    assert same_weights(
        limited, tiny(env=TransformReward(RandomEnv(), lambda reward: np.float32(reward) - 2), **settings).learn(48)
    )


@pytest.mark.parametrize("env", [RandomEnv(), Costly(RandomEnv(), np.nan)])
def test_a_missing_or_bad_cost_is_an_error_at_the_first_step(env):
    model = tiny(Rainbow, env, cost_limit=1)
    with pytest.raises(ValueError, match="cost"):
        model.learn(32)
    assert model.num_timesteps <= 1


def test_a_log_with_costs_is_learned_from_but_not_offline():
    log = {"observations": np.arange(5) * 2, "actions": np.ones(5, int), "rewards": np.ones(5), "costs": np.ones(5)}
    log |= {"next_observations": np.arange(5) * 2 + 1, "terminals": np.arange(5) == 4}
    model = tiny(Rainbow, Crossings(), cost_limit=1).add_demonstrations(log)
    with pytest.raises(ValueError, match=r"cost_limit.*`learn`"):
        model.learn_offline(1)
    assert model.learn(48)._replay.cost_weight > 0
