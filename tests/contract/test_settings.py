"""An argument changes only itself, and a write on a live model is checked and takes effect."""

import dataclasses
import inspect

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_extra import A3C, DQN, REINFORCE, SDAC, DoubleDQN, DuelingDoubleDQN, DuelingDQN, Rainbow
from tests.envs import VECTOR, RandomEnv, policy_for, same_weights, tiny

ALL = [SDAC, DQN, DoubleDQN, DuelingDQN, DuelingDoubleDQN, Rainbow, A3C, REINFORCE]
BOARD, PICTURE = spaces.Box(0, 1, (10, 10, 2), bool), spaces.Box(0, 255, (36, 36, 1), np.uint8)
CHOICES, FORCES = spaces.Discrete(3), spaces.Box(-1, 1, (2,))
TASKS = [
    *((cls, VECTOR, CHOICES) for cls in ALL),
    *((cls, VECTOR, FORCES) for cls in (SDAC, A3C, REINFORCE)),
    *((Rainbow, space, CHOICES) for space in (BOARD, PICTURE)),
    (SDAC, spaces.Box(-1, 1, (20,)), FORCES),
]


def settings_of(cls, env, **given):
    model = cls(policy_for(env.observation_space), env, _init_setup_model=False, **given)
    model._resolve_settings()
    return model.settings


@pytest.mark.parametrize(("cls", "observations", "actions"), TASKS)
def test_passing_an_argument_its_own_default_changes_nothing(cls, observations, actions):
    env = make_vec_env(lambda: RandomEnv(observations, actions), 2)
    plain, parameters = settings_of(cls, env), inspect.signature(cls).parameters
    own = {name: value for name, value in vars(plain).items() if name in parameters}
    assert len(own) > 10 and settings_of(cls, env, **own) == plain
    for name, value in own.items():
        for default in (value, parameters[name].default):
            assert settings_of(cls, env, **{name: default}) == plain, name


@pytest.mark.parametrize("cls", ALL)
@pytest.mark.parametrize("given", [{"learning_rate": 0.01}, {"gamma": 0.5}, {"normalize_observations": False}], ids=str)
def test_an_argument_changes_only_itself(cls, given):
    env = make_vec_env(RandomEnv)
    assert settings_of(cls, env, **given) == dataclasses.replace(settings_of(cls, env), **given)


def test_the_presets_take_all_of_dqns_arguments_in_its_order():
    assert list(inspect.signature(Rainbow).parameters) == list(inspect.signature(DQN).parameters)


@pytest.mark.parametrize("cls", [SDAC, Rainbow, A3C, REINFORCE])
def test_a_bad_write_is_refused_by_name_and_changes_nothing(cls):
    model = tiny(cls, RandomEnv())
    before = model.settings
    for name, value in (("gamma", 2), ("learning_rate", "fast"), ("policy_kwargs", {}), ("normalize_observations", False)):
        with pytest.raises(ValueError, match=f"`{name}`"):
            setattr(model, name, value)
    with pytest.raises(TypeError, match="Did you mean 'gamma'"):
        model.change_settings(gama=0.5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.settings.gamma = 0.5
    assert model.settings == before and all(getattr(model, name) == value for name, value in vars(before).items())


def test_a_write_that_does_not_fit_the_task_is_undone():
    model = tiny(Rainbow, RandomEnv())
    with pytest.raises(ValueError, match="image_shift"):
        model.change_settings(gamma=0.5, image_shift=1)
    assert (model.gamma, model.settings.gamma, model.image_shift) == (0.99, 0.99, 0)
    model.settings = dataclasses.replace(model.settings, gamma=0.5)
    assert model.gamma == model.replay_buffer.gamma == 0.5


SHARED = {"gamma": 0.5, "learning_rate": 0.01}
OFF_POLICY = SHARED | {"n_steps": 2, "tau": 0.9, "batch_size": 4, "cvar": 0.5, "train_freq": 4, "burst_rate": 0.3}
OF_DQN = {"exploration_initial_eps": 0.1, "double_q": False, "v_min": -50, "advantage_learning": 0.1, "untried_bonus": 0}


@pytest.mark.parametrize(("cls", "changes"), [(SDAC, OFF_POLICY), (Rainbow, OFF_POLICY | OF_DQN), (REINFORCE, SHARED)])
def test_a_written_setting_trains_as_a_given_one(cls, changes):
    given = tiny(cls, RandomEnv(), **changes).learn(48)
    written = tiny(cls, RandomEnv())
    for name, value in changes.items():
        setattr(written, name, value)
    assert written.settings == given.settings and same_weights(written.learn(48), given)


def test_a_write_after_training_reaches_the_returns_and_the_recorded_policy():
    model, obs = tiny(Rainbow, RandomEnv()).learn(32), np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    by_the_mean = model.predict(obs, deterministic=True)[0]
    model.change_settings(gamma=0.5, cvar=0.01)
    assert (model.predict(obs, deterministic=True)[0] != by_the_mean).any()
    assert model.replay_buffer.sample(64).discounts.max() <= 0.5
