"""Our buffers against a list of transitions."""

import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_extra import DQN, PrioritizedReplayBuffer
from sb3_extra.buffers import Step, TransitionBuffer
from sb3_extra.buffers.frames import FrameView
from sb3_extra.buffers.packing import dump_buffer
from sb3_extra.buffers.sum_tree import SumTree
from sb3_extra.buffers.tools import all_transitions, transfer
from sb3_extra.envs.dict_obs import by_key
from tests.envs import IMAGE, VECTOR, RandomEnv, tiny

seeds = st.integers(0, 2**31)


def fill(buffer, n_rows, seed=0):
    """Add random steps and return them. The action is the step's number."""
    rng, history, n_envs = np.random.default_rng(seed), [], buffer.n_envs
    for row in range(n_rows):
        obs, next_obs = rng.normal(size=(2, n_envs, 3)).astype(np.float32)
        if isinstance(buffer.observation_space, spaces.Dict):
            obs, next_obs = {"a": obs}, {"a": next_obs}
        done = rng.random(n_envs) < 0.25
        infos = [{"TimeLimit.truncated": bool(ended and rng.random() < 0.5)} for ended in done]
        history.append((obs, next_obs, row * n_envs + np.arange(n_envs), rng.normal(size=n_envs), done, infos))
        buffer.add(*history[-1])
    return history


def check_against(history, buffer):
    """Every stored n-step transition is what a walk through the history gives."""
    for start in range(max(len(history) - buffer.buffer_size, 0), len(history)):
        for env in range(buffer.n_envs):
            total, discount = 0.0, 1.0
            for _, next_obs, _, reward, done, infos in history[start : start + buffer.n_steps]:  # noqa: B007
                total, discount = total + discount * reward[env], discount * buffer.gamma
                if done[env]:
                    break
            batch = buffer.transitions(np.array([start % buffer.buffer_size * buffer.n_envs + env]))
            for actual, expected in ((batch.observations, history[start][0]), (batch.next_observations, next_obs)):
                for key, part in by_key(actual).items():
                    np.testing.assert_array_equal(part[0], by_key(expected)[key][env].reshape(part[0].shape))
            terminated = done[env] and not infos[env]["TimeLimit.truncated"]
            assert batch.actions.item() == history[start][2][env]
            assert batch.rewards.item() == pytest.approx(total, abs=1e-5)
            assert batch.bootstrap_discounts(buffer.gamma).item() == pytest.approx(discount * (not terminated))


@given(seeds, st.integers(1, 3), st.integers(1, 9), st.integers(1, 25), st.booleans(), st.booleans())
def test_n_step_returns(seed, n_envs, n_steps, n_rows, is_dict, shared):
    space = spaces.Dict(a=VECTOR) if is_dict else VECTOR
    buffer = TransitionBuffer(8 * n_envs, space, spaces.Discrete(99), "cpu", n_envs, shared, n_steps=n_steps, gamma=0.9)
    check_against(fill(buffer, n_rows, seed), buffer)


class Lives(RandomEnv):
    """Loses a life now and then, and tells ``EpisodicLifeEnv`` as an Atari game would."""

    @property
    def ale(self):
        return self

    def lives(self):
        return 9 - self.t // 3


STACKED = {
    "frame stack": lambda: VecFrameStack(make_vec_env(lambda: RandomEnv(IMAGE), 2), 4),
    "lives": lambda: VecFrameStack(make_vec_env(lambda: EpisodicLifeEnv(Lives(IMAGE)), 2), 3),
    "channels last": lambda: VecFrameStack(make_vec_env(lambda: RandomEnv(spaces.Box(0, 1, (6, 6, 2), bool)), 2), 3),
    "dict": lambda: VecFrameStack(make_vec_env(lambda: RandomEnv(spaces.Dict(image=IMAGE, vector=VECTOR)), 2), 3),
    "gymnasium": lambda: make_vec_env(
        lambda: gym.wrappers.FrameStackObservation(RandomEnv(spaces.Box(0, 255, (9, 9), np.uint8)), 4)
    ),
}


@pytest.mark.parametrize("kind", STACKED)
def test_stacked_frames_are_stored_once_and_come_back_exactly(kind, monkeypatch):
    model, history = tiny(DQN, STACKED[kind](), buffer_size=60, n_steps=3, prioritized_replay=True), []
    buffer, add = model.replay_buffer, PrioritizedReplayBuffer.add
    monkeypatch.setattr(
        type(buffer), "add", lambda self, *step: history.append(pickle.loads(pickle.dumps(step))) or add(self, *step)
    )
    for _ in range(3):
        model.learn(100, reset_num_timesteps=False)
        check_against(history, buffer)
    (view,) = [store for store in by_key(buffer.observations).values() if isinstance(store, FrameView)]
    # A frame for each transition, one more for each episode, and the stacks that lead up to the oldest ones.
    assert view.store.n_used - len(view.store.free) <= 60 + buffer.dones.sum() + 2 * view.store.n_frames + 1
    assert view.store.n_used < 2 * 60
    dump_buffer(buffer, file := io.BytesIO())
    check_against(history, pickle.loads(file.getvalue()))


def test_a_million_atari_transitions_fit_in_8_gb():
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    buffer = TransitionBuffer(10_000, space, spaces.Discrete(6), "cpu", frame_stacking=(4, 0))
    store = buffer.observations.store
    arrays = (store.pool, store.slots, buffer.actions, buffer.rewards, buffer.dones, buffer.timeouts)
    assert 100 * sum(array.nbytes for array in arrays) < 8e9


@given(seeds, st.integers(1, 700))
def test_the_sum_tree_holds_a_plain_arrays_sums(seed, size):
    rng, tree, plain = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    np.random.seed(seed)
    for _ in range(4):
        indices, values = rng.integers(size, size=20), rng.random(20) * 10.0 ** rng.integers(-6, 6)
        tree.set(indices, values)
        plain[indices] = values
        assert tree.levels[-1].sum() == pytest.approx(plain.sum())
        assert (plain[tree.sample(200)] > 0).all()


def test_sampling_frequencies_and_weights_match_the_priorities():
    np.random.seed(0)
    buffer = PrioritizedReplayBuffer(400, VECTOR, spaces.Discrete(999), "cpu", n_envs=2, alpha=0.7, beta=0.5)
    fill(buffer, 150)
    errors = np.random.exponential(size=300) * np.random.choice([-1, 1], 300)
    buffer.update_priorities(np.arange(300), errors)
    expected = np.abs(errors) ** 0.7 / (np.abs(errors) ** 0.7).sum()
    batch = buffer.sample(300_000)
    counts = np.bincount(batch.actions[:, 0], minlength=300)
    assert len(counts) == 300 and (batch.indices == batch.actions[:, 0].numpy()).all()
    # Chi-square with 299 degrees of freedom: mean 299, deviation 24.
    assert ((counts - 300_000 * expected) ** 2 / (300_000 * expected)).sum() < 400
    for buffer.progress_remaining, beta in ((1, 0.5), (0.5, 0.75), (0, 1)):
        batch = buffer.draw(3, 16).split(3)[1]
        weights = expected[batch.indices] ** -beta
        np.testing.assert_allclose(batch.weights[:, 0], weights / weights.max(), rtol=1e-3)


@pytest.mark.parametrize("n_rows", [3, 7])
def test_favoring_recent_rows_makes_the_chance_grow_linearly_from_the_oldest(n_rows):
    np.random.seed(0)
    buffer = TransitionBuffer(10, VECTOR, spaces.Discrete(99), "cpu", n_envs=2)
    fill(buffer, n_rows)
    buffer.favor_recent, size = True, buffer.size()
    shares = np.bincount(buffer.sample(50_000).actions[:, 0] // 2)[-size:] / 50_000
    np.testing.assert_allclose(shares, (2 * np.arange(size) + 1) / size**2, atol=0.01)


def test_new_transitions_get_the_top_priority_also_over_old_ones():
    buffer = PrioritizedReplayBuffer(5, VECTOR, spaces.Discrete(99), "cpu", alpha=1, eps=1e-12)
    fill(buffer, 4)
    buffer.update_priorities(np.arange(4), np.array([0.01, 0.02, 0.08, 0.04]))
    fill(buffer, 2)
    assert buffer.priorities[:, 0] == pytest.approx([0.08, 0.02, 0.08, 0.04, 0.08])
    with pytest.raises(ValueError, match="finite"):
        buffer.update_priorities(np.arange(2), np.array([1, np.nan]))
    assert np.isfinite(buffer.priorities).all()


@pytest.mark.parametrize("cls", [ReplayBuffer, TransitionBuffer, PrioritizedReplayBuffer])
def test_a_saved_buffer_is_whole_and_as_large_as_what_is_filled(cls):
    buffer = cls(200_000, VECTOR, spaces.Discrete(99), "cpu", n_envs=2)
    fill(buffer, 30)
    if cls is PrioritizedReplayBuffer:
        buffer.update_priorities(np.arange(60), np.arange(60))
    dump_buffer(buffer, file := io.BytesIO())
    assert file.tell() < 10_000
    samples = []
    for copy in (buffer, pickle.loads(file.getvalue())):
        fill(copy, 5)
        np.random.seed(0)
        samples.append(copy.sample(50))
    for first, second in zip(*samples, strict=True):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("n_envs", [1, 2, 3, 7])
def test_a_transfer_keeps_every_transition_and_invents_no_sequence(n_envs):
    source = PrioritizedReplayBuffer(20, VECTOR, spaces.Discrete(99), "cpu", n_envs=2, alpha=1)
    fill(source, 13)
    source.rewards[:], source.dones[:], source.timeouts[:] = source.actions[..., 0], 0, 0
    source.update_priorities(np.arange(20), source.rewards)
    target = PrioritizedReplayBuffer(40, VECTOR, spaces.Discrete(99), "cpu", n_envs=n_envs, n_steps=2, gamma=0.5)
    transfer(source, target)
    batch = target.transitions(np.arange(target.size() * n_envs))
    first, two_steps = batch.actions[:, 0], batch.discounts[:, 0] == 0.25
    assert set(first.tolist()) == set(range(6, 26)) and two_steps.any() and not batch.dones.any()
    # The step after number k in the same environment is number k + 2.
    np.testing.assert_allclose(batch.rewards[:, 0], first + 0.5 * (first + 2) * two_steps)
    np.testing.assert_allclose(target.priorities[: target.size()].ravel(), first.numpy() ** target.alpha, atol=1e-4)


@given(seeds, st.integers(1, 3), st.integers(1, 5), st.integers(1, 20))
def test_costs_are_summed_as_rewards_are_and_a_log_keeps_them_with_the_masks(seed, n_envs, n_steps, n_rows):
    buffer = TransitionBuffer(8 * n_envs, VECTOR, spaces.Discrete(99), "cpu", n_envs, n_steps=n_steps, gamma=0.9)
    for step in fill(TransitionBuffer(n_envs, VECTOR, spaces.Discrete(99), "cpu", n_envs), n_rows, seed):
        buffer.add_step(Step(*step, masks=step[0] > 0, next_masks=step[1] > 0, costs=2 * step[3]))
    n_stored = buffer.size() * n_envs
    log = TransitionBuffer(n_stored, VECTOR, spaces.Discrete(99), "cpu", n_steps=n_steps, gamma=0.9)
    log.extend(all_transitions(buffer))
    own, logged = (each.gather(np.arange(n_stored), None) for each in (buffer, log))
    np.testing.assert_allclose(own.costs, 2 * own.rewards, atol=1e-5)
    assert (own.action_masks == (own.observations > 0)).all() and (own.next_action_masks == (own.next_observations > 0)).all()
    for first, second in zip(own._replace(indices=None), logged, strict=True):
        if first is not None:
            np.testing.assert_allclose(first[own.actions[:, 0].argsort()], second[logged.actions[:, 0].argsort()], atol=1e-5)


def test_a_buffer_can_be_deleted_and_loaded_again_as_in_sb3(tmp_path):
    model = tiny(DQN, RandomEnv()).learn(16)
    model.save_replay_buffer(tmp_path / "buffer")
    del model.replay_buffer
    assert not hasattr(model, "replay_buffer")
    with pytest.raises(AttributeError, match="set it to None"):
        model.learn(8)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn(8).replay_buffer.size() == 24
