import argparse
import subprocess
import sys

import pytest
from rl_zoo3.enjoy import enjoy
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.train import train

import sb3_extra

QUICK = ["--algo", "sdac", "--env", "Pendulum-v1", "-n", "32", "--eval-episodes", "1", "--seed", "0"]


@pytest.fixture
def stock(monkeypatch, tmp_path):
    """Runs one of rl-zoo's own scripts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ExperimentManager, "read_hyperparameters", ExperimentManager.read_hyperparameters)
    sb3_extra.zoo.register()
    sb3_extra.zoo.register()

    def run(script, *argv):
        monkeypatch.setattr(sys, "argv", ["rl_zoo3", *argv])
        script()

    return run


def test_rl_zoo_trains_and_plays_ours(stock, tmp_path, capsys):
    (tmp_path / "my.yml").write_text("default:\n  learning_rate: 2e-3\n  learning_starts: 8\n")
    stock(train, *QUICK, "-conf", "my.yml")
    model = sb3_extra.SDAC.load(tmp_path / "logs/sdac/Pendulum-v1_1/Pendulum-v1.zip")
    assert model.lr_schedule(1) == 0.002
    assert model._n_updates > 0
    stock(enjoy, "--algo", "sdac", "--env", "Pendulum-v1", "-f", "logs", "--no-render", "-n", "200")
    assert "Episode Length 200" in capsys.readouterr().out


def test_rl_zoo_searches_ours_and_trains_its_first_trial(stock, tmp_path):
    study = ["--storage", "study.log", "--study-name", "mine"]
    stock(train, *QUICK, *study, "-optimize", "--n-trials", "2", "--no-optim-plots", "-params", "learning_starts:8")
    stock(train, *QUICK, *study, "--trial-id", "0")
    manager = ExperimentManager(argparse.Namespace(), "sdac", "Pendulum-v1", "logs")
    params = manager.load_trial("study.log", "mine", 0, convert=False)
    model = sb3_extra.SDAC.load(next(tmp_path.glob("logs/sdac/*/Pendulum-v1.zip")))
    assert (model.tau, model.n_bins) == (params["tau"], params["n_bins"])


def test_rl_zoos_own_algorithms_are_left_alone(stock, tmp_path):
    (tmp_path / "my.yml").write_text("default:\n  gamma: 1e-3\n")
    manager = ExperimentManager(argparse.Namespace(), "dqn", "CartPole-v1", "logs", config="my.yml")
    assert manager.read_hyperparameters()[0] == {"gamma": "1e-3"}


def test_importing_loads_neither_torch_nor_rl_zoo():
    code = "import sys, sb3_extra.zoo, sb3_extra.cli; sb3_extra.cli.build_parser(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "rl_zoo3", "optuna", "numpy", "gymnasium"} & set(modules)
