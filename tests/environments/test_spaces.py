"""Nested observations, text and mixed actions, from the constructor to ``predict`` and back from a zip."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from stable_baselines3.common.evaluation import evaluate_policy
from torch.utils._pytree import tree_map

import sb3_extra
from sb3_extra import A3C, DQN, REINFORCE, SDAC
from tests.envs import VECTOR, RandomEnv, has_trained, tiny, weights

NUMBER = spaces.Box(0, 9, ())
NESTED = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Dict(arm=spaces.Tuple([VECTOR, spaces.MultiBinary(2)]))])
MIXED = spaces.Dict(tool=spaces.Discrete(3, start=-1), push=spaces.Tuple([spaces.Box(2, 5, (2,)), spaces.MultiBinary(1)]))
DISCRETE = spaces.Tuple([spaces.Discrete(2), spaces.Dict(b=spaces.MultiDiscrete([2, 3]), a=spaces.MultiBinary(2))])


class AnySpaces(RandomEnv):
    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.t += 1
        return self._observe(), float(self.np_random.normal()), False, self.t >= self.length, {}


@pytest.mark.parametrize(("cls", "actions"), [(SDAC, MIXED), (REINFORCE, MIXED), (A3C, MIXED), (DQN, DISCRETE)])
def test_a_model_works_in_the_environments_own_spaces(cls, actions, tmp_path):
    settings = {"n_bins": 5} if cls is SDAC else {}
    model = tiny(cls, AnySpaces(NESTED, actions), **settings).learn(32)
    model.save(tmp_path / "model")
    loaded = sb3_extra.load(tmp_path / "model", allow_pickle=False)
    batches = batch_space(NESTED, 3)
    batch = batches.sample()
    together = list(iterate(batch_space(actions, 3), loaded.predict(batch, deterministic=True)[0]))
    for obs, expected in zip(iterate(batches, batch), together, strict=True):
        action = model.predict(obs, deterministic=True)[0]
        assert actions.contains(action)
        assert np.array_equal(spaces.flatten(actions, action), spaces.flatten(actions, expected))
    exported = sb3_extra.export(loaded).module()(tree_map(th.tensor, batch))
    for action, expected in zip(iterate(batch_space(actions, 3), tree_map(th.Tensor.numpy, exported)), together, strict=True):
        assert np.array_equal(spaces.flatten(actions, action), spaces.flatten(actions, expected))
    assert cls.load(tmp_path / "model", lambda: AnySpaces(NESTED, actions)).learn(8).num_timesteps >= 8


def test_text_is_left_out_with_one_warning(tmp_path):
    space = spaces.Dict(mission=spaces.Text(5), position=VECTOR)
    with pytest.warns(UserWarning, match=r"observation\['mission'\]") as warned:
        model = tiny(DQN, AnySpaces(space)).learn(24)
    assert len(warned) == 1 and [*model.observation_space] == ["position"]
    model.save(tmp_path / "model")
    assert sb3_extra.load(tmp_path / "model", allow_pickle=False).predict(space.sample())[0] in (0, 1, 2)


@pytest.mark.parametrize("cls", [SDAC, DQN, REINFORCE])
@pytest.mark.parametrize(
    "space", [NUMBER, spaces.Dict({"items": NUMBER, "arm.angle": VECTOR, "arm_angle": VECTOR, 7: VECTOR})]
)
def test_a_part_may_be_a_lone_number_and_have_any_name(cls, space, tmp_path):
    model = cls("MlpPolicy", AnySpaces(space), **{"n_episodes": 1} if cls is REINFORCE else {"learning_starts": 8})
    before, batch = weights(model), batch_space(space, 5).sample()
    assert has_trained(model.learn(16), before)
    model.save(tmp_path / "model")
    loaded = sb3_extra.load(tmp_path / "model", allow_pickle=False)
    assert loaded.predict(batch, deterministic=True)[0].tolist() == model.predict(batch, deterministic=True)[0].tolist()
    assert loaded.predict(space.sample())[0].shape == ()


def test_sb3_evaluates_in_what_the_model_has_wrapped():
    model = tiny(DQN, AnySpaces(NESTED, DISCRETE))
    lengths = evaluate_policy(model, model.wrap_env(AnySpaces(NESTED, DISCRETE, 4)), 2, return_episode_rewards=True)[1]
    assert lengths == [4, 4]
    with pytest.raises(ValueError, match="do not match"):
        model.wrap_env("CartPole-v1")


class Agents:
    possible_agents = ("left", "right")


class OldGym:
    step = reset = None


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (AnySpaces(spaces.Dict(map=spaces.Graph(VECTOR, None))), r"observation\['map'\]` is a Graph.*pad the nodes"),
        (AnySpaces(spaces.Tuple([VECTOR, spaces.Sequence(VECTOR)])), r"observation\[1\]` is a Sequence.*pad or cut"),
        (AnySpaces(spaces.Text(3)), "no numbers"),
        (AnySpaces(spaces.MultiDiscrete([[3, 3], [3, 3]])), "several axes.*FlattenObservation"),
        (AnySpaces(VECTOR, spaces.Dict(say=spaces.Text(3))), r"action\['say'\]` is a Text"),
        (AnySpaces(VECTOR, MIXED), r"action_space\['push'\]\[0\]` is Box.*SDAC"),
        (Agents(), "several agents"),
        (OldGym(), "shimmy"),
        (3, "must be an id"),
    ],
)
def test_a_refusal_names_the_part_and_the_way_round(env, message):
    with pytest.raises(ValueError, match=message):
        DQN("MlpPolicy", env)


def test_blackjack_as_it_comes():
    env = gym.make("Blackjack-v1")
    model = DQN("MlpPolicy", env, learning_starts=8).learn(16)
    assert model.predict(env.reset()[0])[0] in (0, 1)
    with pytest.raises(ValueError, match="obs, info = "):
        model.predict(env.reset())
