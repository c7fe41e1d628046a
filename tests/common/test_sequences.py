"""Replayed sequences, and the off-policy algorithms with memory."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.memory_tasks import Recall
from sb3_extra import DQN, SDAC, Rainbow, ResumeCallback, export, load, resume
from sb3_extra.buffers import PrioritizedReplayBuffer, Step, TransitionBuffer
from sb3_extra.buffers.sequences import sample_sequences
from sb3_extra.envs.dict_obs import map_obs
from tests.environments.test_masks import Strict
from tests.envs import DICT, IMAGE, VECTOR, RandomEnv, has_trained, same_weights, weights

SMALL = {"buffer_size": 200, "learning_starts": 16, "batch_size": 8, "train_freq": 8, "gradient_steps": 2, "device": "cpu"}


def with_memory(cls, env, policy="MlpLstmPolicy", **settings):
    sizes = {"sequence_length": 4, "burn_in": 2, "policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 4}, "seed": 0}
    return cls(policy, env, **SMALL | sizes | settings)


def labelled_buffer(cls, n_rows):
    """An observation is (episode, step in it), and so is the state stored with it. The reward names the position."""
    rng = np.random.default_rng(0)
    buffer = cls(60, spaces.Box(0, 999, (2,)), spaces.Discrete(2), "cpu", n_envs=2, n_steps=3, gamma=0.5)
    obs, n_episodes = np.array([[0, 0], [1, 0]], np.float32), 2
    for _ in range(n_rows):
        dones = rng.random(2) < 0.15
        buffer.add_step(Step(obs, obs + np.float32([0, 1]), np.zeros(2), np.zeros(2), dones, [{}, {}], memory=obs))
        obs = obs + np.float32([0, 1])
        for env in np.flatnonzero(dones):
            obs[env], n_episodes = (n_episodes, 0), n_episodes + 1
    return buffer


@pytest.mark.parametrize("n_rows", [1, 20, 47])
def test_each_item_follows_its_own_past_in_one_episode(n_rows):
    np.random.seed(0)
    buffer = labelled_buffer(PrioritizedReplayBuffer, n_rows)
    oldest = {tuple(obs) for obs in buffer.observations[buffer.pos if buffer.full else 0]}
    for _ in range(50):
        batch = buffer.on_device(sample_sequences(buffer, 11, 6, 4, 2, None))
        plain = buffer.transitions(batch.indices)
        for side, expected in ((batch.observations, plain.observations), (batch.next_observations, plain.next_observations)):
            assert side.observations.flatten(0, 1)[side.rows].equal(expected) and side.state.equal(side.observations[0])
            for step, column in zip(*np.divmod(side.rows.numpy(), len(side.state)), strict=True):
                past = side.observations[: step + 1, column]
                assert (past.diff(dim=0) == th.tensor([0, 1])).all()
                assert step >= 4 or past[0, 1] == 0 or tuple(past[0].tolist()) in oldest


@pytest.mark.parametrize("cls", [TransitionBuffer, PrioritizedReplayBuffer])
def test_transitions_are_as_likely_as_without_sequences(cls):
    np.random.seed(0)
    buffer, expected = labelled_buffer(cls, 47), np.ones(60)
    if cls is PrioritizedReplayBuffer:
        buffer.update_priorities(np.arange(60), np.random.random(60) ** 4)
        expected = buffer.priorities.ravel()
    items = sample_sequences(buffer, 120_000, 6, 2, 2, None).observations
    drawn = items.observations.reshape(-1, 2)[items.rows] @ [1000, 1]
    shares = (drawn[:, None] == buffer.observations.reshape(60, 2) @ [1000, 1]).mean(0)
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.0025)


@pytest.mark.parametrize("cls", [SDAC, Rainbow])
def test_replay_gives_the_features_that_acting_had(cls):
    model = with_memory(cls, make_vec_env(RandomEnv, 2), gradient_steps=0, normalize_observations=False)
    acted = {}

    def note(variables, _):
        features = model._collector.network_input.features
        acted.update({obs.tobytes(): row.clone() for obs, row in zip(model._last_obs, features, strict=True)})
        return True

    (batch,) = model.learn(96, note)._replay.sample(1, 32)
    replayed = model.policy.collecting_network.features_extractor(model.policy.preprocess(batch.observations))
    observations = batch.observations.observations.flatten(0, 1)[batch.observations.rows].numpy()
    th.testing.assert_close(replayed, th.stack([acted[obs.tobytes()] for obs in observations]))


@pytest.mark.parametrize("cls", [SDAC, Rainbow])
@pytest.mark.parametrize(("policy", "space"), [("Mlp", VECTOR), ("Cnn", IMAGE), ("MultiInput", DICT)])
def test_it_trains_alike_without_shortcuts_and_travels_in_a_safe_zip(cls, policy, space):
    def make(shortcuts):
        return with_memory(cls, make_vec_env(lambda: RandomEnv(space), 2), f"{policy}LstmPolicy", shortcuts=shortcuts)

    before = weights(model := make(True))
    model.learn(48).save(file := io.BytesIO())
    assert has_trained(model, before)
    th.testing.assert_close(weights(make(False).learn(48)), weights(model), atol=5e-4, rtol=1e-3)
    loaded, obs, states = load(file, allow_pickle=False), model.env.reset(), [None, None]
    for starts in ([1, 1], [0, 0], [0, 1]):
        results = [
            each.predict(obs, state, np.array(starts), True) for each, state in zip((model, loaded), states, strict=True)
        ]
        np.testing.assert_equal(*results)
        states = [state for _, state in results]
    fresh = model.predict(obs, deterministic=True)[1][0][0]
    assert (states[0][0][0, 1] == fresh[1]).all() and (states[0][0][0, 0] != fresh[0]).any()


@pytest.mark.parametrize("cls", [SDAC, Rainbow])
def test_resume_is_exact(cls, tmp_path):
    def crash(variables, _):
        if variables["self"].num_timesteps == 70:
            raise KeyError
        return True

    whole = with_memory(cls, RandomEnv()).learn(96)
    with pytest.raises(KeyError):
        with_memory(cls, RandomEnv()).learn(96, [ResumeCallback(tmp_path, every_steps=40), ConvertCallback(crash)])
    assert same_weights(resume(tmp_path, RandomEnv(), device="cpu"), whole)


@pytest.mark.parametrize(("cls", "suffix", "masks"), [(SDAC, ".onnx", None), (Rainbow, ".pt2", "info")])
def test_an_export_carries_the_state_as_predict_does(cls, suffix, masks, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = with_memory(cls, Strict() if masks else RandomEnv(VECTOR, VECTOR), action_masks=masks).learn(32)
    export(model, path := tmp_path / f"policy{suffix}")
    graph = th.export.load(path).module() if masks else onnxruntime.InferenceSession(path)
    state, carried, legal = None, np.zeros((3, 8), np.float32), ~np.eye(3, dtype=bool) if masks else None
    for _ in range(3):
        obs = batch_space(model.observation_space, 3).sample()
        expected, state = model.predict(obs, state, deterministic=True, action_masks=legal)
        if masks:
            action, carried = graph(map_obs(th.tensor, obs), th.tensor(legal), th.as_tensor(carried))
        else:
            action, carried = graph.run(["action", "next_state"], {"observation": obs, "state": carried})
        np.testing.assert_allclose(action, expected, atol=1e-5)
        np.testing.assert_allclose(carried, np.concatenate(state, 2)[0], atol=1e-5)


def test_a_cue_is_recalled():
    settings = {"learning_rate": 0.01, "batch_size": 32, "gradient_steps": 4, "target_update_interval": 50, "gamma": 0.5}
    model = with_memory(DQN, Recall(delay=3), **settings, exploration_final_eps=0.5).learn(800)
    assert evaluate_policy(model, make_vec_env(lambda: Recall(delay=3), 2), 30)[0] == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"policy": "MlpPolicy"}, "sequence_length. has no effect"),
        ({"burn_in": -1}, "burn_in"),
        ({"replay_buffer_class": HerReplayBuffer}, "replays sequences"),
        ({"policy_kwargs": {"share_features_extractor": False}}, "one memory"),
    ],
)
def test_what_cannot_work_is_refused_in_the_constructor(settings, words):
    with pytest.raises(ValueError, match=words):
        with_memory(SDAC, RandomEnv(), **settings)
