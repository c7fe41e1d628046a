"""Reading runs nothing that a file chooses, and ordinary files open all the same."""

import base64
import io
import os
import pickle

import cloudpickle
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_extra import DQN, REINFORCE, load
from sb3_extra.saving.known import known
from sb3_extra.saving.load import safe_objects
from sb3_extra.saving.pickles import read_pickle
from tests.envs import RandomEnv, same_weights
from tests.saving.helpers import tiny
from tests.saving.test_zips import edit_json


class Call:
    """Its pickle calls a function, and may give the result a state and items."""

    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


class Eager(FlattenExtractor):
    def __init__(self, path):
        os.mkdir(path)


def noise_with(**attributes):
    vars(noise := NormalActionNoise(np.zeros(1), np.ones(1))).update(attributes)
    return noise


@pytest.mark.parametrize(
    "content",
    [
        cloudpickle.dumps(Call(os.mkdir, ("ran",))),
        cloudpickle.dumps({"deep": [np.array([{1: Call(os.mkdir, ("ran",))}])]}),
        cloudpickle.dumps(Call(Eager, ("ran",))),
        cloudpickle.dumps(Call(getattr, (Eager, "__init__"))),
        cloudpickle.dumps(Call(np.ndarray, ((1,), "O", b"12345678"))),
        cloudpickle.dumps(noise_with(reset=Eager)),
        cloudpickle.dumps(noise_with(sigma=os.mkdir)),
        cloudpickle.dumps(lambda: os.mkdir("ran")),
        cloudpickle.dumps(th.fx.GraphModule),
        b"(Vran\nios\nmkdir\n.",
        f"c{__name__}\nEager\n(N(Vchanged\nI1\ndtb.".encode(),
        f"c{__name__}\nEager\n(Vran\nt\x81.".encode("latin1"),
        b"cthis\ns\n.",
        cloudpickle.dumps(Call(np.ones(1).__reduce_ex__(5)[0], (np.array([None]), np.dtype("u1"), (8,), "C"))),
        b"\x96" + (10**12).to_bytes(8, "little") + b".",
    ],
    ids=range(15),
)
def test_a_pickle_runs_nothing(content, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError):
        read_pickle(io.BytesIO(content))
    assert not os.listdir() and not hasattr(Eager, "changed") and not capsys.readouterr().out


def test_a_zip_with_code_is_refused_by_name_and_opens_with_trust(tmp_path):
    model, path = tiny(DQN, RandomEnv()), tmp_path / "model.zip"
    model.note = Call(os.mkdir, (str(tmp_path / "ran"),))
    model.save(path)
    with pytest.raises(ValueError, match=r"`note` \(\w+\.mkdir\).*allow_pickle=True"):
        load(path)
    assert load(path, custom_objects={"note": 1}).note == 1 and not (tmp_path / "ran").exists()
    assert load(path, allow_pickle=True).note is None and (tmp_path / "ran").exists()


def test_own_classes_are_found_among_those_that_are_imported(tmp_path):
    class Local(FlattenExtractor):
        def forward(self, observations):
            return 2 * super().forward(observations)

    class Swish(th.nn.Module):
        def forward(self, values):
            return values * th.sigmoid(values)

    arguments = {"features_extractor_class": Local, "activation_fn": Swish}
    tiny(DQN, RandomEnv(), policy_kwargs=arguments).save(tmp_path / "model")
    assert arguments.items() <= load(tmp_path / "model").policy_kwargs.items()


def test_a_class_of_the_main_script_is_found_in_its_module_but_not_in_a_library():
    assert known("__main__.Eager") is Eager and known("__main__.FlattenExtractor") is None


def test_a_schedule_that_is_code_keeps_its_course(tmp_path):
    def rate(remaining):
        return 1e-3 * remaining if remaining > 0.5 else 1e-5

    tiny(DQN, RandomEnv(), learning_rate=rate).save(tmp_path / "model")
    loaded = load(tmp_path / "model").lr_schedule
    for remaining in (1, 0.77777, 0.502, 0.5, 0):
        assert loaded(remaining) == pytest.approx(rate(remaining))


def test_sb3_s_zips_open_and_a_function_in_one_stops_only_training(tmp_path):
    model = sb3.DQN("MlpPolicy", RandomEnv(), lambda _: 0.1, 50, 8).learn(16)
    model.save(path := tmp_path / "dqn.zip")
    loaded = load(path, RandomEnv())
    assert same_weights(loaded, model)
    with pytest.raises(ValueError, match="give `load` a `learning_rate`"):
        loaded.learn(24)
    assert not same_weights(load(path, RandomEnv(), learning_rate=0.1).learn(24), model)


def test_another_librarys_algorithm_loads_without_its_pickles(tmp_path, monkeypatch):
    model = sb3.PPO("MlpPolicy", RandomEnv(), n_steps=8, batch_size=8, n_epochs=1).learn(8)
    model.save(path := tmp_path / "ppo.zip")
    monkeypatch.setattr(cloudpickle, "loads", None)
    loaded = sb3.PPO.load(path, RandomEnv(), custom_objects=safe_objects(sb3.PPO, path))
    assert same_weights(loaded, model) and loaded.learn(8) and loaded.clip_range(0.5) == 0.2
    edit_json(path, "data", extra={":serialized:": base64.b64encode(pickle.dumps(Call(print, ()))).decode()})
    with pytest.raises(ValueError, match="`extra`"):
        safe_objects(sb3.PPO, path)


def test_sb3_s_buffers_and_statistics_open(tmp_path):
    env = VecNormalize(make_vec_env(lambda: BitFlippingEnv(2, continuous=True)), norm_obs=False)
    model = sb3.SAC("MultiInputPolicy", env, buffer_size=20, replay_buffer_class=sb3.HerReplayBuffer).learn(8)
    model.save_replay_buffer(tmp_path / "buffer")
    env.save(tmp_path / "statistics.pkl")
    buffer = read_pickle(tmp_path / "buffer")
    np.testing.assert_equal([buffer.observations, buffer.infos], [model.replay_buffer.observations, model.replay_buffer.infos])
    assert buffer.goal_selection_strategy is model.replay_buffer.goal_selection_strategy
    assert vars(read_pickle(tmp_path / "statistics.pkl").ret_rms) == vars(env.ret_rms)


@pytest.mark.parametrize("cls", [DQN, REINFORCE])
def test_a_policy_file_runs_nothing(cls, tmp_path):
    policy, path = tiny(cls, RandomEnv()).policy, tmp_path / "policy.pt"
    policy.save(path)
    assert same_weights(type(policy).load(path).state_dict(), policy.state_dict())
    th.save({"data": Call(os.mkdir, (str(tmp_path / "ran"),))}, path)
    with pytest.raises(ValueError, match="allow_pickle"):
        type(policy).load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_arrays_keep_their_types(protocol):
    arrays = [
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        np.arange(8).reshape(2, 2, 2).transpose(1, 0, 2),
        np.array(["ab"]),
        np.zeros((0, 2), bool),
        np.float32(0.1),
    ]
    for found, array in zip(read_pickle(io.BytesIO(pickle.dumps(arrays, protocol))), arrays, strict=True):
        assert np.array_equal(found, array) and found.dtype.name == array.dtype.name
