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


def result(steps, reached=True, processor="a", gpu=None, seconds=1.0):
    return {
        "spec": {"settings": {}},
        "processor": processor,
        "gpu": gpu,
        "curve": [[steps, 0, 1000 if reached else -1000]],
        "curve_details": [[seconds, 0]],
        "total": {"steps": steps, "cpu_seconds": seconds},
    }


def test_a_figure_that_depends_on_a_miss_is_shown_as_a_bound():
    def median(*values):
        return median_cost([result(abs(value), value > 0) for value in values], "steps", 0)

    assert [format(median(*values)) for values in ((10, 20, -90), (10, -20, 90), (-10, 20, 30))] == ["20", ">20", ">20"]
    hit, miss = median(10), median(-30)
    assert [report.ratio(hit, miss), report.ratio(miss, hit), report.ratio(miss, miss)] == [">3.0", "<0.3", "-"]


def test_times_are_compared_on_one_processor_only():
    def race(ours, **others):
        return report.race("Pendulum-v1", {"SDAC": ours, "SB3": [result(300, processor="b", seconds=50)], **others}, "SDAC")

    assert race([result(100)]) is None and race([result(100, processor="b", gpu="a GPU")]) is None
    assert race([result(100), result(100, processor="b", seconds=2)]) == [((2, False), False), ((50, False), False)]
    assert race([result(100)], **{"SB3: speed": [result(10, seconds=5)]}) == [((1, False), False), ((150, False), True)]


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
