"""The gradients that are written out in NumPy, against autograd's."""

import copy

import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback
from threadpoolctl import threadpool_info, threadpool_limits

from sb3_extra import SDAC
from tests.envs import IMAGE, VECTOR, RandomEnv, policy_for

BOX = spaces.Box(-1, 1, (2,))


def make(observations=VECTOR, actions=BOX, **settings):
    settings = {"learning_starts": 32, "batch_size": 16, "policy_kwargs": {"net_arch": [12, 10]}} | settings
    return SDAC(policy_for(observations), RandomEnv(observations, actions), seed=0, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"layer_norm": True, "prioritized_replay": True},
        {"entropy_floor": (1, 1), "ent_coef": 3, "v_min": -1, "v_max": 1},
        {"policy_kwargs": {"net_arch": {"pi": [], "qf": [7]}, "share_features_extractor": False}},
        {"observations": spaces.Dict(a=VECTOR, b=spaces.Discrete(3)), "actions": spaces.MultiDiscrete([3, 3])},
        {"actions": spaces.Discrete(4), "n_atoms": 2},
    ],
)
def test_both_steps_give_autograds_outputs_and_gradients(settings):
    model = make(**{"learning_rate": 0.02} | settings).learn(120)
    learner, batch = model._learner, next(model._batches(1, 16))
    learner.critic.step = learner.actor.step = lambda *_: None
    obs, found = model.policy.preprocess(batch.observations), []
    assert learner.numpy.steps is not None
    for learner.numpy.steps in (learner.numpy.steps, None):  # noqa: B020
        learner.critic.grad.fill_(th.nan), learner.actor.grad.fill_(th.nan)
        critic = learner.update_critics(obs, batch, batch.rewards, batch.bootstrap_discounts(model.gamma))
        actor = learner.update_actor(obs, model.ent_coef)
        found.append([part.detach().clone() for part in (*critic, *actor, learner.critic.grad, learner.actor.grad)])
    for ours, autograds in zip(*found, strict=True):
        th.testing.assert_close(ours, autograds, rtol=1e-3, atol=1e-4 * autograds.abs().max().item(), check_dtype=False)
    assert learner.actor.grad.any()


@pytest.mark.parametrize(
    "settings",
    [
        {"observations": IMAGE},
        {"observations": spaces.Dict(image=IMAGE)},
        {"actions": spaces.MultiDiscrete([2, 3])},
        {"policy_kwargs": {"activation_fn": "tanh"}},
    ],
)
def test_other_networks_are_left_to_autograd(settings):
    model = make(**settings).learn(48)
    assert model._n_updates > 0 and model._learner.numpy.steps is None


def test_a_frozen_layer_stays_as_it_is():
    model = make().learn(48)
    frozen, free = (layer.weight for layer in model.policy.actor.layers[:2])
    before = [frozen.requires_grad_(False).clone(), free.clone()]
    model.learn(48)
    assert th.equal(frozen, before[0]) and not th.equal(free, before[1])


def test_training_follows_tensors_that_were_replaced():
    models = [make().learn(48) for _ in range(2)]
    for tensor in (*models[1].policy.parameters(), *models[1].policy.buffers()):
        tensor.data = tensor.data.clone()
    models[1].set_parameters(copy.deepcopy(models[0].get_parameters()))
    for model in models:
        model.set_random_seed(1)
        model.learn(96)
    th.testing.assert_close(models[1].policy.state_dict(), models[0].policy.state_dict())


def test_numpy_has_one_thread_while_learning_and_its_own_afterwards():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen = []
    with threadpool_limits(2, "blas"):
        before = threads()
        make().learn(1, ConvertCallback(lambda *_: seen.append(threads()) or False))
        assert seen[0] <= {1} and threads() == before
