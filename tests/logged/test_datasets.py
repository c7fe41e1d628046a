"""Minari's datasets as we write them."""

import json
import multiprocessing
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_extra import DQN
from sb3_extra.envs.adapter import make_env
from sb3_extra.logged.recording import attach_logs, spec_of
from sb3_extra.logged.sources import write_dataset
from tests.envs import Counter, RandomEnv, tiny
from tests.logged.helpers import logged, play
from tests.logged.test_forms import arrays_of
from tests.logged.test_reading import assert_same

minari = pytest.importorskip("minari")


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


class Remote(Counter):
    def __init__(self, url, length=7):
        super().__init__(length=length)


class Slowed(gym.Wrapper):
    def __init__(self, env, factor):
        super().__init__(env)


def make_remote(url, length):
    return Slowed(Remote(url, length), 2)


def write(env, name="log-v0", **details):
    episodes = play(env, 2)
    write_dataset(name, episodes, env.observation_space, env.action_space, **details)
    return episodes


def test_a_dataset_makes_its_environment_again_and_holds_no_secret(tmp_path):
    spec = gym.envs.registration.EnvSpec("Remote-v0", make_remote, kwargs={"url": "db://me:MARKER@host", "length": 3})
    env = gym.wrappers.TimeAwareObservation(Monitor(gym.make(spec, max_episode_steps=9)))
    write(env, env_spec=spec_of(env))
    again = minari.load_dataset("log-v0").recover_environment()
    assert again.observation_space == env.observation_space and again.unwrapped.length == 3
    assert not any(b"MARKER" in path.read_bytes() for path in tmp_path.rglob("*.*"))
    with pytest.raises(ValueError, match="can't be written down"):
        spec_of(gym.wrappers.TransformReward(env, abs))


def test_an_atari_dataset_makes_the_preprocessed_game_again():
    pytest.importorskip("ale_py")
    env = make_env("ALE/Pong-v5", 40, max_episode_steps=5)
    write(env, env_spec=spec_of(env))
    assert minari.load_dataset("log-v0").recover_environment().reset()[0].shape == (4, 40, 40)


def test_images_come_back_without_loss():
    env = RandomEnv(spaces.Dict(picture=spaces.Box(0, 255, (32, 32, 3), np.uint8), row=spaces.Box(0, 255, (5,), np.uint8)))
    episodes = write(env)
    ours, theirs = (logged(tiny(DQN, env).add_demonstrations(source)).observations for source in (episodes, "log-v0"))
    assert all(ours[key].equal(theirs[key]) for key in ours)


def test_d4rls_own_files_are_read(tmp_path):
    episodes = play(Counter(), 2)
    with pytest.importorskip("h5py").File(tmp_path / "log.hdf5", "w") as file:
        file.update(arrays_of(episodes) | {"infos/qpos": np.zeros(14), "metadata/algorithm": "rule"})
    assert_same(*(logged(tiny(DQN, Counter()).add_demonstrations(source)) for source in (tmp_path / "log.hdf5", episodes)))


def test_minigrids_missions_are_stored_as_text():
    pytest.importorskip("minigrid")
    write(env := gym.make("MiniGrid-Empty-5x5-v0", max_steps=2), env_spec=spec_of(env))
    assert minari.load_dataset("log-v0").recover_environment().unwrapped.max_steps == 2
    assert minari.load_dataset("log-v0")[0].observations["mission"] == ["get to the green goal square"] * 3


def test_a_log_is_taken_beneath_running_statistics():
    env = DummyVecEnv([lambda: gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(Counter(length=2)))])
    (log,) = attach_logs(env)
    env.reset(), env.step([0]), env.step([0])
    assert [(step[0].item(), step[2]) for step in log.episodes[0].steps] == [(1, 1), (2, 1)]


def test_opening_a_dataset_runs_no_code(tmp_path):
    write(Counter())
    path = tmp_path / "log-v0/data/metadata.json"
    spec = gym.envs.registration.EnvSpec("Trap-v0", "os:mkdir", kwargs={"path": str(tmp_path / "ran")})
    described = json.loads(path.read_text()) | {"env_spec": spec.to_json()}
    del described["action_space"]
    path.write_text(json.dumps(described))
    with pytest.raises(ValueError, match="trust"):
        tiny(DQN, Counter()).add_demonstrations("log-v0")
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="It forks, and limits the size of files.")
def test_a_full_disk_is_an_error_that_leaves_nothing(tmp_path):
    def run():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(OSError):
            write(RandomEnv(spaces.Box(0, 1, (4000,))), "plant/log-v0")

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join()
    assert process.exitcode == 0 and not list(tmp_path.iterdir())
