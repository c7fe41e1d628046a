import numpy as np
import pytest
import torch as th

from sb3_extra.rl.support import Support, episode_returns, return_range


def episodes(rewards, length, time_limit=False):
    rewards = np.asarray(rewards, np.float32)[:, None]
    dones = (np.arange(len(rewards)) % length == length - 1)[:, None]
    return rewards, dones, dones & time_limit, 0.99


def test_returns_come_oldest_first_and_leave_out_episodes_that_still_run():
    rewards = np.array([[1.0, 10], [2, 20], [4, 40], [8, 80]])
    dones = np.array([[0, 0], [1, 0], [0, 1], [0, 0]])
    assert episode_returns(rewards, dones, 0 * dones, 0.5).tolist() == [2, 30, 2, 40, 40]


@pytest.mark.parametrize("time_limit", [False, True])
def test_an_unfinished_episode_does_not_move_the_range(time_limit):
    ranges = {return_range(*episodes(np.ones(n), 5, time_limit)) for n in range(500, 505)}
    assert len(ranges) == 1
    assert ranges.pop()[1] == pytest.approx(100 if time_limit else 1.2 * 4.901, rel=1e-3)


def test_an_episode_that_outlasts_the_others_widens_the_range_by_degrees():
    rewards, dones, timeouts, gamma = episodes(np.ones(506), 5)
    dones[500:] = False
    assert 6 < return_range(rewards, dones, timeouts, gamma)[1] < 13


@pytest.mark.parametrize(("glitch", "widest"), [(-1e4, 3), (-1e6, 3), (1e6, 10)])
@pytest.mark.parametrize("pay_every", [1, 100])
def test_one_glitch_leaves_the_other_returns_many_atoms(glitch, widest, pay_every):
    rewards = 1.0 * (np.arange(1000) % pay_every == 0)
    clean = np.ptp(return_range(*episodes(rewards, 20)))
    rewards[310] = glitch
    assert clean < np.ptp(return_range(*episodes(rewards, 20))) < widest * clean


@pytest.mark.parametrize(("step", "prize", "times"), [(0, 100, 1), (-0.03, 100, 4), (0.03, -100, 8), (-1, 100, 1)])
def test_a_rare_prize_or_penalty_counts_in_full(step, prize, times):
    rewards = np.full(10_000, float(step))
    rewards[-1 : -200 * times : -200] = prize
    low, high = return_range(*episodes(rewards, 200))
    assert low <= prize <= high


def test_early_bad_episodes_age_out_unless_told_otherwise():
    rewards = np.where(np.arange(20_000) < 5000, -1000.0, -1.0)
    assert return_range(*episodes(rewards, 50))[0] > -150
    assert return_range(*episodes(rewards, 50), forget=False)[0] < -39_000


def test_a_penalty_that_is_now_avoided_stays_in_the_range():
    rewards = np.ones(20_000)
    rewards[49:2000:50] = -100
    assert return_range(*episodes(rewards, 50))[0] <= -100


@pytest.mark.parametrize("ends", [(0, 120), (-1e-3, 0), (-37, 100)])
def test_the_first_reward_leaves_values_of_zero_at_zero(ends):
    support, layer = Support(51), th.nn.Linear(2, 51)
    support.fit(0, 0, None, None, [])
    support.fit(*ends, None, None, [(layer.weight, 0, False), (layer.bias, 0, True)])
    assert (layer(th.randn(5, 2)).softmax(-1) @ support.atoms).abs().max() < 0.005 * np.ptp(ends)
