"""Scores are in the task's own units, whatever the wrappers and their order."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import ClipReward, NormalizeObservation, NormalizeReward, TimeLimit, TransformReward
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from sb3_extra import DQN
from sb3_extra.evaluation import playing
from sb3_extra.evaluation.playing import Player
from sb3_extra.evaluation.thresholds import reward_threshold
from sb3_extra.evaluation.units import monitor_has_task_units
from tests.envs import Counter


def task():
    """Every episode scores 7."""
    env = Counter()
    env.spec = EnvSpec("Seven-v0", reward_threshold=6.5)
    return env


class Pay(gym.Wrapper):
    def __init__(self, env, pay):
        super().__init__(env)
        self.pay = pay

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, self.pay(reward, self.unwrapped.t), *rest


class Lives(gym.Wrapper):
    """As in Atari, the third step ends an episode for the learner while the game goes on."""

    is_over = True

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.is_over else (np.zeros(1, np.float32), {})

    def step(self, action):
        obs, reward, _, self.is_over, info = self.env.step(action)
        return obs, reward, self.unwrapped.t == 3, self.is_over, info


def vector():
    return gym.vector.SyncVectorEnv([task] * 2)


def played(env, n_episodes=3):
    model = DQN("MlpPolicy", env, buffer_size=50)
    return model, Player(model, model.env).play(n_episodes, 0)


@pytest.mark.parametrize(
    ("make", "monitor_is_right"),
    [
        (lambda: NormalizeReward(task()), False),
        (lambda: NormalizeReward(Monitor(task())), True),
        (lambda: Monitor(ClipReward(TransformReward(task(), lambda reward: 1000 * reward), 0, 50)), False),
        (lambda: VecMonitor(VecNormalize(DummyVecEnv([task] * 2))), False),
        (lambda: VecNormalize(VecMonitor(DummyVecEnv([task] * 2))), True),
        (lambda: gym.wrappers.vector.NormalizeReward(vector()), False),
        (lambda: gym.wrappers.vector.TransformReward(vector(), lambda reward: 100 * reward), False),
    ],
)
def test_a_change_of_units_changes_no_score(make, monitor_is_right):
    model, episodes = played(make())
    assert [(each.score, each.length) for each in episodes] == [(7, 7)] * 3
    assert reward_threshold(model.env) == 6.5 and monitor_has_task_units(model.env) == monitor_is_right


@pytest.mark.parametrize(
    ("make", "score"),
    [
        (lambda: Pay(task(), lambda reward, t: t), 28),
        (lambda: NormalizeReward(Pay(TransformReward(task(), lambda reward: 2 * reward), lambda reward, t: reward + t)), 42),
        (lambda: TransformReward(task(), lambda reward: -reward), -7),
        (lambda: TransformReward(task(), lambda reward: reward + 1), 14),
        (lambda: Lives(Monitor(task())), 7),
    ],
)
def test_another_wrapper_makes_another_task_which_is_scored_inside_its_monitor(make, score):
    model, episodes = played(make())
    assert [each.score for each in episodes] == [score] * 3 and reward_threshold(model.env) is None


def changed(env_id, **attributes):
    env = gym.make(env_id)
    vars(env.unwrapped).update(attributes)
    return env


def with_a_lambda(**arguments):
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1", **arguments), lambda obs: obs, None)


forked = partial(SubprocVecEnv, start_method="fork")
THRESHOLDS = {
    "stock": (lambda: gym.make("CartPole-v1", render_mode="rgb_array"), 475),
    "with its id's arguments": (lambda: gym.make("FrozenLake8x8-v1"), 0.85),
    "natively vectorised": (lambda: gym.make_vec("CartPole-v1", 2), 475),
    "in another process": (lambda: forked([with_a_lambda]), 475),
    "in an AsyncVectorEnv": (lambda: gym.vector.AsyncVectorEnv([with_a_lambda]), 475),
    "another limit": (lambda: gym.make("MountainCar-v0", max_episode_steps=100), None),
    "another limit, vectorised": (lambda: gym.make_vec("CartPole-v1", 2, max_episode_steps=900), None),
    "another limit, in another process": (lambda: forked([partial(with_a_lambda, max_episode_steps=900)]), None),
    "no limit": (lambda: gym.make("CartPole-v1").unwrapped, None),
    "a second limit": (lambda: make_vec_env("MountainCar-v0", wrapper_class=partial(TimeLimit, max_episode_steps=9)), None),
    "an argument": (lambda: gym.make("FrozenLake-v1", is_slippery=False), None),
    "an attribute": (lambda: changed("MountainCar-v0", gravity=0), None),
    "in one member": (
        lambda: DummyVecEnv([partial(changed, "CartPole-v1"), partial(changed, "CartPole-v1", length=9.0)]),
        None,
    ),
}


@pytest.mark.parametrize("case", THRESHOLDS)
def test_a_threshold_holds_only_for_the_task_that_it_was_made_for(case):
    make, threshold = THRESHOLDS[case]
    model = DQN("MlpPolicy", make(), buffer_size=50).learn(4)
    assert reward_threshold(model.env) == threshold
    model.env.close()


@pytest.mark.parametrize(("limit", "length"), [(80, 80), (None, 50)])
def test_an_episode_is_cut_only_where_the_task_has_no_limit(limit, length, monkeypatch):
    monkeypatch.setattr(playing, "MAX_EPISODE_STEPS", 50)
    env = Counter(length=np.inf)
    episodes = played(TimeLimit(env, limit) if limit else env, 2)[1]
    assert [(each.score, each.cut, each.terminated) for each in episodes] == [(length, not limit, False)] * 2


def test_the_episodes_of_a_seed_are_the_same_for_any_number_of_environments():
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=50, seed=0)
    one, three = (Player(model, make_vec_env("CartPole-v1", n_envs)).play(7, 5) for n_envs in (1, 3))
    assert one == three and one[1:] == Player(model, model.env).play(6, 6) and len({each.score for each in one}) > 1


def test_statistics_stand_still_and_another_environment_gets_the_models():
    model = DQN("MlpPolicy", NormalizeObservation(task()), buffer_size=50).learn(20)
    count, other = model.env.get_attr("obs_rms")[0].count, model.wrap_env(NormalizeObservation(task()))
    Player(model, [model.env, other]).play(2, 0)
    assert model.env.get_attr("obs_rms")[0].count == other.get_attr("obs_rms")[0].count == count


def test_a_recurrent_state_comes_back_with_the_masks():
    seen = []

    class Remembers:
        def predict(self, obs, state, episode_start, deterministic, action_masks):
            seen.append((state, bool(episode_start[0]), action_masks.tolist()))
            return np.zeros(1, int), len(seen)

    env = Counter(length=2)
    env.action_masks = lambda: np.array([True, False])
    for model in (DQN("MlpPolicy", env, buffer_size=50), MaskablePPO("MlpPolicy", env)):
        seen.clear()
        Player(model, model.env).play(1, 0, Remembers())
        assert seen == [(None, True, [[True, False]]), (1, False, [[True, False]])]


def test_a_rule_sees_a_nested_observation_as_the_environment_gives_it():
    model = DQN("MlpPolicy", "Blackjack-v1", buffer_size=50)
    seen = []
    Player(model, model.env).play(1, 3, lambda obs: seen.append(obs) or 0)
    assert seen == [gym.make("Blackjack-v1").reset(seed=3)[0]]
