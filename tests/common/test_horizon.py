"""The default discount follows the episodes."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_extra import DQN, SDAC, Rainbow
from tests.envs import RandomEnv, tiny

BOX = spaces.Box(-1, 1, (2,))


class Scripted(gym.Env):
    """Each step pays -1, but for the last."""

    observation_space = action_space = BOX

    def __init__(self, length, last_reward, terminates):
        self.length, self.last_reward, self.terminates = length, last_reward, terminates

    def reset(self, **_):
        self.t = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.t += 1
        ends = self.t == self.length
        return np.zeros(2, np.float32), self.last_reward if ends else -1, ends and self.terminates, ends, {}


@pytest.mark.parametrize(("limit", "horizon"), [(50, 20), (200, 30), (500, 100), (1000, 200), (5000, 250)])
def test_the_discount_follows_a_stated_time_limit(limit, horizon):
    model = SDAC("MlpPolicy", gym.wrappers.TimeLimit(RandomEnv(spaces.Box(-1, 1, (3,)), BOX), limit), buffer_size=10)
    assert model.gamma == 1 - 1 / horizon and model.replay_buffer.gamma == model.gamma


@pytest.mark.parametrize(
    ("env", "horizon"),
    [
        (Scripted(240, -1, terminates=False), 30),
        (Scripted(60, -9, terminates=True), 20),
        (Scripted(60, -1, terminates=True), 100),
        (Scripted(60, 9, terminates=True), 100),
        (gym.wrappers.TimeLimit(Scripted(70, 9, terminates=True), 100), 70),
    ],
    ids=["truncated", "failed", "plain end", "prize", "prize within a limit"],
)
def test_the_discount_follows_the_way_that_episodes_end(env, horizon):
    model = tiny(SDAC, env, learning_starts=999).learn(250)
    assert (model.gamma, model.n_steps) == (1 - 1 / horizon, max(round(0.02 * horizon), 1))
    assert (model.replay_buffer.gamma, model.replay_buffer.n_steps) == (model.gamma, model.n_steps)


def test_a_discount_that_was_set_stays_and_one_that_was_not_follows_after_loading(tmp_path):
    env = Scripted(30, -1, terminates=False)
    given, written, steps = (tiny(SDAC, env, learning_starts=999, **each) for each in ({"gamma": 0.99}, {}, {"n_steps": 3}))
    written.save(tmp_path / "agent")
    written.gamma = 0.9
    models = given, written, steps, SDAC.load(tmp_path / "agent", env), SDAC.load(tmp_path / "agent", env, gamma=0.98)
    assert [each.learn(32).gamma for each in models] == [0.99, 0.9, 0.95, 0.95, 0.98]
    assert [each.n_steps for each in models] == [1, 1, 3, 1, 1]


class ScriptedChoice(Scripted):
    action_space = spaces.Discrete(2)


@pytest.mark.parametrize(
    ("env", "horizon"),
    [
        (ScriptedChoice(5, -1, terminates=False), 20),
        (ScriptedChoice(50, -1, terminates=False), 50),
        (ScriptedChoice(240, -1, terminates=False), 100),
        (gym.wrappers.TimeLimit(ScriptedChoice(20, -9, terminates=True), 30), 100),
    ],
    ids=["very short", "short", "long", "never cut off"],
)
def test_a_preset_looks_no_further_than_its_truncated_episodes_last(env, horizon):
    model = tiny(Rainbow, env, learning_starts=999).learn(250)
    assert model.gamma == model.replay_buffer.gamma == 1 - 1 / horizon


def test_a_presets_discount_stays_where_it_was_given(tmp_path):
    env = ScriptedChoice(5, -1, terminates=False)
    for name, settings in (("given", {"gamma": 0.99}), ("open", {})):
        tiny(Rainbow, env, **settings).save(tmp_path / name)
    models = tiny(DQN, env), Rainbow.load(tmp_path / "given", env), Rainbow.load(tmp_path / "open", env)
    assert [each.learn(16).gamma for each in models] == [0.99, 0.99, 0.95]
