"""What a run can be told to do, and what it says of its policy, in every command."""

import json
import re
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import load_results

import sb3_extra
from sb3_extra.zoo.run.keeper import Keeper

MEASURES = "--env Metered-v0 --baseline tests.zoo.toys.idle --info-keywords speed"


def test_without_a_step_count_a_run_stops_by_itself(cli):
    assert "solved after" in cli("train --algo reinforce --env Easy-v0")
    assert "has ended" in cli("train --resume logs/reinforce/Easy-v0_1")
    assert "ended at its budget" in cli("train --algo reinforce --env Easy-v0 -n 40")


def test_train_without_a_step_count_is_learn(cli, monkeypatch):
    monkeypatch.setattr(sb3_extra.REINFORCE, "default_timesteps", 200)
    cli("train --algo reinforce --env CartPole-v1 --seed 3")
    ours = sb3_extra.load("logs/reinforce/CartPole-v1_1/best_model.zip")
    theirs = sb3_extra.REINFORCE("MlpPolicy", "CartPole-v1", seed=3).learn()
    assert (ours.report.steps, ours.report.score) == (theirs.report.steps, theirs.report.score)
    assert np.array_equal(ours.policy.parameters_to_vector(), theirs.policy.parameters_to_vector())


def test_the_clock_ends_a_run_and_each_trial(cli):
    assert "time limit" in cli("train --algo a2c --env Dial-v0 --minutes 0.005 -params n_envs:1")
    assert "can't follow the clock" in cli("train --algo a2c --env Dial-v0 --minutes 1 -params learning_rate:lin_1", status=1)
    output = cli("tune --algo reinforce --env Dial-v0 --minutes 0.005 --n-trials 1 --no-optim-plots")
    assert "1 complete" in output and output.rstrip().endswith("--minutes 0.005")


def test_train_eval_and_plot_show_the_measures_and_the_baseline(cli):
    output = cli(f"train --algo reinforce {MEASURES} -n 8")
    assert "speed 7" in output and "the baseline 0" in output
    result = json.loads(cli("eval --json --baseline tests.zoo.toys.idle"))
    expected = {"episode_length": 1, "terminated": 1, "success_rate": 1, "speed": 7, "baseline": 0}
    assert {name: result[name] for name in expected} == expected
    assert json.loads(cli("eval --json --baseline", result["model"]))["baseline"] == result["mean"]
    assert "not clearly better than the baseline" in cli("eval --baseline", result["model"])
    assert "1 run: 7 after" in cli("plot -y speed")
    assert "no `sped`. They have episode_length" in cli("plot -y sped", status=1)


def test_compare_and_tune_show_them_with_the_cost(cli):
    task = f"--algo double_dqn {MEASURES} -n 8 --cost-limit 1 --env-kwargs base_cost:2"
    header, _, row = (line for line in cli(f"compare {task} --seed 1").splitlines() if line.startswith("|"))
    cells = dict(zip(*(map(str.strip, line.split("|")) for line in (header, row)), strict=True))
    assert (cells["Runs"], cells["speed"], cells["cost"], cells["baseline"]) == ("1 (1 over the cost limit)", "7", "2", "0")
    search = "--n-trials 2 --n-evaluations 1 --eval-episodes 1 --no-optim-plots --space"
    output = cli(f"tune {task} {search}", "env_kwargs.base_cost: 0.5")
    assert "trial 0 (the starting config): pruned: it was never within the cost limit" in output
    assert re.search(r"Trial 1 (beats|is the best)", output)
    assert "cost 0.5, speed 7" in output and "The baseline scores 0" in output


def test_an_evaluation_plays_enough_episodes_to_see_the_tail(cli):
    cli("train --algo rainbow --env Dial-v0 -n 8 --eval-freq 8 -params cvar:0.1")
    assert np.load("logs/rainbow/Dial-v0_1/evaluations.npz")["results"].shape == (1, 20)


def test_a_pettingzoo_module_is_an_environment(cli):
    pytest.importorskip("pettingzoo.classic.tictactoe_v3")
    task = "--env pettingzoo.classic.tictactoe_v3 -n 12"
    assert "wins_vs_random" in cli(f"train {task}") and "Using rainbow" in cli.printed
    gym.registry.pop("pettingzoo.classic.tictactoe_v3")
    assert set(json.loads(cli("eval --json"))["returns"]) <= {-1, 0, 1}
    assert "1 complete" in cli(f"tune {task} --n-trials 1 --n-evaluations 1 --eval-episodes 1 --no-optim-plots")
    assert "`n_envs` can't apply" in cli(f"train {task} -params n_envs:2", status=1)


def test_an_episode_that_says_more_than_the_first_is_still_logged(tmp_path):
    keeper = Keeper(SimpleNamespace(folder=tmp_path, env_id="Game"), 0)
    keeper.init_callback(SimpleNamespace(num_timesteps=0, logger=Logger(None, [])))
    keeper.on_training_start({"infos": [{"episode": {"r": 1, "l": 3}}, {"episode": {"r": -1, "l": 4, "wins": 0}}]}, {})
    keeper.on_step()
    keeper.close()
    assert load_results(tmp_path)["r"].tolist() == [1, -1]


def test_ctrl_c_leaves_a_report_and_its_policy(cli, hook):
    def stop(step):
        if step == 30:
            raise KeyboardInterrupt

    hook(stop)
    cli("train --algo reinforce --env Hooked-v0 -n 1000 --eval-freq 500", status=130)
    assert "stopped by Ctrl-C" in cli.printed and "--resume" in cli.printed
    assert sb3_extra.load("logs/reinforce/Hooked-v0_1/best_model.zip").report.stop_reason == "interrupted"


@pytest.mark.parametrize(
    ("flags", "shape"),
    [("--algo reinforce", (4, 84, 84)), ("--algo a2c", (4, 84, 84)), ("--algo a2c --env-kwargs obs_type:ram", (128,))],
)
def test_a_step_of_an_atari_game_takes_four_frames(cli, flags, shape):
    pytest.importorskip("ale_py")
    settings = "-params n_envs:1 callback:tests.cli.test_wishes.Frames"
    cli(f"train --env ALE/Pong-v5 -n 5 --eval-freq -1 --checkpoint-minutes 0 {flags} {settings}")
    assert (set(np.diff(Frames.seen)), Frames.shape) == ({4}, shape)
    assert "No episode ended" in cli("enjoy --no-render -n 2")


class Frames(BaseCallback):
    def _on_training_start(self):
        Frames.seen, Frames.shape = [], self.model.observation_space.shape

    def _on_step(self):
        Frames.seen.append(self.locals["infos"][0]["frame_number"])
        return len(Frames.seen) < 5
