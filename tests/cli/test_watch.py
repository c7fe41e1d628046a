"""enjoy, eval and plot."""

import json
import os
import shutil
import sys
from pathlib import Path

import cv2
import gymnasium as gym
import numpy as np
import pytest
import rl_zoo3.enjoy
import rl_zoo3.train
from scipy import stats
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize

import sb3_extra
from sb3_extra.evaluation.history import Evaluation
from sb3_extra.evaluation.playing import Episode
from sb3_extra.zoo.run.curves import aligned, read_curve
from sb3_extra.zoo.run.monitors import read_episodes
from sb3_extra.zoo.run.playback import load_player
from sb3_extra.zoo.run.runs import Run
from sb3_extra.zoo.run.writing import EvaluationLog
from tests.zoo.toys import Dial

PENDULUM = "train --algo reinforce --env Pendulum-v1 --env-kwargs max_episode_steps:5 --eval-episodes 1 --seed 0"


def test_eval_gives_students_interval_and_repeats_with_its_seed(cli):
    cli(f"{PENDULUM} -n 10")
    result = json.loads(cli("eval logs/reinforce/Pendulum-v1_1 --episodes 6 --json"))
    assert result["interval"] == pytest.approx(list(stats.ttest_1samp(result["returns"], 0).confidence_interval()))
    assert f"mean return {result['mean']:.2f} (95% interval {result['interval'][0]:.2f}" in cli("eval --episodes 6")
    for change in ("--seed 1", "--stochastic", "--env-kwargs g:1"):
        assert json.loads(cli(f"eval --episodes 6 --json {change}"))["returns"] != result["returns"]


def test_flags_choose_the_run_and_the_model(cli):
    for pay in (1, 2):
        cli(f"train --env Dial-v0 -n 16 --save-freq 8 --eval-freq 8 --env-kwargs pay:{pay} -params train_freq:4")
    cli("train --algo reinforce --env Dial-v0 -n 2")

    def chosen(flags):
        return Path(json.loads(cli(f"eval --json --episodes 2 {flags}"))["model"]).relative_to("logs").as_posix()

    assert chosen("") == "reinforce/Dial-v0_1/best_model.zip"
    assert chosen("--algo rainbow --load-final") == "rainbow/Dial-v0_2/Dial-v0.zip"
    assert chosen("--algo rainbow --exp-id 1 --load-checkpoint 8") == "rainbow/Dial-v0_1/rl_model_8_steps.zip"
    assert chosen("logs/rainbow --load-last-checkpoint") == "rainbow/Dial-v0_2/rl_model_16_steps.zip"
    assert chosen("logs/rainbow/Dial-v0_1/best_model.zip") == "rainbow/Dial-v0_1/best_model.zip"
    Path("logs/rainbow/Dial-v0_2/Dial-v0.zip").unlink()
    assert chosen("--algo rainbow") == "rainbow/Dial-v0_2/best_model.zip"
    assert "Did you mean 'rainbow'" in cli("eval --algo rainbwo", status=1)
    assert "[8, 16]" in cli("eval --algo rainbow --load-checkpoint 9", status=1)


def test_eval_gives_the_worst_tenth_and_the_quantiles(cli):
    sb3_extra.REINFORCE("MlpPolicy", gym.make("Dial-v0", rise=1.0)).save("agent")
    result = json.loads(cli("eval agent.zip --episodes 25 --json"))
    assert result["returns"] == list(range(1, 26))
    assert result["worst_tenth"] == pytest.approx((1 + 2 + 3 / 2) / 2.5)
    assert result["quantiles"] == pytest.approx({"0.05": 2.2, "0.25": 7, "0.5": 13, "0.75": 19, "0.95": 23.8})
    assert "worst tenth: 1.50" in cli("eval agent.zip")
    assert "50% 10.50" in cli.printed


def test_a_zip_from_python_plays_its_own_task_or_is_refused(cli):
    sb3_extra.REINFORCE("MlpPolicy", VecNormalize(make_vec_env(lambda: gym.make("Dial-v0", pay=3)))).learn(4).save("agent")
    result = json.loads(cli("eval agent.zip --json"))
    assert (result["algo"], result["env"], result["mean"]) == ("reinforce", "Dial-v0", 3)
    assert "mean return 5.00" in cli("eval agent --env-kwargs pay:5")
    assert "not a SDAC" in cli("eval agent.zip --algo sdac", status=1)
    sb3_extra.REINFORCE("MlpPolicy", gym.wrappers.TransformAction(gym.make("Dial-v0"), lambda a: 1 - a, None)).save("wrapped")
    for flags in ("", "--env Dial-v0"):
        assert "was trained with TransformAction" in cli(f"eval wrapped.zip {flags}", status=1)
    cli("train --algo reinforce --env Dial-v0 -n 2 --env-kwargs pay:9")
    assert "mean return 3.00" in cli("eval", shutil.copy("agent.zip", "logs/reinforce/Dial-v0_1"))
    sb3_extra.REINFORCE("MlpPolicy", Dial()).save("unregistered")
    assert "--env" in cli("eval unregistered.zip", status=1)
    assert "mean return 0.00" in cli("eval unregistered.zip --env Dial-v0")


def test_scores_are_the_tasks_own_whatever_a_config_wraps_around_it(cli):
    Path("my.yml").write_text(
        "default:\n  env_wrapper: [{gymnasium.wrappers.ClipReward: {max_reward: 1}}]\n  normalize: true\n"
        "  vec_env_wrapper: stable_baselines3.common.vec_env.VecMonitor"
    )
    assert "It scored 7 on" in cli("train --algo reinforce --env Dial-v0 -n 4 -conf my.yml --env-kwargs pay:7")
    assert "mean return 7.00" in cli("eval")
    assert "Mean return of 2 episodes: 7.00" in cli("enjoy -n 2")
    assert "has no `render_mode`" in cli.printed
    assert "draws no pictures" in cli("enjoy --video a.mp4", status=1)


def test_each_model_gets_the_statistics_of_its_own_moment(cli):
    cli("train --algo a2c --env Dial-v0 -n 40 --eval-freq 10 --save-freq 20 -params normalize:True frame_stack:2 n_envs:1")
    run = Run.at(Path("logs/a2c/Dial-v0_1"))
    counts = []
    for path in (run.best_model, run.snapshots()[20], run.final_model):
        normalizer = unwrap_vec_normalize(load_player(run, path, 1, {}, 0, "cpu").envs[0])
        assert not normalizer.training
        counts.append(round(normalizer.obs_rms.count))
    assert counts == pytest.approx([A2C.load(run.best_model).num_timesteps, 20, 40], abs=2)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_without_a_display_enjoy_records_a_video(cli, monkeypatch):
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if "DISPLAY" not in key})
    cli(f"{PENDULUM} -n 10")
    assert "Mean return of 2 episodes" in cli("enjoy -n 10 --reward-log rewards")
    video = cv2.VideoCapture("logs/reinforce/Pendulum-v1_1/video.mp4")
    frames = [video.read()[1] for _ in range(int(video.get(cv2.CAP_PROP_FRAME_COUNT)))]
    assert len(frames) == 10
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 100
    assert len(Path("rewards/0.monitor.csv").read_text().splitlines()) == 4


def test_rl_zoo_and_we_read_each_others_runs(cli, monkeypatch, capsys):
    train = "--algo a2c --env CartPole-v1 -n 10 --env-kwargs max_episode_steps:3 -params n_envs:1 normalize:True"
    cli(f"train {train}")
    monkeypatch.setattr(sys, "argv", ["enjoy", "--algo", "a2c", "-f", "logs", "--no-render", "-n", "3"])
    rl_zoo3.enjoy.enjoy()
    assert "Episode Length 3" in capsys.readouterr().out
    monkeypatch.setattr(sys, "argv", ["train", *train.split()])
    rl_zoo3.train.train()
    assert "CartPole-v1_2/CartPole-v1.zip: mean return 3.00" in cli("eval")


def test_plot_draws_each_config_across_its_distinct_seeds(cli):
    for algo, pay, seed in (("reinforce", 1, 0), ("reinforce", 1, 0), ("reinforce", 1, 1), ("reinforce", 3, 2), ("dqn", 5, 0)):
        exact = "-params n_episodes:1" * (algo == "reinforce")
        cli(f"train --algo {algo} --env Dial-v0 -n 16 --eval-freq 8 --seed {seed} --env-kwargs pay:{pay} {exact}")
    output = cli("plot")
    assert "Dial-v0, reinforce with env_kwargs={'pay': 1}, 2 runs: 1 +/- 0 after 16 steps" in output
    assert "Dial-v0, reinforce with env_kwargs={'pay': 3}, 1 run: 3 after" in output
    assert "Dial-v0_1 is left out: logs/reinforce/Dial-v0_2 has the same config and seed" in output
    assert "Dial-v0, dqn, 1 run: 5 after 16 steps" in output
    assert cv2.imread("curves.png").std() > 0
    assert "dqn" not in cli("plot -a reinforce -x seconds -y train -o out/curves.svg")
    assert "seconds" in Path("out/curves.svg").read_text()
    for name, flags in (("0.monitor.csv", "-y train"), ("evaluations.npz", "")):
        damaged = Path("logs/dqn/Dial-v0_1", name)
        damaged.write_bytes(damaged.read_bytes()[:20])
        assert f"{damaged} can't be read" in cli(f"plot {flags}")
        assert "2 runs" in cli.printed
        assert f"{damaged} can't be read" in cli(f"plot -a dqn {flags}", status=1)


def test_plot_counts_steps_beneath_a_frame_skip_also_in_rl_zoos_runs(cli, monkeypatch):
    flags = "--algo a2c --env Pendulum-v1 -n 10 --env-kwargs max_episode_steps:8 -params n_envs:1 n_steps:5"
    flags += " env_wrapper:'rl_zoo3.wrappers.FrameSkip'"
    cli(f"train {flags} -f ours")
    monkeypatch.setattr(sys, "argv", ["train", *flags.split(), "-f", "theirs"])
    rl_zoo3.train.train()
    for folder in ("ours", "theirs"):
        assert "after 10 steps" in cli("plot -y train", folder)
        assert json.loads(cli("eval --json --episodes 2", folder))["lengths"] == [2, 2]


CLEAN_LOG = '#{"t_start": 1.5, "env_id": "None"}\nr,l,t\n1.5,10,1.0\n5.0,10,3.0\n'


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN_LOG.replace("\n", "\r\n") + ",,\r\n",
        '"#{""t_start"": 1.5"," ""env_id"": ""None""}",,\nr,l,t,note\n"5","10","3",é\n1.5,10,1,\n',
    ],
)
def test_a_monitor_file_from_a_spreadsheet_reads_the_same(tmp_path, saved):
    (tmp_path / "0.monitor.csv").write_bytes(saved.encode())
    assert read_episodes(Run(tmp_path, tmp_path / "none", {}))[["r", "steps"]].values.tolist() == [[1.5, 10], [5, 20]]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN_LOG.replace(",", ";").encode(),
        CLEAN_LOG.replace("1.5,10", '"1,5",10').encode(),
        CLEAN_LOG.replace("1.5,10", ",10").encode(),
        CLEAN_LOG.upper().encode(),
        CLEAN_LOG.encode("utf-16"),
        CLEAN_LOG[:20].encode(),
        b"",
    ],
)
def test_a_monitor_file_that_cant_be_read_is_named(tmp_path, saved):
    (tmp_path / "0.monitor.csv").write_bytes(saved)
    with pytest.raises(ValueError, match=r"0\.monitor\.csv can't be read"):
        read_episodes(Run(tmp_path, tmp_path / "none", {}))


def test_curves_take_steps_and_seconds_from_all_the_monitors(tmp_path):
    (tmp_path / "0.monitor.csv").write_text("#{}\nr,l,t\n1,10,1.0\n5,10,3.0\n7,1")
    (tmp_path / "1.monitor.csv").write_text("#{}\nr,l,t\n3,20,2.0\n")
    np.savez(tmp_path / "evaluations", timesteps=[20, 80], results=[[1, 2], [3, 5]])
    run = Run(tmp_path, tmp_path / "none", {})
    assert np.array_equal(read_curve(run, "steps", "train", 2), [[10, 30, 40], [1, 2, 4]])
    assert np.array_equal(read_curve(run, "seconds", "eval", 1), [[1.5, 6], [1.5, 4]])


def test_an_evaluation_that_was_cut_short_keeps_its_mean(tmp_path):
    log = EvaluationLog(tmp_path / "evaluations.npz")
    for steps, episodes in ((5, [Episode(1, 1), Episode(3, 1)]), (9, [Episode(7, 1, success=True)])):
        log.add(Evaluation.of(episodes, steps), episodes)
    assert np.array_equal(read_curve(Run(tmp_path, tmp_path, {}), "steps", "eval", 1), [[5, 9], [2, 7]])


def test_a_band_covers_only_what_every_seed_covers():
    x, values = aligned([(np.array([0, 10]), np.array([0, 10])), (np.array([2, 20]), np.array([6, 60]))])
    assert x.tolist() == [2, 10] and values.tolist() == [[0, 10], [6, 6]]


def test_a_band_holds_only_what_was_measured():
    """An interpolated curve would be less noisy than the runs, and its band too narrow."""
    x, values = aligned([(np.array([0, 10, 20]), np.array([1, -1, 1])), (np.array([0, 11, 20]), np.array([-1, 1, -1]))])
    assert x.tolist() == [0, 10, 11, 20] and values.tolist() == [[1, -1, -1, 1], [-1, -1, 1, -1]]
