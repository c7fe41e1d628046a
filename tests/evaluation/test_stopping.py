import numpy as np
import pytest

from sb3_extra.common.evaluation.auto_learn import is_solved
from sb3_extra.common.evaluation.history import Evaluation, has_levelled_off
from tests.evaluation.scripted import Pays, Scripted, course


def test_it_stops_after_a_plateau_twice_as_long_as_the_rise():
    model = Scripted(course((0, -50), (0.1, 80)), Pays(noise=3)).learn()
    assert model.report.stop_reason == "plateau" and 400 <= model.num_timesteps <= 800
    assert model.skill == 80 and not model.report.findings


@pytest.mark.parametrize(
    ("points", "threshold"),
    [
        ([(0, -50), (0.8, -50), (0.9, 90)], None),
        ([(0, -50), (0.02, 0), (0.8, 0), (0.9, 90)], None),
        ([(0, -50), (0.02, 40), (0.14, 40), (0.2, 60), (1, 90)], None),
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


def test_a_success_rate_that_ties_at_its_top_by_luck_has_not_levelled_off():
    rates = [0.2, 0.4, 1, 0.6, 1, 0.6, 0.8, 0.8, 1]
    history = [Evaluation(step, 0.0, rate, np.sqrt(rate * (1 - rate)), 5) for step, rate in enumerate(rates, 1)]
    assert not has_levelled_off(history, 0, Evaluation(0, 0.0, 0.0, 0.0, 5))


def test_it_stops_at_a_threshold_with_the_policy_that_reached_it():
    model = Scripted(course((0, 0), (1, 100)), Pays(noise=5, threshold=50)).learn()
    assert model.report.stop_reason == "solved" and 50 < model.skill == model.num_timesteps / 20 < 65


def test_a_lucky_mean_is_not_clearly_reached():
    assert [is_solved(returns, 100) for returns in ([101] * 20, [101] * 19, [51, 151] * 10)] == [True, False, False]


def test_a_budget_on_the_instance_wins_and_a_callback_can_stop_it():
    model = Scripted(course((0, 0), (1, 100)), Pays())
    model.default_timesteps = 200
    assert model.learn().num_timesteps == 200
    assert model.learn(callback=lambda *_: model.num_timesteps < 300).report.stop_reason == "callback"
    assert model.learn(20).report is None


def test_evaluation_keeps_to_its_share_of_the_steps():
    class Counted(Pays):
        steps = 0

        def step(self, action):
            Counted.steps += 1
            return super().step(action)

    model = Scripted(np.sqrt, Counted(), stride=40)
    model.default_timesteps = 4000
    model.learn()
    assert Counted.steps - 100 < 0.25 * model.num_timesteps
