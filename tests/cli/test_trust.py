"""Reading a stranger's files runs none of his code, and a secret reaches no file and no screen."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from stable_baselines3 import A2C

import sb3_extra
from sb3_extra.saving.pickles import read_pickle

RUN = Path("logs/reinforce/Dial-v0_1")
TRAIN = "train --algo reinforce --env Dial-v0 -n 4 --seed 0"
SECRET = "Tr0ub4dor"


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def sprung():
    return Path("sprung").exists()


@pytest.fixture
def stranger(cli):
    """A module that can be imported, and shows it."""
    Path("stranger.py").write_text("import os, gymnasium\nos.mkdir('sprung')\nclass Own(gymnasium.Wrapper): pass\n")
    yield
    sys.modules.pop("stranger", None)


def stop_at(hook, step):
    def stop(steps):
        if steps == step:
            raise OSError("a power cut")

    hook(stop)


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("config", "env_wrapper: stranger.Own"),
        ("config", "env_wrapper: [!!python/name:stranger.Own '']"),
        ("config", "vec_env_wrapper: [{os.mkdir: {}}]"),
        ("config", "env_wrapper: [{stable_baselines3.common.monitor.Monitor: {filename: sprung/a}}]"),
        ("config", "env_kwargs: {pay: !!python/object/apply:os.mkdir [sprung]}"),
        ("args", "gym_packages: [stranger]"),
        ("args", "env: 'stranger:Dial-v0'"),
    ],
)
def test_a_folder_that_names_code_is_refused(cli, stranger, monkeypatch, file, line):
    monkeypatch.syspath_prepend(os.getcwd())
    cli(TRAIN)
    (RUN / f"Dial-v0/{file}.yml").write_text(line)
    for command in ("eval", "enjoy --no-render"):
        assert "--allow-pickle" in cli(command, RUN, status=1)
    cli("plot")
    assert not sprung()


@pytest.mark.parametrize("word", ["--allow-pickle", "--gym-packages stranger"])
def test_the_users_word_brings_a_wrapper_back_and_other_lines_are_never_evaluated(cli, stranger, word):
    cli(TRAIN)
    (RUN / "Dial-v0/config.yml").write_text("env_wrapper: stranger.Own\nmonitor_kwargs: 1 / 0\npolicy_kwargs: 1 / 0")
    assert "mean return 0.00" in cli(f"eval {word}")


@pytest.mark.parametrize("place", ["zip", "statistics"])
def test_the_pickles_of_another_librarys_run_need_trust(cli, place):
    cli("train --algo a2c --env Dial-v0 -n 5 --eval-freq -1 -params n_envs:1 normalize:True")
    path = Path("logs/a2c/Dial-v0_1/Dial-v0.zip")
    if place == "zip":
        model = A2C.load(path)
        model.note = Trap()
        model.save(path)
    else:
        (path.parent / "Dial-v0/vecnormalize.pkl").write_bytes(pickle.dumps(Trap()))
    for command in ("eval", f"train --algo a2c --env Dial-v0 -n 5 -i {path}"):
        assert "--allow-pickle" in cli(command, status=1)
    assert not sprung()
    if place == "zip":
        cli("eval --allow-pickle")
        assert sprung()


@pytest.mark.parametrize("algo", ["dqn", "extra_dqn"])
def test_a_replay_buffer_beside_the_model_runs_nothing(cli, algo):
    command = f"train --algo {algo} --env Dial-v0 -n 4 --eval-freq -1 -params buffer_size:10"
    cli(f"{command} --save-replay-buffer")
    path = Path(f"logs/{algo}/Dial-v0_1/Dial-v0.zip")
    assert "Loading replay buffer" in cli(command, "--save-replay-buffer", "-i", path)
    assert read_pickle(f"logs/{algo}/Dial-v0_2/replay_buffer.pkl").size() == 8
    path.with_name("replay_buffer.pkl").write_bytes(pickle.dumps(Trap()))
    assert "--allow-pickle" in cli(command, "-i", path, status=1) and not sprung()


def test_the_current_folder_is_searched_only_for_what_the_user_names(cli):
    cli(TRAIN)
    cli("eval")
    assert os.getcwd() not in sys.path
    cli("eval --gym-packages json")
    assert os.getcwd() in sys.path


def test_resume_says_what_it_runs_and_builds_no_object_of_its_yaml(cli, hook):
    stop_at(hook, 3)
    cli("train --algo reinforce --env Hooked-v0 -n 8 --eval-freq -1", status=1)
    config = Path("logs/reinforce/Hooked-v0_1/Hooked-v0/config.yml")
    config.write_text(yaml.dump({"n_timesteps": 8, "env_kwargs": {"gate": Trap()}}))
    assert "--allow-pickle" in cli("train --resume", config.parents[1], status=1) and not sprung()
    assert "runs its own program again" in cli("train --allow-pickle --resume", config.parents[1]) and sprung()


def test_compare_goes_on_only_from_checkpoints_that_were_written_here(cli, hook):
    command = "compare --algo reinforce --env Hooked-v0 -n 8 --seed 1 -f"
    stop_at(hook, 3)
    cli(command, "mine", status=1)
    hook(lambda _: None)
    shutil.copytree("mine", "copied")
    assert "--allow-pickle" in cli(command, "copied", status=1)
    assert "1 go on from a checkpoint" in cli(command, "copied", "--allow-pickle")
    assert "1 go on from a checkpoint" in cli(command, "mine")


def assert_kept_secret(cli):
    assert SECRET not in cli.printed + cli.errors + cli.warned
    files = [path for path in Path("logs").rglob("*") if path.is_file()]
    assert files and [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.parametrize("given", [f"--env-kwargs password:{SECRET}", "-conf my.yml"])
def test_a_run_stores_no_secret_and_asks_for_it_again(cli, hook, given):
    Path("my.yml").write_text(f"default: {{env_kwargs: {{password: {SECRET}}}}}")
    stop_at(hook, 3)
    cli(f"train --algo reinforce --env Locked-v0 -n 8 {given}", status=1)
    assert_kept_secret(cli)
    for command in ("train --resume logs/reinforce/Locked-v0_1", "eval"):
        assert "--env-kwargs password:VALUE" in cli(command, status=1)
        cli(f"{command} --env-kwargs password:{SECRET}")
        assert_kept_secret(cli)
    assert "*** is wrong" in cli(f"eval --traceback --env-kwargs password:{SECRET}x", status=1)
    assert_kept_secret(cli)


def test_a_study_stores_no_secret_and_its_trials_still_get_it(cli, hook, capsys):
    hook(lambda _: None)
    options = {"n_timesteps": 2, "env_kwargs": {"password": SECRET}, "space": {"env_kwargs.pay": 3.0}, "plots": False}
    result = sb3_extra.tune("reinforce", "Locked-v0", 2, n_evaluations=1, eval_episodes=1, **options)
    assert result.scores["trial 1"] == [3, 3] and SECRET not in capsys.readouterr().out
    command = f"train --algo reinforce --env Locked-v0 -conf {result.config_path}"
    assert "--env-kwargs password:VALUE" in cli(command, status=1)
    assert "It scored 3 on" in cli(f"{command} --env-kwargs password:{SECRET}")
    assert_kept_secret(cli)
