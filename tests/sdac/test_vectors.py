"""Three successive updates on one batch, against values that were computed independently in float64."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_extra import SDAC
from sb3_extra.rl.returns import project
from sb3_extra.sdac.embedding import square_wave
from sb3_extra.sdac.update import next_returns, with_terminal_bonus
from tests.envs import RandomEnv

VECTORS = json.loads((Path(__file__).parent / "sdac_vectors.json").read_text())


def tensors_by_reference_name(policy):
    """Our tensors, as views in ``nn.Linear``'s layout."""
    found = {}
    for prefix, actor, critics in (("", policy.actor, policy.critic), ("target_", policy.actor_target, policy.critic_target)):
        found[prefix + "actor"] = {name.replace("layers.", "layer_"): value.data for name, value in actor.named_parameters()}
        for twin in (0, 1):
            found[f"{prefix}critic_{twin + 1}"] = {
                name.replace("layers.", "layer_"): value.data[twin].T if name.endswith("weight") else value.data[twin, 0]
                for name, value in critics.named_parameters()
            }
    return found


@pytest.fixture
def float64():
    th.set_default_dtype(th.float64)
    yield
    th.set_default_dtype(th.float32)


@pytest.mark.parametrize("m", VECTORS["embedding"])
def test_square_wave(m):
    np.testing.assert_allclose(square_wave(int(m)) * int(m), VECTORS["embedding"][m])


@pytest.mark.parametrize("shortcuts", [False, True])
def test_train_reproduces_the_vectors(float64, monkeypatch, shortcuts):
    sizes, data = VECTORS["sizes"], {name: np.array(value) for name, value in VECTORS["batch"].items()}
    env = RandomEnv(spaces.Box(-9, 9, (sizes["obs"],), np.float64), spaces.Box(-1, 1, (sizes["action_dims"],)))
    model = SDAC(
        "MlpPolicy",
        env,
        n_bins=sizes["n_bins"],
        update="published",
        n_steps=1,
        shortcuts=shortcuts,
        layer_norm=False,
        normalize_observations=False,
        policy_kwargs={"net_arch": [sizes["hidden"]] * 3},
        **VECTORS["settings"],
    ).learn(0)
    model.policy.preprocess = th.nn.Identity()
    for network, tensors in tensors_by_reference_name(model.policy).items():
        for name, tensor in tensors.items():
            tensor.copy_(th.tensor(VECTORS["weights_before"][network][name]))
    buffer = model.replay_buffer
    buffer.rewards, buffer.dones = buffer.rewards.astype(float), buffer.dones.astype(float)
    for row in zip(*(data[name] for name in ("obs", "next_obs", "bins", "reward", "terminated")), strict=True):
        buffer.add(row[0], row[1], model.policy.grid.to_stored(row[2]), row[3], row[4], [{}])
    rows = buffer.transitions(np.arange(8))
    monkeypatch.setattr(model._replay, "_batches", lambda *_: [rows])
    batch, policy = rows, model.policy
    batch = with_terminal_bonus(batch, model.terminal_bonus * model.reward_scale, model.gamma)

    def check(actual, expected):
        np.testing.assert_allclose(actual.detach(), expected, rtol=1e-8, atol=1e-9)

    for expected in VECTORS["updates"]:
        next_pmf, model.logger.name_to_value = next_returns(policy, batch.next_observations, None)[1], {}
        model.train(1, 8)
        check(next_pmf, expected["next_pmf"])
        target, _ = project(next_pmf, batch.rewards, batch.bootstrap_discounts(model.gamma), policy.support.atoms)
        check(target, expected["target_pmf"])
        for name in ("critic_loss", "actor_loss", "entropy", "entropy_floor"):
            logged = model.logger.name_to_value.get(f"train/{name}")
            assert logged is None if expected.get(name) is None else logged == pytest.approx(np.mean(expected[name]), 1e-8)
    for network, tensors in tensors_by_reference_name(model.policy).items():
        assert tensors.keys() == VECTORS["weights_after"][network].keys()
        for name, tensor in tensors.items():
            check(tensor, VECTORS["weights_after"][network][name])
