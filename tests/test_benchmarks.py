import json

import numpy as np
import pytest

import sb3_extra
from benchmarks import plan, report, run
from benchmarks.envs import Inventory, TrapRoad
from benchmarks.records import DOCS, median_cost, read_races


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


def result(steps, reached=True, processor="one"):
    total = {"steps": steps, "cpu_seconds": 1.0}
    spec = {"agent": "zoo.sac", "label": "", "task": "Pendulum-v1"}
    return {"spec": spec, "processor": processor, "reached": total if reached else None, "total": total}


def test_a_figure_that_depends_on_a_miss_is_shown_as_a_bound():
    def median(*values):
        return median_cost([result(abs(value), value > 0) for value in values], "steps")

    assert [format(median(*values)) for values in ((10, 20, -90), (10, -20, 90), (-10, 20, 30))] == ["20", ">20", ">20"]


def test_times_are_compared_on_one_processor_only(tmp_path):
    (tmp_path / "task").mkdir()
    for seed, processor in enumerate(("one", "another")):
        (tmp_path / f"task/agent-seed{seed}.json").write_text(json.dumps(result(1, processor=processor)))
    with pytest.raises(ValueError, match="several processors"):
        read_races(tmp_path)


def test_the_interval_covers_the_spread_of_tasks_and_of_seeds():
    assert report.interval([[0.5, 0.5]] * 3) == (0.5, 0.5)
    for shares in ([[0.0], [1.0]] * 50, [[0.0, 1.0]] * 100):
        assert report.interval(shares) == pytest.approx((0.4, 0.6), abs=0.011)


def test_each_race_of_the_plan_has_a_file_of_its_own_with_the_result_of_those_settings():
    specs = [plan.spec_of(line) for line in plan.commands()]
    planned = {run.result_path(run.RACE_RESULTS, spec): spec for spec in specs}
    assert len(planned) == len(specs)
    for path, spec in planned.items():
        measured = json.loads(path.read_text())
        if reached := measured["reached"]:  # Limits that a run stayed within made no difference to it.
            assert reached["steps"] <= spec["steps"] and reached["seconds"] <= (spec["seconds"] or np.inf), path
            measured["spec"] |= {limit: spec[limit] for limit in ("steps", "seconds")}
        assert measured["spec"] == spec, path


@pytest.mark.parametrize("page", [DOCS / "results.md", DOCS.parent / "README.md"], ids=lambda page: page.name)
def test_the_tables_are_those_of_the_result_files(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- table:" in text and report.redrawn(page, report.read_scores(), read_races()) == text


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
