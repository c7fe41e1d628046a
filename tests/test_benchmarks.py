import json

import pytest

from benchmarks import run
from benchmarks.report import to_threshold


def test_the_runner_measures_once_and_refuses_to_mix_settings(tmp_path, capsys):
    command = ["--agent", "sb3_extra.SDAC", "--task", "TrapCheese-v0", "--seed", "1", "--out", str(tmp_path)]
    assert run.main(command) == 0
    result = json.loads((tmp_path / "TrapCheese-v0/sb3_extra.SDAC-seed1.json").read_text())
    steps, _, scores = zip(*result["curve"], strict=True)
    assert scores[-1] == result["final_score"] == 0.5 and set(scores[:-1]) <= {-1}
    assert list(steps) == list(range(150, result["reached"]["steps"] + 1, 150)) and result["peak_mb"] > 50
    assert run.main(command) == 0 and "already measured" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--label"):
        run.main([*command, "--set", "gamma=0.5"])


def test_a_median_that_depends_on_a_miss_is_shown_as_a_bound():
    def runs(*values):
        return [{"reached": {"steps": value} if value > 0 else None, "total": {"steps": abs(value)}} for value in values]

    assert to_threshold(runs(1, 2, -9), "steps") == "**2** (1 / 2 / >9)"
    assert to_threshold(runs(1, -2, 9), "steps") == "**>2** (1 / >2 / 9)"
