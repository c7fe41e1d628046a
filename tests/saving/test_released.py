"""Files that earlier releases wrote. Never rewrite them: for a new format, add a folder with this module as a script.

python -m tests.saving.test_released tests/saving/format_2
"""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import sb3_extra
from sb3_extra.common.saving.known import CLASS_NAMES
from sb3_extra.common.saving.write import FORMAT_VERSION
from tests.envs import tiny

FOLDERS = sorted(Path(__file__).parent.glob("format_*"))


def make_env(name):
    return gym.make("Pendulum-v1" if name in ("SDAC", "A3C") else "CartPole-v1")


def test_the_current_format_has_its_files():
    assert {path.stem for path in (Path(__file__).parent / f"format_{FORMAT_VERSION}").glob("*.zip")} == set(CLASS_NAMES)


@pytest.mark.parametrize("allow_pickle", [True, False])
@pytest.mark.parametrize(
    "path", [path for folder in FOLDERS for path in sorted(folder.glob("*.zip"))], ids=lambda path: path.stem
)
def test_a_zip_predicts_as_it_did_and_trains_on(path, allow_pickle):
    expected = json.loads(path.with_suffix(".json").read_text())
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
def test_a_checkpoint_resumes(folder, tmp_path):
    shutil.copytree(folder / "run", tmp_path / "run")
    model = sb3_extra.resume(tmp_path / "run", make_env("Rainbow"), device="cpu")
    assert model.num_timesteps == model.replay_buffer.size() == 64


def write(folder):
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
