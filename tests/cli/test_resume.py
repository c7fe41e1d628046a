import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import load_results

import sb3_extra
from sb3_extra.cli import main
from sb3_extra.zoo.run.monitors import read_episodes

TRAIN = (
    "train --env CartPole-v1 --seed 0 -n 160 --eval-freq 20 --eval-episodes 2 --checkpoint-freq 48 "
    "-params normalize:True callback:tests.cli.test_resume.Interrupter"
)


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
    command = f"{TRAIN} {'n_episodes:1' if algo == 'reinforce' else 'learning_starts:40 batch_size:8'} --algo {algo}"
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
    assert read_episodes(resumed)[["r", "steps"]].values.tolist() == read_episodes(whole)[["r", "steps"]].values.tolist()
    assert not (resumed / "checkpoints").exists()
    assert "has ended" in cli("train --resume", resumed)


def test_a3c_resumes_and_a_better_model_from_after_the_checkpoint_stays(cli):
    assert interrupted(f"{TRAIN} n_envs:1 --algo a3c", signal.SIGKILL) == -9
    run = Path("logs/a3c/CartPole-v1_1")
    np.savez(run / "evaluations", timesteps=[120], results=[[1000, 1000]])
    best = (run / "best_model.zip").read_bytes()
    cli("train --resume", run)
    assert sb3_extra.load(run / "CartPole-v1.zip").num_timesteps >= 160
    assert (run / "best_model.zip").read_bytes() == best
    # load_results adds the epoch time and takes it off again, which rounds by some tenths of a microsecond.
    written = np.loadtxt(run / "0.monitor.csv", delimiter=",", skiprows=2)[:, 2]
    np.testing.assert_allclose(load_results(run)["t"], written, atol=1e-6)


def test_what_cant_be_resumed_says_why(cli):
    cli("train --algo a2c --env Dial-v0 -n 5 --eval-freq -1")
    assert "has no checkpoint" in cli("train --resume logs/a2c/Dial-v0_1", status=1)
    assert "takes no --n-timesteps" in cli("train --resume logs/a2c/Dial-v0_1 -n 9", status=1)
    assert "not a run's folder" in cli("train --resume logs", status=1)
