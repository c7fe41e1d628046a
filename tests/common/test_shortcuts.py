"""Shortcuts change nothing that is trained, and SB3's habits work."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_extra import DQN, SDAC, Rainbow, load
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.fast import shortcuts
from sb3_extra.fast.recording import record
from sb3_extra.fast.runtime import training_runtime
from sb3_extra.nets.obs_scaler import Scaler
from tests.envs import DICT, VECTOR, RandomEnv, has_trained, same_weights, tiny, weights

BOX = spaces.Box(-1, 1, (2,))
CASES = {
    "SDAC": (SDAC, VECTOR, BOX, {}),
    "SDAC as published": (SDAC, DICT, spaces.MultiDiscrete([2, 3]), {"terminal_bonus": 1.0, "prioritized_replay": True}),
    "DQN": (DQN, spaces.Discrete(4), None, {"target_update_interval": 10, "learning_rate": lambda left: 0.01 * left}),
    "Rainbow": (Rainbow, VECTOR, spaces.MultiDiscrete([[2, 3], [3, 2]]), {"noisy": True}),
    "Rainbow with masks": (Rainbow, VECTOR, None, {}),
    "SDAC with masks": (SDAC, VECTOR, None, {}),
    "quantiles": (DQN, DICT, None, {"distribution": "quantile", "munchausen": True, "max_grad_value": 0.01}),
}


class Masked(RandomEnv):
    def action_masks(self):
        return np.arange(3) != self.t % 3


@pytest.mark.parametrize("case", CASES)
def test_training_is_the_same_without_shortcuts(case, monkeypatch):
    (cls, observations, actions, settings), env = CASES[case], Masked if "masks" in case else RandomEnv
    replays = []
    monkeypatch.setattr(shortcuts, "record", lambda *args, **kwargs: note(replays, *args, **kwargs))
    quick = tiny(cls, env(observations, actions), **settings).learn(64)
    n_recorded = len(replays)
    plain = tiny(cls, env(observations, actions), shortcuts=False, **settings).learn(64)
    assert len(replays) == n_recorded > 0 and all(replays)
    th.testing.assert_close(weights(quick), weights(plain), atol=2e-4, rtol=1e-3)


def note(replays, function):
    result, replay = record(function)
    replays.append(replay is not function)
    return result, replay


def test_a_function_that_looks_at_a_value_is_called_again():
    value = th.ones(2)
    _, replay = record(lambda: value + 1 if value.sum() > 0 else value - 1)
    value.neg_()
    assert replay().tolist() == [-2, -2]


def test_a_constant_that_is_written_to_is_laid_again():
    value = th.ones(2)
    _, replay = record(lambda: th.zeros(2).add_(value) * th.tensor([2.0, 3.0]).mul_(value))
    value.fill_(2)
    assert replay().tolist() == replay().tolist() == [8, 12]


class Drifting(nn.Module):
    """Has state that only Python sees."""

    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return inputs + self.calls / 100


@pytest.mark.parametrize(
    "layer",
    [nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Softsign(), nn.GELU(), Drifting()],
    ids=lambda x: type(x).__name__,
)
def test_a_layer_after_the_extractor_acts_as_without_shortcuts(layer):
    def trained(shortcuts, layer):
        model = tiny(
            DQN, RandomEnv(), shortcuts=shortcuts, learning_rate=0.01, policy_kwargs={"optimizer_kwargs": {"eps": 1e-3}}
        )
        for network in (model.q_net, model.q_net_target):
            network.q_net.insert(2, copy.deepcopy(layer).eval())
        return model.learn(64).q_net.q_net

    quick, plain, without = trained(True, layer), trained(False, layer), trained(True, nn.Identity())
    th.testing.assert_close(quick.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)
    assert not th.allclose(quick[0].weight, without[0].weight, atol=1e-3)


def test_an_operator_that_gives_a_result_and_also_writes_to_an_input():
    settings = {"learning_rate": 0.01, "policy_kwargs": {"activation_fn": nn.RReLU, "optimizer_kwargs": {"eps": 1e-3}}}
    quick, plain = (weights(tiny(DQN, RandomEnv(), shortcuts=flag, **settings).learn(48)) for flag in (True, False))
    th.testing.assert_close(quick, plain, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("cls", [SDAC, DQN])
def test_hooks_and_optimizers_that_come_in_mid_run_take_effect(cls):
    model, calls = tiny(cls, RandomEnv()).learn(32), []
    network, name = (model.critic, "critic_optimizer") if cls is SDAC else (model.q_net, "optimizer")
    layer = next(module for module in network.modules() if hasattr(module, "bias"))
    for register in (layer.register_forward_hook, getattr(model.policy, name).register_step_post_hook):
        with register(lambda *_: calls.append(1)):
            model.train(3)
        assert len(calls) >= 3
        calls.clear()
        model.train(3)
        assert not calls
    setattr(model.policy, name, own := th.optim.RMSprop(network.parameters()))
    model.train(3)
    assert {int(state["step"]) for state in own.state.values()} == {3}


def test_an_optimizers_state_that_is_replaced_again_and_again_is_the_one_that_steps():
    model = tiny(DQN, RandomEnv()).learn(32)
    saved = copy.deepcopy(model.get_parameters())
    for trial in range(24):
        for _ in range(1 + trial % 3):
            model.set_parameters(copy.deepcopy(saved))
        model.train(1)
        steps = [each["policy.optimizer"]["state"][0]["step"] for each in (model.get_parameters(), saved)]
        assert steps[0] == steps[1] + 1


def test_a_policy_that_keeps_changing_is_called_plainly_until_it_rests():
    layer = nn.LeakyReLU(0.0)
    quick, answers = shortcuts.Shortcuts(layer), []
    for slope in [*range(12), *[12] * 300]:
        layer.negative_slope = float(slope)
        quick.check()
        assert quick.forward(layer)(-th.ones(1)).item() == -slope
        answers.append(quick.can_record)
    assert answers[0] and not answers[12] and answers[-1]


def test_inputs_in_another_key_order_are_not_mixed_up():
    quick, one, two = shortcuts.Shortcuts(nn.Identity()), np.ones(1), np.full(1, 2.0)
    quick.check()
    difference = quick.forward(lambda parts: parts["a"] - parts["b"])
    assert difference({"a": one, "b": two}).item() == difference({"b": two, "a": one}).item() == -1


def test_masks_are_replayed_too():
    grid, masks = ActionGrid(spaces.MultiDiscrete([2, 1])), th.tensor([[True, False, True]])
    _, replay = record(lambda: grid.spread(masks).clone())
    masks[0, :2] = th.tensor([False, True])
    assert not replay.in_torch and replay().equal(grid.spread(masks))


def test_a_users_extractor_trains_in_training_mode_and_acts_in_evaluation_mode():
    class Watching(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 3)

        def forward(self, obs):
            modes.add((len(obs), self.training, th.is_grad_enabled()))
            return obs

    modes = set()
    tiny(DQN, RandomEnv(), policy_kwargs={"features_extractor_class": Watching}, exploration_initial_eps=0).learn(40)
    assert modes == {(1, False, False), (8, True, True), (8, False, False)}


def test_a_copy_of_a_model_trains_its_own_weights():
    model = tiny(Rainbow, RandomEnv()).learn(32)
    before, twin = weights(model), copy.deepcopy(model)
    twin.train(2)
    assert same_weights(model, before) and has_trained(twin, before)


def test_divergence_is_named_and_leaves_the_weights_whole():
    model = tiny(DQN, RandomEnv()).learn(32)
    before, model.replay_buffer.rewards[:] = weights(model), np.nan
    with pytest.raises(ValueError, match="diverged"):
        model.train(2)
    assert same_weights(model, before)


@pytest.mark.parametrize("cls", [SDAC, Rainbow])
def test_the_acting_network_predicts_saves_and_loads(cls, tmp_path):
    model = tiny(cls, RandomEnv(spaces.Box(50, 90, (3,)))).learn(48)
    network, obs = model.actor if cls is SDAC else model.q_net, np.random.uniform(50, 90, (40, 3))
    network.save(tmp_path / "network")
    loaded = type(network).load(tmp_path / "network", "cpu")
    th.testing.assert_close(loaded.state_dict(), network.state_dict())
    np.testing.assert_array_equal(loaded.predict(obs, deterministic=True)[0], network.predict(obs, deterministic=True)[0])


@pytest.mark.parametrize("cls", [SDAC, Rainbow])
def test_each_stored_observation_is_scaled_once_wherever_it_came_from(cls, tmp_path):
    def count(model):
        model.train(1)
        return int(model.policy.preprocess.count)

    model = tiny(cls, RandomEnv())
    for value in range(20):
        model.replay_buffer.add(np.full((1, 3), value), np.zeros((1, 3)), np.zeros(1), np.ones(1), np.ones(1), [{}])
    assert count(model) == 20 and model.policy.preprocess.statistics[0].tolist() == [9.5] * 3
    assert count(model.learn(32)) == 52
    model.save(tmp_path / "model")
    model.save(tmp_path / "both", include=["replay_buffer"])
    model.save_replay_buffer(tmp_path / "buffer")
    same, other = load(tmp_path / "model"), tiny(cls, make_vec_env(RandomEnv, 2))
    for each in (same, other):
        each.load_replay_buffer(tmp_path / "buffer")
    assert count(same) == count(other) == count(load(tmp_path / "both", RandomEnv())) == 52


def test_a_large_offset_keeps_its_signal():
    scaler, signal = Scaler((1,), "standard"), np.linspace(-1, 1, 9)[:, None]
    scaler.observe(1e9 + signal)
    np.testing.assert_allclose(scaler(th.tensor(1e9 + signal)), signal / signal.std(), atol=1e-5)


def test_action_noise_follows_the_number_of_environments():
    def env(n_envs):
        return make_vec_env(lambda: RandomEnv(action_space=BOX), n_envs)

    model = tiny(SDAC, env(2), action_noise=NormalActionNoise(np.zeros(2), np.ones(2))).learn(16)
    for n_envs in (3, 1):
        model.set_env(env(n_envs))
        assert model.learn(24).action_noise().size == 2 * n_envs


def test_torchs_threads_keep_their_denormals_after_training():
    th.set_num_threads(2)
    try:
        with training_runtime(threads=True):
            assert (th.tensor(1e-30) * 1e-10).view(th.int32) == 0
            th.ones(500_000).exp()
        assert (th.full((500_000,), 1e-30) * 1e-10).view(th.int32).all()
    finally:
        th.set_num_threads(1)
