"""The parts of A3C's and REINFORCE's loss, against slow or exact versions."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats

from sb3_extra.nets.action_heads import Bernoulli, Categorical, Gaussian
from sb3_extra.nets.units import ActionUnit, ValueUnit
from sb3_extra.rl.policy_gradient import AdvantageNormalizer, Scores, Targets, policy_gradient_loss


def test_the_loss_of_two_steps_by_hand():
    scores = Scores(*th.tensor([[10.0, 0.0], [-1.0, -2.0], [0.5, 1.0], [0.0, 3.0]]))
    targets = Targets(*th.tensor([[2.0, -1.0], [30.0, 10.0], [0.25, 0.75]]), ent_coef=0.1, vf_coef=0.5, unit=10.0)
    loss, terms = policy_gradient_loss(scores, targets)
    assert loss.item() == pytest.approx(0.25 * (2 - 0.05 + 0.5 * 4) + 0.75 * (-2 - 0.1 + 3 + 0.5 * 1))
    assert terms.tolist() == [0, 5, 1.5]


def test_a_clipped_action_has_the_probability_of_its_tail():
    head = Gaussian(th.full((3, 1), 0.5), th.tensor([2.0]).log())
    log_probs, _ = head.score_clipped(th.tensor([[-4.0], [0.2], [1.5]]), th.tensor([-1.0]), th.tensor([1.0]))
    normal = stats.norm(0.5, 2)
    np.testing.assert_allclose(log_probs, [normal.logcdf(-1), normal.logpdf(0.2), normal.logsf(1)], rtol=1e-5)


def test_masked_distributions_are_those_of_the_legal_actions():
    logits, legal = (
        th.tensor([[0.3, 9.0, -0.4]], requires_grad=True),
        th.distributions.Categorical(logits=th.tensor([0.3, -0.4])),
    )
    log_prob, entropy = Categorical(logits, [3], th.tensor([[True, False, True]])).score(th.tensor([[2]]))
    th.testing.assert_close((log_prob[0], entropy[0]), (legal.log_prob(th.tensor(1)), legal.entropy()))
    assert th.autograd.grad(log_prob + entropy, logits)[0][0, 1] == 0

    bits, free = Bernoulli(logits, th.tensor([[0, 1, 1, 0, 1, 1]]).bool()), th.distributions.Bernoulli(logits=logits[:, 2])
    assert bits.sample()[0, :2].tolist() == [1, 0]
    th.testing.assert_close(bits.score(th.tensor([[1.0, 0.0, 1.0]])), (free.log_prob(th.ones(1)), free.entropy()))


def test_running_advantages_are_standardised_over_many_batches():
    rng, normalize = np.random.default_rng(0), AdvantageNormalizer()
    for _ in range(200):
        normalize(rng.normal(500, 200, 32), "running", 100.0)
    # A batch that is better than usual throughout stays so, where its own mean would have been taken off.
    np.testing.assert_allclose(normalize(np.array([700.0, 900.0]), "running", 100.0), [1, 2], atol=0.1)


@pytest.mark.parametrize(("gamma", "horizon"), [(1.0, 20), (0.5, 2)])
def test_the_unit_of_values(gamma, horizon):
    unit = ValueUnit()
    for rewards in ([0, 0, 0], [3, 0], [0, -4]):
        unit.observe(np.array(rewards), gamma)
    assert unit(th.ones(())).item() == pytest.approx(horizon * 2.5)


def test_the_unit_of_actions():
    actions = ActionUnit(spaces.Box(np.float32([10, -np.inf]), np.float32([30, np.inf])))
    assert actions(th.tensor([[-1.0, -1.0], [1.0, 7.0]])).tolist() == [[10, -1], [30, 7]]
    assert actions.overshoot(th.tensor([[25.0, 99.0], [50.0, 0.0]])).tolist() == [0, 4]
