"""The recurrent core against torch's own LSTM, run one sequence at a time."""

import numpy as np
import pytest
import torch as th

from sb3_extra.nets.memory import Memory, Sequences


def same(obs):
    return obs


def test_padded_sequences_and_single_steps_give_what_each_episode_gives_alone():
    th.manual_seed(0)
    memory, obs, state = Memory(3, 4), th.randn(9, 3), th.randn(3, 8)
    stock = th.nn.LSTM(3, 4)
    stock.load_state_dict(memory.state_dict())
    columns = [np.array([0, 2, 4, 6, 8]), np.array([1]), np.array([3, 5, 7])]
    expected = th.zeros(9, 7)
    for column, start in zip(columns, state, strict=True):
        expected[column] = th.cat([obs[column], stock(obs[column], start[None].chunk(2, 1))[0]], 1)

    padded = Sequences(*map(th.as_tensor, Sequences.pad(obs.numpy(), columns, state.numpy())))
    padded.observations[1:, 1] = 1e6
    features, last = memory(padded, same)
    th.testing.assert_close(features, expected)
    gradients = [
        th.autograd.grad(side.square().sum(), list(net.parameters())) for side, net in [(features, memory), (expected, stock)]
    ]
    th.testing.assert_close(*gradients)

    running = state[:1]
    for row in columns[0]:
        features, running = memory(Sequences.step(obs[row][None], running), same)
        th.testing.assert_close(features[0], expected[row])
    th.testing.assert_close(running[0], last[0])


def test_an_untrained_memory_still_holds_a_cue_after_30_steps():
    th.manual_seed(0)
    obs = th.zeros(31, 2, 1)
    obs[0, :, 0] = th.tensor([3.0, -3.0])
    features, _ = Memory(1, 64)(Sequences(obs, th.zeros(2, 128), th.tensor([60, 61])), same)
    assert th.dist(*features) > 0.1


def test_the_state_of_predict_is_cleared_where_an_episode_starts():
    memory, state = Memory(3, 2), th.arange(8.0).reshape(2, 4)
    public = memory.public_state(state)
    assert [part.tolist() for part in public] == [[[[0, 1], [4, 5]]], [[[2, 3], [6, 7]]]]
    assert memory.read_state(public, np.array([True, False]), 2).tolist() == [[0] * 4, [4, 5, 6, 7]]
    assert memory.read_state(public, None, 2).tolist() == state.tolist()
    with pytest.raises(ValueError, match="these 3 observation"):
        memory.read_state(public, None, 3)
