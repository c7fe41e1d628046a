from types import SimpleNamespace

import numpy as np
import pytest

from sb3_extra.evaluation import evaluator, live, playing, progress, schedule, verdict
from sb3_extra.evaluation.history import Evaluation, has_levelled_off, is_still_rising, summarize
from sb3_extra.evaluation.stopping import is_solved
from tests.evaluation.scripted import Busy, Pays, Scripted, course


def test_it_stops_after_a_plateau_twice_as_long_as_the_rise():
    model = Scripted(course((0, -50), (0.1, 80)), Pays(noise=3)).learn()
    assert model.report.stop_reason == "plateau" and 400 <= model.num_timesteps <= 800
    assert model.skill == 80 and not model.report.findings


@pytest.mark.parametrize(
    ("points", "threshold"),
    [
        ([(0, -50), (0.8, -50), (0.9, 90)], None),
        ([(0, -50), (0.02, 0), (0.8, 0), (0.9, 90)], None),
        ([(0, -50), (0.02, 40), (0.09, 40), (0.15, 60), (1, 90)], None),
        ([(0, -50), (0.02, 80), (1, 90)], None),
        ([(0, -50), (0.02, 40), (0.8, 40), (0.9, 90)], 95),
    ],
    ids=["nothing found yet", "doing nothing", "an early ledge", "a slow rise", "short of the threshold"],
)
def test_a_run_that_will_rise_is_not_cut_short(points, threshold):
    model = Scripted(course(*points), Pays(noise=0.5, threshold=threshold)).learn()
    assert model.report.stop_reason == "budget" and model.skill > 89


def test_noise_in_the_scores_or_in_the_baseline_rules_out_a_plateau():
    def history(wobble):
        return [Evaluation(step, 0.0, 100 + wobble * (-1) ** step, 10.0, 3) for step in range(1, 10)]

    baseline, unsure = Evaluation(0, 0.0, 0.0, 10.0, 5), Evaluation(0, 0.0, 0.0, 100.0, 5)
    assert has_levelled_off(history(2), 0, baseline) and not has_levelled_off(history(20), 0, baseline)
    assert not has_levelled_off(history(2), 0, unsure)


@pytest.mark.parametrize(
    ("middle", "last", "stops"), [(100, 100, True), (100, 101, False), (101, 100, False), (100, 90, False)]
)
def test_a_dip_does_not_hide_a_ceiling_that_every_third_of_the_run_came_to(middle, last, stops):
    scores = [0, 100, 99, middle, 99, 0, 70, 85, last]
    history = [Evaluation(step, 0.0, score, 0.1, 3) for step, score in enumerate(scores, 1)]
    assert has_levelled_off(history, 0, Evaluation(0, 0.0, 0.0, 10.0, 5)) == stops


def test_one_lost_episode_does_not_hide_a_ceiling_among_episodes_that_vary():
    scores = [-1505, -246, -158, -158, -158, -156, -158, -580]
    history = [Evaluation(step, 0.0, score, 70.0, 3) for step, score in enumerate(scores, 1)]
    assert has_levelled_off(history, 0, Evaluation(0, 0.0, -1200.0, 280.0, 5))


def test_a_success_rate_that_ties_at_its_top_by_luck_has_not_levelled_off():
    rates = [0.2, 0.4, 1, 0.6, 1, 0.6, 0.8, 0.8, 1]
    history = [Evaluation(step, 0.0, rate, np.sqrt(rate * (1 - rate)), 5) for step, rate in enumerate(rates, 1)]
    assert not has_levelled_off(history, 0, Evaluation(0, 0.0, 0.0, 0.0, 5))


@pytest.mark.parametrize("cls", [Scripted, Busy])
def test_a_threshold_ends_the_run_once_the_score_has_stopped_rising(cls):
    model = cls(course((0, 0), (0.4, 90)), Pays(noise=1, threshold=50), stride=5).learn()
    assert model.report.stop_reason == "solved" and model.skill > 85 and 800 < model.num_timesteps < 1400


def test_a_ceiling_is_no_rise():
    def history(spread):
        return [Evaluation(100, 0.0, 50.0, 9.0, 3), Evaluation(200, 0.0, 500.0, spread, 3)]

    assert is_still_rising(history(9.0), 0) and not is_still_rising(history(0.0), 0)


def test_one_poor_evaluation_is_no_end_of_a_rise():
    history = [Evaluation(step, 0.0, score, 1.0, 3) for step, score in enumerate([10, 30, 50, 20, 50], 1)]
    assert is_still_rising(history[:4], 0) and not is_still_rising(history, 0)


def test_a_lucky_mean_is_not_clearly_reached():
    assert [is_solved(summarize(each), 100) for each in ([101] * 20, [101] * 19, [51, 151] * 10)] == [True, False, False]


def test_a_budget_on_the_instance_wins_and_a_callback_can_stop_it():
    model = Scripted(course((0, 0), (1, 100)), Pays())
    model.default_timesteps = 200
    assert model.learn().num_timesteps == 200
    assert model.learn(callback=lambda *_: model.num_timesteps < 300).report.stop_reason == "callback"
    assert model.learn(20).report is None


def interrupt_at(step, error=KeyboardInterrupt):
    def callback(variables, _):
        if variables["self"].num_timesteps >= step:
            raise error
        return True

    return callback


def test_ctrl_c_returns_the_best_policy_and_drives_the_instance_no_further():
    class Noted(Pays):
        def step(self, action):
            self.last = action[0]
            return super().step(action)

    model = Scripted(lambda share: 90 * share if share < 0.5 else -7, env := Noted()).learn(callback=interrupt_at(1000))
    assert model.report.stop_reason == "interrupted" and not model.report.fresh and env.last == -7
    assert model.skill == model.report.score > 40


def test_ctrl_c_for_a_checkpoint_still_ends_the_program():
    class Checkpointed(KeyboardInterrupt):
        pass

    model = Scripted(course((0, 0), (0.3, 90), (0.4, 0)), Pays())
    with pytest.raises(Checkpointed):
        model.learn(callback=interrupt_at(900, Checkpointed))
    assert model.skill == model.report.score > 80


def test_ctrl_c_before_any_evaluation_says_that_nothing_was_scored():
    assert "No episode was scored" in str(Scripted(np.sqrt, Pays(), stride=1).learn(callback=interrupt_at(1)).report)


@pytest.mark.parametrize("seconds_per_step", [0.001, 0.2])
def test_minutes_hold_the_scoring_too_and_the_schedules_follow_them(seconds_per_step, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (evaluator, live, playing, progress, schedule, verdict):
        monkeypatch.setattr(module, "time", clock)

    class Slow(Pays):
        def step(self, action):
            clock.now += seconds_per_step
            return super().step(action)

    seconds = 1000 * seconds_per_step
    model = Scripted(course((0, 0), (1, 100)), Slow(threshold=10), stride=1).learn(minutes=seconds / 60)
    assert model.report.stop_reason == "time" and model.report.fresh and model.report.score > 95
    assert 0.75 * seconds < clock.now <= seconds


@pytest.mark.parametrize(
    "arguments", [{"minutes": 0}, {"baseline": 3}, {"info_keywords": "cost"}, {"info_keywords": ["speed"]}], ids=str
)
def test_a_bad_argument_is_named_at_once(arguments):
    model = Scripted(np.sqrt, Pays())
    with pytest.raises(ValueError, match=next(iter(arguments))):
        model.learn(**arguments)
    assert model.num_timesteps <= 20
