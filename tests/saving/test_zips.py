import base64
import io
import json
import os
import pickle
import signal
import threading
import zipfile

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import LinearSchedule

from sb3_extra import DQN, SDAC, Rainbow, load
from sb3_extra.base.algorithm import ExtraAlgorithm
from tests import envs
from tests.envs import Counter, RandomEnv, same_weights
from tests.saving.helpers import tiny


@pytest.fixture
def model():
    return tiny(SDAC, RandomEnv()).learn(24)


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model.zip"


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = change(members.get(name))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content)


def edit_json(path, name, **entries):
    rewrite(path, name, lambda text: json.dumps(json.loads(text) | entries))


def test_it_is_an_sb3_zip_with_a_readable_manifest(model, saved):
    data, parameters, _ = load_from_zip_file(saved, device="cpu")
    assert data["n_bins"] == model.n_bins and same_weights(parameters["policy"], model)
    manifest = json.loads(zipfile.ZipFile(saved).read("manifest.json"))
    assert (manifest["format_version"], manifest["algorithm"], manifest["steps"]) == (3, "SDAC", 24)
    assert manifest["versions"]["torch"] == th.__version__ and manifest["action_space"] == "Discrete(3)"
    assert manifest["settings"]["policy_kwargs"] == {"net_arch": [8, 8]} and manifest["needs_trust"] == {}


@pytest.mark.parametrize(
    ("given", "written"),
    [("run_0.5", "run_0.5.zip"), ("a b/模型.v2", "a b/模型.v2.zip"), ("x.zip", "x.zip"), ("x.bak", "x.bak")],
)
def test_paths(model, given, written, tmp_path):
    model.save(str(tmp_path / given))
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / written]
    assert same_weights(load(tmp_path / given), model)


def test_file_objects_stay_open(model, tmp_path):
    with open(tmp_path / "stream", "wb") as file:
        model.save(file)
        assert not file.closed
    with open(tmp_path / "stream", "rb") as file:
        assert same_weights(SDAC.load(file), model) and not file.closed


def test_an_unpicklable_attribute_is_named_and_costs_nothing(model, saved):
    before, model.lock = saved.read_bytes(), threading.Lock()
    with pytest.raises(TypeError, match=r"`lock` can't be pickled.*exclude"):
        model.save(saved)
    assert saved.read_bytes() == before
    model.save(saved, exclude=["lock"])


@pytest.mark.parametrize("name", ["model.zip", "buffer.pkl", "best_model.zip"])
def test_a_full_disk_leaves_the_earlier_file(model, name, tmp_path):
    resource = pytest.importorskip("resource")
    write = {
        "model.zip": lambda: model.save(tmp_path / "model"),
        "buffer.pkl": lambda: model.save_replay_buffer(tmp_path / "buffer"),
        "best_model.zip": lambda: model.learn(
            1, EvalCallback(model.env, eval_freq=1, best_model_save_path=tmp_path, verbose=0)
        ),
    }[name]
    write()
    before, limits = (tmp_path / name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
        with pytest.raises(OSError):
            write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_bytes() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_in_mid_save_leaves_the_earlier_file(model, saved):
    before = saved.read_bytes()
    if (child := os.fork()) == 0:
        try:
            # Python ignores this signal. By default, it kills a process whose file outgrows the limit.
            resource = pytest.importorskip("resource")
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
            model.save(saved)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ
    assert saved.read_bytes() == before


def test_standard_parts_need_no_pickle_and_keep_their_types(tmp_path, monkeypatch):
    settings = {
        "replay_buffer_class": sb3.HerReplayBuffer,
        "action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(3), np.ones(3)),
        "learning_rate": LinearSchedule(1e-3, 0, 1),
        "train_freq": (1, "episode"),
        "policy_kwargs": {
            "activation_fn": th.nn.ELU,
            "optimizer_class": th.optim.AdamW,
            "optimizer_kwargs": {"betas": (0.8, 0.9), "eps": np.float64(1e-6)},
        },
    }
    env = BitFlippingEnv(3, continuous=True)
    model = tiny(SDAC, env, **settings).learn(40)
    model.save(tmp_path / "model")
    monkeypatch.setattr("cloudpickle.loads", None)
    loaded = load(tmp_path / "model", env, allow_pickle=False)
    assert same_weights(loaded, model) and loaded.policy_kwargs == model.policy_kwargs
    assert (loaded.train_freq, loaded.entropy_floor) == (model.train_freq, model.entropy_floor)
    np.testing.assert_array_equal(loaded.action_noise.noise_prev, model.action_noise.noise_prev)
    assert not same_weights(loaded.learn(40), model)


class Marker:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_safe_load_runs_nothing_from_the_file(saved, tmp_path):
    original, marker = saved.read_bytes(), tmp_path / "ran"
    entry = {":serialized:": base64.b64encode(pickle.dumps(Marker(marker))).decode()}
    edit_json(saved, "data", policy_class=entry, extra=entry)
    edit_json(saved, "state.json", tensorboard_log=str(marker))
    load(saved, RandomEnv(), allow_pickle=False).learn(1)
    th.save({"weight": Marker(marker)}, tensors := io.BytesIO())
    for tamper in (
        lambda: rewrite(saved, "policy.pth", lambda _: tensors.getvalue()),
        lambda: edit_json(saved, "state.json", policy_class={"class": "os.mkdir"}),
        lambda: edit_json(saved, "state.json", gamma={"call": ["torch.optim.adam.Adam", []]}),
        lambda: edit_json(saved, "state.json", gamma={"array": {"dtype": "object", "shape": [1], "all": 0}}),
        lambda: edit_json(saved, "state.json", predict=0),
        lambda: edit_json(saved, "manifest.json", needs_trust={"extra": "x"}),
        lambda: edit_json(saved, "manifest.json", algorithm="os.mkdir"),
    ):
        saved.write_bytes(original)
        tamper()
        with pytest.raises(ValueError):
            load(saved, allow_pickle=False)
    assert not marker.exists()


def test_each_wrong_file_is_explained(model, saved, tmp_path):
    def refuses(message, path=saved, loader=load, error=ValueError, **kwargs):
        with pytest.raises(error, match=message):
            loader(path, **kwargs)

    original = saved.read_bytes()
    refuses("cut short", io.BytesIO(original[:-100]))
    refuses("damaged", io.BytesIO(original[:20_000] + bytes(10_000) + original[30_000:]))
    refuses("not a zip", io.BytesIO(b"hello"))
    refuses(r"no file .*other\.zip", tmp_path / "other", error=FileNotFoundError)
    model.policy.save(tmp_path / "policy.pt")
    refuses("not of a model", tmp_path / "policy.pt")
    refuses("holds a SDAC, not a Rainbow", loader=Rainbow.load)
    refuses("doesn't fit.*Observation spaces", env=RandomEnv(spaces.Box(0, 1, (9,))))
    refuses("doesn't fit.*Action spaces", env=RandomEnv(action_space=spaces.Discrete(4)))
    refuses("`learning_rat`.*Did you mean 'learning_rate'", error=TypeError, learning_rat=0.1)
    refuses("Did you mean 'allow_pickle'", error=TypeError, allow_pickles=False)
    refuses("gamma.*at most 1", gamma=2)
    refuses("shapes the network", n_atoms=7)
    sb3.PPO("MlpPolicy", RandomEnv()).save(tmp_path / "ppo")
    refuses("another library's algorithm", tmp_path / "ppo", DQN.load)
    sb3.DQN("MlpPolicy", RandomEnv(), buffer_size=1).save(tmp_path / "dqn")
    edit_json(saved, "manifest.json", format_version=4)
    refuses("format 4.*Upgrade")


def test_a_zip_that_unpacks_too_far_is_refused_unread(saved, monkeypatch):
    rewrite(saved, "padding", lambda _: bytes(3_000_000))
    assert saved.stat().st_size < 100_000 and load(saved, max_size=4e6)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    with pytest.raises(ValueError, match=r"limit is 1,000,000.*max_size"):
        load(saved, max_size=1e6)


def test_a_subclass_opens_its_own_zips(tmp_path):
    class Mine(Rainbow):
        pass

    tiny(Mine, RandomEnv()).save(path := tmp_path / "model")
    assert type(Mine.load(path)) is Mine and DQN.load(path).dueling
    assert type(load(path)) is Mine
    edit_json(path.with_suffix(".zip"), "manifest.json", subclass="this.Mine")
    with pytest.raises(ValueError, match="Mine, a custom subclass"):
        load(path)


@pytest.mark.parametrize("base", [sb3.A2C, sb3.SAC])
def test_an_algorithm_that_is_not_registered_saves_and_loads(base, tmp_path):
    class Mine(ExtraAlgorithm, base):
        pass

    model = envs.tiny(Mine, RandomEnv(action_space=spaces.Box(-1, 1, (2,)))).learn(24)
    model.save(path := tmp_path / "model")
    loaded = Mine.load(path)
    assert same_weights(loaded, model) and getattr(loaded, "log_ent_coef", 0) == getattr(model, "log_ent_coef", 0)
    for loader in (load, SDAC.load):
        with pytest.raises(ValueError, match=r"Mine.*that class's `load`"):
            loader(path)


def test_tensors_that_were_saved_from_a_gpu_open_on_the_cpu(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(th.serialization, "location_tag", lambda storage: "cuda:0")
        model.save(tmp_path / "model")
    assert b"cuda:0" in (tmp_path / "model.zip").read_bytes()
    assert same_weights(load(tmp_path / "model", device="cpu", allow_pickle=False), model)


def test_loading_to_play_allocates_no_buffer(saved):
    loaded = load(saved, buffer_size=10**13, learning_rate=0.0)
    assert loaded.predict(np.zeros(3))[0] in (0, 1, 2)
    with pytest.raises(MemoryError, match="buffer_size"):
        loaded.set_env(RandomEnv())


def test_a_wrong_buffer_is_refused_and_the_own_one_kept(model, tmp_path):
    tiny(SDAC, make_vec_env(Counter)).learn(8).save_replay_buffer(path := tmp_path / "buffer.pkl")
    with pytest.raises(ValueError, match="same task"):
        model.load_replay_buffer(path)
    with pytest.raises(ValueError, match="cut short"):
        model.load_replay_buffer(io.BytesIO(path.read_bytes()[:-20]))
    assert model.replay_buffer.size() == 24
