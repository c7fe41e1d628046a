import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_extra import A3C, StateDependentStdPolicy
from tests.envs import VECTOR, RandomEnv

BOUNDS = spaces.Box(np.float32([-1, 10]), np.float32([3, 11]))


def test_mean_and_spread_follow_the_formulas():
    policy, obs = StateDependentStdPolicy(VECTOR, BOUNDS, lambda _: 0.1, net_arch=[], log_std_init=-1), th.randn(5, 3)
    th.testing.assert_close(policy.get_distribution(0 * obs).distribution.stddev, th.full((5, 2), np.exp(-1) + 1e-4))
    for parameter in policy.parameters():
        parameter.data.normal_()
    normal = policy.get_distribution(obs).distribution
    th.testing.assert_close(normal.mean, th.tensor([1, 10.5]) + th.tensor([2, 0.5]) * policy.action_net(obs).tanh())
    th.testing.assert_close(normal.stddev, policy.std_net(obs).exp().log1p() + 1e-4)
    assert set(map(id, policy.optimizer.param_groups[0]["params"])) == set(map(id, policy.parameters()))


class Tightrope(gym.Env):
    """One step. State 0 pays for an action near 0.5, and state 1 pays the same for anything."""

    observation_space, action_space = spaces.Discrete(2), spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        return self.state, 0.0 if self.state else -4 * float(action[0] - 0.5) ** 2, True, False, {}


@pytest.mark.parametrize(
    ("algorithm", "extra"), [(A2C, {}), (A3C, {"n_workers": 1}), (PPO, {"n_epochs": 1, "batch_size": 32})]
)
def test_the_spread_narrows_only_where_it_must(algorithm, extra, tmp_path):
    settings = {"n_steps": 2, "learning_rate": 0.02, "ent_coef": 0.05, "normalize_advantage": False, "seed": 0, **extra}
    model = algorithm(StateDependentStdPolicy, make_vec_env(Tightrope, 16), policy_kwargs={"net_arch": [8]}, **settings)
    model.learn(3_200).save(tmp_path / "agent")
    normal = algorithm.load(tmp_path / "agent").policy.get_distribution(th.tensor([0, 1])).distribution
    assert normal.mean[0].item() == pytest.approx(0.5, abs=0.3)
    assert normal.stddev[0] < 0.3 and normal.stddev[1] > 2 * normal.stddev[0]


def test_it_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="bounded Box"):
        A2C(StateDependentStdPolicy, RandomEnv())
    with pytest.raises(ValueError, match="use_sde"):
        A2C(StateDependentStdPolicy, RandomEnv(action_space=BOUNDS), use_sde=True)
