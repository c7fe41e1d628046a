"""The parts of the off-policy loop, and `predict` from recordings."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_extra import DQN, SDAC, Rainbow
from sb3_extra.fast.shortcuts import Shortcuts
from sb3_extra.saving.codec import is_plain
from sb3_extra.training.schedules import LinearDecay
from tests.common.test_sequences import with_memory
from tests.envs import VECTOR, Counter, RandomEnv, tiny

OBS = np.random.default_rng(0).uniform(-1, 1, (70, 3)).astype(np.float32)


@pytest.mark.parametrize("cls", [SDAC, Rainbow])
def test_settings_that_change_in_a_run_reach_the_returns_and_the_rate(cls):
    def change(variables, _):
        if (model := variables["self"]).num_timesteps == 27:
            model.gamma, model.n_steps, model.cut_returns, model.learning_rate = 0.5, 2, False, 0.125
        return True

    model = tiny(cls, Counter(length=1000), n_steps=4, shortcuts=False).learn(48, change)
    batch = model.replay_buffer.transitions(np.arange(40))
    assert (batch.discounts == 0.25).all() and (batch.rewards == 1.5).all()
    assert {group["lr"] for optimizer in model._optimizers() for group in optimizer.param_groups} == {0.125}


@pytest.mark.parametrize(
    ("most_steps", "expected"), [(None, [0.5, 0.0, 0.5, 0.0]), (20, [0.5, 0.0, 0.25, 0.0]), (5, [0.0, 0.0, 0.0, 0.0])]
)
def test_a_linear_decay_falls_over_each_call_and_ends_by_its_most_steps(most_steps, expected):
    rates, model = [], tiny(DQN, RandomEnv(), learning_rate=LinearDecay(1, 0, most_steps), learning_starts=0, train_freq=5)
    model.policy.optimizer.register_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"]))
    model.gradient_steps = 1
    model.learn(10).learn(10, reset_num_timesteps=False)
    assert rates == pytest.approx(expected)


def test_every_part_has_plain_state_that_a_zip_brings_back(tmp_path):
    model = with_memory(Rainbow, make_vec_env(RandomEnv, 2), shortcuts=False).learn(32)
    model.learn(16, reset_num_timesteps=False).save(tmp_path / "model")
    states = [
        {name: part.get_state() for name, part in each._parts().items()} for each in (model, Rainbow.load(tmp_path / "model"))
    ]
    assert is_plain(states[0]) and states[0]["collector"]["memory"].any() and states[0]["learner"]["remaining_at_start"] < 1
    np.testing.assert_equal(*states)


def test_a_buffers_file_runs_no_code_unless_it_is_trusted(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    model = tiny(DQN, RandomEnv(), learning_starts=99).learn(8)
    model.replay_buffer.note = Marker()
    model.save_replay_buffer(path := tmp_path / "buffer.pkl")
    with pytest.raises(ValueError, match="allow_pickle"):
        model.load_replay_buffer(path)
    assert not (tmp_path / "marker").exists()
    model.load_replay_buffer(path, allow_pickle=True)
    assert (tmp_path / "marker").exists() and model.replay_buffer.size() == 8


@pytest.mark.parametrize("acts_at_rollout_start", [False, True])
def test_recordings_are_checked_once_a_cycle_and_again_after_a_callback(acts_at_rollout_start, monkeypatch):
    class Early(BaseCallback):
        def _on_rollout_start(self): ...

        def _on_step(self):
            return True

    calls, check = [], Shortcuts.check
    monkeypatch.setattr(Shortcuts, "check", lambda *arguments: calls.append(None) or check(*arguments))
    model = tiny(DQN, RandomEnv(), learning_starts=0, train_freq=4, shortcuts=False)
    model.learn(20, Early() if acts_at_rollout_start else None)
    assert len(calls) == (10 if acts_at_rollout_start else 6)


@pytest.fixture(scope="module")
def untrained():
    return tiny(SDAC, RandomEnv(action_space=VECTOR))


def plain_actions(policy, obs):
    with th.no_grad():
        return policy.deterministic_action(th.as_tensor(obs)).numpy()


def test_predict_follows_new_weights_hooks_and_layers_and_leaves_a_copy_alone(untrained):
    first = untrained.predict(OBS[0], deterministic=True)[0]
    policy, seen = copy.deepcopy(untrained.policy), [first]
    network = policy.predicting_network
    layer = next(module for module in network.modules() if isinstance(module, th.nn.Linear))
    for change in (
        lambda: [th.nn.init.normal_(weight) for weight in network.parameters()],
        lambda: setattr(layer, "weight", th.nn.Parameter(th.randn_like(layer.weight))),
        lambda: layer.register_forward_hook(lambda _, __, output: -output),
    ):
        change()
        actions = policy.predict(OBS[0], deterministic=True)[0]
        np.testing.assert_allclose(actions, plain_actions(policy, OBS[:1])[0], atol=1e-5)
        assert not np.allclose(actions, seen[-1], atol=1e-4)
        seen.append(actions)
    for original in (untrained, pickle.loads(pickle.dumps(untrained.policy))):
        np.testing.assert_array_equal(original.predict(OBS[0], deterministic=True)[0], first)


def test_predict_gives_each_thread_and_any_batch_its_own_answer(untrained):
    expected = plain_actions(untrained.policy, OBS)
    with ThreadPoolExecutor(4) as pool:
        singly = list(pool.map(lambda obs: untrained.predict(obs, deterministic=True)[0], OBS))
    for actions in (
        singly,
        untrained.predict(OBS, deterministic=True)[0],
        untrained.predict(OBS[::-1], None, None, True)[0][::-1],
    ):
        np.testing.assert_allclose(actions, expected, atol=1e-5)
