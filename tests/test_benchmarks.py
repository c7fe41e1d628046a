import json

import numpy as np
import pytest

import sb3_extra
from benchmarks import plan, report, run
from benchmarks.envs import Inventory, TrapRoad
from benchmarks.records import Heat, check_one_processor, heats


def test_the_runner_measures_once_and_refuses_to_mix_settings(tmp_path, capsys):
    command = ["--agent", "sb3_extra.SDAC", "--task", "TrapCheese-v0", "--seed", "1", "--out", str(tmp_path)]
    assert run.main([*command, "--checkpoints", str(tmp_path / "kept")]) == 0
    result = json.loads((tmp_path / "TrapCheese-v0/sb3_extra.SDAC-seed1.json").read_text())
    steps, _, scores = zip(*result["curve"], strict=True)
    assert scores[-1] == result["final_score"] == 0.5 and set(scores[:-1]) <= {-1}
    assert list(steps) == list(range(150, result["reached"]["steps"] + 1, 150)) and result["peak_mb"] > 50
    last = max((tmp_path / "kept/TrapCheese-v0/sb3_extra.SDAC-seed1").glob("checkpoint-*"))
    assert sb3_extra.load(last / "model.zip").num_timesteps == result["total"]["steps"]
    assert run.main(command) == 0 and "already measured" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--label"):
        run.main([*command, "--set", "gamma=0.5"])


def test_a_figure_that_depends_on_a_miss_is_shown_as_a_bound():
    def shown(*values):
        runs = [{"curve": [[1, 0, -5], [abs(value), 0, value]], "total": {"steps": abs(value)}} for value in values]
        return report.to_score(runs, "steps", 0)

    assert shown(10, 20, -90) == "**20** (10 to >90)"
    assert shown(10, -20, 90) == "**>20** (10 to >90)"
    assert shown(-10, 20, 30) == "**>20** (>10 to >30)"


def test_times_from_two_processors_are_not_compared():
    with pytest.raises(ValueError, match="one machine"):
        check_one_processor("a task", {"ours": [{"processor": "a"}], "theirs": [{"processor": "b"}]})


def test_a_peer_races_only_those_of_our_runs_that_had_its_processor():
    a, b, c = ({"processor": name} for name in "abc")
    agents = {"SDAC": [a, b, b, c], "SDAC: a variant": [a], "SB3 SAC": [a], "SBX SAC": [b]}
    assert heats({"Pendulum-v1": agents}, "Pendulum-v1") == [
        ("Pendulum-v1", "a", {"SDAC": [a], "SB3 SAC": [a]}),
        ("Pendulum-v1", "b", {"SDAC": [b, b], "SBX SAC": [b]}),
    ]
    with pytest.raises(ValueError, match="Only peers have run Pendulum-v1 on the b"):
        heats({"Pendulum-v1": agents | {"SDAC": [a]}}, "Pendulum-v1")


def test_final_scores_at_equal_steps_are_set_against_sb3s_by_their_means():
    def runs(*scores):
        return [{"final_score": score, "total": {"steps": 100, "seconds": 2}} for score in scores]

    table = report.equal_steps_table(Heat("a task", "a", {"ours": runs(10, 10, 70), "SB3 DQN": runs(10, 30)}))
    assert [row.split(" | ")[3] for row in table.splitlines()[2:]] == ["**1.50**", "**1.00**"]


def test_runs_of_equal_time_are_also_compared_at_the_last_steps_that_all_came_to():
    def one_run(*scores):
        curve = [[1000 * (index + 1), index, score] for index, score in enumerate(scores)]
        return [{"curve": curve, "final_score": scores[-1], "total": {"steps": curve[-1][0], "seconds": 10}}]

    heat = Heat("a task", "a", {"quick": one_run(30, 40, 900), "slow": one_run(50, 60)})
    header, _, quick, slow = report.equal_time_table(heat).splitlines()
    assert header.endswith("Score at 2,000 steps |")
    assert quick == "| quick | **900** | 900 | 3,000 | 300 | **40** |" and slow.endswith("| 200 | **60** |")


def test_the_plan_gives_each_run_a_file_of_its_own_and_has_the_settings_that_were_run():
    specs = [plan.spec_of(line) for line in plan.commands()]
    planned = {run.result_path(run.RESULTS, spec): spec for spec in specs}
    measured = {path: json.loads(path.read_text())["spec"] for path in planned if path.exists()}
    assert len(planned) == len(specs) and measured and measured.items() <= planned.items()


@pytest.mark.parametrize(
    ("steer", "expected"), [(lambda y: -1 if y > 0 else 1, 10), (lambda y: -y / 2, -1), (lambda y: 1, 0.5)]
)
def test_only_jumping_towards_the_middle_survives_the_trap_road(steer, expected):
    env, total, failed = TrapRoad(exact=True), 0.0, False
    obs = env.reset(seed=0)[0]
    obs[:] = -0.6
    for _ in range(20):
        if not failed:
            obs, reward, failed, *_ = env.step([steer(obs[0])])
            total += reward
    assert total == expected


def test_topping_up_the_inventory_scores_what_the_task_says():
    env, total = Inventory(), 0.0
    for seed in range(100):
        obs, done = env.reset(seed=seed)[0], False
        while not done:
            order = 3.6 * env.DEMAND - obs["on_hand"] - obs["pipeline"].sum(0)
            obs, reward, done, *_ = env.step(np.clip(order, 0, env.action_space.high))
            total += reward
    assert total / 100 == pytest.approx(-101_000, rel=0.02)
