"""Every space that SB3 allows, through training, prediction, zips and export."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_extra import DQN, export, load
from tests.envs import DICT, IMAGE, VECTOR, RandomEnv, has_trained, tiny, weights

OBSERVATIONS = {
    "float64 matrix": spaces.Box(-2, 2, (2, 3, 2, 1), np.float64),
    "image": IMAGE,
    "dict": DICT,
    "discrete from -2": spaces.Discrete(4, start=-2),
    "multi-discrete": spaces.MultiDiscrete([2, 3], start=[5, -1]),
    "multi-binary": spaces.MultiBinary(3),
}
ACTIONS = {
    "discrete from 5": spaces.Discrete(3, start=5),
    "multi-discrete": spaces.MultiDiscrete([2, 4], start=[-1, 3]),
    "multi-binary": spaces.MultiBinary(3),
    "uneven box": spaces.Box(np.float32([[-1, 0.1], [2, 7]]), np.float32([[0.3, 0.7], [900, 7]])),
    "float64 box": spaces.Box(0.1, 0.7, (2,), np.float64),
    "integer box": spaces.Box(-3, 90, (2,), np.int16),
}
CASES = {f"sees {name}": (space, spaces.Discrete(3)) for name, space in OBSERVATIONS.items()}
CASES |= {f"does {name}": (VECTOR, space) for name, space in ACTIONS.items()}


def stack(observations):
    if isinstance(observations[0], dict):
        return {key: np.array([obs[key] for obs in observations]) for key in observations[0]}
    return np.array(observations)


@pytest.mark.parametrize("case", CASES)
def test_space(cls, case):
    observation_space, action_space = CASES[case]
    env = make_vec_env(lambda: RandomEnv(observation_space, action_space), 2)
    if issubclass(cls, DQN) and isinstance(action_space, spaces.Box | spaces.MultiBinary):
        with pytest.raises(AssertionError, match="SDAC"):
            tiny(cls, env)
        return
    model = tiny(cls, env)
    before = weights(model)
    assert has_trained(model.learn(48), before)

    observations = [observation_space.sample() for _ in range(5)]
    actions = model.predict(stack(observations), deterministic=True)[0]
    assert actions.shape == (5, *action_space.shape)
    for obs, action in zip(observations, actions, strict=True):
        single = model.predict(obs, deterministic=True)[0]
        assert single.shape == action_space.shape and action_space.contains(model.predict(obs)[0])
        np.testing.assert_allclose(single, action, rtol=1e-5, atol=1e-6)

    model.save(file := io.BytesIO())
    loaded = load(file, env, allow_pickle=False)
    np.testing.assert_array_equal(loaded.predict(stack(observations), deterministic=True)[0], actions)
    exported = export(loaded).module()(loaded.policy.obs_to_tensor(stack(observations))[0])
    th.testing.assert_close(exported, th.from_numpy(actions))
