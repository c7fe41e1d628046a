"""What a zip says of its environment, the settings that ``load`` is given, SB3's zips, and ``max_size``."""

import base64
import collections
import io
import json
import pathlib
import tracemalloc

import gymnasium as gym
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_extra import A3C, DQN, REINFORCE, SDAC, Rainbow, load
from sb3_extra.saving.codec import encode
from sb3_extra.saving.environment import SavedEnvironment
from sb3_extra.saving.read import read_environment
from tests.envs import RandomEnv, same_weights
from tests.saving.helpers import tiny
from tests.saving.test_zips import edit_json, rewrite


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


@pytest.mark.parametrize(
    ("make_env", "expected"),
    [
        (lambda: gym.make("Pendulum-v1", render_mode="rgb_array"), SavedEnvironment("Pendulum-v1")),
        (
            lambda: gym.make("Pendulum-v1", g=3.0, max_episode_steps=7),
            SavedEnvironment("Pendulum-v1", {"g": 3.0, "max_episode_steps": 7}),
        ),
        (
            lambda: VecFrameStack(make_vec_env("CartPole-v1", wrapper_class=gym.wrappers.NormalizeReward), 2),
            SavedEnvironment("CartPole-v1", {}, ["VecFrameStack", "NormalizeReward"]),
        ),
        (RandomEnv, SavedEnvironment()),
        (lambda: gym.make_vec("CartPole-v1", 2), SavedEnvironment("CartPole-v1")),
        (
            lambda: gym.wrappers.vector.ClipReward(gym.make_vec("CartPole-v1", 2, max_episode_steps=7), 0, 1),
            SavedEnvironment("CartPole-v1", {"max_episode_steps": 7}, ["ClipReward"]),
        ),
    ],
)
def test_a_zip_records_its_environment(make_env, expected, path):
    tiny(SDAC, make_env()).save(path)
    assert read_environment(path) == expected
    load(path, allow_pickle=False).save(path)
    assert read_environment(path) == expected


@pytest.mark.parametrize("saved", [SavedEnvironment("this:Zen-v0"), SavedEnvironment("Old-v0", {"env_id": "this:Zen-v0"})])
def test_a_zip_never_names_a_module_to_import(saved, path):
    tiny(SDAC, RandomEnv()).save(path)
    edit_json(path, "state.json", _environment=encode(saved))
    with pytest.raises(ValueError, match=r"this:Zen-v0.*no module is imported"):
        read_environment(path)


def test_a_setting_takes_effect_over_what_the_tensors_say(path):
    tiny(A3C, RandomEnv(), use_rms_prop=True).save(path)
    assert load(path, rms_prop_eps=0.25).policy.optimizer.param_groups[0]["eps"] == 0.25
    assert "betas" in load(path, use_rms_prop=False).policy.optimizer.param_groups[0]
    model = tiny(REINFORCE, RandomEnv()).learn(60)
    model.save(path)
    assert list(load(path, stats_window_size=2).ep_info_buffer) == list(model.ep_info_buffer)[-2:]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"n_envs": 5}, "`n_envs` can't be 5"),
        ({"lr_schedule": None}, "no setting `lr_schedule`"),
        ({"custom_objects": {"learning_rat": 1}}, "`learning_rat`.*Did you mean"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(given, message, path):
    tiny(DQN, RandomEnv()).save(path)
    assert load(path, custom_objects={"gamma": 0.5, "clip_range": 0.0, "lr_schedule": None}).gamma == 0.5
    with pytest.raises((TypeError, ValueError), match=message):
        load(path, RandomEnv(), **given)


@pytest.mark.parametrize("cls", [SDAC, Rainbow, A3C, REINFORCE])
def test_a_zip_from_sb3_s_own_save_opens_with_trust(cls, path):
    BaseAlgorithm.save(model := tiny(cls, RandomEnv()), path)
    assert same_weights(cls.load(path), model) and same_weights(load(path), model)


def test_with_trust_the_attributes_come_back_as_they_would_in_sb3(path):
    model = tiny(DQN, RandomEnv()).learn(24)
    model.notes, model.dump_logs = [pathlib.Path("a"), collections.OrderedDict(b=1)], print
    model.save(path, exclude=["verbose"], include=["replay_buffer", "device"])
    loaded = load(path, RandomEnv(), allow_pickle=True)
    assert repr(loaded.notes) == repr(model.notes) and loaded.dump_logs is print and loaded.replay_buffer.size() == 24


def test_a_part_that_will_not_unpickle_is_named_and_can_be_supplied(path):
    model = tiny(DQN, RandomEnv(), learning_rate=lambda _: 0.25)
    model.extra = print
    model.save(path)
    gone = {":serialized:": base64.b64encode(b"cjson\nno_such_name\n.").decode()}
    edit_json(path, "data", extra=gone, learning_rate=gone)
    with pytest.raises(ValueError, match=r"`extra`.*can't be unpickled.*custom_objects"):
        load(path, allow_pickle=True)
    loaded = load(path, allow_pickle=True, custom_objects={"extra": None})
    assert same_weights(loaded, model) and loaded.learning_rate(0.5) == 0.25


def test_an_old_and_untrained_zip_of_sb3_opens(path):
    model = sb3.DQN("MlpPolicy", RandomEnv(), buffer_size=1)
    model.policy.optimizer = th.optim.Adam(model.policy.parameters())
    model.save(path)
    rewrite(
        path, "data", lambda text: json.dumps({name: entry for name, entry in json.loads(text).items() if name != "n_steps"})
    )
    assert same_weights(load(path), model)


def repeated_tensor(_):
    th.save({"state": {0: {"exp_avg": th.zeros(1).expand(10**5, 10**5)}}}, content := io.BytesIO())
    return content.getvalue()


HUGE = {"array": {"dtype": "float32", "shape": [10**5, 10**4], "all": 1}}


@pytest.mark.parametrize(
    "entries",
    [
        {"_last_obs": [{"tuple": [HUGE]}]},
        {"_last_obs": {"array": HUGE["array"] | {"shape": 10**9}}},
        {"_last_obs": [[]] * 400_000},
        {"policy_kwargs": encode({"net_arch": [10**5, 10**5]})},
        {"policy_kwargs": encode({"net_arch": [700] * 1000})},
        {"n_bins": 10**8},
        {"n_atoms": 10**8},
        {"n_envs": 10**9},
        {"action_space": encode(spaces.Discrete(10**9))},
        {"observation_space": {"MultiBinary": 10**9}},
        None,
    ],
    ids=lambda entries: next(iter(entries or ["tensor"])),
)
def test_max_size_bounds_what_a_small_zip_asks_for(entries, path):
    model = tiny(SDAC, RandomEnv(action_space=spaces.Box(-1, 1, (1,))), n_atoms=8)
    model.save(path)
    assert same_weights(load(path, allow_pickle=False, max_size=1e6), model)
    edit_json(path, "state.json", **entries) if entries else rewrite(path, "policy.actor_optimizer.pth", repeated_tensor)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"limit is 5,000,000.*max_size"):
            load(path, allow_pickle=False, max_size=5e6)
        assert tracemalloc.get_traced_memory()[1] < 1e7
    finally:
        tracemalloc.stop()
