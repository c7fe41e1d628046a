import threading
from functools import partial

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_extra import A3C, REINFORCE
from sb3_extra.common.evaluation.baselines import IdlePolicy, RandomPolicy
from sb3_extra.common.evaluation.watcher import Watcher
from tests.envs import Counter, same_weights, tiny, weights
from tests.evaluation.scripted import Pays, Scripted, course

HEALTHY, COLLAPSING = course((0, -50), (0.5, 80)), course((0, -50), (0.4, 90), (0.6, 90), (0.7, -40))


def uncopyable(env):
    env.handle = threading.Lock()
    return env


def test_the_score_is_not_the_luckiest_evaluation():
    """The skill is 30 throughout, so all that a choice among the evaluations can pick is luck."""
    reports = [Scripted(lambda share: 30 + share / 1000, Pays(noise=200), seed, 200).learn().report for seed in range(6)]
    assert sum(report.low < 30 < report.high for report in reports) >= 5
    assert abs(np.mean([report.score for report in reports]) - 30) < 25
    assert all(max(each.score for each in report.history) > 100 for report in reports)


def test_a_poor_policy_with_a_lucky_evaluation_loses_the_play_off():
    class Flattering(Pays):
        """The episodes that every evaluation plays pay a poor policy far too much."""

        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.is_monitored = seed == 10_000
            return super().reset(seed=seed)

        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward + 500 * (self.is_monitored and action[0] == 10), *rest

    model = Scripted(lambda share: 10 if 0.3 < share < 0.32 else 70 * share, Flattering()).learn()
    assert max(each.score for each in model.report.history) == 510
    assert model.skill == model.report.score == 70


@pytest.mark.parametrize(
    ("script", "env", "kinds", "words"),
    [
        (HEALTHY, Pays(), [], "It scored 80 on 100 fresh episodes"),
        (HEALTHY, Pays(noise=20), [], "a random policy"),
        (HEALTHY, Pays(threshold=50), [], "solved"),
        (HEALTHY, Pays(factor=0), ["no_reward"], "every episode scored 0"),
        (lambda _: -55, Pays(noise=20), ["random"], "no better than a random policy"),
        (course((0, -50), (0.1, 0)), Pays(), ["idle"], "no better than doing nothing, at 0 against 0"),
        (course((0, -50), (1, 90)), Pays(noise=2), ["rising"], "still rising"),
        (COLLAPSING, Pays(noise=2), ["collapsed"], "collapsed"),
        (HEALTHY, uncopyable(Pays()), [], "It scored 80 on 20 training episodes"),
        (lambda _: -55, uncopyable(Pays(noise=20)), ["start"], "no better than its first episodes"),
        (COLLAPSING, uncopyable(Pays()), ["collapsed"], "from 90 at step 1,200 to -40"),
        (HEALTHY, DummyVecEnv([lambda: uncopyable(Pays())]), ["no_episodes"], "VecMonitor"),
        (HEALTHY, gym.wrappers.NormalizeReward(uncopyable(Pays())), ["no_episodes"], "inside any wrapper"),
        (HEALTHY, gym.wrappers.NormalizeReward(Pays()), [], "It scored 80 on"),
    ],
)
def test_each_failure_is_named_and_a_healthy_run_has_none(script, env, kinds, words, capsys):
    report = Scripted(script, env).learn().report
    assert list(report.findings) == kinds
    assert words in str(report) and capsys.readouterr().out.endswith(f"{report}\n")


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
    assert model.learn().report.score == 7 and len(model.report.history) == 2
    model.env.close()


@pytest.mark.parametrize("pool", [partial(SubprocVecEnv, start_method="fork"), gym.vector.AsyncVectorEnv])
def test_the_threshold_of_other_processes_is_found_whatever_their_wrappers_hold(pool):
    model = tiny(REINFORCE, pool([lambda: gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs, None)]))
    model.default_timesteps = 20
    assert model.learn().report.threshold == 475
    model.env.close()


def test_the_plot_shows_the_history_and_the_score(tmp_path):
    report = Scripted(HEALTHY, Pays(threshold=95), stride=200).learn().report
    figure = report.plot()
    curve, kept = (container[0] for container in figure.axes[0].containers)
    assert list(curve.get_ydata()) == [each.score for each in report.history] and list(kept.get_ydata()) == [80]
    figure.savefig(tmp_path / "report.png")
    assert plt.gcf() is figure
    plt.close(figure)


def test_a_watcher_leaves_any_sb3_model_as_training_left_it():
    def play(actor, episodes, seed):
        return evaluate_policy(actor, make_vec_env(Counter, seed=seed), episodes, return_episode_rewards=True)

    seen = []
    watcher = Watcher(play, 10, episodes=2, on_evaluation=lambda each, returns, *_: seen.append((each.steps, returns)))
    model, unwatched = (A2C("MlpPolicy", Counter(), seed=0).learn(30, callback) for callback in (watcher, None))
    assert seen == [(10, [7, 7]), (20, [7, 7]), (30, [7, 7])] and same_weights(model, unwatched)
    watcher.best = watcher.run.candidates[-1].policy
    with watcher.best_policy():
        assert model.report.score == 7 and not same_weights(model, unwatched)
    assert same_weights(weights(model), unwatched) and not hasattr(model, "report")


def test_baselines_take_only_legal_actions():
    space = gym.spaces.MultiDiscrete([3, 2], start=[5, 0])
    masks = np.array([[False, True, True, True, False]] * 50)
    assert {tuple(row) for row in RandomPolicy(space, 0).predict(np.zeros(50), action_masks=masks)[0]} == {(6, 0), (7, 0)}
    assert IdlePolicy(space, 0).predict(np.zeros(1), action_masks=masks[:1])[0].tolist() == [[6, 0]]
    assert IdlePolicy(gym.spaces.Box(np.float32([-1, 2]), 3), 0).predict(np.zeros(1))[0].tolist() == [[0, 2]]
