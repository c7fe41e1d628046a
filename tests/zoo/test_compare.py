import dataclasses
import itertools

import numpy as np
import pytest
from scipy import stats

from sb3_extra.zoo.compare import figure, summary
from sb3_extra.zoo.compare.statistics import bootstrap, holm, improvement, iqm
from sb3_extra.zoo.compare.traces import Trace


def traces(*finals):
    return [Trace(np.array([10, 20]), np.array([1.0, 2.0]), np.array([0.0, final]), final) for final in finals]


def test_the_iqm_ignores_the_outer_quarters():
    assert iqm([-1e9, 0, 1, 2, 3, 6, 7, 1e9]) == 3


def test_the_bootstrap_draws_within_each_task():
    assert bootstrap([[0, 0, 0, 0], [10, 10, 10, 10]]) == (5, 5)
    assert bootstrap([[1, 2, 6]]) == pytest.approx(tuple(stats.ttest_1samp([1, 2, 6], 0).confidence_interval()), abs=0.1)


@pytest.mark.parametrize("shape", [(1, 4), (1, 5), (2, 3)])
def test_the_interval_holds_the_truth_19_times_in_20(shape, monkeypatch):
    monkeypatch.setattr("sb3_extra.zoo.compare.statistics._DRAWS", 200)
    intervals = np.array([bootstrap(scores) for scores in np.random.default_rng(1).normal(size=(400, *shape))])
    assert 0.93 <= np.mean((intervals[:, 0] <= 0) & (intervals[:, 1] >= 0)) < 1


def test_many_pairs_need_more_evidence_each():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
    agents = {name: traces(*range(start, start + 4)) for name, start in (("a", 0), ("b", 10), ("c", 20))}
    assert all(line.startswith("Too few seeds") for line in summary.verdicts({"task": agents}))


def test_a_run_over_its_cost_limit_loses_whatever_it_scores():
    reckless = [dataclasses.replace(trace, is_over_limit=True) for trace in traces(6, 7, 8, 9)]
    assert summary.verdicts({"task": {"a": reckless, "b": traces(1, 2, 3, 4)}})[0].startswith("b is better than a")


def test_the_chance_of_improvement_and_its_p_value_are_mann_and_whitneys():
    first, second = [3, 5, 8, 9, 12], [1, 2, 4, 7]
    chance, p_value = improvement([first], [second])
    assert chance == pytest.approx(np.mean([ours > theirs for ours, theirs in itertools.product(first, second)]))
    assert p_value == pytest.approx(stats.mannwhitneyu(first, second, method="exact").pvalue, abs=0.01)
    assert improvement([[1, 1], [5, 6]], [[1, 1], [2, 3]])[0] == 0.75


@pytest.mark.parametrize(
    ("a", "b", "n_tasks", "words"),
    [
        ((7,), (1,), 1, "Too few seeds to tell a from b"),
        ((1, 2, 3), (7, 8, 9), 1, "Too few seeds to tell b from a: b wins 100% of the pairs of runs"),
        ((1, 2, 3), (7, 8, 9), 2, "b is better than a"),
        ((6, 7, 8, 9), (1, 2, 3, 4), 1, "a is better than b"),
        ((2, 4, 6, 8, 10), (1, 3, 5, 7, 9), 1, "These seeds can't tell a from b: a wins 60%"),
    ],
)
def test_the_verdict_claims_only_what_the_seeds_show(a, b, n_tasks, words):
    (verdict,) = summary.verdicts({f"task {n}": {"a": traces(*a), "b": traces(*b)} for n in range(n_tasks)})
    assert verdict.startswith(words)


def test_tasks_count_equally_whatever_their_units():
    table = summary.table(
        {"small": {"a": traces(2, 2), "b": traces(1, 1)}, "large": {"a": traces(100, 100), "b": traces(1000)}}
    )
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    assert rows[3] == ["large", "b", "1", "20", "1000", "-", "2.0"]
    assert [row[1:5] for row in rows[4:]] == [["a", "4", "", "0.55"], ["b", "3", "", "0.6667"]]


def test_the_figure_has_each_seed_and_their_iqm_over_steps_and_time():
    over_steps, over_time = figure.draw({"task": {"a": traces(0, 2, 4, 100)}}).axes
    assert [line.get_ydata()[-1] for line in over_steps.lines] == [0, 2, 4, 100, 3]
    assert list(over_time.lines[-1].get_xdata()) == [1, 2]
