import json
from pathlib import Path

import numpy as np
import pytest

import sb3_extra
from benchmarks import plan, report, run
from benchmarks.envs import Inventory, TrapRoad
from benchmarks.records import median_cost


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


def result(steps, reached=True, processor=report.TIMED_ON, gpu=None, seconds=1.0, final=-1000, agent="zoo.sac", **more):
    return {
        "spec": {"agent": agent, "settings": {}, "threshold": None, "steps": steps},
        "processor": processor,
        "gpu": gpu,
        "curve": [[steps, 0, 1000 if reached else -1000]],
        "curve_details": [[seconds, 0]],
        "total": {"steps": steps, "cpu_seconds": seconds},
        "final_score": final,
    } | more


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_a_figure_that_depends_on_a_miss_is_shown_as_a_bound():
    def median(*values):
        return median_cost([result(abs(value), value > 0) for value in values], "steps", 0)

    assert [format(median(*values)) for values in ((10, 20, -90), (10, -20, 90), (-10, 20, 30))] == ["20", ">20", ">20"]
    hit, miss = median(10), median(-30)
    assert [report.ratio(hit, miss), report.ratio(miss, hit), report.ratio(miss, miss)] == [">3.0", "<0.3", "-"]
    assert report.ratio(median(40), miss) == report.ratio(miss, median(40)) == "-"


def test_a_run_has_reached_the_score_that_it_ended_at():
    ended_at_5 = [result(10, reached=False, final=5)]
    assert [format(median_cost(ended_at_5, "steps", score)) for score in (5, 6)] == ["10", ">10"]


@pytest.mark.parametrize(
    ("final", "race", "n_races"), [(1500, ["SAC to 1,500", "3.0", "1.0"], 1), (600, ["SAC ends at 600", "-", "-"], 0)]
)
def test_there_is_no_race_to_a_score_that_sb3_began_with(final, race, n_races):
    groups = {"Ant-v5": {"SDAC": [result(100, final=2000)], "SB3": [result(300, final=final)]}}
    assert cells(report.headline_table(groups))[0][-3:] == race
    assert len(cells(report.peer_table(groups))) == n_races


def test_times_are_compared_on_one_processor_only():
    def race(ours, **others):
        agents = {"SDAC": [ours], "SB3": [result(300, processor="another", seconds=50)], **others}
        return cells(report.headline_table({"Pendulum-v1": agents}))[0][-2:]

    speed = {"SB3: speed": [result(20, seconds=35, halfway={"steps": 10, "cpu_seconds": 30})]}
    assert race(result(100)) == race(result(100, gpu="a GPU"), **speed) == ["3.0", "-"]
    assert race(result(100, seconds=2), SB3=[result(300, seconds=50)]) == ["3.0", "25"]
    assert race(result(100, seconds=2), **speed) == ["3.0", "≈75"]


def test_a_peer_that_is_ahead_is_named_unless_it_stopped_short():
    agents = {
        "SDAC": [result(100, seconds=5)],
        "SB3": [result(50, seconds=9)],
        "TQC": [result(10, reached=False)],
        "RLtools": [result(200, seconds=2)],
    }
    assert report.losses({"Pendulum-v1": agents}).splitlines() == [
        "- **Fewer steps** than ours: SB3 on Pendulum-v1.",
        "- **Less time** than ours: RLtools on Pendulum-v1.",
    ]


@pytest.mark.parametrize(
    ("steps", "final", "verdict"),
    [(6000, -150, "met"), (6000, -250, "**missed**"), (9000, -150, "**missed**"), (3000, -250, "not run to 6,000")],
)
def test_an_aim_is_met_only_within_its_steps(steps, final, verdict):
    groups = {"Pendulum-v1": {"SDAC": [result(steps, final=final + change) for change in (-90, 0, 90)]}}
    assert cells(report.score_table(groups)) == [["Pendulum-v1", f"-200, {verdict}", f"{final - 90} to {final + 90} (3)"]]


def test_a_task_without_a_peer_is_named():
    groups = {"Pendulum-v1": {"SDAC": [result(1)], "SB3": [result(1)]}, "Ant-v5": {"SDAC": [result(1)]}}
    assert report.unraced(groups) == "No peer was run on Ant-v5."


def test_the_plan_gives_each_run_a_file_of_its_own_and_has_the_settings_that_were_run():
    specs = [plan.spec_of(line) for line in plan.commands()]
    planned = {run.result_path(run.RESULTS, spec): spec for spec in specs}
    assert len(planned) == len(specs)
    for path in filter(Path.exists, planned):
        measured = json.loads(path.read_text())["spec"]
        measured["settings"].pop("device", None)
        assert all(measured[key] == planned[path][key] for key in ("settings", "seconds", "threshold")), path
        assert measured["steps"] <= planned[path]["steps"], path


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
