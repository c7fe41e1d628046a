"""Nested observations, text and mixed actions, from the constructor to ``predict`` and back from a zip."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from torch.utils._pytree import tree_map

import sb3_extra
from sb3_extra import A3C, DQN, REINFORCE, SDAC
from sb3_extra.envs.action_grid import ActionGrid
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
        assert actions.contains(action) and b"sb3_extra" not in pickle.dumps([action, model.predict(batch)[0]])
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


@pytest.mark.parametrize(
    "make",
    [
        lambda inner: gym.wrappers.TimeLimit(gym.wrappers.ClipAction(inner()), 5),
        lambda inner: make_vec_env(inner, 2, wrapper_class=gym.wrappers.ClipAction),
        lambda inner: gym.wrappers.vector.ClipAction(gym.vector.SyncVectorEnv([inner] * 2)),
    ],
)
def test_clip_action_has_the_bounds_beneath_it(make):
    space = spaces.Box(np.float32([-2, 0]), np.float32([1, 5]))
    model = tiny(SDAC, make(lambda: AnySpaces(VECTOR, space)), shortcuts=False).learn(8)
    assert model.action_space == space == model.wrap_env(make(lambda: AnySpaces(VECTOR, space))).action_space


def test_unbounded_actions_that_nothing_clips_are_refused():
    env = gym.wrappers.TransformAction(gym.wrappers.ClipAction(gym.make("Pendulum-v1")), np.tanh, None)
    with pytest.raises(ValueError, match="finite bounds"):
        SDAC("MlpPolicy", env)


@pytest.mark.parametrize("cls", [DQN, SDAC, REINFORCE])
def test_small_integers_may_have_more_choices_than_their_dtype_can_count(cls, tmp_path):
    board = spaces.MultiDiscrete([50] * 3, dtype=np.int8)
    model = tiny(cls, AnySpaces(board, board), shortcuts=False).learn(24)
    model.save(tmp_path / "model")
    assert board.contains(sb3_extra.load(tmp_path / "model", AnySpaces(board, board)).predict(board.sample())[0])


def test_a_dict_may_have_its_keys_in_another_order():
    def make(order):
        parts = {"b": spaces.Discrete(2), "a": spaces.Discrete(3, start=5)}
        space = spaces.Dict([(key, parts[key]) for key in order])
        env = AnySpaces(spaces.Dict(inner=space), space)
        env.action_masks = lambda: {"b": [0, 1], "a": [0, 0, 1]} if order == "ba" or is_nested else [0, 0, 1, 0, 1]
        return env

    model, is_nested = DQN("MlpPolicy", make("ba")), True
    model.set_env(make("ab"))
    assert (model.learn(8).replay_buffer.actions[:8, 0] == [1, 2]).all()
    is_nested = False
    with pytest.raises(ValueError, match="another order"):
        model.learn(8)


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([7, 2], start=[-3, 1]), spaces.Box(-5, 40, (2,), np.int16), VECTOR])
def test_the_nearest_bin_is_that_of_a_search(space):
    grid = ActionGrid(space, 9)
    actions = np.random.default_rng(0).normal(size=(200, grid.n_dims)) * np.abs(grid.values).max()
    assert np.array_equal(grid.nearest(actions), np.abs(actions[..., None] - grid.values).argmin(-1))


def test_a_grid_sends_no_float64_to_a_device():
    grid = ActionGrid(spaces.Box(0.1, 0.7, (2,), np.float64), 3)
    assert grid.cpu()(th.tensor([[0, 2]])).tolist() == [[0.1, 0.7]]
    assert th.float64 not in {part.dtype for part in grid.to("meta").buffers()}
