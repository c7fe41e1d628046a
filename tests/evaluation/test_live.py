import contextlib
import errno
import io
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_extra import DQN
from sb3_extra.evaluation import live, progress
from sb3_extra.evaluation.evaluator import Evaluator
from sb3_extra.evaluation.progress import Progress, scores_of
from sb3_extra.evaluation.state import Plan
from tests.envs import Counter, tiny
from tests.evaluation.scripted import Pays, Scripted


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (live, progress):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_log_file_gets_a_line_ever_more_rarely(clock, capsys):
    line = live.LiveLine("A")
    for clock.now in range(3600):
        if line.is_due():
            line.draw(f"{clock.now} steps", "", live.time_left(7200 - clock.now))
    lines = capsys.readouterr().out.split("\n")[:-1]
    assert lines[0] == "A: 5 steps, 1:59:55 left" and 15 < len(lines) < 25


@pytest.mark.parametrize("train_freq", [1, 40])
def test_the_time_left_is_misled_neither_by_the_warm_up_nor_by_compiling(train_freq, clock):
    class Timed(DQN):
        def train(self, **_):
            clock.now += 0.1 * train_freq + (compiling.pop() if compiling else 0)

    compiling, texts = [20, 0, 60], []
    model = Timed("MlpPolicy", Counter(), buffer_size=500, learning_starts=80, train_freq=train_freq, shortcuts=False)
    model.learn(480, Progress(None, send=lambda text: texts.append((clock.now, text))))
    estimates = [(now, re.search(r"(\d+):(\d+) left", text)) for now, text in texts]
    errors = [now + 60 * int(left[1]) + int(left[2]) - clock.now for now, left in estimates if left]
    assert len(errors) > 3 and max(map(abs, errors)) < 1


@pytest.mark.parametrize("place", ["terminal", "notebook"])
def test_a_screen_gets_one_line_that_fits_and_is_erased(place, clock, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "31")
    if place == "terminal":
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    else:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    with contextlib.closing(live.LiveLine("A long label")) as line:
        for step in range(64):
            clock.now = step / 64
            if line.is_due():
                line.draw(f"{step}/100 steps", live.time_left(1))
    *drawn, erased, rest = capsys.readouterr().out.split("\r")[1:]
    assert len(drawn) == 4 and drawn[-1] == "48/100 steps, 00:01 left" and (erased, rest) == (" " * 24, "")


@pytest.mark.parametrize("progress_bar", [None, True, False])
def test_learn_shows_the_scores_unless_told_not_to(progress_bar, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    Scripted(lambda _: 80, Pays(), stride=50).learn(progress_bar=progress_bar)
    out = capsys.readouterr().out
    assert ("score 80, length 1, 100% terminate, success 100%, random " in out) == (progress_bar is not False)
    assert ("\r" in out) == (progress_bar is True)


def test_the_line_seldom_promises_more_than_the_policy_has():
    """The skill is 30 throughout, and the few seeds that every evaluation plays flatter it in half of the runs."""
    shown = []
    for seed in range(8):
        watcher = Evaluator(Plan(interval=100, episodes=3), make_vec_env(Pays, env_kwargs={"noise": 100}))
        Scripted(lambda _: 30, Pays(), seed, 100).learn(
            1000, [watcher, ConvertCallback(lambda *_, it=watcher: not shown.append(scores_of(it)))]
        )
    scores = np.array([float(text.split()[1]) for text in shown])
    assert np.mean(scores > 30) < 0.15 and np.median(scores) > -70


def test_an_output_on_a_full_disk_ends_no_run(monkeypatch):
    class Full(io.StringIO):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    model = tiny(DQN, Counter(), verbose=1, learning_starts=99)
    model.default_timesteps = 70
    monkeypatch.setattr(sys, "stdout", Full())
    with pytest.warns(UserWarning, match="No space") as told:
        assert model.learn().report.steps >= 70
    assert len(told) == 1
