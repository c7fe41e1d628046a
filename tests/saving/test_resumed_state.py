"""What callbacks and shared objects held comes back, what ``resume`` is given counts, and otherwise the user is told."""

import collections
import threading
import types
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.noise import NormalActionNoise

from sb3_extra import DQN, SDAC, ResumeCallback, resume
from tests.envs import Counter, RandomEnv, same_weights
from tests.saving.helpers import tiny
from tests.saving.test_resume import Crash, Forgetful, crashed


def crash(model, folder, *others):
    """The newest checkpoint is that of step 40, and 24 steps are left."""
    return crashed(model, folder, 64, 50, others)


class Notes(BaseCallback):
    def __init__(self, level=0, name="old", seen=None):
        super().__init__()
        self.level, self.name, self.file_name, self.seen = level, name, f"{name}.csv", [] if seen is None else seen
        self.notes, self.headers = None, {"Authorization": f"Bearer {name}"}

    def _on_training_start(self):
        self.rollouts, self.network = 0, self.model.q_net

    def _on_rollout_start(self):
        self.rollouts += 1

    def _on_step(self):
        self.seen.append(self.num_timesteps)
        if self.num_timesteps == 3:
            self.level += 1
            self.stage, self.notes = "late", [{1}, collections.Counter("aab"), types.SimpleNamespace(a=None), th.ones(())]
        return True


@pytest.mark.parametrize("writer_first", [True, False])
def test_a_callback_gets_back_all_that_changed_and_keeps_its_new_settings(writer_first, tmp_path):
    with pytest.raises(ZeroDivisionError):
        callbacks = [ResumeCallback(tmp_path, every_steps=40), Notes(), Crash(50)]
        tiny(DQN, RandomEnv()).learn(64, callbacks if writer_first else callbacks[::-1])
    notes = Notes(name="new", seen=(seen := []))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = resume(tmp_path, callback=[ResumeCallback(tmp_path), notes][:: 1 if writer_first else -1])
    assert (notes.level, notes.stage, notes.rollouts, notes.n_calls, seen) == (1, "late", 8, 64, list(range(1, 65)))
    assert notes.notes == [{1}, {"a": 2, "b": 1}, types.SimpleNamespace(a=None), 1]
    assert (notes.name, notes.file_name) == ("new", "new.csv") and notes.network is model.q_net
    assert notes.headers == {"Authorization": "Bearer new"}


def test_what_can_not_come_back_is_named(tmp_path):
    notes = Notes()
    notes.lock = threading.Lock()
    crash(tiny(DQN, RandomEnv()), tmp_path, notes)
    with pytest.warns(UserWarning, match="didn't get.*`Notes.seen`"):
        resume(tmp_path)


START = np.zeros(1)


class Steered(Counter):
    def __init__(self, config, length=1000):
        super().__init__(length=length)
        self.config, self.travelled, self.levels = config, START, []

    def reset(self, **kwargs):
        self.travelled = START.copy()
        return super().reset(**kwargs)

    def step(self, action):
        self.travelled += 1
        self.levels.append(int(self.config.plan["level"][0]))
        return super().step(action)


def steered():
    """An environment, and a callback that steers it by an array which lies deep inside it."""
    level = np.zeros(1)

    def promote(*_):
        level[:] += 1
        return True

    return Steered(types.SimpleNamespace(plan={"level": level})), ConvertCallback(promote)


def test_a_shared_object_stays_shared_and_a_constant_stays_constant(tmp_path):
    env, promote = steered()
    crash(tiny(DQN, env), tmp_path, promote)
    env, promote = steered()
    resume(tmp_path, env, promote)
    assert env.levels == list(range(64)) and env.travelled == 64 and START == 0


def test_a_rebuilt_environment_says_what_it_no_longer_shares(tmp_path):
    env = steered()[0]
    crash(tiny(DQN, env), tmp_path, Notes(seen=env.levels))
    with pytest.raises(ValueError, match=r"shares `Notes.seen`.*env="):
        resume(tmp_path, callback=Notes())


def test_wrappers_keep_their_statistics_around_a_simulator_that_starts_anew(tmp_path):
    crash(tiny(DQN, gym.wrappers.NormalizeObservation(Forgetful())), tmp_path)
    with pytest.warns(UserWarning, match="New episodes start.*Forgetful"):
        resume(tmp_path, env := gym.wrappers.NormalizeObservation(Forgetful()))
    assert round(env.obs_rms.count) == 64 + 2


def test_a_rebuilt_simulator_keeps_a_change_that_was_made_to_it(tmp_path):
    env = Forgetful()
    env.length = 11
    assert resume(crash(tiny(DQN, env), tmp_path)).env.get_attr("length") == [11]


def test_an_argument_of_the_environment_is_not_overruled_in_silence(tmp_path):
    crash(tiny(DQN, Counter(length=7)), tmp_path)
    with pytest.raises(ValueError, match="`length` at 9 in its Counter, and the run's had 7"):
        resume(tmp_path, Counter(length=9))


class Levelled(Counter):
    def __init__(self, level=0):
        super().__init__()
        self.level = level

    def step(self, action):
        self.level = 1
        return super().step(action)


def test_an_argument_that_the_run_has_changed_is_state_over_several_resumes(tmp_path):
    crashed(tiny(DQN, Levelled()), tmp_path, 128, 50)
    with pytest.raises(ZeroDivisionError):
        resume(tmp_path, Levelled(), Crash(90))
    assert resume(tmp_path, Levelled()).num_timesteps == 128


def test_a_new_seed_gives_another_run(tmp_path):
    runs = [resume(crash(tiny(DQN, RandomEnv()), tmp_path / str(index)), seed=seed) for index, seed in enumerate((1, 1, 2))]
    assert same_weights(runs[0], runs[1]) and not same_weights(runs[0], runs[2])


def test_new_action_noise_is_used(tmp_path):
    crash(tiny(SDAC, gym.make("Pendulum-v1"), action_noise=NormalActionNoise(np.zeros(1), np.ones(1))), tmp_path)
    with pytest.raises(ValueError, match="allow_pickle"):
        resume(tmp_path, allow_pickle=False)
    assert resume(tmp_path, action_noise=NormalActionNoise(np.full(1, 5), np.zeros(1))).action_noise() == 5


@pytest.mark.parametrize(("size", "oldest"), [(1000, 1), (30, 35)])
def test_the_buffer_follows_new_settings(size, oldest, tmp_path):
    crash(tiny(DQN, Counter(length=1000), buffer_size=50, prioritized_replay=True), tmp_path)
    buffer = resume(tmp_path, buffer_size=size, priority_alpha=0.0).replay_buffer
    assert (buffer.buffer_size, buffer.alpha, buffer.observations[: buffer.size()].min()) == (size, 0, oldest)
    assert (buffer.priorities[: buffer.size()] == 1).all()


def test_a_loaded_buffer_does_not_overrule_buffer_size_in_silence(tmp_path):
    tiny(DQN, Counter(), buffer_size=50).learn(40).save_replay_buffer(path := tmp_path / "buffer")
    large, small = (tiny(DQN, Counter(), buffer_size=size) for size in (80, 10))
    large.load_replay_buffer(path)
    with pytest.warns(UserWarning, match="`buffer_size` is 10, but all 40"):
        small.load_replay_buffer(path)
    assert (large.replay_buffer.buffer_size, large.replay_buffer.size(), small.replay_buffer.size()) == (80, 40, 40)


@pytest.mark.parametrize("order", [1, -1])
def test_an_episode_goes_on_whether_or_not_rl_zoo_has_replaced_the_time_limit(order, tmp_path):
    from rl_zoo3.gym_patches import PatchedTimeLimit

    before, after = (PatchedTimeLimit.__base__, PatchedTimeLimit)[::order]
    crash(tiny(DQN, before(Counter(length=1000), 1000)), tmp_path)
    assert resume(tmp_path, after(Counter(length=1000), 1000)).replay_buffer.observations.max() == 64
