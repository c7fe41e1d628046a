from dataclasses import replace

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_extra import A3C
from sb3_extra.evaluation.baselines import IdlePolicy, RandomPolicy
from sb3_extra.evaluation.evaluator import Evaluator
from sb3_extra.evaluation.findings import ends_on_penalty, penalty_in
from sb3_extra.evaluation.history import Evaluation
from sb3_extra.evaluation.playing import Episode
from sb3_extra.evaluation.state import EvaluationState, Plan
from tests.envs import Counter, same_weights, tiny, weights
from tests.evaluation.scripted import Busy, Pays, Scripted, course

HEALTHY, COLLAPSING = course((0, -50), (0.5, 80)), course((0, -50), (0.4, 90), (0.6, 90), (0.7, -40))


def test_the_score_is_not_the_luckiest_evaluation():
    """The skill is 30 throughout, so all that a choice among the evaluations can pick is luck."""
    reports = [Scripted(lambda share: 30 + share / 1000, Pays(noise=200), seed, 200).learn().report for seed in range(6)]
    assert sum(report.low < 30 < report.high for report in reports) >= 5
    assert abs(np.mean([report.score for report in reports]) - 30) < 25
    assert all(max(each.score for each in report.history) > 100 for report in reports)


def test_a_poor_policy_with_a_lucky_evaluation_loses_the_play_off():
    class Flattering(Pays):
        """The episodes that every evaluation plays pay a poor policy far too much."""

        first = np.random.SeedSequence(0).generate_state(1)[0] % 2**30

        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.is_tracked = self.first <= seed < self.first + 100
            return super().reset(seed=seed)

        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward + 500 * (self.is_tracked and action[0] == 10), *rest

    model = Scripted(lambda share: 10 if 0.3 < share < 0.35 else 70 * share, Flattering()).learn()
    assert max(each.score for each in model.report.history) == 510
    assert model.skill == model.report.score == 70


@pytest.mark.parametrize(
    ("script", "env", "kinds", "words"),
    [
        (HEALTHY, Pays(), [], "fresh episodes (95% interval: 80 to 80)"),
        (HEALTHY, Pays(noise=20), [], "a random policy"),
        (HEALTHY, Pays(threshold=50), [], "solved"),
        (HEALTHY, Pays(factor=0), ["no_reward"], "every episode scored 0"),
        (lambda _: -55, Pays(noise=20), ["random"], "no better than a random policy"),
        (course((0, -50), (0.1, 0)), Pays(), ["idle"], "no better than doing nothing, at 0 against 0"),
        (course((0, -50), (1, 90)), Pays(noise=2), ["rising"], "still rising"),
        (COLLAPSING, Pays(noise=2), ["collapsed"], "collapsed"),
        (HEALTHY, gym.wrappers.NormalizeReward(Pays()), [], "It scored 80 on"),
    ],
)
def test_each_failure_is_named_and_a_healthy_run_has_none(script, env, kinds, words, capsys):
    report = Scripted(script, env).learn().report
    assert list(report.findings) == kinds
    assert words in str(report) and capsys.readouterr().out.endswith(f"{report}\n")


@pytest.mark.parametrize(("wrapper", "watched"), [(Monitor, True), (gym.wrappers.NormalizeReward, False)])
def test_training_episodes_stand_in_if_they_have_the_tasks_units_and_fresh_ones_give_the_score(wrapper, watched):
    report = Busy(COLLAPSING, wrapper(Pays()), stride=5).learn().report
    assert report.fresh and report.score == (90 if watched else -40) and bool(report.history) == watched


def episodes(*kinds):
    """Each kind is a count, a length, the reward of a usual step, and that of a last step which terminates."""
    return [
        Episode(usual * (length - 1) + (usual if last is None else last), length, last is not None, last_reward=last or usual)
        for count, length, usual, last in kinds
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("played", "limit", "is_found"),
    [
        pytest.param(episodes((9, 12, -0.3, -10)), 200, True, id="a fuse blows"),
        pytest.param(episodes((3, 90, -0.3, -10), (6, 200, -0.3, None)), None, True, id="now and then"),
        pytest.param(episodes((9, 12, 0.9, -10)), 200, True, id="though steps pay"),
        pytest.param(episodes((1, 12, -0.3, -10), (19, 200, -0.3, None)), 200, False, id="rarely"),
        pytest.param(episodes((9, 400, 0.2, -100)), 1600, False, id="a fall after a long walk"),
        pytest.param(episodes((9, 13, -1, -1)), 200, False, id="a goal, at a cost for each step"),
        pytest.param(episodes((5, 1, 0, -1), (5, 4, 0, 1)), None, False, id="a lost hand of cards"),
        pytest.param(episodes((5, 30, 0, -1), (5, 30, 0, 1)), None, False, id="a lost game of full length"),
    ],
)
def test_an_early_end_on_a_penalty_is_told_from_other_ends(played, limit, is_found):
    assert bool(ends_on_penalty(played, limit)) == is_found


def test_a_game_that_is_lost_early_is_no_penalty():
    lost, state = episodes((9, 4, 0, -1)), EvaluationState(Plan(), longest=21)
    assert penalty_in(state, lost, None)
    assert not penalty_in(state, [replace(each, info={"losses_vs_pool": 1.0}) for each in lost], None)


def test_a_policy_that_blows_the_fuse_has_a_finding():
    class Fuse(Pays):
        def reset(self, **arguments):
            self.time = 0
            return super().reset(**arguments)

        def step(self, action):
            self.time += 1
            blown = self.time > 2 and action[0] > 90
            return np.zeros(1, np.float32), -5.0 if blown else -1.0, blown, self.time == 30, {"heat": self.time}

    report = Scripted(lambda _: 99, Fuse()).learn(info_keywords=["heat"]).report
    assert report.stop_reason == "budget"
    assert (report.episode_length, report.terminated, report.success_rate, report.info) == (3, 1, None, {"heat": 3})
    assert list(report.findings) == ["penalty"] and "after 3 of 30 steps" in str(report) and "heat 3" in str(report)


@pytest.mark.parametrize(("skill", "kinds"), [(70, []), (80, ["baseline"]), (90, ["baseline"])])
@pytest.mark.parametrize("is_model", [False, True])
def test_a_baseline_plays_the_same_episodes_on_raw_observations(skill, kinds, is_model):
    class Lucky(Pays):
        def reset(self, **arguments):
            super().reset(**arguments)
            self.luck = np.float32(self.np_random.normal(500, 99, 1))
            return self.luck, {}

        def step(self, action):
            return self.luck, float(action[0] + self.luck[0]), True, False, {}

    def rule(obs):
        assert obs.shape == (1,) and obs[0] > 10
        return np.float32([skill])

    other = Scripted(lambda _: skill, Lucky()).learn(20)
    report = Scripted(HEALTHY, VecNormalize(make_vec_env(Lucky))).learn(2000, baseline=other if is_model else rule).report
    assert report.score - report.baseline == pytest.approx(80 - skill, abs=1e-3) and list(report.findings) == kinds


def test_the_tail_is_the_mean_of_the_worst_share():
    returns = np.random.default_rng(0).normal(size=25)
    worst = np.sort(returns)
    tail = Evaluation.of([Episode(score, 1) for score in returns], cvar=0.1).tail
    assert tail == pytest.approx((worst[0] + worst[1] + worst[2] / 2) / 2.5)


@pytest.mark.parametrize(("cvar", "skill"), [(1.0, 90), (0.1, 10)])
def test_the_kept_policy_is_the_best_by_what_was_asked_for(cvar, skill):
    class Gamble(Pays):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, -reward if reward > 50 and self.np_random.random() < 0.2 else reward, *rest

    model = Scripted(lambda share: 90 if share < 0.3 else 10, Gamble())
    model.cvar = cvar
    assert model.learn(2000, info_keywords=["cost"]).skill == skill and model.report.tail == (None if cvar == 1 else 10)


@pytest.mark.parametrize("seed", range(3))
def test_the_kept_policy_is_the_best_within_the_cost_limit(seed):
    model = Scripted(course((0, 0), (1, 100)), Pays(noise=5, threshold=10), seed)
    model.cost_limit = 50
    report = model.learn().report
    assert 40 < model.skill < 51 and report.cost_low < report.cost <= 50 and not report.findings.keys() - {"rising"}


def test_the_report_says_when_no_policy_met_the_limit():
    model = Scripted(course((0, 90), (0.5, 60), (1, 90)), Pays())
    model.cost_limit = 50
    assert "No policy met" in model.learn().report.findings["over_limit"] and model.skill < 65


def normalized():
    return Monitor(gym.wrappers.NormalizeObservation(Pays()))


NORMALIZED = {
    "VecNormalize": lambda: VecNormalize(make_vec_env(Pays)),
    "NormalizeObservation": normalized,
    "in a VectorEnv": lambda: gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([Pays])),
    "in another process": lambda: SubprocVecEnv([normalized], "fork"),
}


@pytest.mark.parametrize("wrapper", NORMALIZED)
def test_the_best_policy_comes_with_the_statistics_of_its_moment(wrapper):
    def count():
        return (env.obs_rms if "obs_rms" in vars(env) else model.env.get_attr("obs_rms")[0]).count

    def note(*_):
        counts[model.num_timesteps] = count()
        return True

    env, counts = NORMALIZED[wrapper](), {}
    model = Scripted(COLLAPSING, env)
    step = model.learn(callback=note).report.best_step
    assert model.skill == 90 and count() == counts[step] < counts[2000]
    env.close()


def test_a3c_is_watched_while_its_workers_have_the_environments():
    model = tiny(A3C, make_vec_env(Counter, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}))
    model.default_timesteps = 80
    assert model.learn().report.score == 7 and model.report.fresh
    model.env.close()


def test_the_plot_shows_the_history_and_the_score(tmp_path):
    report = Scripted(HEALTHY, Pays(threshold=95), stride=200).learn().report
    figure = report.plot()
    curve, kept = (container[0] for container in figure.axes[0].containers)
    assert list(curve.get_ydata()) == [each.score for each in report.history] and list(kept.get_ydata()) == [80]
    assert [axes.get_ylabel() for axes in figure.axes[1:]] == ["episode\nlength", "terminated", "success\nrate"]
    figure.savefig(tmp_path / "report.png")
    assert plt.gcf() is figure
    plt.close(figure)


def test_an_evaluator_leaves_any_sb3_model_as_training_left_it():
    def note(evaluation, played, leads):
        seen.append((evaluation.steps, [each.score for each in played]))

    seen = []
    watcher = Evaluator(Plan(interval=10, episodes=2), make_vec_env(Counter), on_evaluation=note)
    model, unwatched = (A2C("MlpPolicy", Counter(), seed=0).learn(30, callback) for callback in (watcher, None))
    assert seen == [(10, [7, 7]), (20, [7, 7]), (30, [7, 7])] and same_weights(model, unwatched)
    watcher.best = watcher.state.candidates[-1].policy
    with watcher.best_policy():
        assert model.report.score == 7 and not same_weights(model, unwatched)
    assert same_weights(weights(model), unwatched) and not hasattr(model, "report")


def test_baselines_take_only_legal_actions():
    space = gym.spaces.MultiDiscrete([3, 2], start=[5, 0])
    masks = np.array([[False, True, True, True, False]] * 50)
    assert {tuple(row) for row in RandomPolicy(space, 0).predict(np.zeros(50), action_masks=masks)[0]} == {(6, 0), (7, 0)}
    assert IdlePolicy(space, 0).predict(np.zeros(1), action_masks=masks[:1])[0].tolist() == [[6, 0]]
    assert IdlePolicy(gym.spaces.Box(np.float32([-1, 2]), 3), 0).predict(np.zeros(1))[0].tolist() == [[0, 2]]
