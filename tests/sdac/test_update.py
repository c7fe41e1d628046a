"""The default update, against slow and obvious versions of its parts."""

import copy
import types

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_extra import SDAC
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.sdac.embedding import MixedEmbedding
from sb3_extra.sdac.objectives import MeanReturn, leap_loss
from sb3_extra.sdac.sampling import central_bins, draw, is_off_policy
from sb3_extra.sdac.update import UpdateSettings, update
from tests.envs import RandomEnv, tiny

BOX = spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))


def test_a_draw_is_flat_in_each_bin():
    th.manual_seed(0)
    bins = draw(th.tensor([0.1, 0.6, 0.0, 0.3]).expand(40_000, 1, 4))
    shares = np.histogram(bins, [0, 1e-9, 0.5, 1, 1.5, 2.5, 3 - 1e-9, 3])[0] / 40_000
    assert shares == pytest.approx([0.05, 0.05, 0.3, 0.3, 0, 0.15, 0.15], abs=0.01)


def test_a_draws_gradient_is_that_of_the_expectation():
    th.manual_seed(0)
    logits = th.tensor([0.0, 1.0, -0.5, 0.3], requires_grad=True)
    cells = (th.arange(4.0)[:, None] + th.linspace(-0.5, 0.5, 1001)).clamp(0, 3)
    (exact,) = th.autograd.grad(logits.softmax(0) @ cells.sin().mean(1), logits)
    (sampled,) = th.autograd.grad(draw(logits.softmax(0).expand(100_000, 1, 4)).sin().mean(), logits)
    th.testing.assert_close(sampled, exact, atol=3e-3, rtol=0)


def test_the_deterministic_action_stays_with_one_mode():
    probabilities = th.full((1, 1, 31), 1e-9)
    probabilities[0, 0, [3, 25, 26]] = th.tensor([0.35, 0.4, 0.25])
    assert central_bins(probabilities.log(), 2.0).item() == pytest.approx(25 + 0.25 / 0.65)
    shallow_bowl = (th.linspace(-1, 1.1, 31) ** 2)[None, None]
    assert central_bins(shallow_bowl, 0.1).item() > 29 and 15 < central_bins(shallow_bowl, 2.0).item() < 17


@pytest.mark.parametrize(("slope", "curvature"), [(0.3, 0), (-5, 0), (40, 0), (3, 2), (-8, 30)])
def test_with_one_mode_the_deterministic_action_is_the_mean(slope, curvature):
    actions = th.linspace(-1, 1, 31)
    logits = slope * actions - curvature * actions**2
    assert central_bins(logits[None, None], 1e-3).item() == pytest.approx((logits.softmax(0) * th.arange(31)).sum().item())


@pytest.mark.parametrize(
    "space", [BOX, spaces.Box(0, 600, (2,), np.int64), spaces.Box(np.float32([2, -3e38]), np.float32([2, 3e38]))]
)
def test_fractional_bins_and_actions_map_to_each_other(space):
    grid = ActionGrid(space, 31, continuous=True)
    bins = np.float32([[0, 0], [7.25, 18.5], [30, 30]]).clip(0, grid.sizes - 1).astype(np.float32)
    actions = grid.to_env(bins)
    assert all(action in space for action in actions) and (actions[[0, -1]] == [space.low, space.high]).all()
    np.testing.assert_allclose(grid(th.tensor(bins)), actions, rtol=1e-6)
    np.testing.assert_allclose(grid.nearest(actions), bins, atol=1e-5)


def slow_logits(critic, obs, action):
    gains = (4 * th.tanh(5 * critic.gains.logs / 4)).exp()
    sums = sum(
        inputs @ part.weight[0] + part.bias[0]
        for inputs, part in ((obs * gains[:3], critic.obs_in), (action * gains[3:], critic.action_in))
    )
    for layer in critic.layers:
        normed = (sums - sums.mean(1, keepdim=True)) / (sums.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        sums = normed.relu() @ layer.weight[0] + layer.bias[0]
    return sums


def test_both_losses_are_as_the_manual_says(monkeypatch):
    model = tiny(SDAC, RandomEnv(action_space=BOX), n_bins=31, n_atoms=9, gamma=0.9, n_steps=1, learning_rate=0.03).learn(96)
    model.policy.novelty.fit(96, 20.0)
    policy, batch, u = model.policy, model.replay_buffer.transitions(np.arange(40)), 0.3
    monkeypatch.setattr(th, "rand_like", lambda like: th.full_like(like, u))
    atoms, obs, next_obs = policy.support.atoms, *map(policy.preprocess, (batch.observations, batch.next_observations))

    def act(logits):
        edges = (np.arange(32) - 0.5) / 15 - 1
        rows = logits.softmax(-1).detach().flatten(0, 1).numpy()
        actions = [np.interp(u, np.append(0, row.cumsum()), edges) for row in rows]
        return th.tensor(actions).float().clamp(-1, 1).view(-1, 2)

    next_pmf = slow_logits(policy.critic_target, next_obs, act(policy.actor_target(next_obs))).softmax(-1)
    bonuses = copy.deepcopy(policy.novelty)(next_obs)
    assert bonuses.abs().max() > 0.01
    returns = (batch.rewards + (1 - batch.dones) * (0.1 * bonuses + 0.9 * atoms)).clamp(atoms[0], atoms[-1])
    nearness = (1 - (returns[:, :, None] - atoms).abs() / (atoms[1] - atoms[0])).relu()
    target = (next_pmf[:, :, None] * nearness).sum(1)
    critic_loss = -(target * slow_logits(policy.critic, obs, batch.actions).log_softmax(-1)).sum(1).mean()

    losses, before = [], copy.deepcopy(policy.critic_target.layers[-1].weight)
    no_step = types.SimpleNamespace(minimize=losses.append)
    update(
        policy,
        no_step,
        no_step,
        UpdateSettings(0.9, 0.25, MeanReturn(0.6, 0.1, 1.0, False), False, 0, True),
        True,
        True,
        False,
        batch,
    )
    values = slow_logits(policy.critic, obs, act(policy.actor(obs))).softmax(-1) @ atoms
    entropy = th.distributions.Categorical(logits=policy.actor(obs)).entropy().sum(1)
    actor_loss = -(10 * (values - atoms[0]) / (atoms[-1] - atoms[0]) + policy.actor.log_temperature().exp() * entropy).mean()
    th.testing.assert_close(losses, [critic_loss, actor_loss], atol=1e-4, rtol=1e-4)
    th.testing.assert_close(
        th.autograd.grad(losses[1], policy.actor.temperature_weight)[0] / 3, entropy.mean() / (2 * np.log(31)) - 0.6
    )
    th.testing.assert_close(policy.critic_target.layers[-1].weight, 0.75 * before + 0.25 * policy.critic.layers[-1].weight)


def test_a_leap_favours_each_better_bin_by_its_gain_and_no_illegal_one():
    th.manual_seed(0)
    logs, values = th.zeros(4, requires_grad=True), th.tensor([3.0, 0.0, 1.5, 9.0])
    legal = th.tensor([True, True, True, False])
    leap_loss(logs.expand(30_000, 1, 4), legal, th.ones(30_000), lambda bins: values[bins[:, 0]]).backward()
    assert (-logs.grad).tolist() == pytest.approx([2 / 3, 0, 0.5 / 3, 0], abs=0.02)


@pytest.mark.parametrize(("ent_coef", "hottest"), [("auto", 0.1), ("auto_0.5", 0.5)])
def test_an_entropy_that_is_out_of_reach_doesnt_heat_without_end(ent_coef, hottest):
    model = tiny(SDAC, RandomEnv(action_space=BOX), ent_coef=ent_coef, learning_rate=0.3, target_entropy=9)
    model.learn(24).train(20)
    assert model.actor.log_temperature().exp().item() == pytest.approx(hottest)


def test_hidden_weights_keep_their_length():
    model = tiny(SDAC, RandomEnv(action_space=BOX), learning_rate=0.1, policy_kwargs={"n_critics": 2}).learn(48)
    critic = model.critic
    lengths = [th.cat([critic.obs_in.weight, critic.action_in.weight], 1), critic.layers[0].weight]
    lengths = [each.norm(dim=1).flatten() for each in (*lengths, *(layer.weight for layer in model.actor.layers[:-1]))]
    th.testing.assert_close(th.cat(lengths), th.ones(48))


@pytest.mark.parametrize("n_dims", [1, 4, 17])
def test_a_policys_own_draws_are_seldom_off_policy_and_distant_actions_are(n_dims):
    th.manual_seed(0)
    logs = (-((th.arange(31.0) - 15) ** 2) / 10).log_softmax(0).expand(4000, n_dims, 31)
    own = draw(logs.exp())
    assert is_off_policy(logs, own).float().mean().item() == pytest.approx(0.05, abs=0.025)
    assert is_off_policy(logs, (own + 9).clamp(max=30)).float().mean() > 0.9


@pytest.mark.parametrize("settings", [{"cut_returns": True}, {"cut_returns": True, "prioritized_replay": True}, {}])
def test_off_policy_marks_reach_the_buffer_though_only_every_second_update_finds_them(settings):
    model = tiny(SDAC, RandomEnv(action_space=BOX), batch_size=256, learning_rate=0, n_steps=3, **settings).learn(32)
    model.actor.layers[-1].bias.data[:8] += 20  # The lower half of the first dimension's bins.
    model.train(4)
    buffer = model.replay_buffer
    if model.cut_returns:
        assert (buffer.off_policy[:32, 0] == (buffer.actions[:32, 0, 0] > 0)).all()
    else:
        assert buffer.off_policy is None


def test_a_mixed_action_is_seen_as_one_that_could_be_stored():
    th.manual_seed(0)
    mixed = MixedEmbedding(ActionGrid(spaces.MultiDiscrete([3, 5])), [False, True])
    probabilities = th.tensor([[0.2, 0.0, 0.8, 0, 0], [0, 0, 0, 0.5, 0.5]], requires_grad=True)
    seen = mixed(probabilities.expand(4000, 2, 5))
    th.testing.assert_close(mixed.of_bins(th.tensor([[2, 3]])), th.tensor([[-1 / 3, -1 / 3, 2 / 3, 0.5]]))
    assert ((seen[:, :3] + 1 / 3).amax(1) > 0.999).all() and seen[:, 3].min() >= 0.25 and seen[:, 3].max() <= 1
    assert (seen.mean(0)[:3] + 1 / 3).tolist() == pytest.approx([0.2, 0, 0.8], abs=0.02)
    (slopes,) = th.autograd.grad(seen[:, 0].mean() + seen[:, 3].mean(), probabilities)
    assert slopes[0, 0] > slopes[0, 2] and slopes[1, 4] > slopes[1, 3]


def test_bfloat16_rounds_an_update_and_nothing_that_is_kept_or_reported():
    exact, rounded = (
        tiny(SDAC, RandomEnv(action_space=BOX), bfloat16=flag, learning_rate=0).learn(24) for flag in (False, True)
    )
    losses = [model.logger.name_to_value["train/critic_loss"] for model in (exact, rounded)]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=1e-2)
    assert th.bfloat16 not in {tensor.dtype for tensor in rounded.policy.state_dict().values()}
    exact.set_parameters(rounded.get_parameters())
    obs = exact.observation_space.sample()
    np.testing.assert_array_equal(exact.return_distribution(obs, raw=True), rounded.return_distribution(obs, raw=True))
