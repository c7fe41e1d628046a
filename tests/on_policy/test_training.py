"""What A3C and REINFORCE both promise: any units, equal shortcuts, masks, idle steps and memory."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy as StockPolicy

import sb3_extra
from sb3_extra import A3C, REINFORCE
from sb3_extra.evaluation.playing import Player
from tests.environments.test_masks import Strict
from tests.envs import DICT, IMAGE, VECTOR, Counter, RandomEnv, has_trained, parameters, weights

pytestmark = pytest.mark.parametrize("cls", [A3C, REINFORCE])
BOX = spaces.Box(-1, 1, (2,))


def small(cls, env, policy="MlpPolicy", **settings):
    own = {"n_workers": 1, "n_steps": 8} if cls is A3C else {"n_episodes": 2}
    network = {"net_arch": [8]} | ({"lstm_hidden_size": 8} if "Lstm" in policy else {}) | settings.pop("policy_kwargs", {})
    return cls(policy, env, seed=0, policy_kwargs=network, **own | settings)


def change(model, steps=96):
    before = model.policy.parameters_to_vector()
    return model.learn(steps).policy.parameters_to_vector() - before


def assert_alike(first, second):
    assert np.linalg.norm(first - second) < 0.01 * np.linalg.norm(first)


@pytest.mark.parametrize(("factor", "offset"), [(1000, 0), (0.001, 0), (1, 1000)])
def test_the_units_of_rewards_and_observations_change_nothing(cls, factor, offset):
    def trained(factor, offset):
        env = gym.wrappers.TransformReward(RandomEnv(), lambda reward: reward * factor)
        shifted = spaces.Box(offset - 1, offset + 1, (3,), np.float64)
        return change(small(cls, gym.wrappers.TransformObservation(env, lambda obs: np.float64(obs) + offset, shifted)))

    assert_alike(trained(1, 0), trained(factor, offset))


def test_a_box_of_any_size_is_explored_alike(cls):
    model, obs = small(cls, RandomEnv(action_space=spaces.Box(1000, 3000, (1,)))), np.zeros((4000, 3))
    assert np.percentile(model.predict(obs)[0], [16, 50, 84]) == pytest.approx([1500, 2000, 2500], abs=60)


@pytest.mark.parametrize(("policy", "actions"), [("MlpPolicy", None), ("MlpPolicy", BOX), ("MlpLstmPolicy", None)])
def test_shortcuts_change_nothing(cls, policy, actions):
    def trained(shortcuts):
        env = make_vec_env(lambda: RandomEnv(action_space=actions), 2)
        return change(small(cls, env, policy, shortcuts=shortcuts))

    assert_alike(trained(False), trained(True))


def test_hooks_and_a_replaced_optimizer_take_effect(cls):
    def hold_the_first(optimizer, *_):
        optimizer.param_groups[0]["params"][0].grad.zero_()

    model = small(cls, RandomEnv())
    model.policy.optimizer = th.optim.SGD(model.policy.parameters(), lr=0.1)
    model.policy.optimizer.register_step_pre_hook(hold_the_first)
    model.policy.value_net.register_forward_hook(lambda module, inputs, output: output.detach())
    before = parameters(model)
    after = parameters(model.learn(32))
    moved = {name for name in before if not before[name].equal(after[name])}
    assert moved == {"mlp_extractor.policy_net.0.bias", "action_net.weight", "action_net.bias"}


@pytest.mark.parametrize(("source", "policy"), [(None, "MlpPolicy"), ("info", "MlpLstmPolicy"), ("observation", "MlpPolicy")])
def test_no_mixed_action_is_illegal(cls, source, policy, tmp_path):
    env = Strict(mixed=True)
    small(cls, env, policy, action_masks=source).learn(24).save(tmp_path / "model")
    model = sb3_extra.load(tmp_path / "model", env, allow_pickle=False)
    assert len(Player(model, model.env).play(3, seed=0)) == 3


def test_masks_in_an_info_are_obeyed_unasked(cls):
    class Hinting(RandomEnv):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"action_mask": np.int8([0, 1, 0])}

        def step(self, action):
            assert action == 1
            return *super().step(action)[:4], {"action_mask": np.int8([0, 1, 0])}

    model = small(cls, Hinting(), shortcuts=False).learn(16)
    with pytest.raises(ValueError, match="obeys action masks"):
        model.predict(np.zeros(3))
    with pytest.raises(ValueError, match="action_masks=False"):
        cls(StockPolicy, Hinting()).learn(16)


def test_masks_reach_the_loss(cls):
    """With one legal action there is nothing for the actor to learn."""
    model = small(cls, VectorWrapper(SyncVectorEnv([Strict] * 2)), action_masks="info")
    before = parameters(model)
    after = parameters(model.learn(48))
    assert before["action_net.weight"].equal(after["action_net.weight"])
    assert not before["value_net.weight"].equal(after["value_net.weight"])


@pytest.mark.parametrize("value", [0, 1])
def test_nothing_is_learned_from_a_vector_envs_idle_steps(cls, value):
    """Each true step is worth 1 and each idle one pays 0, so only a critic that doesn't say 1 has something to learn."""
    env = VectorWrapper(SyncVectorEnv([lambda: Counter(length=2)] * 2, autoreset_mode=AutoresetMode.NEXT_STEP))
    model = small(cls, env, gamma=0.0, ent_coef=0.0, normalize_returns=False, normalize_advantage=False)
    model.policy.value_net.weight.data.zero_()
    model.policy.value_net.bias.data.fill_(value)
    assert change(model, 32).any() == (value != 1)
    assert {episode["l"] for episode in model.ep_info_buffer} == {2}


@pytest.mark.parametrize(("space", "policy"), [(IMAGE, "CnnLstmPolicy"), (DICT, "MultiInputLstmPolicy")])
def test_a_memory_trains_and_is_saved_in_every_space(cls, space, policy, tmp_path):
    model = small(cls, RandomEnv(space, BOX), policy)
    before, obs = weights(model), space.sample()
    assert has_trained(model.learn(16), before)
    model.save(tmp_path / "model")
    loaded, state = sb3_extra.load(tmp_path / "model", allow_pickle=False), model.predict(obs)[1]
    np.testing.assert_equal(loaded.predict(obs, state, deterministic=True), model.predict(obs, state, deterministic=True))


def test_an_exported_memory_carries_its_state(cls):
    model, obs = small(cls, RandomEnv(VECTOR, BOX), "MlpLstmPolicy").learn(16), VECTOR.sample()[None]
    state = model.predict(obs)[1]
    exported = sb3_extra.export(model).module()(th.tensor(obs), th.tensor(np.concatenate(state, 2)[0]))
    action, state = model.predict(obs, state, deterministic=True)
    th.testing.assert_close(tuple(exported), (th.tensor(action), th.tensor(np.concatenate(state, 2)[0])))
