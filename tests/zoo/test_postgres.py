"""Searches that share a real PostgreSQL server. `make test-postgres` starts one and runs these."""

import os
import subprocess
import sys
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import optuna
import psutil
import pytest
from optuna.trial import TrialState

from sb3_extra.zoo.tuning.storage import open_storage
from tests.zoo.toys import wait_for

URL = os.environ.get("SB3_EXTRA_TEST_POSTGRES", "")
pytestmark = [pytest.mark.postgres, pytest.mark.skipif(not URL, reason="run `make test-postgres`")]

# Each worker takes itself for a machine of its own, so only the heartbeat can tell that another has died.
LAUNCHER = """
import os, sys
from sb3_extra.cli import main
from sb3_extra.zoo.tuning import runner
runner.machine = lambda: f"machine {os.getpid()}"
runner.HEARTBEAT_SECONDS, runner.GRACE_SECONDS = 0.5, 8
sys.exit(main())
"""


@pytest.fixture
def launch(tmp_path):
    processes = []

    def start(name, *words):
        folder = tmp_path / name
        folder.mkdir()
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        environment |= {f"WANDB_{kind}": str(folder) for kind in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
        environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        command = [sys.executable, "-c", LAUNCHER, *words, "--algo", "reinforce", "--env", "tests.zoo.toys:Dial-v0"]
        with open(folder / "output.txt", "w") as output:
            processes.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def files_with(folder, word):
    return [path for path in folder.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]


def test_two_workers_share_a_study_and_survive_a_third_that_is_killed_in_mid_trial(launch, tmp_path):
    name, gate = str(uuid.uuid4()), tmp_path / "gate"
    study_flags = ["--storage", URL, "--study-name", name]
    words = ["tune", *study_flags, "--n-trials", "8", "-n", "4", "--n-evaluations", "2", "--n-seeds", "2", "--pruner", "none"]
    words += ["--space", "env_kwargs.pay: {low: 1.0, high: 9.0}", "--env-kwargs", f"gate:{gate}"]
    victim, *survivors = (launch(worker, *words) for worker in ("victim", "first", "second"))
    wait_for(lambda: len(list(tmp_path.glob("gate.*"))) == 3 or any(p.poll() is not None for p in (victim, *survivors)))
    orphan = psutil.Process(victim.pid).children()[0]
    victim.kill()
    wait_for(lambda: not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE)
    gate.touch()
    assert [worker.wait(240) for worker in survivors] == [0, 0], (tmp_path / "first/output.txt").read_text()

    with open_storage(URL) as storage:
        study = optuna.load_study(study_name=name, storage=storage)
        trials, stored = study.trials, repr([study.user_attrs, study.trials])
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    assert [(trial.state, trial.user_attrs["owner"]["pid"]) for trial in trials if trial not in complete] == [
        (TrialState.FAIL, victim.pid)
    ]
    assert len(complete) in (8, 9)  # Two machines can take the last trial at the same moment.
    assert {trial.user_attrs["owner"]["pid"] for trial in complete} == {worker.pid for worker in survivors}
    assert len({trial.value for trial in complete}) == len(complete)
    first, second = (next(tmp_path.glob(f"{worker}/logs/tuning/*/best.yml")).read_text() for worker in ("first", "second"))
    assert first == second

    assert launch("train", "train", *study_flags, "--track").wait(240) == 0
    assert files_with(tmp_path / "train/logs", ":***@")
    password = urlsplit(URL).password
    assert password not in stored
    assert files_with(tmp_path, password) == []


def test_a_wrong_password_is_reported_and_not_shown(launch, tmp_path):
    url = URL.replace(urlsplit(URL).password, "not-the-password")
    assert launch("worker", "tune", "--storage", url, "--traceback").wait(240) == 1
    assert "password authentication failed" in (tmp_path / "worker/output.txt").read_text()
    assert files_with(tmp_path, "not-the-password") == []
