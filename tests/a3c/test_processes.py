"""Failures, signals and start methods. Nothing may hang, and nothing may be left behind."""

import gc
import os
import signal
import sys
import traceback

import numpy as np
import psutil
import pytest
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_extra import A3C
from sb3_extra.a3c import WorkerError
from sb3_extra.envs.finite import NonFiniteError
from tests.a3c.helpers import Tagged, Watch, die, fail, hang, is_running, script, wait_until_ended
from tests.envs import Poisoned, RandomEnv

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="They fork, signal process groups and read /proc.")


def shared_memory(pid=None):
    return {region.path for region in psutil.Process(pid).memory_maps() if region.path.startswith("/dev/shm/torch")}


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_a_stop_leaves_no_shared_memory_or_open_file():
    gc.collect()
    before, during, n_files = shared_memory(), set(), psutil.Process().num_fds()
    model = A3C("MlpPolicy", Tagged, n_workers=2)
    model.learn(10**6, Watch(lambda _: not during.update(shared_memory())))
    assert during > before
    assert shared_memory() == before and psutil.Process().num_fds() == n_files


def test_an_exception_arrives_with_its_traceback_and_training_can_go_on():
    model = A3C("MlpPolicy", DummyVecEnv([Tagged, lambda: Tagged(mishap=fail, at=200)]))
    with pytest.raises(KeyError, match="the simulator broke") as caught:
        model.learn(10**6, Watch())
    shown = "".join(traceback.format_exception(caught.value))
    assert "A3C worker 1 failed" in shown and "in fail\n" in shown
    assert model._n_updates > 0
    assert model.learn(20).num_timesteps == 20


def test_an_exception_that_cannot_be_rebuilt_or_an_exit_arrives_too():
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def raise_awkward():
        raise Awkward("this", "that")

    for mishap, message in [(raise_awkward, "Awkward: this and that"), (sys.exit, "SystemExit")]:
        with pytest.raises(WorkerError, match=message):
            A3C("MlpPolicy", Tagged(mishap=mishap), n_workers=1).learn(10)


def test_a_nan_names_its_environment_and_spoils_nothing():
    model = A3C("MlpPolicy", DummyVecEnv([RandomEnv, lambda: Poisoned(RandomEnv(), 150, "observation")]))
    with pytest.raises(NonFiniteError, match="Environment 1 returned a NaN"):
        model.learn(10**6, Watch())
    assert np.isfinite(model.policy.parameters_to_vector()).all()


def test_a_killed_worker_is_replaced():
    killed = []

    def until(watch):
        if len(watch.pids) == 2 and not killed:
            killed.append(min(watch.pids))
            os.kill(killed[0], signal.SIGKILL)
        return len(watch.pids) == 3

    with pytest.warns(UserWarning, match="exit code -9. Starting replacement 1 of 3"):
        A3C("MlpPolicy", Tagged, n_workers=2).learn(10**6, watch := Watch(until))
    assert len(watch.pids) == 3


@pytest.mark.parametrize(("mishap", "timeout", "reason"), [(die, None, "exit code -9"), (hang, 0.3, "was silent")])
def test_replacements_are_bounded(mishap, timeout, reason):
    model = A3C("MlpPolicy", Tagged(mishap=mishap), n_workers=1, max_restarts=2, worker_timeout=timeout)
    with (
        pytest.warns(UserWarning, match="replacement") as warned,
        pytest.raises(WorkerError, match=f"{reason}.*max_restarts=2"),
    ):
        model.learn(100)
    assert len(warned) == 2


def test_an_error_in_a_callback_ends_even_a_stuck_worker(monkeypatch):
    monkeypatch.setattr("sb3_extra.a3c.local_transport.GRACE_SECONDS", 0.2)
    with pytest.raises(KeyError):
        A3C("MlpPolicy", DummyVecEnv([Tagged, lambda: Tagged(mishap=hang)])).learn(10**6, Watch(lambda _: fail()))


SIGNALLED = """
import os, signal
from stable_baselines3.common.vec_env import DummyVecEnv
from sb3_extra import A3C
from tests.a3c.helpers import Tagged, Watch, hang

def announce(watch):
    if watch.n_calls == 1:
        print("running")

# A shell starts its background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
# A checkpointing callback catches the signal, and needs the workers for a little longer.
caught = []
signal.signal(signal.SIGTERM, lambda *_: caught.append(model.num_timesteps))
model = A3C("MlpPolicy", Tagged, n_workers=2, max_restarts=0)
model.learn(10**9, [Watch(announce), Watch(lambda watch: caught and watch.num_timesteps > caught[0] + 1000)])
print("stopped")
try:
    model.learn(10**9, Watch(announce))
except KeyboardInterrupt:
    model.save("agent")
    print("interrupted")
env = DummyVecEnv([Tagged, lambda: Tagged(mishap=hang)])
A3C("MlpPolicy", env).learn(10**9, Watch(announce))
"""


def test_sigterm_and_ctrl_c_to_the_group_and_the_parents_death(tmp_path):
    with script(tmp_path / "train.py", SIGNALLED) as process:
        for number, answer in [(signal.SIGTERM, "stopped\n"), (signal.SIGINT, "interrupted\n"), (signal.SIGKILL, None)]:
            assert process.stdout.readline() == "running\n"
            workers, regions = [child.pid for child in psutil.Process(process.pid).children()], shared_memory(process.pid)
            assert len(workers) == 2 and regions
            if answer is None:
                process.kill()
                wait_until_ended(workers)
            else:
                os.killpg(process.pid, number)
                assert process.stdout.readline() == answer
            assert not any(map(is_running, workers))
            assert not any(os.path.exists(region.removesuffix(" (deleted)")) for region in regions)
    assert A3C.load(tmp_path / "agent")._n_updates > 0


UNGUARDED = """
import gymnasium as gym, torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from sb3_extra import A3C
from tests.envs import IMAGE, Counter, RandomEnv

print("script")

class Mine(Counter):
    pass

gym.register("Mine-v0", Mine)
print(A3C("MlpPolicy", "Mine-v0", n_workers=1, n_steps=5, start_method="spawn").learn(20)._n_updates)
env = VecNormalize(VecFrameStack(make_vec_env(Mine, 2, monitor_dir="logs"), 2))
print(A3C("MlpPolicy", env, n_workers=1, n_steps=7, start_method="spawn").learn(28)._n_updates, round(env.ret_rms.count))

# A forked process hangs if it enters the OpenMP pool that its parent has used.
th.set_num_threads(2)
th.nn.Conv2d(8, 8, 3)(th.ones(8, 8, 64, 64)).exp().sum().backward()
model = A3C("CnnPolicy", RandomEnv(IMAGE), n_workers=1, n_steps=64, start_method="fork", max_restarts=0, worker_timeout=100)
print(model.learn(64)._n_updates, th.get_num_threads())
"""


@pytest.mark.slow
def test_spawn_needs_no_main_guard_and_fork_survives_openmp(tmp_path):
    with script(tmp_path / "train.py", UNGUARDED, OMP_NUM_THREADS=None) as process:
        assert process.stdout.read().splitlines() == ["script", "4", "2 28", "1 2"]
    assert len(load_results(tmp_path / "logs")) == 4
