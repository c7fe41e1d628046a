import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_extra import A3C, DQN, REINFORCE, SDAC, Rainbow, ResumeCallback, load, resume
from sb3_extra.checkpoint.env_state import EnvWatch
from sb3_extra.checkpoint.folder import checkpoints
from tests.dqn.test_masks import Masked
from tests.envs import IMAGE, Counter, RandomEnv, same_weights
from tests.saving.helpers import tiny

FALLING = LinearSchedule(1e-2, 0, 1)
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


class Crash(BaseCallback):
    def __init__(self, step, signal_number=None):
        super().__init__()
        self.step, self.signal_number = step, signal_number

    def _on_step(self):
        if self.num_timesteps >= self.step and not self.signal_number:
            raise ZeroDivisionError
        if self.num_timesteps == self.step:
            signal.raise_signal(self.signal_number)
        return True


def crashed(model, folder, steps=200, at=150, others=()):
    with pytest.raises(ZeroDivisionError):
        model.learn(steps, [ResumeCallback(folder, every_steps=40), Crash(at), *others])
    for scramble in (random.seed, np.random.seed):
        scramble(99)
    return folder


RUNS = {
    "sdac": (SDAC, lambda: VecNormalize(make_vec_env("Pendulum-v1", 2)), {"prioritized_replay": True, "shortcuts": True}),
    "sdac with noise": (
        SDAC,
        lambda: gym.make("Pendulum-v1"),
        {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))},
    ),
    "sdac with hindsight": (SDAC, lambda: BitFlippingEnv(4), {"replay_buffer_class": HerReplayBuffer}),
    "dqn": (DQN, lambda: gym.make("CartPole-v1"), {"exploration_fraction": 0.9, "target_update_interval": 30}),
    "rainbow on frames": (Rainbow, lambda: VecFrameStack(make_vec_env(lambda: RandomEnv(IMAGE), 2), 3), {"buffer_size": 90}),
    "rainbow with masks": (Rainbow, Masked, {"burst_rate": 0.5}),
    "noisy rainbow": (Rainbow, RandomEnv, {"noisy": True, "shortcuts": True}),
    "reinforce": (REINFORCE, lambda: VecNormalize(make_vec_env(RandomEnv, 2)), {}),
}


@pytest.mark.parametrize("run", RUNS)
def test_a_resumed_run_ends_bit_identical(run, tmp_path):
    cls, make_env, settings = RUNS[run]
    whole = tiny(cls, make_env(), learning_rate=FALLING, **settings).learn(200)
    crashed(tiny(cls, make_env(), learning_rate=FALLING, **settings), tmp_path / "crashed")
    for name, env in (("given", make_env()), ("rebuilt", None)):
        resumed = resume(shutil.copytree(tmp_path / "crashed", tmp_path / name), env)
        assert same_weights(resumed, whole) and resumed.num_timesteps == whole.num_timesteps, name
        assert [episode["r"] for episode in resumed.ep_info_buffer] == [episode["r"] for episode in whole.ep_info_buffer]
        assert len(os.listdir(tmp_path / name)) == 3


def test_learn_without_a_step_count_keeps_its_best_policy_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(SDAC, "default_timesteps", 200)
    whole = tiny(SDAC, RandomEnv()).learn()
    assert same_weights(resume(crashed(tiny(SDAC, RandomEnv()), tmp_path, steps=None)), whole)
    with pytest.warns(UserWarning, match="had finished"):
        assert same_weights(resume(tmp_path), whole)


def test_callbacks_get_their_progress_back_and_keep_their_new_settings(tmp_path):
    first = EvalCallback(make_vec_env(Counter), eval_freq=50, n_eval_episodes=1, log_path=tmp_path / "old", verbose=0)
    crashed(tiny(SDAC, Counter()), tmp_path / "run", others=[first])
    second = EvalCallback(
        make_vec_env(lambda: Counter(length=2)), eval_freq=50, n_eval_episodes=1, log_path=tmp_path / "new", verbose=0
    )
    resume(tmp_path / "run", Counter(), second)
    assert (second.best_mean_reward, second.last_mean_reward) == (7, 2)
    assert np.load(tmp_path / "new/evaluations.npz")["timesteps"].tolist() == [50, 100, 150, 200]


class Forgetful(Counter, gym.utils.EzPickle):
    """Like Box2D's environments, it holds a handle, and pickles without an error by dropping its state."""

    def __init__(self):
        Counter.__init__(self, length=1000)
        gym.utils.EzPickle.__init__(self)
        self.handle = threading.Lock()


@pytest.mark.parametrize("given_env", [True, False])
def test_without_a_true_copy_a_new_episode_starts_and_the_schedules_go_on(given_env, tmp_path):
    crashed(tiny(DQN, Forgetful(), n_steps=3, gamma=1.0, exploration_fraction=1.0), tmp_path)
    rates = []
    model = resume(
        tmp_path, Forgetful() if given_env else None, lambda names, _: rates.append(names["self"].exploration_rate) or True
    )
    assert rates == pytest.approx([1 - 0.95 * step / 200 for step in range(120, 200)])
    batch = model.replay_buffer.transitions(np.arange(200))
    assert batch.observations[120] == (1 if given_env else 122) and (batch.next_observations - batch.observations).equal(
        batch.rewards
    )


def test_a_copy_is_checked_all_the_way_down():
    env = Counter()
    vector = make_vec_env(lambda: env)
    assert EnvWatch(vector).state(vector).is_exact
    env.simulator = Forgetful()
    env.simulator.count = 5
    assert not EnvWatch(vector).state(vector).is_exact


@pytest.mark.parametrize(("package", "name", "exact"), [("Box2D", "LunarLander-v3", False), ("mujoco", "Hopper-v5", True)])
def test_real_simulators(package, name, exact, tmp_path):
    pytest.importorskip(package)
    resumed = resume(crashed(tiny(SDAC, gym.make(name)), tmp_path))
    assert resumed.num_timesteps == 200 and same_weights(resumed, tiny(SDAC, gym.make(name)).learn(200)) == exact


def test_a3c_goes_on_with_its_schedule(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_extra.a3c.local_transport.REPORT_STEPS", 16)  # One report must not hold the whole run.
    crashed(tiny(A3C, make_vec_env(RandomEnv, 2), learning_rate=FALLING), tmp_path)
    saved, seen = load(checkpoints(tmp_path)[-1] / "model.zip"), []
    model = resume(tmp_path, None, lambda names, _: seen.append(names["self"]._current_progress_remaining) or True)
    # Where a checkpoint falls depends on how the workers' reports arrive.
    assert saved.num_timesteps > 0 and len(seen) == (200 - saved.num_timesteps) // 2
    assert max(seen) <= 1 - saved.num_timesteps / 200 + 1e-9
    assert model.num_timesteps == 200 and not same_weights(model, saved)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_gets_a_checkpoint_first(number, error, tmp_path):
    handler = signal.getsignal(number)
    with pytest.raises(error):
        tiny(Rainbow, RandomEnv()).learn(200, [ResumeCallback(tmp_path), Crash(61, number)])
    assert checkpoints(tmp_path)[-1].name.endswith("step-64") and signal.getsignal(number) is handler
    assert same_weights(resume(tmp_path), tiny(Rainbow, RandomEnv()).learn(200))


@needs_fork
@pytest.mark.parametrize("cls", [SDAC, Rainbow, REINFORCE])
def test_real_kills_at_random_moments(cls, tmp_path):
    def work():
        # Slow steps and frequent checkpoints, so that kills land both in training and in writing.
        def pace(*_):
            started.set()
            time.sleep(0.002)
            return True

        if checkpoints(tmp_path):
            resume(tmp_path, callback=pace)
        else:
            tiny(cls, RandomEnv(), learning_rate=FALLING).learn(
                600, [ResumeCallback(tmp_path, every_steps=8), ConvertCallback(pace)]
            )

    whole, context, moments = (
        tiny(cls, RandomEnv(), learning_rate=FALLING).learn(600),
        multiprocessing.get_context("fork"),
        random.Random(0),
    )
    for _ in range(8):
        started = context.Event()
        process = context.Process(target=work)
        process.start()
        assert started.wait(120)
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert same_weights(resume(tmp_path, callback=ResumeCallback(tmp_path)), whole)
    assert len(os.listdir(tmp_path)) <= 3


@needs_fork
def test_a_signal_that_also_ends_subprocess_workers_gets_a_checkpoint(tmp_path):
    def make_env():
        return make_vec_env(Counter, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})

    def preempt(*_):
        if model.num_timesteps == 42:
            signal.raise_signal(signal.SIGTERM)
            for process in model.env.processes:
                process.terminate()
                process.join()
        return True

    model = tiny(SDAC, make_env(), gamma=1.0)
    with pytest.raises(SystemExit):
        model.learn(80, [ResumeCallback(tmp_path), ConvertCallback(preempt)])
    assert checkpoints(tmp_path)[-1].name.endswith("step-42")
    with pytest.raises(ValueError, match="pass it as `env=`"):
        resume(tmp_path)
    with contextlib.closing(make_env()) as env:
        batch = resume(tmp_path, env).replay_buffer.transitions(np.arange(80))
    assert (batch.next_observations - batch.observations).equal(batch.rewards)


def test_a_failed_checkpoint_is_absent_and_the_earlier_one_stays(tmp_path):
    model = tiny(SDAC, RandomEnv()).learn(16, ResumeCallback(tmp_path, keep=1))
    before, model.replay_buffer.lock = os.listdir(tmp_path), threading.Lock()
    with pytest.raises(TypeError):
        model.learn(16, ResumeCallback(tmp_path, keep=1))
    assert os.listdir(tmp_path) == before


def test_a_checkpoint_neither_copies_the_buffer_nor_writes_its_empty_part(tmp_path):
    space = spaces.Box(0, 1, (5000,), np.float32)
    model = tiny(DQN, RandomEnv(space), buffer_size=20_000, learning_starts=9999, policy_kwargs={"net_arch": []})
    model.replay_buffer.pos = 2000  # 80 MB of the 800.
    tracemalloc.start()
    model.learn(0, ResumeCallback(tmp_path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6 and 80e6 < (checkpoints(tmp_path)[0] / "replay_buffer.pkl").stat().st_size < 81e6


def test_mistakes_are_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        resume(tmp_path)
    with pytest.raises(TypeError, match="CheckpointCallback"):
        PPO("MlpPolicy", RandomEnv()).learn(1, ResumeCallback(tmp_path))
    crashed(tiny(SDAC, VecNormalize(make_vec_env(RandomEnv))), tmp_path)
    before = os.listdir(tmp_path)
    with pytest.raises(FileExistsError, match=r"another run.*resume"):
        tiny(SDAC, RandomEnv()).learn(8, ResumeCallback(tmp_path))
    with pytest.raises(ValueError, match=r"is made of.*ClipReward.*Make it as it was"):
        resume(tmp_path, gym.wrappers.ClipReward(RandomEnv(), 0, 1))
    assert os.listdir(tmp_path) == before
