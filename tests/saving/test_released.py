"""Files that earlier releases wrote. Never rewrite them: for a new format, add a folder with this module as a script.

python -m tests.saving.test_released tests/saving/format_2
"""

import json
import pickle
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.save_util import load_from_zip_file

import sb3_extra
from sb3_extra.common.saving.known import CLASS_NAMES
from tests.envs import same_weights, tiny, weights
from tests.saving import switches

FOLDERS = sorted(Path(__file__).parent.glob("format_*"))


def stored(pattern):
    paths = [path for folder in FOLDERS for path in sorted(folder.glob(pattern))]
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.relative_to(Path(__file__).parent).as_posix())


def expected_of(path):
    return json.loads(path.with_suffix(".json").read_text())


def make_env(name):
    return gym.make("Pendulum-v1" if name in ("SDAC", "A3C") else "CartPole-v1")


@pytest.mark.parametrize("allow_pickle", [True, False])
@stored("*.zip")
def test_a_zip_predicts_as_it_did_and_trains_on(path, allow_pickle):
    expected = expected_of(path)
    model = sb3_extra.load(path, make_env(path.stem), "cpu", allow_pickle=allow_pickle)
    assert type(model).__name__ == path.stem
    np.testing.assert_allclose(
        model.predict(np.float32(expected["observations"]), deterministic=True)[0], expected["actions"], atol=1e-5
    )
    if path.with_suffix(".pkl").exists():
        model.load_replay_buffer(path.with_suffix(".pkl"))
        assert model.replay_buffer.rewards.sum() == pytest.approx(expected["reward_sum"])
    assert model.learn(24, reset_num_timesteps=False).num_timesteps >= 64 + 24


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.filterwarnings("error:New episodes start")
def test_a_checkpoint_resumes(folder, tmp_path):
    shutil.copytree(folder / "run", tmp_path / "run")
    model = sb3_extra.resume(tmp_path / "run", make_env("Rainbow"), device="cpu")
    assert model.num_timesteps == model.replay_buffer.size() == 64


def switched_env(path):
    return switches.RUNS[path.stem.removesuffix("_run")][2]()


def assert_same_outputs(found, expected):
    for name, value in found.items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("allow_pickle", [True, False])
@stored("switches/*.zip")
def test_a_zip_with_switches_gives_the_numbers_that_it_did(path, allow_pickle):
    model = sb3_extra.load(path, switched_env(path), "cpu", allow_pickle=allow_pickle)
    expected, observations = expected_of(path), switches.observations(model)
    assert_same_outputs(switches.outputs(model.policy), expected)
    if "returns" in expected:
        np.testing.assert_allclose(model.action_probabilities(observations)[1], expected["probabilities"], atol=1e-5)
        for part, stored_part in zip(model.return_distribution(observations), expected["returns"], strict=True):
            np.testing.assert_allclose(part, stored_part, rtol=1e-4, atol=1e-5)
    if "effect_of_updates" in expected:
        assert switches.effect_of_updates(model) == pytest.approx(expected["effect_of_updates"], rel=0.02)


@stored("switches/*.zip")
def test_a_zip_with_switches_trains_on_from_its_buffer_and_saves_again(path, tmp_path):
    model = sb3_extra.load(path, switched_env(path), "cpu")
    if path.with_suffix(".pkl").exists():
        model.load_replay_buffer(path.with_suffix(".pkl"))
        assert model.replay_buffer.rewards.sum() == pytest.approx(expected_of(path)["reward_sum"])
    before = weights(model)
    assert not same_weights(model.learn(16, reset_num_timesteps=False), before)
    model.save(tmp_path / "again")
    assert same_weights(sb3_extra.load(tmp_path / "again", allow_pickle=False), model)


@pytest.mark.filterwarnings("error:Could not deserialize")
@stored("**/*.zip")
def test_sb3_s_own_loader_finds_every_class(path):
    assert load_from_zip_file(path, device="cpu")[0]["policy_class"].__module__.startswith("sb3_extra.")


@stored("switches/*.pkl")
def test_a_buffer_opens_with_plain_pickle(path):
    buffer = pickle.loads(path.read_bytes())
    assert buffer.size() * buffer.n_envs == switches.STEPS
    assert buffer.rewards.sum() == pytest.approx(expected_of(path)["reward_sum"])


@stored("switches/*.pt")
def test_a_policy_file_gives_the_numbers_that_it_did(path):
    policy_class = sb3_extra.load(path.with_suffix(".zip")).policy_class
    assert_same_outputs(switches.outputs(policy_class.load(path, device="cpu")), expected_of(path))


@pytest.mark.parametrize("given_env", [True, False])
@stored("switches/*_run")
@pytest.mark.filterwarnings("error:New episodes start")
def test_a_checkpoint_with_switches_resumes(path, given_env, tmp_path):
    shutil.copytree(path, tmp_path / "run")
    model = sb3_extra.resume(tmp_path / "run", switched_env(path) if given_env else None, device="cpu")
    assert model.num_timesteps == switches.STEPS
    if hasattr(model, "replay_buffer"):
        assert model.replay_buffer.size() * model.n_envs == switches.STEPS


def write(folder):
    switches.write(folder / "switches")
    for name in CLASS_NAMES:
        env = make_env(name)
        observations = np.random.default_rng(0).uniform(-1, 1, (16, *env.observation_space.shape)).round(2).astype(np.float32)
        # The first seed whose actions differ, since a constant policy would prove little.
        for seed in range(100):
            model = tiny(
                getattr(sb3_extra, name), env, seed=seed, **({"n_bins": 5, "n_atoms": 8} if name == "SDAC" else {})
            ).learn(64)
            actions = model.predict(observations, deterministic=True)[0]
            if actions.std() > 0.4 * np.ptp(actions) > 0 or (name == "A3C" and actions.std() > 0):
                break
        model.save(folder / name)
        expected = {"observations": observations.tolist(), "actions": actions.tolist()}
        if name in ("SDAC", "Rainbow"):
            model.save_replay_buffer(folder / name)
            expected["reward_sum"] = float(model.replay_buffer.rewards.sum())
        (folder / f"{name}.json").write_text(json.dumps(expected) + "\n")
    tiny(sb3_extra.Rainbow, make_env("Rainbow"), n_atoms=8, noisy=True).learn(
        64, sb3_extra.ResumeCallback(folder / "run", every_steps=32, keep=2)
    )
    shutil.rmtree(max((folder / "run").iterdir()))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
