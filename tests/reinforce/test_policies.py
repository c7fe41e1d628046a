"""The policies that REINFORCE shares with A3C, against SB3's distributions and in every space."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy as StockPolicy

from sb3_extra import REINFORCE
from sb3_extra.base.policy_runner import PolicyRunner
from sb3_extra.nets.actor_critic import ActorCriticPolicy, StateDependentStdPolicy
from tests.envs import DICT, IMAGE, VECTOR, RandomEnv, policy_for

BOX = spaces.Box(np.array([[-1, 0.1], [2, -5]]), np.array([[1, 0.3], [3, 5]]), dtype=np.float64)
ACTIONS = [
    BOX,
    spaces.Box(-3, 4, (2,), np.int64),
    spaces.Discrete(3, start=-4),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, -1], [0, 5]]),
    spaces.MultiBinary([2, 2]),
]


def scrambled(cls, action_space):
    th.manual_seed(0)
    policy = cls(VECTOR, action_space, lambda _: 0.1, net_arch=[5])
    for parameter in policy.parameters():
        parameter.data.normal_(std=0.5)
    return policy


@pytest.mark.parametrize(
    ("cls", "space"), [*((ActorCriticPolicy, space) for space in ACTIONS), (StateDependentStdPolicy, BOX)]
)
def test_scores_modes_and_samples_match_sb3s_distributions(cls, space):
    policy, obs = scrambled(cls, space), th.randn(20, 3)
    actions = policy._predict(obs).detach()
    stock_actions = actions.flatten() if isinstance(space, spaces.Discrete) else actions
    th.testing.assert_close(policy.evaluate_actions(obs, actions), StockPolicy.evaluate_actions(policy, obs, stock_actions))
    th.testing.assert_close(policy._predict(obs, True), policy.get_distribution(obs).mode().reshape(20, -1))
    same = obs[:1].expand(20_000, 3)
    ours, stock = policy._predict(same).float(), policy.get_distribution(same).sample().reshape(20_000, -1).float()
    assert ((ours.mean(0) - stock.mean(0)).abs() < 0.04 * stock.std(0)).all()
    th.testing.assert_close(ours.std(0), stock.std(0), rtol=0.06, atol=0)


@pytest.mark.parametrize("space", ACTIONS)
def test_acting_follows_the_policy(space):
    th.manual_seed(0)
    np.random.seed(0)
    policy = ActorCriticPolicy(VECTOR, space, lambda _: 0.1, [5, 4])
    runner, obs = PolicyRunner(policy, True), np.tile([0.3, -1.0, 0.7], (20_000, 1))
    for parameter in policy.parameters():
        parameter.data.normal_(std=0.5)  # After the actor was made, as in training.
    runner.check()
    runner.act(obs, None, None)
    raw, actions, _ = runner.act(obs, None, None)
    expected = policy._predict(th.tensor(obs)).detach().numpy()
    assert (np.abs(raw.mean(0) - expected.mean(0)) < 0.04 * expected.std(0)).all()
    np.testing.assert_allclose(raw.std(0), expected.std(0), rtol=0.06)
    np.testing.assert_array_equal(actions, policy.action_map(th.tensor(raw)).numpy(), strict=True)


CASES = [
    *((VECTOR, space, {}) for space in ACTIONS),
    *(
        (space, ACTIONS[2], {})
        for space in (IMAGE, DICT, spaces.Discrete(3, start=5), spaces.MultiDiscrete([2, 3], start=[1, 4]))
    ),
    (VECTOR, BOX, {"use_sde": True, "sde_sample_freq": 2}),
    (VECTOR, BOX, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    (DICT, BOX, {"policy": "StateDependentStdPolicy"}),
    (IMAGE, BOX, {"policy_kwargs": {"share_features_extractor": False, "activation_fn": "silu", "net_arch": [4]}}),
]


@pytest.mark.parametrize(("observation_space", "action_space", "settings"), CASES)
def test_trains_predicts_and_saves_in_every_space(observation_space, action_space, settings, tmp_path):
    env = RandomEnv(observation_space, action_space)  # It refuses an action outside its space.
    model = REINFORCE(**{"policy": policy_for(observation_space), **settings}, env=env, learning_rate=0.1, seed=0).learn(25)
    obs = env.reset()[0]
    action = model.predict(obs, deterministic=True)[0]
    assert action_space.contains(action) and action_space.contains(model.predict(obs)[0])
    batch = model.policy.deterministic_action(model.policy.obs_to_tensor(obs)[0]).detach().numpy()
    np.testing.assert_allclose(batch, action[None], atol=1e-5)
    assert (batch.dtype, batch.shape) == (action.dtype, (1, *action.shape))
    model.policy.save(tmp_path / "policy.pt")
    loaded = type(model.policy).load(tmp_path / "policy.pt")
    np.testing.assert_array_equal(loaded.predict(obs, deterministic=True)[0], action, strict=True)
    assert loaded.share_features_extractor == model.policy.share_features_extractor


def test_sb3s_own_policy_class_trains_but_not_with_a_start():
    assert REINFORCE(StockPolicy, RandomEnv(action_space=BOX)).learn(10)._n_updates > 0
    with pytest.raises(ValueError, match="ignore the `start`"):
        REINFORCE(StockPolicy, RandomEnv(action_space=ACTIONS[2]))


def test_the_result_of_reset_is_explained():
    with pytest.raises(ValueError, match="Gymnasium's reset"):
        scrambled(ActorCriticPolicy, BOX).predict(RandomEnv().reset())
