"""The maths of returns, against plain loops."""

import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_extra.rl.returns import cross_entropy, discounted_sums, divergence, pessimistic_pmf, project
from sb3_extra.rl.support import Support, return_range

seeds = st.integers(0, 2**31)


def slow_projection(pmf, shift, scale, atoms):
    projected, clamped = np.zeros(len(atoms)), 0.0
    for mass, atom in zip(pmf, atoms, strict=True):
        moved = shift + scale * atom
        clamped += mass * (not atoms[0] - 1e-9 <= moved <= atoms[-1] + 1e-9)
        for index, other in enumerate(atoms):
            projected[index] += mass * max(0, 1 - abs(np.clip(moved, atoms[0], atoms[-1]) - other) / (atoms[1] - atoms[0]))
    return projected, clamped


@given(seeds, st.integers(2, 12), st.sampled_from([0, 1, -2, 0.3, 40]), st.sampled_from([0, 0.5, 0.9, 1]))
def test_projection(seed, n_atoms, shift, scale):
    pmf, atoms = np.random.default_rng(seed).dirichlet(np.ones(n_atoms)), np.arange(n_atoms) - 3.0
    actual, clamped = project(*map(th.tensor, (pmf[None], np.float64([[shift]]), np.float64([[scale]]), atoms)))
    expected, expected_clamped = slow_projection(pmf, shift, scale, atoms)
    np.testing.assert_allclose(actual[0], expected, atol=1e-12)
    assert clamped.item() == pytest.approx(expected_clamped)


def test_the_pessimistic_distribution_of_crossing_cdfs():
    pmfs = th.tensor([[[0.5, 0, 0, 0.5]], [[0, 0.25, 0.75, 0]]])
    assert pessimistic_pmf(pmfs).tolist() == [[0.5, 0, 0.5, 0]]


def test_divergence_is_torchs():
    logits, target = th.randn(3, 5), th.tensor([[0.5, 0, 0, 0.25, 0.25]] * 3)
    expected = th.nn.functional.kl_div(logits.log_softmax(-1), target, reduction="none").sum(-1)
    th.testing.assert_close(divergence(cross_entropy(logits, target), target), expected)


@given(seeds, st.integers(1, 200))
def test_discounted_sums(seed, length):
    rng = np.random.default_rng(seed)
    rewards, discounts = rng.normal(size=length), 0.99 * (rng.random(length) > 0.03)
    expected = [0.0]
    for reward, discount in zip(rewards[::-1], discounts[::-1], strict=True):
        expected.append(reward + discount * expected[-1])
    np.testing.assert_allclose(discounted_sums(rewards, discounts), expected[:0:-1], atol=1e-6)


@given(seeds, st.sampled_from([0.01, 1000]))
def test_the_range_scales_with_the_rewards(seed, factor):
    rng = np.random.default_rng(seed)
    rewards, dones = rng.normal(size=(300, 2)), rng.random((300, 2)) < 0.05
    ends = dones, dones & (rng.random((300, 2)) < 0.5)
    assert np.multiply(return_range(rewards, *ends, 0.9), factor) == pytest.approx(return_range(rewards * factor, *ends, 0.9))


def test_the_range_looks_past_time_limits_and_forgets_one_disaster():
    dones = (np.arange(20_000) % 50 == 49)[:, None]
    assert return_range(np.ones((20_000, 1)), dones, dones, 0.99) == pytest.approx((0, 100))
    rewards = np.full((20_000, 1), -0.1)
    rewards[:50] = -10
    assert return_range(rewards[:200], dones[:200], dones[:200] * 0, 0.99)[0] < -350
    assert return_range(rewards, dones, dones * 0, 0.99)[0] > -15


@pytest.mark.parametrize("ends", [(-30, 12), (0, 6), (-10, 40)])
def test_moving_the_atoms_keeps_the_predicted_returns(ends):
    support, layer = Support(101), th.nn.Linear(2, 2 * 101)
    support.move(-10, 10, [])
    with th.no_grad():
        # Gaussians of deviation 1, whose means are the two inputs.
        layer.weight.copy_(th.block_diag(support.atoms[:, None], support.atoms[:, None]))
        layer.bias.copy_(-(support.atoms.repeat(2) ** 2) / 2)
        support.move(*ends, [(layer.weight, 0, False), (layer.bias, 0, True)])
        means = layer(th.tensor([2.5, 3.5])).view(2, 101).softmax(-1) @ support.atoms
    assert means.tolist() == pytest.approx([2.5, 3.5], abs=0.05)


def test_the_atoms_stay_put_for_small_changes_and_keep_a_hand_set_end():
    support = Support(11)
    for wanted, v_min, expected in [
        ((0, 10), None, [0, 10]),
        ((0, 9), None, [0, 10]),
        ((0, 5), None, [0, 5]),
        ((0, 9), -1, [-1, 9]),
    ]:
        support.fit(*wanted, v_min, None, [])
        assert support.ends.tolist() == expected == support.atoms[[0, -1]].tolist()
