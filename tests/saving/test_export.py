import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_extra import A3C, REINFORCE, SDAC, Rainbow, export, load
from sb3_extra.common.envs.dict_obs import by_key
from tests.envs import DICT, RandomEnv, tiny

WIDE, BOX = spaces.Box(-50, 900, (3,)), spaces.Box(np.float32([-1, 2]), np.float32([0, 9]))


@pytest.mark.parametrize(
    ("cls", "observation_space", "action_space"),
    [
        (SDAC, WIDE, BOX),
        (Rainbow, DICT, spaces.MultiDiscrete([2, 4], start=[1, -3])),
        (A3C, WIDE, BOX),
        (REINFORCE, WIDE, spaces.Discrete(4, start=2)),
    ],
)
def test_both_formats_give_predicts_actions_from_raw_observations(cls, observation_space, action_space, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    env = make_vec_env(lambda: RandomEnv(observation_space, action_space), 7)
    if observation_space is WIDE:
        env = VecNormalize(env)
    model = tiny(cls, env, learning_rate=0.03, **({"n_workers": 1} if cls is A3C else {})).learn(112)
    obs = model.env.reset()
    raw, expected = env.get_original_obs() if observation_space is WIDE else obs, model.predict(obs, deterministic=True)[0]

    export(model, tmp_path / "policy.pt2")
    actions = th.export.load(tmp_path / "policy.pt2").module()(model.policy.obs_to_tensor(raw)[0])
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    export(model, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for rows in (slice(1), slice(None)):
        inputs = {key or "observation": part[rows] for key, part in by_key(raw).items()}
        np.testing.assert_allclose(session.run(["action"], inputs)[0], expected[rows], atol=1e-5)
    assert model.learn(56).num_timesteps >= 56


def test_an_unknown_format():
    with pytest.raises(ValueError, match=r"\.onnx or \.pt2"):
        export(tiny(SDAC, RandomEnv()), "policy.zip")


@pytest.mark.filterwarnings("error:.*takes scaled observations")
def test_an_export_says_when_it_lacks_the_scaling_that_the_model_was_trained_with(tmp_path):
    tiny(SDAC, VecNormalize(make_vec_env(RandomEnv))).save(tmp_path / "model")
    with pytest.raises(UserWarning, match="in a new VecNormalize"):
        export(load(tmp_path / "model"))
