import itertools

import numpy as np
import pytest
from gymnasium import spaces

from sb3_extra import DQN, SDAC
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.exploration.bursts import LONGEST, Bursts
from tests.envs import RandomEnv


def play(space, n_steps, n_envs, rate, masks=lambda: None):
    """The bins of each step. -1 stands for the policy's own choice."""
    np.random.seed(0)
    grid = ActionGrid(space)
    bursts, own = Bursts.none(), np.full((n_envs, grid.n_dims), -1)
    return np.array([bursts.interrupt(lambda: own, grid, n_envs, rate, masks()) for _ in range(n_steps)])


def test_starts_and_lengths_follow_their_laws_in_each_environment():
    bins = play(spaces.Discrete(10_000), 20_000, 2, 0.1)[..., 0]
    for column in bins.T:
        lengths = np.array([len(list(run)) for action, run in itertools.groupby(column) if action >= 0])
        assert len(lengths) / (len(lengths) + (column < 0).sum()) == pytest.approx(0.1, abs=0.01)
        assert np.bincount(lengths)[1:4] / len(lengths) == pytest.approx(6 / np.pi**2 / np.array([1, 4, 9]), abs=0.03)
        assert lengths.max() == LONGEST
    assert abs(np.corrcoef(bins.T >= 0)[0, 1]) < 0.1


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
    rates, interrupt = [], Bursts.interrupt
    monkeypatch.setattr(Bursts, "interrupt", lambda *args: rates.append(args[4]) or interrupt(*args))
    DQN("MlpPolicy", RandomEnv(), learning_starts=2, burst_rate=0.4).learn(8)
    assert rates == pytest.approx([1, 1, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05])
