import json

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import NormalizeObservation, TransformObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_extra import A3C, REINFORCE, SDAC, Rainbow, export, load
from sb3_extra.envs.dict_obs import by_key
from tests.envs import DICT, RandomEnv
from tests.saving.helpers import tiny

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


@pytest.mark.parametrize("wrap", [lambda env: VecNormalize(make_vec_env(lambda: env), clip_obs=1), NormalizeObservation])
def test_the_export_of_a_zip_has_the_normalisation_that_it_was_trained_with(wrap, tmp_path):
    model = tiny(SDAC, env := wrap(RandomEnv(WIDE, BOX)), learning_rate=0.03).learn(32)
    model.save(tmp_path / "model")
    raw, env.update_running_mean = batch_space(WIDE, 9).sample(), False
    scaled = env.normalize_obs(raw) if isinstance(env, VecNormalize) else env.observation(raw)
    expected = model.predict(scaled, deterministic=True)[0]
    np.testing.assert_allclose(export(load(tmp_path / "model")).module()(th.tensor(raw)), expected, atol=1e-4)
    assert not np.allclose(model.predict(raw, deterministic=True)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: VecFrameStack(VecNormalize(make_vec_env(RandomEnv)), 2),
        lambda: TransformObservation(NormalizeObservation(RandomEnv()), np.tanh, None),
    ],
)
def test_normalisation_beneath_another_wrapper_is_left_out_only_on_request(make_env):
    model = tiny(SDAC, make_env())
    with pytest.raises(ValueError, match=r"(VecFrameStack|TransformObservation) may change.*normalize=False"):
        export(model)
    obs = batch_space(model.observation_space, 3).sample()
    assert (
        export(model, normalize=False).module()(th.tensor(obs)).tolist() == model.predict(obs, deterministic=True)[0].tolist()
    )


def test_onnx_takes_parts_of_any_name_and_type_and_says_what_they_are(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    names = "action/a", "state", "observation/state", "next_state", "linear", "policy:linear", "val_0", "a b", "cat"
    kinds = np.int8, np.int16, np.uint16, np.uint32, np.uint64, np.int64, np.float16, np.float64, np.float32
    parts = [(name, spaces.Box(0, 9, (2,), kind)) for name, kind in zip(names, kinds, strict=True)]
    parts += [("flags", spaces.MultiBinary(2)), ("cell", spaces.MultiDiscrete([2, 3], np.int16)), ("n", spaces.Discrete(2))]
    parts += [("action_mask", spaces.Box(1, 1, (3,), np.int8)), ("on", spaces.Box(0, 1, (2,), bool))]
    actions = spaces.Dict([("b", spaces.Box(-9, 9, (2,), np.int16)), ("a", spaces.Discrete(3, start=1))])
    env = RandomEnv(spaces.Dict(parts), actions)
    model = SDAC("MlpLstmPolicy", env, buffer_size=200, policy_kwargs={"net_arch": [8], "lstm_hidden_size": 4})
    export(model, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs, outputs = (json.loads(session.get_modelmeta().custom_metadata_map[side]) for side in ("inputs", "outputs"))
    assert [entry["name"] for entry in outputs] == ["action/b", "action/a", "next_state"]
    assert [[entry["name"], entry["shape"]] for entry in inputs] == [[each.name, each.shape] for each in session.get_inputs()]
    obs, feed = batch_space(env.observation_space, 3).sample(), {"state": np.zeros((3, 8), np.float32)}
    for entry, (key, _) in zip(inputs, parts, strict=False):
        assert entry["meaning"].startswith(f"observation[{key!r}]")
        feed[entry["name"]] = obs[key].astype(entry["dtype"], casting="no")
    expected, state = model.predict(obs, deterministic=True)
    for found, right in zip(session.run(None, feed), [expected["b"], expected["a"], np.concatenate(state, 2)[0]], strict=True):
        np.testing.assert_allclose(found, right, atol=1e-5)
        assert found.dtype == right.dtype


def test_a_full_disk_is_an_error_that_leaves_no_file(tmp_path):
    resource = pytest.importorskip("resource")
    model, limits = tiny(Rainbow, RandomEnv()), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        for write in (lambda: export(model, tmp_path / "policy.pt2"), lambda: model.policy.save(tmp_path / "policy.pt")):
            with pytest.raises(OSError):
                write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
