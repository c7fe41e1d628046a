"""A policy and its normalisation never part."""

import contextlib
import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_extra import SDAC, load
from tests.saving.helpers import tiny
from tests.saving.test_resume import needs_fork

OBS = np.float32([[0.5, -0.5, 90]])


def normalized(**settings):
    return VecNormalize(make_vec_env("Pendulum-v1", 2), **settings)


def used():
    (env := normalized()).reset()
    env.step(np.ones((2, 1)))
    return env


@pytest.mark.parametrize("make_env", [normalized, used, lambda: "Pendulum-v1"])
def test_any_environment_gets_the_statistics_of_the_zips_own_moment(make_env, tmp_path):
    model = tiny(SDAC, env := normalized(clip_obs=3)).learn(16)
    model.save(path := tmp_path / "model")
    then = env.normalize_obs(OBS)
    assert not np.allclose(model.learn(16).env.normalize_obs(OBS), then)
    load(path, make_env()).save(path)
    (later := load(path)).save(path)
    later.set_env(make_env())
    for found in (later.env, load(path, make_env()).env, load(path).wrap_env(make_env())):
        np.testing.assert_array_equal(found.normalize_obs(OBS), then)
    model.set_env(make_env())
    np.testing.assert_array_equal(model.env.normalize_obs(OBS), env.normalize_obs(OBS))
    assert model.env.training and model.env.ret_rms.var == env.ret_rms.var


def test_set_parameters_brings_the_statistics_of_a_zip(tmp_path):
    tiny(SDAC, env := normalized()).learn(16).save(tmp_path / "model")
    tiny(SDAC, other := used()).set_parameters(tmp_path / "model")
    np.testing.assert_array_equal(other.normalize_obs(OBS / 90), env.normalize_obs(OBS / 90))


def test_an_environment_for_playing_follows_the_model_and_gathers_nothing():
    model = tiny(SDAC, env := normalized())
    playing = model.wrap_env("Pendulum-v1")
    count = model.learn(16).env.obs_rms.count
    playing.reset()
    assert playing.step(np.ones((1, 1)))[1] == playing.get_original_reward() and env.obs_rms.count == count
    np.testing.assert_array_equal(playing.normalize_obs(OBS), env.normalize_obs(OBS))


@pytest.mark.parametrize(
    ("trained_in", "given", "message"),
    [
        (normalized, lambda: normalized(norm_obs=False), "new VecNormalize"),
        (lambda: VecFrameStack(normalized(), 2), lambda: VecFrameStack(make_vec_env("Pendulum-v1"), 2), "new VecNormalize"),
        (lambda: gym.make("Pendulum-v1"), normalized, "no VecNormalize had scaled"),
    ],
)
def test_an_environment_that_scales_otherwise_is_refused(trained_in, given, message):
    model = tiny(SDAC, trained_in()).learn(24)
    before = model.env
    with pytest.raises(ValueError, match=message):
        model.set_env(given())
    assert model.env is before


@pytest.mark.parametrize("in_subprocess", [False, pytest.param(True, marks=needs_fork)])
def test_gymnasiums_statistics_come_back(in_subprocess, tmp_path):
    def make():
        options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if in_subprocess else {}
        return contextlib.closing(
            make_vec_env(lambda: NormalizeReward(NormalizeObservation(gym.make("Pendulum-v1"))), 2, **options)
        )

    def moments(env):
        return copy.deepcopy([vars(running) for name in ("obs_rms", "return_rms") for running in env.get_attr(name)])

    with make() as first, make() as second:
        tiny(SDAC, first).learn(16).save(tmp_path / "model")
        load(tmp_path / "model", second)
        np.testing.assert_equal(moments(second), moments(first))
    bare = gym.make("Pendulum-v1")
    bare.observation_space = first.observation_space
    with pytest.raises(ValueError, match="new NormalizeObservation"):
        load(tmp_path / "model", bare)
