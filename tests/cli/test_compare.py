from pathlib import Path

import pytest

import sb3_extra
from sb3_extra.zoo.run.runs import Run

COMPARE = "compare --algo reinforce a2c --env Dial-v0 --gym-packages tests.zoo.toys -n 20 -f out -params n_envs:1"


def rows_of(output):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("| Dial")]


def test_it_leaves_out_what_fails_and_reuses_what_has_finished(cli):
    errors = cli(f"{COMPARE} --env-kwargs pay:7 --algo a2c sac --seed 1", status=1)
    assert "1 of the 2 runs failed" in errors and "sac on Dial-v0 with seed 1 failed" in cli.printed
    assert [row[1:5] for row in rows_of(cli.printed)] == [["a2c", "1", "20", "7"]]
    first = Path("out/a2c/Dial-v0_1/Dial-v0.zip").stat().st_mtime_ns
    output = cli(f"{COMPARE} --env-kwargs pay:7 --seed 1")
    assert "2 runs, of which 1 have finished" in output and "Too few seeds to tell" in output
    assert [[row[1], row[2], row[4]] for row in rows_of(output)] == [["reinforce", "1", "7"], ["a2c", "1", "7"]]
    assert Path("out/a2c/Dial-v0_1/Dial-v0.zip").stat().st_mtime_ns == first and len(list(Path("out/a2c").glob("Dial*"))) == 1
    assert Path("out/compare.png").read_bytes().startswith(b"\x89PNG")


def test_the_algorithms_get_one_budget_and_one_task(cli):
    command = "compare --algo reinforce a2c --env Dial-v0 --seed 1 -params n_envs:1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sb3_extra.REINFORCE, "default_timesteps", 10)
        assert "Each run on Dial-v0 takes 10 steps" in cli(command)
    assert Run.at(Path("logs/a2c/Dial-v0_1")).settings()["n_timesteps"] == 10
    pytest.importorskip("minatar")
    assert "differ in `max_episode_steps`" in cli("compare --algo rainbow dqn --env MinAtar/Breakout-v1", status=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--eval-freq -1", "needs evaluations"), ("--seed 1 -1", "0 or more"), ("--algo reinforce sdacc", "Did you mean 'sdac'")],
)
def test_a_mistake_is_refused_before_anything_trains(cli, flags, message):
    assert message in cli(f"{COMPARE} {flags}", status=1) and not Path("out").exists()
