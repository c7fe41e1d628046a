"""The gradients that are written out in NumPy, against autograd's."""

import itertools

import pytest
import torch as th
from gymnasium import spaces

from sb3_extra import DQN
from sb3_extra.dqn.losses import dqn_step
from tests.envs import IMAGE, VECTOR, RandomEnv, policy_for

SWITCHES = ("double_q", "dueling", "noisy", "prioritized_replay")


def make(observations=VECTOR, actions=None, **settings):
    settings = {"learning_starts": 16, "learning_rate": 0.05, "n_steps": 3, "policy_kwargs": {"net_arch": [9, 7]}} | settings
    return DQN(policy_for(observations), RandomEnv(observations, actions), seed=0, **settings).learn(40)


def check(model):
    recipe, batch, optimizer = model._recipe(), next(model._batches(1, 16)), model._optimizer
    optimizer.grad.fill_(th.nan)
    th.manual_seed(0)
    ours = model._numpy.steps(recipe, batch)
    th.manual_seed(0)
    theirs = dqn_step(recipe, batch)
    gradient = th.cat([part.ravel() for part in th.autograd.grad(theirs.loss, optimizer.weights.parameters)])
    th.testing.assert_close(tuple(ours), tuple(theirs), rtol=1e-4, atol=1e-5, check_dtype=False)
    th.testing.assert_close(optimizer.grad, gradient, rtol=1e-3, atol=1e-5 * gradient.abs().max().item())
    assert gradient.any()


@pytest.mark.parametrize("loss", [{"loss": "huber"}, {"loss": "mse"}, {"distribution": "categorical", "n_atoms": 11}])
def test_every_mix_of_switches_gives_autograds_outputs_and_gradients(loss):
    for values in itertools.product((False, True), repeat=len(SWITCHES)):
        check(make(**loss, **dict(zip(SWITCHES, values, strict=True))))


def test_other_spaces_and_no_hidden_layer():
    check(make(spaces.Dict(a=VECTOR, b=spaces.Discrete(3)), spaces.Discrete(4, start=-1), normalize_observations=True))
    check(make(policy_kwargs={"net_arch": []}, dueling=True, noisy=True))


@pytest.mark.parametrize(
    "settings",
    [
        {"observations": IMAGE},
        {"actions": spaces.MultiDiscrete([2, 2])},
        {"policy_kwargs": {"activation_fn": "tanh"}},
        {"munchausen": True},
        {"distribution": "quantile"},
    ],
)
def test_other_settings_are_left_to_autograd(settings, monkeypatch):
    monkeypatch.setattr("sb3_extra.dqn.numpy_step.NumpyStep.__call__", None)
    assert make(**settings)._n_updates > 0
