"""A3C as an SB3 algorithm: environments, callbacks, the logger and zips."""

import csv
import os
import sys
import threading
import time
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import IdentityEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecMonitor, VecNormalize

from sb3_extra import A3C
from sb3_extra.a3c.local_transport import REPORT_STEPS
from sb3_extra.fast.runtime import default_start_method
from tests import envs
from tests.a3c.helpers import Tagged, Watch, die
from tests.envs import RandomEnv, policy_for
from tests.reinforce.test_policies import CASES
from tests.reinforce.test_reinforce import BatchNormFeatures


def test_two_workers_learn_and_log_their_staleness(tmp_path):
    def until(watch):
        scores = [episode["r"] for episode in model.ep_info_buffer]
        return len(scores) == 30 and np.mean(scores) > 9 and len({step["env_indices"][0] for step in watch.steps}) == 2

    settings = {"gamma": 0.0, "n_steps": 16, "n_workers": 2, "stats_window_size": 30}
    model = A3C("MlpPolicy", lambda: IdentityEnv(3, ep_length=10), 0.003, seed=0, **settings)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    assert model.learn(20_000, Watch(until), 1).num_timesteps < 20_000
    assert evaluate_policy(model, model.get_env(), 3)[0] > 6
    rows = list(csv.DictReader((tmp_path / "progress.csv").open()))
    assert max(float(row["train/staleness_max"]) for row in rows) >= 1
    assert float(rows[-1]["rollout/ep_rew_mean"]) > float(rows[0]["rollout/ep_rew_mean"])


@pytest.mark.parametrize(("observation_space", "action_space", "settings"), CASES)
def test_every_space(observation_space, action_space, settings):
    env = RandomEnv(observation_space, action_space)  # It refuses an action outside its space.
    model = A3C(**{"policy": policy_for(observation_space), **settings}, env=env, n_workers=1, n_steps=6)
    before = model.policy.parameters_to_vector()
    assert not np.array_equal(model.learn(12).policy.parameters_to_vector(), before)
    assert action_space.contains(model.predict(env.reset()[0])[0])


@pytest.mark.parametrize(
    "env",
    [Tagged, Tagged(), make_vec_env(Tagged, 2), make_vec_env(Tagged, 4)],
    ids=["factory", "instance", "2 envs", "4 envs"],
)
def test_each_worker_is_a_process_with_its_own_episodes(env):
    watch = Watch(lambda watch: len(watch.pids) == 2)
    model = A3C("MlpPolicy", env, n_workers=2).learn(10**6, watch)
    assert model.num_timesteps == watch.n_calls * model.n_envs
    assert all(len(step[name]) == model.n_envs for step in watch.steps for name in ("dones", "infos", "new_obs", "actions"))
    observations = np.concatenate([step["new_obs"] for step in watch.steps])
    assert len(np.unique(observations, axis=0)) == len(observations)


def test_a_blocked_worker_holds_up_nobody(tmp_path):
    def wait_for_the_end():
        while not (tmp_path / "end").exists():
            time.sleep(0.01)

    def until(watch):
        return watch.num_timesteps >= 1000 and not (tmp_path / "end").touch()

    env, watch = DummyVecEnv([lambda: Tagged(mishap=wait_for_the_end, at=3), Tagged]), Watch(until)
    model = A3C("MlpPolicy", env, n_steps=20).learn(10**6, watch)
    assert Counter(np.concatenate([step["env_indices"] for step in watch.steps]).tolist()) == {1: 1000}
    assert model._n_updates >= 50


def test_workers_wait_for_a_slow_callback_and_its_policy_stands_still():
    def until(watch):
        before = model.policy.parameters_to_vector()
        time.sleep(1)
        assert np.array_equal(model.policy.parameters_to_vector(), before)
        # The report in hand, then one in each worker's pipe and one that it is holding back.
        assert model._mirror.store.version() * 8 <= 5 * REPORT_STEPS
        return True

    model = A3C("MlpPolicy", envs.Counter, n_workers=2, n_steps=8)
    assert model.learn(10**6, Watch(until)).num_timesteps == 1


def test_stock_callbacks(tmp_path):
    model = A3C("MlpPolicy", make_vec_env(envs.Counter, 2), n_steps=5, use_rms_prop=False)
    evaluation = callbacks.EvalCallback(make_vec_env(envs.Counter), eval_freq=50, best_model_save_path=tmp_path, verbose=0)
    model.learn(301, [evaluation, callbacks.CheckpointCallback(75, tmp_path)])
    assert model.num_timesteps == 302
    assert {info["l"] for info in model.ep_info_buffer} == {7} and len(model.ep_info_buffer) in (42, 43)
    assert evaluation.best_mean_reward == 7 and A3C.load(tmp_path / "best_model").num_timesteps == 100
    assert A3C.load(tmp_path / "rl_model_300_steps")._n_updates >= 60
    model.learn(10**6, callbacks.StopTrainingOnMaxEpisodes(5))
    assert 70 <= model.num_timesteps <= 84


def test_the_optimizer_is_shared_again_after_load(tmp_path):
    A3C("MlpPolicy", RandomEnv, n_workers=1, n_steps=5, use_rms_prop=False).learn(20).save(tmp_path / "agent")
    model = A3C.load(tmp_path / "agent", RandomEnv).learn(15, reset_num_timesteps=False)
    assert (model.num_timesteps, model._n_updates) == (35, 7)
    assert {state["step"].item() for state in model.policy.optimizer.state.values()} == {7}


def test_one_worker_repeats_with_a_seed_and_is_reseeded_at_each_call():
    def run(seed):
        model, watch = A3C("MlpPolicy", RandomEnv, n_workers=1, n_steps=10, seed=seed), Watch()
        model.learn(150, watch).learn(10, watch)
        assert not np.array_equal(watch.steps[0]["new_obs"], watch.steps[150]["new_obs"])
        return model.policy.parameters_to_vector()

    assert np.array_equal(run(0), run(0)) and not np.array_equal(run(0), run(1))


def test_schedules_and_set_parameters_reach_the_workers():
    def until(watch):
        if watch.num_timesteps == 700:  # The rate has been 0 for longer than a worker can run ahead.
            model.set_parameters({"policy": first}, exact_match=False)

    model = A3C("MlpPolicy", envs.Counter, learning_rate=lambda left: 0.01 * (left > 0.9), n_workers=1, n_steps=16)
    first, changed = {name: value.clone() for name, value in model.policy.state_dict().items()}, []
    spy = Watch(lambda _: changed.append(not th.equal(model.policy.value_net.bias, first["value_net.bias"])))
    model.learn(1100, [spy, Watch(until)])
    assert changed[698]
    assert all(th.equal(value, first[name]) for name, value in model.policy.named_parameters())
    assert model.policy.preprocess.count == pytest.approx(400, abs=16)


@pytest.mark.parametrize("n_steps", [1, 2])
def test_batch_norm_frozen_layers_and_a_batch_of_one(n_steps):
    kwargs = {"features_extractor_class": BatchNormFeatures}
    settings = {"normalize_advantage": True, "normalize_observations": False, "policy_kwargs": kwargs}
    model = A3C("MlpPolicy", envs.Counter, n_workers=1, n_steps=n_steps, **settings)
    frozen, trained = model.policy.action_net.weight.requires_grad_(False), model.policy.value_net.weight
    before = frozen.clone(), trained.clone()
    model.learn(20)
    assert th.equal(frozen, before[0]) and not th.equal(trained, before[1]) and trained.isfinite().all()
    norm = model.policy.features_extractor.norm
    assert (norm.num_batches_tracked, norm.running_mean > 3) == ((10, True) if n_steps == 2 else (0, False))
    assert kwargs == {"features_extractor_class": BatchNormFeatures}


def test_the_workers_statistics_reach_vec_normalize():
    model = A3C("MlpPolicy", env := VecNormalize(make_vec_env(envs.Counter)), n_steps=16).learn(32)
    assert model.get_env() is env and env.ret_rms.count == pytest.approx(32, abs=0.01) and env.obs_rms.mean > 10


def test_the_workers_statistics_reach_gymnasiums_wrappers():
    env = make_vec_env(lambda: gym.wrappers.NormalizeObservation(envs.Counter(length=99)), 2)
    A3C("MlpPolicy", env, n_workers=1, n_steps=8, shortcuts=False).learn(32)
    seen = [1, *np.repeat(np.arange(2, 19), 2)]  # The first reset is in the parent.
    for statistics in env.get_attr("obs_rms"):
        assert [statistics.count, *statistics.mean, *statistics.var] == pytest.approx([35, np.mean(seen), np.var(seen)], 1e-3)


def test_an_instance_of_the_users_has_one_worker_unless_more_are_asked_for():
    counts = [A3C("MlpPolicy", env)._count_workers() for env in (RandomEnv(), RandomEnv, gym.make("CartPole-v1"))]
    assert counts[0] == 1 and min(counts[1:]) > 1


@pytest.mark.parametrize(("env", "name"), [(envs.Counter, "length"), ("MountainCar-v0", "_max_episode_steps")])
def test_a_change_to_the_environment_reaches_the_workers_or_is_refused(env, name):
    model = A3C("MlpPolicy", env, n_workers=1, n_steps=6)
    model.get_env().env_method("set_wrapper_attr", name, 3)
    assert {episode["l"] for episode in model.learn(12).ep_info_buffer} == {3}
    with pytest.raises(RuntimeError, match="between two calls"):
        model.learn(12, Watch(lambda _: model.get_env().set_attr(name, 5)))
    model.get_env().set_attr(name, 5)


def test_settings_change_while_the_workers_run():
    def until(watch):
        model.n_steps = 2
        with pytest.raises(ValueError, match="between two calls"):
            model.n_workers = 2

    model = A3C("MlpPolicy", envs.Counter, n_workers=1, n_steps=8, shortcuts=False)
    assert model.learn(40, Watch(until))._n_updates == 3 + 8  # A worker is two reports ahead of the callbacks.


@pytest.mark.parametrize("whole", [True, False])
def test_monitor_files_are_written(whole, tmp_path):
    env = (
        VecMonitor(DummyVecEnv([envs.Counter] * 2), str(tmp_path))
        if whole
        else make_vec_env(envs.Counter, 2, monitor_dir=tmp_path)
    )
    model = A3C("MlpPolicy", env).learn(200)
    assert len(load_results(tmp_path)) >= len(model.ep_info_buffer) >= 27
    assert set(load_results(tmp_path)["l"]) == {7}


def test_a_subproc_vec_env_is_lent_and_returned():
    def until(watch):
        with pytest.raises(RuntimeError, match="workers are using"):
            env.get_attr("count")
        return len(watch.pids) == 2

    env = make_vec_env(Tagged, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    watch = Watch(until)
    # An answer that nobody reads, as a killed worker leaves one.
    watch._on_training_start = lambda: env.remotes[0].send(("reset", (None, None)))
    A3C("MlpPolicy", env).learn(10**6, watch)
    assert watch.pids == {process.pid for process in env.processes}
    assert min(env.get_attr("count")) > 0
    env.close()


def test_the_number_of_workers_must_fit_only_to_train(tmp_path):
    with pytest.raises(ValueError, match="`n_workers=2` doesn't fit a VecEnv of 3"):
        A3C("MlpPolicy", make_vec_env(RandomEnv, 3), n_workers=2)
    A3C("MlpPolicy", RandomEnv, n_workers=2).save(tmp_path / "agent")
    model = A3C.load(tmp_path / "agent", make_vec_env(RandomEnv, 1))
    with pytest.raises(ValueError, match="doesn't fit a VecEnv of 1"):
        model.learn(10)
    model.set_env(make_vec_env(RandomEnv, 4))
    assert model.learn(10).num_timesteps == 12


def test_an_unknown_wrapper_needs_one_worker():
    class Doubled(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            obs, rewards, dones, infos = self.venv.step_wait()
            return obs, 2 * rewards, dones, infos

    env = Doubled(make_vec_env(envs.Counter, 2))
    with pytest.raises(ValueError, match="can't divide a Doubled"):
        A3C("MlpPolicy", env)
    A3C("MlpPolicy", env, n_workers=1).learn(2, watch := Watch())
    assert watch.steps[0]["rewards"].tolist() == [2, 2]


def test_an_environment_that_cannot_be_pickled_is_explained():
    env = Tagged(mishap=die)
    env.handle = threading.Lock()
    with pytest.raises(ValueError, match="Pass an id or a function"):
        A3C("MlpPolicy", env, start_method="spawn").learn(10)


def test_a_machine_with_a_gpu_does_not_fork(monkeypatch):
    monkeypatch.setattr(th.accelerator, "is_available", lambda: True)
    assert default_start_method() == "spawn"


def test_a_worker_never_asks_for_the_gpu(monkeypatch):
    """On a machine that has one, torch's optimizers follow such a question with a call that starts CUDA."""
    parent = os.getpid()

    def ask(*_, **__):
        assert os.getpid() == parent

    for module, name in [(th.accelerator, "current_accelerator"), (th.cuda, "is_available"), (th.cuda, "_lazy_init")]:
        monkeypatch.setattr(module, name, ask)
    assert A3C("MlpPolicy", RandomEnv, n_workers=1, n_steps=4, start_method="fork").learn(8)._n_updates == 2


def test_without_ray_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match="pip install ray"):
        A3C("MlpPolicy", RandomEnv, backend="ray")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "rya"}, "Did you mean 'ray'"),
        ({"n_workers": 0}, "n_workers"),
        ({"n_steps": 0}, "n_steps"),
        ({"worker_timeout": 0}, "worker_timeout"),
        ({"start_method": "thread"}, "start_method"),
        ({"ray_address": "127.0.0.1:1"}, "no effect without"),
        ({"staleness_tolerance": 0}, "staleness_tolerance"),
        ({"cost_limit": 25}, "cost_limit.*SDAC"),
        ({"env": gym.make_vec("CartPole-v1", 2), "n_workers": 2}, "can't divide"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        A3C(**{"policy": "MlpPolicy", "env": RandomEnv, **settings})
