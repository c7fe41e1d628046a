"""What can only be seen on a GPU."""

import gc
import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_extra import A3C, DQN, REINFORCE, SDAC, Rainbow, load
from sb3_extra.common.trees import flatten
from sb3_extra.fast.recording import Graphs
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
    # Priorities and cut returns are read back on purpose, once for several updates.
    model = tiny(cls, RandomEnv(), device="cuda", prioritized_replay=False, n_steps=1, compile=compile).learn(96)
    model._return_scale.updates_until_refit = 100
    th.cuda.set_sync_debug_mode("error")
    try:
        model.train(8)
    finally:
        th.cuda.set_sync_debug_mode("default")
    assert model._learner.n_unread == 8


def test_a_failed_capture_falls_back_to_plain_calls():
    value, stream = th.ones(3, device="cuda"), th.cuda.current_stream()

    def function():
        th.cuda.current_stream().synchronize()  # No capture allows this, and it is no operator.
        return value + th.rand_like(value)

    assert Graphs(value.device).record(function)[1] is function
    assert th.cuda.current_stream() == stream and (function() > 1).all()
    _, replay = Graphs(value.device).record(lambda: value + th.rand_like(value))
    assert not th.equal(replay().clone(), replay())


def test_work_on_the_cpu_is_not_lost_in_a_graph():
    count, value = th.zeros(2), th.ones(3, device="cuda")
    Graphs(value.device).record(lambda: (count.add_(1), value * 2))[1]()
    assert count.tolist() == [2, 2]


def test_a_model_trains_on_after_another_is_freed():
    def trained(with_other):
        others = [tiny(DQN, RandomEnv(), device="cuda").learn(48)] * with_other
        model = tiny(DQN, RandomEnv(), device="cuda").learn(48)
        others.clear()
        gc.collect()
        th.cuda.empty_cache()
        return weights(model.learn(48, reset_num_timesteps=False))

    th.testing.assert_close(trained(True), trained(False))


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.on_device = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.on_device |= {leaf.dtype for leaf in flatten([result]) if isinstance(leaf, th.Tensor) and leaf.is_cuda}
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
