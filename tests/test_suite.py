import json
import re

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.suite import __main__ as command
from benchmarks.suite.job import Job, run
from benchmarks.suite.table import table
from benchmarks.suite.tasks import SUITES


def test_a_job_scores_its_final_policy_with_the_arguments_given():
    result = run(Job("SDAC", "TrapRoad-v0", 40, 0, ["learning_starts=40"]))
    assert -1 <= result["score"] < 1 and len(result["training_returns"]) == 10
    with pytest.raises(ValueError, match="n_bins"):
        run(Job("SDAC", "TrapRoad-v0", 40, 0, ["n_bins=1"]))


def test_the_table_counts_a_share_from_0_to_1():
    scores = [("TrapRoad-v0", 4.5), ("TrapRoad-v0", 21), ("Pendulum-v1", -2000)]
    results = [
        {"task": task, "score": score, "seed": seed, "steps": 1, "cpu_seconds": 1} for seed, (task, score) in enumerate(scores)
    ]
    *_, pendulum, road, overall = re.sub(" +", " ", table("SDAC", results)).splitlines()
    assert "| 0.00 | 0.00 |" in pendulum and "| 4.5, 21 | 12.8 | 10 | 0.75 | 0.50 |" in road and "| 0.38 | 0.25 |" in overall


def test_only_missing_runs_are_made_and_a_folder_holds_one_experiment(tmp_path, monkeypatch):
    made = []

    def work(job, folder, code):
        assert (code / "sb3_extra" / "sdac" / "sdac.py").exists()
        made.append(job.seed)
        return job.path(folder).write_text(json.dumps(job._asdict() | {"score": 1, "cpu_seconds": 1}))

    monkeypatch.setattr(command, "work", work)
    arguments = [str(tmp_path), "--workers", "1", "--tasks", "Pendulum-v1", "--seeds", "5"]
    assert command.main(arguments) == command.main([*arguments, "6"]) == 0
    assert made == [5, 6]
    with pytest.raises(SystemExit, match="another folder"):
        command.main([*arguments, "--set", "gamma=0.9"])


def test_the_fuse_can_be_kept_whole_at_next_to_no_cost():
    env, returns = gym.make("benchmarks.suite.envs:Fuse-v0"), []
    for seed in range(20):
        obs, truncated = env.reset(seed=seed)[0], False
        returns.append(0)
        while not truncated:
            push = complex(*(obs[2:4] - obs[:2])) / 0.15 * np.exp(-1j * np.pi * obs[4])
            obs, reward, terminated, truncated, _ = env.step(np.clip([push.real, push.imag], -1, 1))
            returns[-1] += reward
            assert not terminated
    assert np.mean(returns) == pytest.approx(-0.24, abs=0.1)


def test_the_aim_of_foraging_is_four_fifths_of_a_walk_to_the_nearest_piece():
    task = SUITES["Rainbow"]["Forage-v0"]
    env, total = gym.make(task.env_id).unwrapped, 0
    for seed in range(200):
        env.reset(seed=seed)
        for _ in range(env.STEPS):
            distances = np.abs(np.argwhere(env.map[..., 1])[:, None] - (env.place + env.MOVES)).sum(-1)
            total += env.step(distances.min(0).argmin())[1]
    assert task.aim == pytest.approx(0.8 * total / 200, abs=0.3)
