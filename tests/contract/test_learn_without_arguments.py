import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_extra import DQN, REINFORCE, SDAC, load
from sb3_extra.evaluation import budget
from sb3_extra.evaluation.playing import Player
from tests.envs import Counter, RandomEnv, tiny


class Solvable(Counter):
    """Every episode scores 7."""

    def __init__(self, threshold=None):
        super().__init__()
        self.spec = EnvSpec("Solvable-v0", reward_threshold=threshold)


@pytest.fixture(autouse=True)
def short_budget(monkeypatch):
    monkeypatch.setattr(SDAC, "default_timesteps", 200)


@pytest.mark.parametrize("threshold", [None, 6.5])
def test_it_stops_at_the_threshold_or_the_budget_and_says_so(cls, threshold, monkeypatch, capsys):
    model = tiny(cls, Solvable(threshold))
    model.default_timesteps = steps = 600 if threshold else 60
    model.learn()
    first, _, last = capsys.readouterr().out.partition("\n")
    assert f"{steps} steps" in first and (f"above {threshold}" if threshold else "no reward_threshold") in first
    assert ("solved" in last) == (model.num_timesteps < steps) == (threshold == 6.5)


def test_an_explicit_count_prints_nothing_and_never_stops_early(cls, capsys):
    assert tiny(cls, Solvable(6.5)).learn(64).num_timesteps >= 64
    assert capsys.readouterr().out == ""


def test_the_report_travels_in_a_safe_zip(cls, tmp_path):
    model = tiny(cls, RandomEnv())
    model.default_timesteps = 60
    model.learn().save(tmp_path / "agent")
    assert load(tmp_path / "agent", allow_pickle=False).report == model.report and model.report.episode_length


def test_two_runs_get_two_tensorboard_folders_and_going_on_keeps_its_own(tmp_path):
    for _ in range(2):
        model = tiny(SDAC, Solvable(6.5), tensorboard_log=str(tmp_path)).learn()
    model.learn()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["SDAC_1", "SDAC_2"]


def test_evaluations_on_a_copy_leave_the_training_run_and_its_logs_alone(tmp_path):
    def make(folder):
        return VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 2, monitor_dir=str(tmp_path / folder)), 2))

    automatic, explicit = tiny(SDAC, make("a")).learn(), tiny(SDAC, make("b")).learn(200)
    np.testing.assert_array_equal(automatic.replay_buffer.actions, explicit.replay_buffer.actions)
    assert sorted(load_results(tmp_path / "a").r) == sorted(load_results(tmp_path / "b").r)
    assert len(automatic.report.history) > 1


class Rig(Counter):
    """Notes who drives it, and the first draw of each episode."""

    drivers = None

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.draw = self.np_random.random()
        return super().reset()

    def step(self, action):
        self.drivers.append(id(self))
        *outcome, _ = super().step(action)
        return *outcome, {"draw": self.draw}

    def close(self):
        self.drivers.append("closed")


@pytest.mark.parametrize("n_envs", [1, 3])
def test_an_instance_is_evaluated_between_its_own_episodes_with_no_false_transition(n_envs, tmp_path, monkeypatch):
    monkeypatch.setattr(Rig, "drivers", [])
    env, draws = make_vec_env(Rig, n_envs, monitor_dir=str(tmp_path)), []

    def note(variables, _):
        draws.extend(info["draw"] for info in variables["infos"] if "episode" in info)
        return True

    model = DQN("MlpPolicy", env, train_freq=4, buffer_size=999, learning_starts=999, seed=0)
    model.default_timesteps = 420
    assert len(model.learn(callback=note).report.history) > 2 and model.report.fresh
    assert set(Rig.drivers) == {id(member.unwrapped) for member in env.envs}
    batch = model.replay_buffer.sample(999)
    assert (batch.next_observations == batch.observations + 1).all()
    assert len(set(draws)) == len(draws) == len(load_results(tmp_path)) == 60


@pytest.mark.parametrize(("cls", "n_envs", "steps"), [(DQN, 1, 6000), (DQN, 256, 25_600), (REINFORCE, 64, 12_800)])
def test_evaluation_keeps_to_its_share_of_the_steps(cls, n_envs, steps, monkeypatch):
    monkeypatch.setattr(Rig, "drivers", [])
    monkeypatch.setattr(budget, "EXTRA_STEPS", 100)
    model = cls("MlpPolicy", make_vec_env(Rig, n_envs), seed=0, **({"learning_starts": 10**6} if cls is DQN else {}))
    model.default_timesteps = steps
    model.learn()
    assert len(Rig.drivers) - model.num_timesteps < 0.25 * model.num_timesteps


def test_a_stop_ends_soon_although_the_episodes_never_do(monkeypatch):
    monkeypatch.setattr(Rig, "drivers", [])
    monkeypatch.setattr(budget, "SHORTEST_HORIZON", 30)
    model = tiny(DQN, Rig(length=np.inf))
    report = model.learn(callback=lambda *_: model.num_timesteps < 20).report
    assert (report.stop_reason, report.score, report.cut_at) == ("callback", 30, 30) and len(Rig.drivers) < 600


def test_a_missing_cost_is_named():
    model = tiny(DQN, Counter())
    vars(model)["cost_limit"] = 1
    with pytest.raises(ValueError, match="cost_limit"):
        Player(model, model.env).play(1, 0)
