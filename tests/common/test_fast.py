"""Each shortcut against the stock code that it stands in for."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.utils import polyak_update

from sb3_extra import REINFORCE, SDAC, Rainbow
from sb3_extra.fast.descent import move_target
from sb3_extra.fast.shortcuts import Shortcuts
from sb3_extra.nets.obs_scaler import Scaler
from sb3_extra.nets.observations import make_preprocessor
from tests.envs import IMAGE, VECTOR, RandomEnv, tiny, weights


def network():
    return th.nn.Sequential(th.nn.Linear(3, 5), th.nn.Tanh(), th.nn.BatchNorm1d(5), th.nn.Linear(5, 2))


@pytest.mark.parametrize(
    ("cls", "options", "fused"),
    [
        (th.optim.Adam, {}, True),
        (th.optim.Adam, {"weight_decay": 0.1, "betas": (0.5, 0.9), "eps": 1e-3}, True),
        (th.optim.AdamW, {"weight_decay": 0.1}, True),
        (th.optim.Adam, {"amsgrad": True}, False),
        (th.optim.RMSprop, {}, False),
    ],
)
def test_recorded_steps_equal_stock_steps_through_loads_and_rebinding(cls, options, fused):
    th.manual_seed(0)
    ours = network()
    stock = copy.deepcopy(ours)
    own, optimizer = (cls(net.parameters(), lr=0.01, **options) for net in (ours, stock))
    shortcuts = Shortcuts(ours)

    def set_rate():
        own.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] = 0.003

    disturbances = [
        lambda: own.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda: optimizer.load_state_dict(copy.deepcopy(own.state_dict())),
        lambda: th.nn.utils.vector_to_parameters(th.nn.utils.parameters_to_vector(ours.parameters()), ours.parameters()),
        own.zero_grad,
        set_rate,
        lambda: [net[0].requires_grad_(not net[0].weight.requires_grad) for net in (ours, stock)],
    ]
    for disturb in disturbances * 2:
        for size in (1, 1e-2):
            inputs, targets, size = th.randn(7, 3), th.randn(7, 2), th.tensor(size, dtype=th.float32)
            (descent,) = shortcuts.check(own)
            shortcuts.update(regress, ours, descent)(inputs, targets, size)
            optimizer.zero_grad()
            (size * (stock(inputs) - targets).square().sum()).backward()
            th.nn.utils.clip_grad_value_(stock.parameters(), 1.0)
            th.nn.utils.clip_grad_norm_(stock.parameters(), 2.0)
            optimizer.step()
            # Adam magnifies the rounding of a gradient that is nearly 0, up to a hundredth of a step.
            th.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=1e-4, rtol=0)
            th.testing.assert_close(own.state_dict()["state"], optimizer.state_dict()["state"], atol=1e-4, rtol=1e-4)
        disturb()
    assert descent.is_fused == fused


def regress(net, descent, inputs, targets, size):
    descent.minimize(size * (net(inputs) - targets).square().sum(), max_norm=2.0, max_value=1.0)


def test_the_target_moves_as_in_sb3():
    online, target = network(), network()
    online(th.randn(9, 3))
    expected = copy.deepcopy(target)
    polyak_update(online.parameters(), expected.parameters(), 0.3)
    move_target(online, target, 0.3)
    th.testing.assert_close(list(target.parameters()), list(expected.parameters()))
    th.testing.assert_close(list(target.buffers())[:2], list(online.buffers())[:2])


@pytest.mark.parametrize("space", [VECTOR, IMAGE, spaces.Discrete(4), spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(3)])
def test_preprocessing_is_sb3s(space):
    obs = th.as_tensor(np.array([space.sample() for _ in range(6)]))
    th.testing.assert_close(make_preprocessor(space)(obs), preprocess_obs(obs, space))


def test_one_hot_counts_from_the_start():
    one_hot = make_preprocessor(spaces.MultiDiscrete([2, 3], start=[5, -1]))
    assert one_hot(th.tensor([[6, -1]])).tolist() == [[0, 1, 1, 0, 0]]


@pytest.mark.parametrize("kind", ["range", "standard"])
def test_observation_scaling_against_numpy(kind):
    seen = np.random.default_rng(0).normal(size=(50, 3)) * [1, 1e3, 0] + [0, 1e5, 0.7]
    scaler = Scaler((3,), kind)
    for batch in np.split(seen, [1, 9, 30]):
        scaler.observe(batch)
    centred = (seen - seen.mean(0))[:, :2]
    spread = centred.std(0) if kind == "standard" else np.where(centred > 0, centred.max(0), -centred.min(0))
    scaled = scaler(th.tensor(seen))
    np.testing.assert_allclose(scaled[:, :2], centred / spread, atol=1e-4)
    assert not scaled[:, 2].any()


@pytest.mark.parametrize("cls", [SDAC, Rainbow, REINFORCE])
@pytest.mark.parametrize(("side", "spread"), [(7, 1), (16, 0.01)], ids=["grid", "picture"])
def test_a_grid_of_small_codes_is_standardised_and_a_picture_is_not(cls, side, spread):
    space = spaces.Box(0, 255, (side, side, 3), np.uint8)
    model = tiny(cls, TransformObservation(RandomEnv(space), lambda image: image % 9, space)).learn(48)
    codes = th.randint(9, (50, 3, side, side), dtype=th.uint8)
    assert model.policy.preprocess(codes).std().item() == pytest.approx(spread, rel=0.2)


@pytest.mark.parametrize("cls", [SDAC, Rainbow])
@pytest.mark.slow
def test_compiled_updates_equal_eager_ones(cls, monkeypatch):
    # Tracing is what depends on our code. Generating C++ from the trace takes minutes, and is left to the benchmark.
    graphs, compile = [], th.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return th._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(th, "compile", lambda function, **kwargs: compile(function, backend=backend, fullgraph=True, **kwargs))
    eager, compiled = (tiny(cls, RandomEnv(), compile=flag).learn(80) for flag in (False, True))
    assert len(graphs) == (2 if cls is SDAC else 1)
    th.testing.assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=1e-4)


def test_learn_leaves_torchs_settings_as_they_were(monkeypatch):
    def settings(*_):
        seen.append((th.get_num_threads(), (th.tensor(1e-30) * 1e-10).item() == 0))
        return False

    seen = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    th.set_num_threads(2)
    try:
        tiny(SDAC, RandomEnv()).learn(1, callback=settings)
        settings()
    finally:
        th.set_num_threads(1)
    assert seen == [(1, True), (2, False)]
