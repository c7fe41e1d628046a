"""Whole searches, mostly over the pay of an environment, so that the right answer is known."""

import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import psutil
import pytest
from optuna.trial import TrialState

import sb3_extra
from sb3_extra.zoo.config.configs import load_settings
from sb3_extra.zoo.run import processes
from sb3_extra.zoo.tuning import default_spaces, runner
from sb3_extra.zoo.tuning.storage import open_storage
from sb3_extra.zoo.tuning.strategy import Budget
from sb3_extra.zoo.tuning.study_plots import importances
from tests.zoo.toys import Dial, wait_for

PAY = {"env_kwargs.pay": {"low": 0.0, "high": 10.0}}
SMALL = {"n_timesteps": 4, "n_evaluations": 2, "eval_episodes": 1, "n_seeds": 2, "n_top": 1, "plots": False, "space": PAY}


@pytest.fixture
def tune(tmp_path):
    def run(n_trials, algo="reinforce", env="Dial-v0", **arguments):
        return sb3_extra.tune(algo, env, n_trials, **{"log_folder": tmp_path, **SMALL, **arguments})

    return run


def test_a_search_finds_the_best_and_ends_with_a_config_and_plots(tune, capsys):
    space = PAY | {"gamma": {"low": 0.5, "high": 1.0}}
    start = {"gamma": 0.75, "env_kwargs": {"pay": 1.0}}
    result = tune(14, sb3_extra.REINFORCE, space=space, hyperparams=start, n_jobs=2, n_startup_trials=4, plots=True)
    first, *others = result.study.trials
    assert (first.params, first.value) == ({"env_kwargs.pay": 1.0, "gamma": 0.75}, 1.0)
    assert len(others) == 13
    assert result.config["env_kwargs"]["pay"] == max(trial.params["env_kwargs.pay"] for trial in others)
    assert result.significant
    assert result.gain == pytest.approx(result.config["env_kwargs"]["pay"] - 1, abs=1e-5)
    assert load_settings("reinforce", "Dial-v0", result.config_path)[0] == result.config
    for name in ("history.png", "importance.png"):
        assert (result.config_path.parent / name).read_bytes().startswith(b"\x89PNG")
    assert "[14/14] trial" in capsys.readouterr().out

    pruned = [trial for trial in others if trial.state == TrialState.PRUNED]
    assert pruned
    assert all(len(trial.intermediate_values) == 1 and trial.value < result.study.best_value for trial in pruned)


def test_importance_names_the_setting_that_matters():
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    study.optimize(lambda trial: 0 * trial.suggest_float("idle", 0, 1) + trial.suggest_float("vital", 0, 1), 40)
    assert importances(study)["vital"] > 0.75


def test_a_lucky_seed_is_not_sold_as_a_gain(tune):
    result = tune(8, env_kwargs={"luck": 10.0}, space={"env_kwargs.pay": {"low": -0.2, "high": -0.1}}, pruner="none")
    assert result.study.best_trial.number != 0
    assert (result.winner, result.significant) == ("start", False)
    assert "starting config is kept" in str(result)
    with open_storage(str(result.config_path.parent / "study.log")) as storage:
        fresh = optuna.load_study(study_name="reinforce-Dial-v0 (fresh seeds)", storage=storage).trials
    seeds = {trial.user_attrs["seed"] for trial in result.study.trials}
    assert len(seeds) == 8
    assert len({trial.user_attrs["run"][1] for trial in fresh} - seeds) == 2


def test_the_same_call_resumes_without_repeating_a_point(tune, capsys):
    before = tune(3).study.trials
    after = tune(5).study.trials
    assert after[:3] == before
    assert len({trial.params["env_kwargs.pay"] for trial in after[1:]}) == 4
    capsys.readouterr()
    assert len(tune(5).study.trials) == 5
    assert "] " not in capsys.readouterr().out
    with pytest.raises(ValueError, match="another starting `n_timesteps`"):
        tune(5, n_timesteps=8)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("crash", "the simulator broke"), ("nan", "nan"), ("kill", "signal 9"), ("exit", "exited with 0"), ("hang", "limit")],
)
def test_a_fault_costs_only_its_trial(tune, monkeypatch, fault, reason):
    if fault == "hang":
        # Only the trial that hangs is made to look old, so a slow machine can't fail the others.
        start = processes.Pool.start

        def start_long_ago(self, key, work):
            start(self, key, work)
            if work.args[1]["env_kwargs"]["fault"] == "hang":
                self.running[key] = self.running[key]._replace(deadline=0)

        monkeypatch.setattr(processes.Pool, "start", start_long_ago)
    result = tune(2, env_kwargs={"fault": fault}, space={"env_kwargs.fault": "none"}, trial_timeout=500.2)
    first, second = result.study.trials
    assert (first.state, second.state) == (TrialState.FAIL, TrialState.COMPLETE)
    assert reason in first.user_attrs["reason"].lower()
    assert (result.winner, result.gain) == ("trial 1", None)
    assert not multiprocessing.active_children()


def test_when_every_trial_fails_the_error_says_why(tune):
    with pytest.raises(RuntimeError, match="the simulator broke"):
        tune(2, env_kwargs={"fault": "crash"})


@pytest.mark.parametrize("runs_before", [0, 2, 3])
def test_the_same_call_goes_on_after_an_outage(tune, tmp_path, runs_before):
    class Remote(Dial):
        def step(self, action):
            (tmp_path / f"process-{os.getpid()}").touch()
            if not (tmp_path / "back").exists() and len(list(tmp_path.glob("process-*"))) > runs_before:
                raise RuntimeError("no answer")
            return super().step(action)

    with pytest.raises(RuntimeError, match="no answer"):
        tune(3, env=Remote, pruner="none")
    (tmp_path / "back").touch()
    result = tune(3, env=Remote, pruner="none")
    assert len(result.study.get_trials(states=[TrialState.COMPLETE])) == 3
    assert result.scores["start"] == [0, 0]


@pytest.mark.parametrize(("fault", "added"), [("crash", 0), ("offline", 1)])
def test_after_a_report_only_failures_of_the_machine_or_the_network_are_tried_again(tune, fault, added):
    tune(2, space={"env_kwargs.fault": fault})
    assert len(tune(2, space={"env_kwargs.fault": fault}).study.trials) == 2 + added


@pytest.mark.parametrize("damage", [b'{"op_code":8,"wor', b'{"op_co{"op_code":0}\n{"op_code":0}\n', b"\0" * 40 + b"\n"])
def test_a_study_goes_on_after_a_torn_write(tune, tmp_path, damage):
    journal = tmp_path / "study.log"
    before = tune(1, storage=journal).study.trials
    journal.write_bytes(damaged := journal.read_bytes() + damage)
    with pytest.warns(UserWarning, match="before a damaged line"):
        assert tune(2, storage=journal).study.trials[:1] == before
    assert next(tmp_path.glob("study.log.damaged*")).read_bytes() == damaged
    assert len(tune(2, storage=journal).study.trials) == 2


def test_a_study_of_the_first_release_keeps_its_start_and_its_space(tmp_path, monkeypatch):
    journal = shutil.copy(Path(__file__).parent / "released/study.log", tmp_path)
    monkeypatch.setitem(default_spaces._SPACES, "reinforce", {"gamma": [0.5], "max_grad_norm": [1.0]})
    arguments = {"n_evaluations": 1, "eval_episodes": 1, "n_top": 1, "n_seeds": 2, "plots": False, "log_folder": tmp_path}
    assert sb3_extra.tune("reinforce", "CartPole-v1", 2, n_timesteps=20, storage=journal, **arguments).scores["start"] == [
        9,
        9,
    ]
    result = sb3_extra.tune("reinforce", "CartPole-v1", 3, n_timesteps=20, storage=journal, **arguments)
    _, old, new = result.study.trials
    assert (new.state, new.distributions) == (TrialState.COMPLETE, old.distributions)
    with pytest.raises(ValueError, match="another starting `n_timesteps`"):
        sb3_extra.tune("reinforce", "CartPole-v1", 3, n_timesteps=30, storage=journal, **arguments)


def test_the_runs_on_fresh_seeds_grow_with_the_search_and_are_announced(tune, capsys):
    assert [Budget(n, None, None, 1, None).recheck() for n in (1, 4, 20, 30, 50)] == [(1, 2), (1, 2), (1, 5), (2, 5), (3, 5)]
    result = tune(2, n_top=None, n_seeds=None, space={"gamma": [0.5]})
    before, _, after = capsys.readouterr().out.partition("[1/2]")
    assert "4 more runs: at most 24 steps in all" in before
    assert "4 runs to go" in after
    assert "not clearly better than a random policy, at 0 against 0" in result.report


def test_a_winner_that_is_still_rising_is_said_to_be(tune):
    result = tune(1, env_kwargs={"rise": 1.0}, hyperparams={"n_episodes": 1}, n_timesteps=6, n_evaluations=6)
    assert "still rising" in result.report


def test_a_race_to_a_threshold_prunes_what_is_behind(tune):
    # The start gets there at its second evaluation, and the trial would at its eighth.
    race = {"objective": "steps", "threshold": 8, "env_kwargs": {"rise": 4.0}, "space": {"env_kwargs.rise": 1.0}}
    race |= {"n_timesteps": 10, "n_evaluations": 10, "n_startup_trials": 1}
    slow = tune(2, **race).study.trials[1]
    assert (slow.state, slow.user_attrs["reason"]) == (TrialState.PRUNED, "behind after 2 steps")
    assert tune(2, **race, pruner="none", study_name="patient").study.trials[1].value == -8


def test_the_sampler_sees_every_setting_whatever_the_start_has(tune):
    study = tune(1, space=None, narrow={"gamma": [0.1, 0.2]}).study
    assert study.trials[0].params["policy_kwargs.net_arch"] == "[64, 64]"
    assert "gamma" not in study.trials[0].params
    assert "gamma" in study.sampler._base_sampler.infer_relative_search_space(study, study.trials[0])


def test_a_factory_is_scored_in_the_tasks_units_and_may_be_vectorised(tune):
    def scaled(pay=2.0):
        return gym.wrappers.TransformReward(Dial(pay), lambda reward: 100 * reward)

    assert tune(1, env=scaled).scores == {"start": [2, 2]}
    several = {"env": lambda pay=3.0: gym.make_vec("Dial-v0", 2, pay=pay), "study_name": "several"}
    assert tune(1, **several).scores == {"start": [3, 3]}
    with pytest.raises(ValueError, match="`n_envs` can't apply"):
        tune(1, **several, hyperparams={"n_envs": 4})


def test_the_objectives_choose_differently(tune):
    # Over two evaluations, the start scores 3 and 3, and the trial 1.8 and 3.6.
    shared = {"env_kwargs": {"pay": 3.0}, "space": {"env_kwargs.pay": 0.0, "env_kwargs.rise": 1.8}}
    shared["hyperparams"] = {"n_episodes": 1}
    assert tune(2, study_name="1", **shared).winner == "trial 1"
    assert tune(2, study_name="2", objective="auc", **shared).scores == {"start": [3, 3], "trial 1": [2.7, 2.7]}
    assert tune(2, study_name="3", objective="steps", threshold=2.5, **shared).scores == {"start": [2, 2], "trial 1": [4, 4]}
    result = tune(2, study_name="4", objective="time", threshold=3.5, **shared)
    assert result.winner == "trial 1"
    assert result.study.trials[0].state == TrialState.PRUNED


def test_a_factory_works_and_its_config_is_the_default_entry(tune, tmp_path):
    bonus = 5.0
    result = tune(2, env=lambda pay=0.0: Dial(pay + bonus), optimization_log_path=tmp_path / "kept")
    assert result.scores["start"] == [5, 5]
    assert "\ndefault:\n" in result.config_path.read_text()
    assert np.load(tmp_path / "kept/trial_0/evaluations.npz")["results"].tolist() == [[5], [5]]
    assert sb3_extra.REINFORCE.load(tmp_path / "kept/trial_1/best_model.zip").num_timesteps >= 2
    with pytest.raises(ValueError, match="another environment"):
        tune(2, env=lambda: gym.wrappers.ClipReward(Dial(), 0, 1))


def test_a_closure_reaches_a_spawned_worker(monkeypatch):
    monkeypatch.setattr(processes, "default_start_method", lambda: "spawn")
    word = "from afar"
    pool, messages = processes.Pool(), []
    pool.start(7, lambda send: send(word))
    wait_for(lambda: messages.extend(pool.messages()) or not pool.running)
    assert messages == [(7, word), (7, processes.Ended())]


def test_evaluations_shrink_to_what_a_trial_can_afford(tune, capsys):
    tune(1, env_kwargs={"max_episode_steps": 400}, n_evaluations=None, eval_episodes=None)
    assert "with 2 evaluations of 1 episodes" in capsys.readouterr().out


def test_masks_are_used(tune):
    assert tune(2, "double_dqn", "Masked-v0", space=None).scores["start"] == [4, 4]


def test_a3c_can_start_its_workers_inside_a_trial(tune):
    assert tune(1, "a3c", env_kwargs={"pay": 2.0}, n_timesteps=40).scores == {"start": [2, 2]}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_search_that_is_stopped_leaves_no_process_and_loses_no_trial(tune, tmp_path, how):
    gate = tmp_path / "gate"

    def search():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tune(2, env_kwargs={"gate": str(gate)})

    process = multiprocessing.get_context("fork").Process(target=search)
    process.start()
    try:
        trial_pid = int(wait_for(lambda: list(tmp_path.glob("gate.*")))[0].suffix[1:])
        os.kill(process.pid, how)
        process.join()
        wait_for(lambda: not psutil.pid_exists(trial_pid) or psutil.Process(trial_pid).status() == psutil.STATUS_ZOMBIE)
    finally:
        gate.touch()
    trials = tune(2, env_kwargs={"gate": str(gate)}).study.trials
    assert [trial.state for trial in trials] == [TrialState.FAIL, TrialState.COMPLETE, TrialState.COMPLETE]
    assert trials[1].user_attrs["start"]


def test_a_silent_machines_trial_is_replaced(tune, monkeypatch):
    ghost = tune(1).study.ask()
    # A clone of this machine, with its name and even this process's id.
    ghost.set_user_attr("owner", owner := {"machine": runner.machine(), "pid": os.getpid(), "witness": "7"})
    assert not runner._has_ended(owner)
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0.2)
    assert [trial.state for trial in tune(2).study.trials] == [TrialState.COMPLETE, TrialState.FAIL, TrialState.COMPLETE]


def test_a_study_name_stays_text(tune, tmp_path):
    result = tune(1, study_name="../1e3", storage=f"sqlite:///{tmp_path}/study.db")
    assert result.study.study_name == "../1e3"
    assert result.config_path.resolve().parents[1] == (tmp_path / "tuning").resolve()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": Dial()}, "a function that makes one"),
        ({"objective": "time"}, "needs a `threshold`"),
        ({"threshold": 3}, "needs the objective"),
        ({"objective": "finale"}, "Did you mean 'final'"),
        ({"n_seeds": 1}, "at least 2"),
        ({"hyperparams": {"gamma": 2}}, "`gamma` must be"),
        ({"hyperparams": {"policy_kwargs": {"activation_fn": lambda: None}}}, "YAML can hold"),
        ({"storage": "study.db"}, "ends in .log"),
        ({"storage": "postgresql://me:a@b@127.0.0.1/db"}, "%40"),
    ],
)
def test_a_mistake_stops_the_search_before_it_writes(tune, tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        tune(2, **arguments)
    assert not list(tmp_path.iterdir())
