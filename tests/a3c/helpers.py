import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import psutil
from stable_baselines3.common.callbacks import BaseCallback

from tests.envs import RandomEnv

ROOT = Path(__file__).parents[2]


class Tagged(gym.Wrapper):
    """Puts its process's id in every info, and calls ``mishap`` at step ``at``."""

    def __init__(self, env=None, mishap=None, at=None):
        super().__init__(RandomEnv() if env is None else env)
        self.mishap, self.at, self.count = mishap, at, 0

    def step(self, action):
        self.count += 1
        if self.mishap is not None and self.at in (None, self.count):
            self.mishap()
        *result, info = self.env.step(action)
        return *result, info | {"pid": os.getpid()}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(1000)


def fail():
    raise KeyError("the simulator broke")


class Watch(BaseCallback):
    """Keeps the locals of each step, and goes on until ``until(self)``."""

    def __init__(self, until=lambda watch: False):
        super().__init__()
        self.until, self.steps, self.pids, self.deadline = until, [], set(), time.monotonic() + 240

    def _on_rollout_start(self):
        assert time.monotonic() < self.deadline, "The awaited event never came."

    def _on_step(self):
        self.steps.append(dict(self.locals))
        self.pids |= {info["pid"] for info in self.locals["infos"] if "pid" in info}
        return not self.until(self)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_ended(pids, seconds=60):
    deadline = time.monotonic() + seconds
    while (left := [pid for pid in pids if is_running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left


@contextlib.contextmanager
def script(path, source, **environment):
    """Run a user's script in a process group of its own, as a shell would. A value of None unsets a variable."""
    path.write_text(source)
    env = {key: value for key, value in (os.environ | {"PYTHONPATH": str(ROOT)} | environment).items() if value is not None}
    command = [sys.executable, "-u", path]
    with subprocess.Popen(
        command, cwd=path.parent, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
