"""Environments whose returns are known in advance. Importing this registers them."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Dial(gym.Env):
    """Episodes of one step that pay ``pay`` whatever the action, so a search over ``env_kwargs`` has a known answer.

    :param luck: The spread of a bonus that the seed fixes.
    :param rise: Added to the reward at each step.
    :param fault: What goes wrong at the first step.
    :param gate: A step waits until this file exists, after noting its process in GATE.PID.
    """

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=0.0, luck=0.0, rise=0.0, fault="none", gate=None):
        self.pay, self.luck, self.rise, self.fault, self.gate = pay, luck, rise, fault, gate
        self.bonus = self.risen = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.bonus = self.luck * self.np_random.normal()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.gate and not os.path.exists(self.gate):
            Path(f"{self.gate}.{os.getpid()}").touch()
            while not os.path.exists(self.gate):
                time.sleep(0.05)
        if self.fault == "crash":
            raise KeyError("the simulator broke")
        if self.fault == "offline":
            raise ConnectionError("the simulator is offline")
        if self.fault == "hang":
            time.sleep(1000)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "exit":
            os._exit(0)
        self.risen += self.rise
        return np.zeros(1, np.float32), np.nan if self.fault == "nan" else self.pay + self.bonus + self.risen, True, False, {}


class Masked(gym.Env):
    """One action in five is legal, and the observation doesn't show which. Any other is an error."""

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(5)
    t = 0

    def action_masks(self):
        return np.arange(5) == self.t % 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_masks()[action], "an illegal action"
        self.t += 1
        return np.zeros(1, np.float32), 1.0, self.t == 4, False, {}


class Tools(gym.Env):
    """Nested observations with text in them, mixed actions, and a mask in the info that allows one tool."""

    observation_space = gym.spaces.Dict(
        note=gym.spaces.Text(4), parts=gym.spaces.Tuple([gym.spaces.Discrete(4), gym.spaces.Box(-1, 1, (1,))])
    )
    action_space = gym.spaces.Dict(tool=gym.spaces.Discrete(4), force=gym.spaces.Box(0, 1, (1,)))
    t = 0

    def _seen(self):
        return {"note": "go", "parts": (0, np.zeros(1, np.float32))}, {"action_mask": np.arange(4) == self.t}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._seen()

    def step(self, action):
        assert action["tool"] == self.t, "an illegal action"
        self.t += 1
        obs, info = self._seen()
        return obs, 1.0, self.t == 3, False, info | {"is_success": True}


class Hooked(Dial):
    """Calls ``hook`` with the number of steps that all such environments have taken."""

    hook, steps = None, 0

    def step(self, action):
        Hooked.steps += 1
        Hooked.hook(Hooked.steps)
        return super().step(action)


class Locked(Hooked):
    """Opens only with its password, and quotes any other."""

    def __init__(self, password, pay=0.0):
        if password != "Tr0ub4dor":
            raise ConnectionError(f"{password} is wrong")
        super().__init__(pay)


class Metered(Dial):
    """Pays the action, and has numbers of its own in the info."""

    def __init__(self, base_cost=0.0):
        super().__init__()
        self.base_cost = base_cost

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {"cost": self.base_cost, "speed": 7, "is_success": True}


def idle(observation):
    return 0


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


gym.register("Dial-v0", Dial)
gym.register("Hooked-v0", Hooked)
gym.register("Easy-v0", Dial, reward_threshold=-1)
gym.register("Locked-v0", Locked)
gym.register("Metered-v0", Metered)
gym.register("Tools-v0", Tools)
gym.register("Masked-v0", Masked)
