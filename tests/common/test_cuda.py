"""What can only be seen on a GPU."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_extra import A3C, DQN, REINFORCE, SDAC, Rainbow, load
from sb3_extra.common.fast.recording import leaves
from tests.envs import IMAGE, RandomEnv, has_trained, tiny, weights

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="There is no GPU.")
DOUBLES = spaces.Box(-1, 1, (3,), np.float64)
ALL = [SDAC, Rainbow, DQN, A3C, REINFORCE]


@pytest.mark.parametrize("cls", ALL)
@pytest.mark.parametrize("space", [DOUBLES, IMAGE], ids=["vector", "image"])
def test_it_trains_and_its_zip_opens_on_either_device(cls, space):
    model = tiny(cls, RandomEnv(space), device="cuda")
    before, obs = weights(model), np.array([space.sample() for _ in range(5)])
    model.learn(96).save(file := io.BytesIO())
    assert has_trained(model, before)
    for device in ("cpu", "cuda"):
        loaded = load(io.BytesIO(file.getvalue()), RandomEnv(space), device=device)
        np.testing.assert_array_equal(loaded.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])
        assert loaded.learn(48).device.type == device


@pytest.mark.parametrize("cls", [SDAC, Rainbow])
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_a_graph_trains_like_plain_calls(cls, policy):
    settings = {"learning_starts": 64, "batch_size": 16, "seed": 0, "device": "cuda", "policy_kwargs": {"net_arch": [8]}}

    def trained(shortcuts):
        model = cls(policy, RandomEnv(), shortcuts=shortcuts, **settings).learn(64)
        model.train(8)
        return weights(model)

    th.testing.assert_close(trained(True), trained(False), atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize(("cls", "compile"), [(SDAC, False), (Rainbow, False), (DQN, False), (DQN, True)])
def test_an_update_never_waits_for_the_device(cls, compile):
    model = tiny(cls, RandomEnv(), device="cuda", prioritized_replay=False, compile=compile).learn(96)
    model._return_scale.updates_until_refit = 100
    th.cuda.set_sync_debug_mode("error")
    try:
        model.train(8)
    finally:
        th.cuda.set_sync_debug_mode("default")
    assert model._metrics.n_updates == 8


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.on_device = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.on_device |= {leaf.dtype for leaf in leaves([result]) if isinstance(leaf, th.Tensor) and leaf.is_cuda}
        return result


@pytest.mark.parametrize("cls", ALL)
def test_no_float64_reaches_the_device(cls):
    env = RandomEnv(DOUBLES, spaces.Discrete(3) if issubclass(cls, DQN) else DOUBLES)
    with Dtypes() as dtypes:
        tiny(cls, env, device="cuda", shortcuts=False).learn(48).predict(DOUBLES.sample())
    assert th.float32 in dtypes.on_device and th.float64 not in dtypes.on_device


@pytest.mark.parametrize("cls", [SDAC, Rainbow, REINFORCE])
def test_auto_takes_the_gpu_for_large_networks_alone(cls):
    devices = [tiny(cls, RandomEnv(space), device="auto").device.type for space in (DOUBLES, IMAGE)]
    assert devices == ["cpu", "cuda"]
