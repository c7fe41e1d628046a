import errno
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import ResultsWriter, load_results

import sb3_extra
from sb3_extra.cli import main
from sb3_extra.zoo.run.monitors import read_episodes
from sb3_extra.zoo.run.runs import Run, find_runs

TRAIN = (
    "train --env CartPole-v1 --seed 0 -n 160 --eval-freq 20 --eval-episodes 2 --checkpoint-freq 48 "
    "-params normalize:True callback:tests.cli.test_resume.Interrupter"
)
BRIEF = TRAIN.replace("-params", "--env-kwargs max_episode_steps:12 -params")


class Interrupter(BaseCallback):
    """Sends the signal in ``plan`` to its own process, once."""

    plan = None

    def _on_step(self):
        if Interrupter.plan is not None and self.num_timesteps >= 125:
            number, Interrupter.plan = Interrupter.plan, None
            os.kill(os.getpid(), number)
        return True


def interrupted(command, number):
    def train():
        Interrupter.plan = number
        sys.exit(main(command.split()))

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize(
    ("algo", "number", "status"),
    [("sdac", signal.SIGKILL, -9), ("rainbow", signal.SIGTERM, 143), ("reinforce", signal.SIGINT, 130)],
)
def test_a_resumed_run_equals_one_that_never_stopped(cli, algo, number, status):
    command = f"{BRIEF} {'n_episodes:1' if algo == 'reinforce' else 'learning_starts:40 batch_size:8'} --algo {algo}"
    cli(command)
    assert interrupted(command, number) == status
    whole, resumed = (Path(f"logs/{algo}/CartPole-v1_{index}") for index in (1, 2))
    before = (resumed / "0.monitor.csv").read_text()
    cli("train --resume", resumed)

    for name in ("CartPole-v1.zip", "best_model.zip"):
        first, second = (sb3_extra.load(run / name).policy.state_dict() for run in (whole, resumed))
        assert all(th.equal(first[key], second[key]) for key in first)
    for key in ("timesteps", "results"):
        assert np.array_equal(np.load(whole / "evaluations.npz")[key], np.load(resumed / "evaluations.npz")[key])
    assert (resumed / "0.monitor.csv").read_text().startswith(before)
    assert len(load_results(resumed)) >= len(load_results(whole)) > 2
    assert np.array_equal(*(read_episodes(Run.at(run))[["r", "steps"]] for run in (whole, resumed)))
    assert not (resumed / "checkpoints").exists()
    assert "has ended" in cli("train --resume", resumed)


def test_a3c_resumes_and_the_best_model_from_before_the_kill_stays(cli):
    assert interrupted(f"{BRIEF} n_envs:1 --algo a3c", signal.SIGKILL) == -9
    run = Run.at(Path("logs/a3c/CartPole-v1_1"))
    best = run.best_model.read_bytes()
    cli("train --resume", run.folder)
    assert sb3_extra.load(run.final_model).num_timesteps >= 160
    assert [path.read_bytes() for path in run.snapshots().values()] == [best]


def test_what_cant_be_resumed_says_why(cli):
    cli("train --algo a2c --env Dial-v0 -n 5 --eval-freq -1")
    assert "has ended" in cli("train --resume logs/a2c/Dial-v0_1")
    assert "--n-timesteps has no effect" in cli("train --resume logs/a2c/Dial-v0_1 -n 9", status=1)
    assert "not a run's folder" in cli("train --resume logs", status=1)


@pytest.mark.parametrize(("algo", "error", "status"), [("reinforce", KeyboardInterrupt, 130), ("a2c", OSError, 1)])
def test_a_run_that_is_stopped_keeps_its_model_and_is_never_called_complete(cli, hook, algo, error, status):
    def stop(step):
        if step == 30:
            raise error

    hook(stop)
    cli(f"train --algo {algo} --env Hooked-v0 -n 100 --eval-freq -1 --checkpoint-minutes 0 -params n_envs:1", status=status)
    assert "stopped at step 29 of 100" in cli(f"train --resume logs/{algo}/Hooked-v0_1", status=1)
    cli("eval --episodes 2")
    assert "stopped at step 29 of 100" in cli.errors


def test_a_run_of_the_first_release_resumes(cli):
    run = Path(shutil.copytree(Path(__file__).parents[1] / "zoo/released/CartPole-v1_1", "logs/reinforce/CartPole-v1_1"))
    before = np.load(run / "evaluations.npz")["results"]
    assert "ended at its budget" in cli("train --resume", run)
    after = np.load(run / "evaluations.npz")
    assert np.array_equal(after["results"][:2], before)
    assert after["timesteps"][-1] >= 100


@pytest.mark.parametrize("blocked", ["evaluations.npz", "rl_model_20_steps.zip", "replay_buffer.pkl"])
def test_a_file_that_cant_be_written_is_named_and_costs_no_model(cli, hook, blocked):
    run = Path("logs/rainbow/Hooked-v0_1")
    hook(lambda _: (run / blocked).mkdir(exist_ok=True))
    cli("train --env Hooked-v0 -n 24 --eval-freq 12 --save-freq 20 --save-replay-buffer")
    assert f"Can't write {run / blocked}" in cli.warned
    assert sb3_extra.load(run / "Hooked-v0.zip").num_timesteps >= 24
    assert (run / "checkpoints").is_dir() == (blocked == "replay_buffer.pkl")


def test_a_log_of_episodes_on_a_full_disk_ends_no_run(cli, monkeypatch):
    def fail(writer, row):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ResultsWriter, "write_row", fail)
    assert "ended at its budget" in cli("train --algo reinforce --env Dial-v0 -n 8")
    assert cli.warned.count("0.monitor.csv") == 1


@pytest.mark.parametrize("blocked", ["Hooked-v0.zip", "best_model.zip"])
def test_a_model_that_cant_be_written_at_the_end_is_kept_elsewhere(cli, hook, monkeypatch, tmp_path, blocked):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    hook(lambda _: Path("logs/rainbow/Hooked-v0_1", blocked).mkdir(exist_ok=True))
    errors = cli("train --env Hooked-v0 -n 24", status=1)
    (spare,) = tmp_path.glob(f"sb3-extra-*/{blocked}")
    assert f"so they are in {spare.parent}" in errors
    assert sb3_extra.load(spare).num_timesteps > 0


def test_several_seeds_train_as_they_would_alone_and_the_same_command_goes_on(cli):
    command = f"{BRIEF} n_envs:1 n_episodes:1 --algo reinforce --seed"
    cli(f"{command} 1")
    assert interrupted(f"{command} 2", signal.SIGINT) == 130
    assert "3 runs, of which 1 have finished before" in cli(f"{command} 1 2 3 --n-jobs 2")
    cli(f"{command} 2 -f alone")
    runs = {run.seed: run for run in find_runs([Path("logs")])}
    assert [runs[seed].number for seed in (1, 2, 3)] == [1, 2, 3]
    first, second = (sb3_extra.load(run.final_model) for run in (runs[2], *find_runs([Path("alone")])))
    assert np.array_equal(first.policy.parameters_to_vector(), second.policy.parameters_to_vector())
    assert "of which 0 have finished" in cli(f"{command} 1 2 -n 20")


def test_a_seed_that_fails_is_named(cli):
    assert "2 of the 2 runs failed" in cli("train --env Dial-v0 --env-kwargs fault:crash --seed 4 5", status=1)
    assert "with seed 5 failed: KeyError: 'the simulator broke'" in cli.printed
