import numpy as np
import pytest
from scipy import stats

from sb3_extra.evaluation.intervals import margin
from sb3_extra.zoo.tuning.objectives import Objective
from sb3_extra.zoo.tuning.results import Comparison
from sb3_extra.zoo.tuning.trial import CurvePoint

CURVE = [CurvePoint(10, 1.5, 0.0), CurvePoint(20, 2.5, 9.0), CurvePoint(30, 4.0, 3.0)]


def compare(scores):
    curves = {name: [None if s is None else [CurvePoint(1, 1, s)] for s in runs] for name, runs in scores.items()}
    return Comparison(Objective("final"), curves)


def test_the_margin_is_students():
    samples = [1.0, 4.0, 2.0, 8.0]
    assert margin(samples) == pytest.approx(stats.ttest_1samp(samples, 0).confidence_interval().high - 3.75)
    assert margin([1.0]) == np.inf


def test_each_objective():
    assert Objective("final").score(CURVE) == 3
    assert Objective("auc").score(CURVE) == 4
    assert Objective("time", 9).score(CURVE) == 2.5
    assert Objective("steps", 1).score(CURVE) == 20
    assert Objective("steps", 10).score(CURVE) is None


@pytest.mark.parametrize(("gain", "least", "most"), [(0, 0, 0.04), (6, 0.95, 1)])
def test_a_gain_is_claimed_rarely_when_there_is_none_and_nearly_always_when_it_is_large(gain, least, most):
    rng = np.random.default_rng(0)
    names = ["start", *(f"trial {number}" for number in range(5))]
    claims = [compare({name: rng.normal(gain * (name != "start"), 1, 5) for name in names}).significant for _ in range(500)]
    assert least <= np.mean(claims) <= most


def test_the_verdict_is_plain():
    assert "within noise" in compare({"start": [0, 5, 1], "trial 1": [4, 0, 3]}).verdict()
    assert "beats the starting config on fresh seeds by 10 " in compare({"start": [0, 1], "trial 1": [10, 11]}).verdict()
    assert "starting config is kept" in compare({"trial 1": [1, 1], "start": [1, 1]}).verdict()
    assert "starting config crashed" in compare({"start": [None, 1], "trial 1": [0, 0]}).verdict()
    assert compare({"start": [0, 0], "trial 1": [99, None]}).winner == "start"


def test_a_run_that_fails_quickly_ranks_behind_one_that_gets_there_slowly():
    comparison = Comparison(Objective("time", 9), {"start": [[CurvePoint(30, 0.1, 0)]] * 2, "trial 1": [CURVE] * 2})
    assert comparison.winner == "trial 1"
    assert "2 not reached" in comparison.table({})
