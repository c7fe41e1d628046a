import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_extra import REINFORCE
from sb3_extra.envs.finite import NonFiniteError
from tests.envs import Counter, Poisoned, RandomEnv


class Rollouts(BaseCallback):
    """Keeps each rollout's episodes, with the step counts at which it started and ended."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.episodes, self.starts, self.entropies, self.stop_at = [], [], [], stop_at

    def _on_rollout_start(self):
        self.starts.append(self.model.num_timesteps)
        if self.model._n_updates:
            self.entropies.append(-self.logger.name_to_value["train/entropy_loss"])

    def _on_step(self):
        return self.num_timesteps != self.stop_at

    def _on_rollout_end(self):
        self.episodes.append(list(self.model.rollout_buffer))


class BatchNormFeatures(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, space.shape[0])
        self.norm = th.nn.BatchNorm1d(space.shape[0])

    def forward(self, obs):
        return self.norm(obs)


def test_learns_cartpole():
    model = REINFORCE("MlpPolicy", "CartPole-v1", seed=0).learn(5_000)
    assert evaluate_policy(model, model.get_env(), 3)[0] > 120


def test_a_long_episode_is_waited_for_and_none_spans_an_update():
    env = DummyVecEnv([lambda: Counter(length=2), lambda: Counter(length=7)])
    model, rollouts = REINFORCE("MlpPolicy", env, n_episodes=3), Rollouts()
    seen = []
    model.learn(40, [rollouts], log_interval=None)
    for episodes in rollouts.episodes:
        assert [len(episode) for episode in episodes] == [2, 2, 7]
        for episode in episodes:
            assert (np.diff(episode.observations[:, 0]) == 1).all()
            assert episode.cut_off_obs[0, 0] == episode.observations[-1, 0] + 1
        seen.append(episodes[0].observations[0, 0])
    # The short environment made 7 steps and 3 resets in each rollout, and was reset again in mid-episode.
    assert seen == [1, 12, 23]
    assert rollouts.starts == [0, 14, 28]


def test_short_episodes_are_not_favoured():
    class Lottery(Counter):
        def reset(self, *, seed=None, options=None):
            result = super().reset(seed=seed)
            self.length = self.np_random.choice([1, 5])
            return result

    model, rollouts = REINFORCE("MlpPolicy", make_vec_env(Lottery, 4), n_episodes=6, seed=0), Rollouts()
    model.learn(2_500, rollouts)
    lengths = [len(episode) for episodes in rollouts.episodes for episode in episodes]
    assert len(lengths) == 6 * len(rollouts.episodes)
    assert np.mean(lengths) == pytest.approx(3, abs=3 * 2 / np.sqrt(len(lengths)))
    assert [info["l"] for info in model.ep_info_buffer] == lengths[-100:]


def test_after_a_stop_only_whole_episodes_are_used():
    model, rollouts = REINFORCE("MlpPolicy", Counter(), n_episodes=1), Rollouts(stop_at=10)
    model.learn(100, rollouts)
    assert (model.num_timesteps, model._n_updates) == (10, 1)
    model.learn(7, rollouts, reset_num_timesteps=False)
    assert [len(episodes[0]) for episodes in rollouts.episodes] == [7, 7]
    assert (np.diff(rollouts.episodes[1][0].observations[:, 0]) == 1).all()


def test_two_calls_equal_one():
    whole = REINFORCE("MlpPolicy", make_vec_env(RandomEnv, 2), 0.003, seed=3).learn(320)
    parts = REINFORCE("MlpPolicy", make_vec_env(RandomEnv, 2), 0.003, seed=3).learn(50)
    parts.learn(320 - parts.num_timesteps, reset_num_timesteps=False)
    assert np.array_equal(whole.policy.parameters_to_vector(), parts.policy.parameters_to_vector())


def test_an_endless_episode_is_an_error():
    with pytest.raises(ValueError, match=r"not ended after 50 steps.*TimeLimit.*max_episode_length"):
        REINFORCE("MlpPolicy", Counter(length=51), max_episode_length=50).learn(10)
    assert REINFORCE("MlpPolicy", Counter(length=50), max_episode_length=50).learn(10)._n_updates == 1


def test_the_default_limit_follows_the_size_of_observations(monkeypatch):
    monkeypatch.setattr("sb3_extra.reinforce.reinforce.EPISODE_BYTES", 400)
    with pytest.raises(ValueError, match="not ended after 50 steps"):
        REINFORCE("MlpPolicy", make_vec_env(lambda: Counter(length=np.inf), 2)).learn(10)


def test_entropy_average():
    model, rollouts = (
        REINFORCE("MlpPolicy", RandomEnv(), learning_rate=0.05, n_episodes=2, entropy_decay=0.7, seed=0),
        Rollouts(),
    )
    model.learn(80, rollouts, log_interval=None)
    average, *later = [*rollouts.entropies, -model.logger.name_to_value["train/entropy_loss"]]
    for entropy in later:
        average = 0.7 * average + 0.3 * entropy
    assert np.ptp(later) > 0.01
    assert model.logger.name_to_value["train/entropy_average"] == pytest.approx(average)


def test_a_batch_of_one_with_batch_norm():
    kwargs = {"features_extractor_class": BatchNormFeatures}
    model = REINFORCE("MlpPolicy", RandomEnv(length=1), n_episodes=1, policy_kwargs=kwargs, seed=0)
    before = model.policy.parameters_to_vector()
    after = model.learn(3).policy.parameters_to_vector()
    assert np.isfinite(after).all() and not np.array_equal(before, after)


def test_a_nan_leaves_the_weights_whole():
    model = REINFORCE("MlpPolicy", Poisoned(RandomEnv(), 30, "reward"), seed=0)
    with pytest.raises(NonFiniteError, match="reward at step 30"):
        model.learn(100)
    assert np.isfinite(model.learn(30).policy.parameters_to_vector()).all()


def test_an_overflowing_gradient_is_not_applied():
    model = REINFORCE("MlpPolicy", gym.wrappers.TransformReward(RandomEnv(), lambda _: 1e37), normalize_returns=False)
    before = model.policy.parameters_to_vector()
    with np.errstate(all="ignore"), pytest.raises(ValueError, match="not applied"):
        model.learn(10)
    assert np.array_equal(model.policy.parameters_to_vector(), before)


def test_a_zip_keeps_settings_and_needs_no_environment(tmp_path):
    model = REINFORCE("MlpPolicy", RandomEnv(), baseline="mean", n_episodes=3, seed=0).learn(30)
    model.save(tmp_path / "agent")
    loaded = REINFORCE.load(tmp_path / "agent")
    assert (loaded.baseline, loaded.n_episodes, loaded.entropy_average) == ("mean", 3, model.entropy_average)
    assert np.array_equal(loaded.policy.parameters_to_vector(), model.policy.parameters_to_vector())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"baseline": "vaule"}, "Did you mean 'value'"),
        ({"baseline": "mean", "n_episodes": 1}, "at least 2"),
        ({"episode_weighting": "mean"}, "episode_weighting"),
        ({"n_episodes": 0}, "n_episodes"),
        ({"cost_limit": 25}, "cost_limit.*SDAC"),
        ({"entropy_decay": 2}, "entropy_decay"),
        ({"max_episode_length": 0}, "max_episode_length"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"use_sde": True}, "continuous actions"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        REINFORCE("MlpPolicy", RandomEnv(), **settings)
