import itertools

import numpy as np
import pytest
from gymnasium import spaces

from sb3_extra import DQN, SDAC
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.exploration.holds import Holds
from tests.envs import RandomEnv


def play(space, n_steps, n_envs, rate, masks=lambda: None):
    """The bins of each step. -1 stands for the policy's own choice."""
    np.random.seed(0)
    grid, holds, steps = ActionGrid(space), Holds(), []
    for _ in range(n_steps):
        holds.step(n_envs, grid.n_dims)
        steps.append(holds.with_bursts(lambda: np.full((n_envs, grid.n_dims), -1), grid, rate, masks()))
    return np.array(steps)


def test_held_levels_are_uniform_and_change_together():
    np.random.seed(0)
    holds = Holds()
    levels = np.array([holds.step(20, 2) or holds.levels.copy() for _ in range(2000)])
    assert np.quantile(levels, [0.1, 0.5, 0.9]) == pytest.approx([0.1, 0.5, 0.9], abs=0.03)
    changes = np.diff(levels, axis=0) != 0
    assert (changes[..., 0] == changes[..., 1]).all()
    assert 1 / changes.mean() == pytest.approx(np.minimum(np.random.zipf(2, 10**5), 30).mean(), rel=0.1)


def test_starts_and_lengths_follow_their_laws_in_each_environment():
    bins = play(spaces.Discrete(10_000), 20_000, 2, 0.1)[..., 0]
    for column in bins.T:
        lengths = np.array([len(list(run)) for action, run in itertools.groupby(column) if action >= 0])
        assert len(lengths) / (len(lengths) + (column < 0).sum()) == pytest.approx(0.1, abs=0.01)
        assert np.bincount(lengths)[1:4] / len(lengths) == pytest.approx(6 / np.pi**2 / np.array([1, 4, 9]), abs=0.03)
        assert lengths.max() == 60
    assert abs(np.corrcoef(bins.T >= 0)[0, 1]) < 0.1


@pytest.mark.parametrize("mask", [None, [True, False, True, True]])
def test_a_burst_draws_evenly_among_the_legal_actions(mask):
    bins = play(spaces.Discrete(4), 1, 4000, 1.0, lambda: mask and np.tile(mask, (4000, 1)))
    legal = np.ones(4) if mask is None else np.array(mask)
    assert np.bincount(bins.ravel()) / 4000 == pytest.approx(legal / legal.sum(), abs=0.03)


def test_no_burst_takes_an_illegal_action():
    masks = np.random.default_rng(0).random((500, 3, 5)) < 0.6
    masks[..., [0, 2]] = True
    bins = play(spaces.MultiDiscrete([2, 3]), 500, 3, 1.0, iter(masks).__next__)
    assert np.take_along_axis(masks, bins + np.array([0, 2]), -1).all() and bins.min() == 0 and bins.max() == 2


@pytest.mark.parametrize("cls", [DQN, SDAC])
def test_models_hold_their_actions_in_the_warm_up_only_if_asked(cls):
    def share_repeated(rate):
        model = cls("MlpPolicy", RandomEnv(action_space=spaces.Discrete(50)), learning_starts=600, burst_rate=rate, seed=0)
        return np.mean(np.diff(model.learn(600).replay_buffer.actions[:600].ravel()) == 0)

    assert share_repeated(0) < 0.1 and share_repeated(0.01) > 0.5
    with pytest.raises(ValueError, match="burst_rate"):
        share_repeated(2)


def test_the_rate_falls_to_zero_over_a_run(monkeypatch):
    rates, with_bursts = [], Holds.with_bursts
    monkeypatch.setattr(Holds, "with_bursts", lambda *args: rates.append(args[3]) or with_bursts(*args))
    DQN("MlpPolicy", RandomEnv(), learning_starts=2, burst_rate=0.4).learn(8)
    assert rates == pytest.approx([1, 1, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05])
