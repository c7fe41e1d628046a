"""Files that releases wrote. Those of earlier formats are archives, and never change. This writes the folder of today's:

python -m tests.saving.switches
"""

import json
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.save_util import load_from_zip_file

import sb3_extra
from sb3_extra.saving.migrations import FORMAT_VERSION
from tests.envs import same_weights, weights
from tests.saving import switches

HERE = Path(__file__).parent


def stored(pattern):
    """Run a test on each released file whose name fits, as its `path`."""
    names = [path.relative_to(HERE) for path in HERE.glob("format_*/*")]
    for archive in HERE.glob("format_*.tar.xz"):
        with tarfile.open(archive) as opened:
            names += [Path(*Path(name).parts[:2]) for name in opened.getnames()]
    return pytest.mark.parametrize("path", sorted({name.as_posix() for name in names if name.match(pattern)}), indirect=True)


@pytest.fixture
def path(request, released):
    return released / request.param


def expected_of(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    if path.stem == "dqn_parts" and len(expected["values"][0]) == 6:  # The third was padding.
        expected["values"] = np.delete(expected["values"], 2, axis=1)
    return expected


def env_of(path):
    return switches.RUNS[path.stem.removesuffix("_run")][2]()


def assert_same_outputs(found, expected):
    for name, value in found.items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_every_format_has_its_files():
    assert {path.stem for path in HERE.glob(f"format_{FORMAT_VERSION}/*.zip")} == set(switches.KEPT)
    assert all((HERE / f"format_{version}.tar.xz").is_file() for version in range(1, FORMAT_VERSION))


@stored("*.zip")
def test_a_zip_acts_as_it_did_trains_on_and_saves_again(path, tmp_path):
    model, expected = sb3_extra.load(path, env_of(path), "cpu", shortcuts=False), expected_of(path)
    assert type(model).__name__ == switches.RUNS[path.stem][0]
    assert_same_outputs(switches.outputs(model.policy), expected)
    if "returns" in expected:
        observations = switches.observations(model)
        np.testing.assert_allclose(model.action_probabilities(observations)[1], expected["probabilities"], atol=1e-5)
        for part, stored_part in zip(model.return_distribution(observations, raw=True), expected["returns"], strict=True):
            np.testing.assert_allclose(part, stored_part, rtol=1e-4, atol=1e-5)
    if path.with_suffix(".pkl").exists():
        model.load_replay_buffer(path.with_suffix(".pkl"))
        assert model.replay_buffer.rewards.sum() == pytest.approx(expected["reward_sum"])
    before = weights(model)
    assert not same_weights(model.learn(16, reset_num_timesteps=False), before)
    model.save(tmp_path / "again")
    assert same_weights(sb3_extra.load(tmp_path / "again"), model)
    model.set_parameters(path)
    assert same_weights(model, before)


@pytest.mark.filterwarnings("error:Could not deserialize")
@stored("*.zip")
def test_sb3_s_own_loader_and_plain_pickle_find_every_class(path):
    assert load_from_zip_file(path, device="cpu")[0]["policy_class"].__module__.startswith("sb3_extra.")
    if path.with_suffix(".pkl").exists():
        buffer = pickle.loads(path.with_suffix(".pkl").read_bytes())
        assert buffer.size() * buffer.n_envs == switches.STEPS


@stored("*.pt")
def test_a_policy_file_gives_the_numbers_that_it_did(path):
    policy_class = sb3_extra.load(path.with_suffix(".zip")).policy_class
    assert_same_outputs(switches.outputs(policy_class.load(path, device="cpu")), expected_of(path))


@pytest.mark.parametrize("given_env", [True, False])
@stored("*_run")
@pytest.mark.filterwarnings("error:New episodes start")
def test_a_checkpoint_resumes(path, given_env, tmp_path):
    shutil.copytree(path, tmp_path / "run")
    model = sb3_extra.resume(tmp_path / "run", env_of(path) if given_env else None, device="cpu", shortcuts=False)
    assert model.num_timesteps == switches.STEPS
    if hasattr(model, "replay_buffer"):
        assert model.replay_buffer.size() * model.n_envs == switches.STEPS
