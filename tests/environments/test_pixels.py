"""Pictures and Atari games as they come."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

import sb3_extra
from sb3_extra import DQN, SDAC, FittedCNN, PooledCNN, Rainbow
from sb3_extra.envs.adapter import make_env
from sb3_extra.envs.copies import second_env
from sb3_extra.envs.images import Pictures
from sb3_extra.nets.obs_scaler import Background
from tests.envs import VECTOR, RandomEnv

IDLE = {"buffer_size": 400, "learning_starts": 10**6, "seed": 0}


def picture(*shape, dtype=np.uint8):
    return spaces.Box(0, 255 if dtype == np.uint8 else 1, shape, dtype, seed=0)


@pytest.mark.parametrize(
    ("space", "size", "shape"),
    [
        (picture(210, 160, 3), None, (3, 84, 84)),
        (picture(3, 60, 200), None, (3, 60, 84)),
        (picture(130, 130), None, (1, 84, 84)),
        (picture(120, 120, 12), None, (12, 84, 84)),
        (picture(120, 120, 3, dtype=np.float32), None, (3, 84, 84)),
        (picture(2, 20, 24, 3), None, (6, 20, 24)),
        (picture(2, 3, 20, 24), (10, 7), (6, 10, 7)),
        (picture(4, 10, 10, 3), False, (12, 10, 10)),
        (picture(96, 96, 3), None, None),
        (picture(210, 160, 3), False, None),
    ],
)
def test_arrays_and_tensors_are_converted_alike(space, size, shape):
    pictures = Pictures.fit(space, size)
    if shape is None:
        assert pictures is None
        return
    batch = np.array([space.sample(), space.sample()])
    small = pictures.convert(batch)
    assert small.shape == (2, *shape) and pictures.space.contains(small[1])
    assert np.array_equal(pictures.convert(batch[1]), small[1]) and pictures.convert(small) is small
    np.testing.assert_allclose(pictures(th.tensor(batch)).double(), small, atol=1 if space.dtype == np.uint8 else 1e-5)


def test_each_new_pixel_is_the_mean_of_its_area_in_its_own_frame_and_colour():
    stack = picture(2, 12, 18, 3).sample()
    expected = stack.reshape(2, 6, 2, 6, 3, 3).mean((2, 4)).transpose(0, 3, 1, 2).reshape(6, 6, 6)
    assert np.abs(Pictures.fit(picture(2, 12, 18, 3), 6).convert(stack) - expected).max() <= 0.51


@pytest.mark.parametrize(
    "space",
    [
        picture(120, 160, 3),
        spaces.Dict(front=picture(2, 12, 12, 3), rear=picture(12, 12, 3), speed=VECTOR),
        spaces.Tuple([picture(150, 150), VECTOR]),
    ],
)
def test_a_model_stores_small_pictures_and_takes_raw_ones(space, tmp_path):
    model = SDAC("CnnPolicy", RandomEnv(space), **IDLE).learn(12)
    stored = model.replay_buffer.sample(2).next_observations
    shapes = [part.shape[1:] for part in (stored.values() if isinstance(stored, dict) else [stored])]
    assert shapes in ([(3, 84, 84)], [(6, 12, 12), (3, 12, 12), (3,)], [(1, 84, 84), (3,)])
    model.save(tmp_path / "model")
    loaded, env = sb3_extra.load(tmp_path / "model", RandomEnv(space)), model.wrap_env(RandomEnv(space))
    env.seed(1)
    raw = RandomEnv(space).reset(seed=1)[0]
    assert loaded.predict(raw, deterministic=True)[0] == model.predict(env.reset(), deterministic=True)[0][0]


def test_an_export_takes_raw_pictures():
    space = picture(120, 160, 3)
    model, batch = DQN("CnnPolicy", RandomEnv(space), **IDLE), np.array([space.sample() // k for k in (1, 3, 9)])
    assert sb3_extra.export(model).module()(th.tensor(batch)).tolist() == model.predict(batch, deterministic=True)[0].tolist()


def test_a_shrunk_stack_keeps_each_frame_once():
    env = VecFrameStack(make_vec_env(lambda: RandomEnv(picture(110, 110, 3))), 2)
    buffer = DQN("CnnPolicy", env, **IDLE).learn(8).replay_buffer
    batch = buffer.transitions(np.arange(2))
    assert batch.observations.shape[1:] == (6, 84, 84) and batch.observations[0, 3:].equal(batch.next_observations[0, :3])
    assert buffer.observations.store.n_frames == 2


def test_image_size_is_used_or_refused(tmp_path):
    model = DQN("CnnPolicy", RandomEnv(picture(40, 40, 3)), image_size=20, **IDLE)
    assert model.observation_space.shape == (3, 20, 20)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="image_size"):
        sb3_extra.load(tmp_path / "model", RandomEnv(picture(40, 40, 3)), image_size=30)
    with pytest.raises(ValueError, match="has none"):
        DQN("MlpPolicy", "CartPole-v1", image_size=20)


@pytest.mark.parametrize(
    ("cls", "policy_kwargs", "expected"),
    [
        (Rainbow, {}, PooledCNN),
        (SDAC, {"features_extractor_kwargs": {"features_dim": 8}}, PooledCNN),
        (Rainbow, {"features_extractor_kwargs": {"channels": [2, 2, 2]}}, FittedCNN),
        (Rainbow, {"features_extractor_class": FittedCNN}, FittedCNN),
        (DQN, {}, FittedCNN),
    ],
)
def test_the_default_network_is_pooled_except_in_sb3s_dqn(cls, policy_kwargs, expected):
    model = cls("CnnPolicy", RandomEnv(picture(1, 40, 40)), policy_kwargs=policy_kwargs, **IDLE)
    assert type(model.policy.collecting_network.features_extractor) is expected


@pytest.mark.parametrize(("side", "stride"), [(12, 2), (32, 4), (96, 16)])
def test_the_pooled_maxima_are_the_same_wherever_a_pattern_lies(side, stride):
    extractor, images = PooledCNN(spaces.Box(0, 1, (1, side, side))), th.zeros(3, 1, side, side)
    for image, start in zip(images, (2 * stride, 3 * stride), strict=False):
        image[:, start : start + 2, start : start + 2] = th.tensor([[9.0, -9], [5, 7]])
    here, there, nowhere = extractor.cnn(images)
    th.testing.assert_close(here[-32:], there[-32:])
    assert not th.allclose(here[:-32], there[:-32]) and not th.allclose(here[-32:], nowhere[-32:])


@pytest.mark.parametrize(("cls", "actions"), [(Rainbow, spaces.Discrete(2)), (SDAC, spaces.Box(-1, 1, (1,)))])
@pytest.mark.parametrize("policy", ["CnnPolicy", "CnnLstmPolicy"])
def test_the_background_is_the_mean_of_the_stored_pictures(cls, actions, policy):
    model = cls(policy, RandomEnv(picture(1, 40, 40), actions), **IDLE).learn(64)
    seen = model.replay_buffer.observations[:64, 0]
    (background,) = (each for each in model.policy.modules() if isinstance(each, Background))
    np.testing.assert_allclose(background(th.tensor(seen)), (seen - seen.mean(0)) * 8 / 255, atol=1e-4)


def test_an_extractor_of_the_users_gets_pictures_from_0_to_1():
    class Own(FittedCNN):
        pass

    model = Rainbow("CnnPolicy", RandomEnv(picture(1, 40, 40)), policy_kwargs={"features_extractor_class": Own}, **IDLE)
    assert model.learn(32).policy.preprocess(th.tensor([0, 255], dtype=th.uint8)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "kwargs", "shape", "skip"),
    [
        ("ALE/Pong-v5", {"frameskip": 1}, (4, 84, 84), 4),
        ("Pong-v4", {"image_size": (42, 50)}, (4, 42, 50), 4),
        ("ALE/Pong-v5", {"frameskip": 3, "max_episode_steps": 99}, (4, 84, 84), 3),
        ("PongNoFrameskip-v4", {"obs_type": "ram"}, (128,), 4),
    ],
)
def test_a_game_skips_frames_once(name, kwargs, shape, skip):
    pytest.importorskip("ale_py")
    env = make_env(name, **kwargs)
    assert env.reset()[0].shape == shape
    assert np.diff([env.step(0)[4]["frame_number"] for _ in range(3)]).tolist() == [skip, skip]


def test_a_game_is_learned_in_clipped_lives_and_scored_whole(tmp_path):
    pytest.importorskip("ale_py")
    model = DQN("CnnPolicy", "ALE/Asterix-v5", **IDLE).learn(400)
    buffer, game = model.replay_buffer, model.ep_info_buffer[0]
    last = buffer.dones.ravel().nonzero()[0][2]
    assert buffer.rewards.max() == 1 and game["r"] == 50 * buffer.rewards[: last + 1].sum() > 0
    copy = second_env(model.env)
    copy.reset()
    assert copy.step(np.zeros(1, int))[3][0]["lives"] == 3
    model.save(tmp_path / "model")
    loaded = sb3_extra.load(tmp_path / "model")
    assert loaded.wrap_env(gym.make("ALE/Asterix-v5")).reset().shape == (1, 4, 84, 84)


def test_ale_pys_vector_environment_is_scored_unclipped():
    pytest.importorskip("ale_py")
    options = {"num_threads": 1, "img_height": 36, "img_width": 36, "max_num_frames_per_episode": 600}
    model = DQN("CnnPolicy", gym.make_vec("ale_py:ALE/Asterix-v5", 1, **options), **IDLE).learn(160)
    game, rewards = model.ep_info_buffer[0], model.replay_buffer.rewards
    assert game["r"] == 50 * rewards[: game["l"]].sum() > 0
    with pytest.raises(ValueError, match="batch_size"):
        DQN("CnnPolicy", gym.make_vec("ALE/Asterix-v5", 2, batch_size=1, **options))


def test_a_game_without_its_preprocessing_is_warned_of():
    pytest.importorskip("ale_py")
    with pytest.warns(UserWarning, match="single screens.*make_env"):
        DQN("CnnPolicy", gym.make("ALE/Asterix-v5"), **IDLE)
