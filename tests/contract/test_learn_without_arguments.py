import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_extra import SDAC, load
from sb3_extra.common.evaluation import playing
from tests.envs import Counter, RandomEnv, tiny


class Solvable(Counter):
    """Every episode scores 7."""

    def __init__(self, threshold=None):
        super().__init__()
        self.spec = EnvSpec("Solvable-v0", reward_threshold=threshold)


@pytest.fixture(autouse=True)
def short_budget(monkeypatch):
    monkeypatch.setattr(SDAC, "default_timesteps", 200)


@pytest.mark.parametrize("threshold", [None, 6.5, 7.5])
def test_it_stops_at_the_threshold_or_the_budget_and_says_so(cls, threshold, monkeypatch, capsys):
    monkeypatch.setattr(cls, "default_timesteps", 100)
    model = tiny(cls, Solvable(threshold)).learn()
    first, _, last = capsys.readouterr().out.partition("\n")
    assert "100 steps" in first and (f"above {threshold}" if threshold else "no reward_threshold") in first
    assert ("solved" in last) == (model.num_timesteps < 100) == (threshold == 6.5)


def test_an_explicit_count_prints_nothing_and_never_stops_early(cls, capsys):
    assert tiny(cls, Solvable(6.5)).learn(64).num_timesteps >= 64
    assert capsys.readouterr().out == ""


def test_the_report_travels_in_a_safe_zip(cls, tmp_path):
    model = tiny(cls, RandomEnv())
    model.default_timesteps = 60
    model.learn().save(tmp_path / "agent")
    assert load(tmp_path / "agent", allow_pickle=False).report == model.report and model.report.history


def test_two_runs_get_two_tensorboard_folders_and_going_on_keeps_its_own(tmp_path):
    for _ in range(2):
        model = tiny(SDAC, Solvable(6.5), tensorboard_log=str(tmp_path)).learn()
    model.learn()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["SDAC_1", "SDAC_2"]


def test_evaluations_leave_the_training_run_and_its_logs_alone(tmp_path):
    def make(folder):
        return VecNormalize(VecFrameStack(make_vec_env(RandomEnv, 2, monitor_dir=str(tmp_path / folder)), 2))

    automatic, explicit = tiny(SDAC, make("a")).learn(), tiny(SDAC, make("b")).learn(200)
    np.testing.assert_array_equal(automatic.replay_buffer.actions, explicit.replay_buffer.actions)
    assert sorted(load_results(tmp_path / "a").r) == sorted(load_results(tmp_path / "b").r)


def test_training_episodes_stand_in_where_there_can_be_no_copy(capsys):
    env = Solvable(6.5)
    env.handle = threading.Lock()
    assert 140 <= tiny(SDAC, env).learn().num_timesteps < 200
    assert "can't be copied" in capsys.readouterr().out


def test_a_threshold_does_not_apply_to_rescaled_rewards():
    assert tiny(SDAC, gym.wrappers.TransformReward(Solvable(8), lambda reward: 1000 * reward)).learn().num_timesteps == 200


def test_an_endless_episode_ends_its_evaluation(monkeypatch, capsys):
    monkeypatch.setattr(playing, "MAX_EPISODE_STEPS", 12)
    tiny(SDAC, Counter(length=np.inf)).learn()
    assert "scored 12" in capsys.readouterr().out
