import json
import os
import pickle
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import rl_zoo3.train
import torch as th
from stable_baselines3 import PPO

import sb3_extra
from sb3_extra import cli as cli_package
from sb3_extra.cli.parsing import read_pairs
from sb3_extra.registry import ALGORITHMS
from sb3_extra.zoo.run.runs import Run

ZOOS_OWN = ["a2c", "ars", "crossq", "ddpg", "dqn", "ppo", "ppo_lstm", "qrdqn", "sac", "td3", "tqc", "trpo"]
SHORT = "--env-kwargs max_episode_steps:5 --eval-episodes 1 --eval-freq 10"


@pytest.mark.parametrize("algo", [*ALGORITHMS, *ZOOS_OWN])
def test_every_algorithm_trains_keeps_its_best_model_and_is_evaluated(cli, algo):
    env = "CartPole-v1" if "dqn" in algo or algo == "rainbow" else "Pendulum-v1"
    rollout = dict.fromkeys(["ppo", "ppo_lstm", "trpo"], "n_steps:8 batch_size:8") | {"a3c": "n_workers:1"}
    cli(f"train --algo {algo} --env {env} -n 20 {SHORT} -params n_envs:1 {rollout.get(algo, '')}")
    run = Run.at(Path(f"logs/{algo}/{env}_1"))
    assert run.final_model.is_file()
    assert len(np.load(run.folder / "evaluations.npz")["timesteps"]) >= 1
    result = json.loads(cli("eval --episodes 2 --json"))
    assert (result["algo"], result["model"], result["lengths"]) == (algo, str(run.best_model), [5, 5])


@pytest.mark.parametrize(("env", "algo"), [("Pendulum-v1", "sdac"), ("Dial-v0", "rainbow")])
def test_without_an_algorithm_it_picks_one_and_evaluates_by_default(cli, env, algo):
    assert f"Using {algo}" in cli(f"train --env {env} -n 8e1 --env-kwargs max_episode_steps:2 -params train_freq:4")
    steps = np.load(f"logs/{algo}/{env}_1/evaluations.npz")["timesteps"]
    assert len(steps) > 2 and steps[-1] == 80


def test_masks_are_used_in_training_eval_and_enjoy(cli):
    assert "It scored 4 on" in cli("train --env Masked-v0 -n 16 --eval-freq 8")
    assert "mean return 4.00" in cli("eval")
    assert "Mean return of 2 episodes: 4.00" in cli("enjoy --no-render -n 8")


def test_a_configs_env_kwargs_reach_the_evaluation(cli):
    Path("my.yml").write_text("Dial-v0: {n_timesteps: 4, env_kwargs: {pay: 7}}")
    assert "It scored 7 on" in cli("train --env Dial-v0 -conf my.yml")
    assert "It scored 2 on" in cli("train --env Dial-v0 -conf my.yml --eval-env-kwargs pay:2 --verbose 0")


def test_nested_observations_mixed_actions_and_masks_in_the_info_work_in_every_command(cli):
    task = "--algo sdac --env Tools-v0 -n 12 -params action_masks:info learning_starts:6 batch_size:4 n_envs:2"
    assert "It scored 3 on" in cli(f"train {task} --eval-freq 6 --eval-episodes 2")
    assert "note" in cli.warned
    assert np.load("logs/sdac/Tools-v0_1/evaluations.npz")["successes"].tolist() == [[True, True]] * 2
    assert "mean return 3.00" in cli("eval --episodes 2")
    assert "Mean return of 2 episodes: 3.00" in cli("enjoy --no-render -n 6")
    assert "3 +/- 0" in cli(f"tune {task} --n-trials 1 --n-evaluations 1 --eval-episodes 1 --no-optim-plots")


def test_a_run_shows_a_live_line_and_its_findings_and_tables_only_on_request(cli):
    command = "train --algo reinforce --env Dial-v0 -n 40 --eval-freq 20 --env-kwargs pay:2"
    output = cli(command)
    assert re.search("21/40 steps, .*score 2, .*random 2", output)
    assert "! No reward was ever seen" in output
    assert "---" not in output
    assert "no_reward" in sb3_extra.load("logs/reinforce/Dial-v0_1/best_model.zip").report.findings
    assert "| eval/" in cli(f"{command} --verbose")
    assert "/40 steps" not in cli(f"{command} --verbose 0")


def test_the_line_shows_without_evaluations_and_for_several_seeds(cli, hook, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    hook(lambda step: time.sleep(0.3 * (step % 10 == 0)))
    command = "train --algo reinforce --env Hooked-v0 -n 40 --env-kwargs pay:2 -params n_envs:1"
    assert ", training episodes 2" in cli(f"{command} --eval-freq -1")
    assert re.search(r"0/2 runs, .* with seed 1 at \d+/40 steps, .*score 2", cli(f"{command} --eval-freq 8 --seed 1 2"))


def test_a_config_as_typed_gives_the_same_run(cli):
    Path("clean.yml").write_text("default: {n_timesteps: 40, learning_starts: 10, learning_rate: 0.002}")
    Path("typed.yml").write_bytes(
        b"\xef\xbb\xbfdefault:\r\n n_timesteps: 4e1\r\n learning_starts: 1_0\r\n learning_rate: 2e-3\r\n"
    )
    for name, seed in (("clean", 1), ("typed", 1), ("clean", 2)):
        cli(f"train --env Pendulum-v1 -conf {name}.yml --seed {seed} --eval-freq -1")
    models = [sb3_extra.SDAC.load(f"logs/sdac/Pendulum-v1_{number}/Pendulum-v1.zip") for number in (1, 2, 3)]
    clean, typed, other = (model.policy.parameters_to_vector() for model in models)
    assert np.array_equal(clean, typed)
    assert not np.array_equal(clean, other)


def test_a_trained_agent_goes_on_with_its_buffer(cli):
    cli("train --env CartPole-v1 -n 16 --eval-freq -1 --save-replay-buffer -P -uuid")
    first = next(Path("logs/rainbow").iterdir())
    assert "Loading replay buffer" in cli(
        "train --env CartPole-v1 -n 16 --eval-freq -1 --verbose -i", first / "CartPole-v1.zip"
    )


def test_a_trained_agent_brings_its_own_statistics_and_refuses_another_network(cli):
    cli("train --algo reinforce --env Dial-v0 -n 40 --eval-freq -1 --save-freq 20 -params normalize:True n_envs:1")
    start = "logs/reinforce/Dial-v0_1/rl_model_20_steps.zip"
    command = f"train --algo reinforce --env Dial-v0 -n 8 -i {start} -params n_envs:1 n_episodes:1"
    assert "`policy_kwargs.net_arch` can't apply" in cli(command, "policy_kwargs:dict(net_arch=[3])", status=1)
    cli(command)
    run = Run.at(Path("logs/reinforce/Dial-v0_2"))
    assert pickle.loads(run.final_statistics.read_bytes()).obs_rms.count == pytest.approx(30, abs=2)


def test_tune_ends_with_a_command_that_works_and_its_trials_can_be_trained(cli):
    search = "--env Dial-v0 --algo reinforce -n 4 --n-evaluations 1 --n-seeds 2 --n-top 1 --study-name 1e3 --no-optim-plots"
    output = cli(f"tune {search} --n-trials 2 --space", "env_kwargs.pay: [3]")
    assert "Trial 1 beats the starting config" in output
    assert "It scored 3 on" in cli(" ".join(shlex.split(output.splitlines()[-1].partition("sb3-extra")[2])))
    Path("space.yml").write_text("env_kwargs.pay: [3]")
    assert "[3/3]" in cli(f"train -optimize {search} --max-total-trials 3 --space space.yml")
    train = "train --algo reinforce --env Dial-v0 --storage logs/tuning/1e3/study.log"
    assert "It scored 3 on" in cli(train)
    assert "It scored 0 on" in cli(f"{train} --study-name 1e3 --trial-id 0")


def test_every_flag_of_rl_zoos_train_is_taken(cli):
    flags = set(re.findall(r'"(--?[a-zA-Z][\w-]*)"', Path(rl_zoo3.train.__file__).read_text()))
    assert len(flags) > 40
    assert flags <= set(re.findall(r"--?[a-zA-Z][\w-]*", cli("train --help")))


def test_values_are_python_where_they_can_be_and_text_elsewhere():
    texts = ["Pendulum-v1", "/tmp/a.xml", "maps/4x4", r"C:\x", "max", "2024-11-12", "1.2.3", "lin_1e-3", "My (old) map"]
    assert list(read_pairs(dict(enumerate(texts))).values()) == texts
    values = {"1e-3": 0.001, "2**5": 32, "'1e5'": "1e5", "false": False, "dict(a=nn.ELU)": {"a": th.nn.ELU}, "[1,2]": [1, 2]}
    assert read_pairs({text: text for text in values}) == values


def test_an_expression_on_the_command_line_survives_in_the_run(cli):
    cli(f"train --algo ppo --env CartPole-v1 -n 8 {SHORT} -params n_steps:32 policy_kwargs:dict(activation_fn=nn.ELU)")
    assert PPO.load("logs/ppo/CartPole-v1_1/CartPole-v1.zip").policy.activation_fn is th.nn.ELU
    assert "!!python/name" not in Path("logs/ppo/CartPole-v1_1/CartPole-v1/config.yml").read_text()


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("trian", 2, "Did you mean 'train'"),
        ("train --env CartPole-v1 --algorithm ppo", 2, "Did you mean '--algo'"),
        ("train --env CartPole-v1 -n lots", 2, "whole number"),
        ("train --env CartPole-v1 -params gamma", 2, "key:value"),
        ("tune --storge postgresql://me:hunter2@127.0.0.1/db", 2, "Did you mean '--storage'"),
        ("train --env CartPole-v1 --truncate-last-trajectory maybe", 2, "true or false"),
        ("train --env CartPole-v1 -optimize --seed 1 2", 1, "one --seed"),
        ("train", 1, "Name an environment"),
        ("train --env Cartpole-v1", 1, "Did you mean 'CartPole-v1'"),
        ("train --env CartPole-v1 --algo sdacc", 1, "Did you mean 'sdac'"),
        ("train --env CartPole-v1 -params gama:0.9", 1, "Did you mean 'gamma'"),
        ("train --env CartPole-v1 -params gamma:2", 1, "`gamma` must be"),
        ("train --env CartPole-v1 --env-kwargs gravty:2", 1, "gravty"),
        ("train --env CartPole-v1 -params env_wrapper:nowhere.Wrapper", 1, "nowhere"),
        ("train --env CartPole-v1 -conf missing.yml", 1, "no config file"),
        ("train --env CartPole-v1 --gym-packages nowhere", 1, "Can't import"),
        ("train --env CartPole-v1 -i missing.zip", 1, "is not one"),
        ("train --env CartPole-v1 -n 5 -params n_timesteps:6", 1, "given twice"),
        ("train --env CartPole-v1 -n 5 --minutes 1", 2, "not allowed with"),
        ("train --env CartPole-v1 --baseline nowhere.rule", 1, "nowhere"),
        ("train --env CartPole-v1 --algo ppo -params env_wrapper:gymnasium.wrappers.NormalizeObservation", 1, "statistics"),
        ("train --env CartPole-v1 --trial-id 0", 1, "--storage"),
        ("train --env Pendulum-v1 --algo rainbow", 1, "Discrete"),
        ("train --env CartPole-v1 --algo sac", 1, "only supports"),
        ("tune --env CartPole-v1 --space missing.yml", 1, "no file"),
        ("enjoy", 1, "no folder logs"),
        ("eval model.zip", 1, "no file"),
        ("plot .", 1, "no runs"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_no_run(cli, command, status, message):
    errors = cli(command, status=status)
    assert message in errors
    assert len(errors.splitlines()) == 1
    assert "hunter2" not in errors
    assert not list(Path().glob("logs/*/*"))


def test_a_crash_says_where_it_was(cli):
    command = "train --env Dial-v0 --env-kwargs fault:crash"
    assert "KeyError: 'the simulator broke' (toys.py" in cli(command, status=1)
    assert "Traceback" in cli(f"{command} --traceback", status=1)


@pytest.mark.parametrize("command", ["", "train", "enjoy", "eval", "tune", "compare", "plot"])
def test_help_has_examples_that_parse(cli, command):
    examples = re.findall(r"(?m)^  sb3-extra (.*)", cli(f"{command} --help"))
    assert examples
    for example in examples:
        assert cli_package.build_parser().parse_args(shlex.split(example)).command == example.split()[0]


@pytest.mark.slow
def test_track_logs_to_weights_and_biases_offline(tmp_path):
    pytest.importorskip("wandb")
    folders = {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    environment = os.environ | folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    words = f"train --algo reinforce --env CartPole-v1 -n 20 {SHORT} --track -tags a_tag --wandb-project-name a_project"
    done = subprocess.run(
        [sys.executable, "-m", "sb3_extra", *words.split()], cwd=tmp_path, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    record = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert [word for word in (b"a_project", b"a_tag", b"saved_hyperparams", b"eval/mean_reward") if word not in record] == []
