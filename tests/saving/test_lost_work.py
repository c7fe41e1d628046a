"""Failed writes, damaged checkpoints, and two runs that want one folder."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from sb3_extra import DQN, ResumeCallback, load, resume
from sb3_extra.checkpoint.folder import checkpoints, written_here
from tests.envs import RandomEnv, same_weights
from tests.saving.helpers import tiny
from tests.saving.test_resume import crashed


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("full_from", [0, 20, 64])
def test_a_disk_that_fills_up_costs_checkpoints_but_not_the_model(full_from, tmp_path, monkeypatch):
    model, fsync = tiny(DQN, RandomEnv()), os.fsync

    def failing(descriptor):
        if model.num_timesteps >= full_from:
            raise OSError(errno.ENOSPC, "No space left")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.warns(UserWarning, match="step 64 could not be written.*No space"):
        model.learn(64, ResumeCallback(tmp_path, every_steps=16, keep=1))
    monkeypatch.undo()
    assert same_weights(model, tiny(DQN, RandomEnv()).learn(64))
    assert same_weights(resume(tmp_path), model) if full_from else not os.listdir(tmp_path)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 128
    path.write_bytes(content)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoint.json", cut_short),
        ("checkpoint.json", Path.unlink),
        ("model.zip", cut_short),
        ("replay_buffer.pkl", flip_a_bit),
        ("replay_buffer.pkl", Path.unlink),
        ("run.pkl", cut_short),
        ("environment.pkl", flip_a_bit),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(name, damage, tmp_path):
    newest = checkpoints(crashed(tiny(DQN, RandomEnv()), tmp_path, 96, 90))[-1]
    damage(newest / name)
    with pytest.warns(UserWarning, match=f"{newest.name}.{name}.*goes on from checkpoint-0002"):
        assert same_weights(resume(tmp_path), tiny(DQN, RandomEnv()).learn(96))
    assert len(list(tmp_path.glob(f"damaged-*/{newest.name}"))) == 1


@pytest.mark.parametrize("name", ["model.zip", "run.pkl", "replay_buffer.pkl"])
def test_damage_is_found_in_a_released_checkpoint_too(name, released, tmp_path):
    folder = shutil.copytree(released / "format_1/rainbow_masks_run", tmp_path / "run")
    cut_short(checkpoints(folder)[0] / name)
    before = contents(folder)
    with pytest.raises(ValueError, match=f"No checkpoint is whole.*{name}"):
        resume(folder)
    assert contents(folder) == before


def test_only_the_run_itself_deletes_its_checkpoints(tmp_path):
    def train(model):
        return model.learn(24, ResumeCallback(tmp_path / "run", every_steps=8), reset_num_timesteps=False)

    tiny(DQN, RandomEnv()).learn(8, ResumeCallback(tmp_path / "first")).save(tmp_path / "base")
    train(train(load(tmp_path / "base", RandomEnv()))).save(tmp_path / "tuned")
    before = contents(tmp_path / "run")
    assert len(checkpoints(tmp_path / "run")) == 3
    for other in (tmp_path / "base", *(checkpoint / "model.zip" for checkpoint in checkpoints(tmp_path / "run"))):
        with pytest.raises(FileExistsError, match="another run"):
            train(load(other, RandomEnv()))
    assert contents(tmp_path / "run") == before
    assert train(load(tmp_path / "tuned", RandomEnv())).num_timesteps == 80
    assert before.items() < contents(tmp_path / "run").items()


def test_a_copied_checkpoint_is_told_from_one_that_was_written_here(tmp_path):
    tiny(DQN, RandomEnv()).learn(8, ResumeCallback(tmp_path / "run"))
    assert written_here(tmp_path / "run") and not written_here(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
