"""The update against a plain loop, and against the exact policy gradient of a small MDP."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy as StockPolicy

from sb3_extra import REINFORCE
from sb3_extra.reinforce.update import passes, policy_gradient
from tests.envs import RandomEnv

# Three states in a row. An action pays REWARD, and then the episode goes on with probability GO_ON.
REWARD = np.array([[3.0, 4.0], [4.0, 2.0], [2.0, 5.0]])
GO_ON = np.array([[0.9, 0.6], [0.5, 0.9], [0.0, 0.0]])


class Chain(gym.Env):
    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward, ended = REWARD[self.state, action], bool(self.np_random.random() >= GO_ON[self.state, action])
        self.state += not ended
        return self.state, reward, ended, False, {}


def exact_values(logits):
    values = [th.zeros(())]
    for state in (2, 1, 0):
        values.insert(0, logits[state].softmax(0) @ (th.tensor(REWARD[state]) + th.tensor(GO_ON[state]) * values[0]).float())
    return th.stack(values[:3])


def collect(model):
    _, callback = model._setup_learn(1, ConvertCallback(None), reset_num_timesteps=False)
    assert model.collect_rollouts(model.env, callback, model.rollout_buffer)
    return list(model.rollout_buffer)


def gradient_of(model, episodes):
    model._runner.check(model.policy.optimizer)
    return policy_gradient(model._runner, episodes, model.settings, model._normalize_advantages).flat


def gradient(policy):
    return th.cat([th.zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in policy.parameters()])


def test_mean_gradient_is_exact_and_baselines_only_lower_the_variance():
    settings = {"n_episodes": 6, "gamma": 1.0, "episode_weighting": "steps", "normalize_advantage": False, "seed": 0}
    model = REINFORCE("MlpPolicy", make_vec_env(Chain, 5), policy_kwargs={"net_arch": []}, **settings)
    table = model.policy.action_net.weight
    table.data = th.tensor([[0.3, -0.5, 0.4], [-0.2, 0.1, 0.0]])
    values = exact_values(table.T)
    exact = th.autograd.grad(values[0], table)[0].numpy()
    model.policy.value_net.weight.data = values.detach()[None]

    samples = {None: [], "mean": [], "value": []}
    for _ in range(300):
        episodes = collect(model)
        for model.baseline, found in samples.items():
            found.append(-gradient_of(model, episodes)[: table.numel()].view_as(table).numpy())

    for found in samples.values():
        error = np.std(found, axis=0) / np.sqrt(len(found))
        assert (np.abs(np.mean(found, axis=0) - exact) < 3.5 * error).all()
    # The check is sharp enough to see a gradient that is off by a fifth.
    assert (3.5 * error < 0.2 * np.abs(exact)).any()
    variance = {baseline: np.var(found, axis=0).sum() for baseline, found in samples.items()}
    assert variance["value"] < variance["mean"] < 0.5 * variance[None]


def slow_gradient(model, episodes):
    """One step at a time, through SB3's own distributions."""
    policy, gamma = copy.deepcopy(model.policy), model.gamma

    def future(episode, t):
        total = sum(gamma**k * float(reward) for k, reward in enumerate(episode.rewards[t:]))
        if model.baseline == "value" and episode.cut_off_obs is not None:
            total += gamma ** (len(episode) - t) * policy.predict_values(th.tensor(episode.cut_off_obs)).item()
        return total

    steps = []
    for episode in episodes:
        for t in range(len(episode)):
            obs, action = th.tensor(episode.observations[t : t + 1]), th.tensor(episode.actions[t])
            value, log_prob, entropy = StockPolicy.evaluate_actions(policy, obs, action)
            others = [future(other, t) for other in episodes if other is not episode and len(other) > t]
            baseline = {None: 0.0, "mean": np.mean(others or [0.0]), "value": value.item()}[model.baseline]
            weight = 1 / len(episodes) / (len(episode) if model.episode_weighting == "equal" else 1)
            steps.append((future(episode, t) - baseline, future(episode, t), value, log_prob, entropy, weight))
    advantages = th.tensor([step[0] for step in steps])
    if model.normalize_advantage:
        advantages = (advantages - advantages.mean()) / advantages.std()
    policy.zero_grad()
    for advantage, (_, target, value, log_prob, entropy, weight) in zip(advantages, steps, strict=True):
        value_loss = model.vf_coef * (value - target) ** 2 if model.baseline == "value" else 0
        (weight * (-advantage * log_prob - model.ent_coef * entropy + value_loss)).sum().backward()
    return gradient(policy)


@pytest.mark.parametrize("baseline", ["value", "mean", None])
@pytest.mark.parametrize("weighting", ["steps", "equal"])
@pytest.mark.parametrize("normalize", [False, True])
def test_gradient_matches_a_plain_loop_in_chunks_together_and_by_episode(baseline, weighting, normalize, monkeypatch):
    monkeypatch.setattr("sb3_extra.reinforce.update._CHUNK", 16)
    settings = {"baseline": baseline, "episode_weighting": weighting, "normalize_advantage": normalize}
    settings |= {"ent_coef": 0.3, "vf_coef": 0.7, "policy_kwargs": {"net_arch": [4]}}
    model = REINFORCE("MlpPolicy", RandomEnv(), n_episodes=6, gamma=0.9, seed=1, **settings)
    model.policy.action_net.weight.data.normal_()
    episodes = collect(model)
    assert {episode.cut_off_obs is None for episode in episodes} == {True, False}
    expected, batches = slow_gradient(model, episodes), []
    th.testing.assert_close(gradient_of(model, episodes), expected, atol=1e-4, rtol=1e-4)
    assert model._runner.can_take_chunks and sum(map(len, episodes)) % 16
    model.policy.action_net.register_forward_hook(lambda module, inputs, output: batches.append(len(output)))
    lengths = [len(episode) for episode in episodes]
    for model.backward_separately, sizes in [(False, [sum(lengths)]), (True, lengths)]:
        batches.clear()
        th.testing.assert_close(gradient_of(model, episodes), expected, atol=1e-4, rtol=1e-4)
        assert batches == sizes


def test_a_memory_is_trained_on_what_it_recalled_while_acting():
    env = make_vec_env(lambda: RandomEnv(action_space=gym.spaces.Box(-99, 99, (1,))), 2)
    model = REINFORCE("MlpLstmPolicy", env, n_episodes=5, policy_kwargs={"log_std_init": -8}, seed=0)
    episodes, runner = collect(model), model._runner
    obs, actions = np.concatenate([e.observations for e in episodes]), np.concatenate([e.actions for e in episodes])
    ((inputs, _, _),) = passes(runner, obs, list(map(len, episodes)), separately=False)
    # So narrow a Gaussian finds an action likely only in the very state in which it was drawn.
    assert runner.score(inputs._make(map(th.tensor, inputs)), th.tensor(actions), None).log_probs.min() > 0


def test_one_clipped_step_for_each_rollout():
    sgd = {"optimizer_class": th.optim.SGD}
    model = REINFORCE("MlpPolicy", RandomEnv(), learning_rate=0.5, max_grad_norm=0.01, policy_kwargs=sgd, seed=0)
    before = model.policy.parameters_to_vector()
    model.learn(1)
    assert np.linalg.norm(model.policy.parameters_to_vector() - before) == pytest.approx(0.005, rel=1e-3)
