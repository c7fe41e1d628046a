import gymnasium as gym
import pytest
import torch as th
from gymnasium import spaces

from sb3_extra import SDAC
from sb3_extra.exploration.novelty import Novelty
from sb3_extra.sdac.sampling import draw_whole
from tests.envs import RandomEnv, tiny


def test_the_bonus_is_one_over_the_visits():
    visits = th.tensor([900, 90, 9, 1], dtype=th.int64)
    novelty, states = Novelty(1), th.tensor([[0.0], [9.0], [-7.0], [20.0], [33.0]])
    novelty(states[:4].repeat_interleave(visits, 0))
    mean = novelty.fit(1000, 3.0)
    bonuses, expected = novelty(states)[:, 0], 3 / (1 + th.cat([visits, th.zeros(1)]))
    assert (bonuses - bonuses[0]).tolist() == pytest.approx((expected - expected[0]).tolist(), rel=0.2)
    assert bonuses.sum().item() == pytest.approx(0, abs=1e-5) and mean == pytest.approx(3 * 3.4 / 1000, 0.1)


def test_the_bonus_fades_as_states_recur_and_favours_none_of_many_numbers():
    def spread(n_numbers, n_stored):
        th.manual_seed(0)
        novelty = Novelty(n_numbers)
        novelty(th.randn(5000, n_numbers))
        novelty.fit(n_stored, 1.0)
        return novelty(th.randn(1000, n_numbers)).std()

    assert spread(3, 100_000) < spread(3, 1000) / 10 and spread(50, 1000) < spread(3, 1000) / 5


def test_a_whole_draw_never_takes_a_bin_without_probability():
    probabilities, levels = th.tensor([0, 0.25, 0, 0.7499, 0]), th.tensor([1e-16, 0.25, 0.26, 1.0])
    assert draw_whole(probabilities.expand(4, 1, 5), levels[:, None])[:, 0].tolist() == [1, 1, 3, 3]


def test_an_offset_in_the_rewards_does_not_raise_the_bonus():
    def size(offset):
        env = gym.wrappers.TransformReward(RandomEnv(action_space=spaces.Box(-1, 1, (2,))), lambda reward: reward + offset)
        model = tiny(SDAC, env, shortcuts=False).learn(24)
        model.gamma = 0.5
        model.train(1)
        return model.policy.novelty.whitening.norm().item()

    assert size(1000) == pytest.approx(size(100), rel=0.01) != 0


@pytest.mark.parametrize("unit", [2**-10, 2**10])
def test_the_unit_of_the_rewards_changes_nothing(unit):
    def trained(factor):
        env = gym.wrappers.TransformReward(RandomEnv(action_space=spaces.Box(-1, 1, (2,))), lambda reward: factor * reward)
        return tiny(SDAC, env, shortcuts=False)

    plain, scaled = (trained(factor).learn(40) for factor in (1, unit))
    for model in (plain, scaled):
        model.set_random_seed(0)
        model.gamma = 0.9  # This fits the atoms and the bonus again.
        model.train(4)
    assert plain.policy.novelty.whitening.any()
    th.testing.assert_close(plain.critic.state_dict(), scaled.critic.state_dict())
