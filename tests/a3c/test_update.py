"""One worker's updates against SB3's A2C on the same rollouts, and the statistics' merge against NumPy."""

import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import A2C
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_extra import A3C
from sb3_extra.a3c.envs import EnvShare
from sb3_extra.a3c.protocol import Job, Orders, copy_to_cpu
from sb3_extra.a3c.statistics import Moments, Statistics, added_since
from sb3_extra.a3c.store import Applier, Mirror, Store, Update
from sb3_extra.a3c.worker import GradientWorker
from sb3_extra.base.policy_runner import scaling_statistics, views
from sb3_extra.fast.runtime import training_runtime
from sb3_extra.nets.actor_critic import NORMALIZATIONS
from tests.a3c.helpers import Watch
from tests.envs import RandomEnv


class Scripted(RandomEnv):
    """The same episodes whatever the seed. Some terminate, and some meet the time limit."""

    def __init__(self, action_space, seed):
        super().__init__(action_space=action_space, length=4)
        self.first_seed, self.has_run = seed, False

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None if self.has_run else self.first_seed)

    def step(self, action):
        self.has_run = True
        return super().step(action)


def replay_in_a2c(reference, steps):
    """Make SB3's A2C take the recorded actions. Its own code does everything else."""
    policy, actions = reference.policy, iter([th.tensor(step["actions"]) for step in steps])

    def forward(obs):
        action = next(actions)
        action = action.flatten() if isinstance(policy.action_space, spaces.Discrete) else action
        return action, *policy.evaluate_actions(obs, action)[:2]

    policy.forward = forward
    reference.learn(len(steps) * reference.n_envs)


@pytest.mark.parametrize(
    ("space", "n_envs", "settings"),
    [
        (spaces.Discrete(3), 1, {"use_rms_prop": True}),
        (spaces.Box(-1, 1, (2,)), 2, {"use_rms_prop": False, "normalize_advantage": True, "max_grad_norm": 100}),
        (spaces.MultiDiscrete([2, 3]), 1, {"policy_kwargs": {"optimizer_class": th.optim.SGD}, "gae_lambda": 1.0}),
        (spaces.MultiBinary(2), 3, {"policy_kwargs": {"optimizer_class": th.optim.Adamax}}),
    ],
)
def test_one_workers_updates_equal_a2cs(space, n_envs, settings):
    common = {
        "learning_rate": 0.003,
        "n_steps": 6,
        "gamma": 0.9,
        "gae_lambda": 0.8,
        "ent_coef": 0.1,
        "vf_coef": 0.7,
        "seed": 0,
    }
    settings = common | {"normalize_advantage": False, "max_grad_norm": 0.5, "use_rms_prop": True} | settings

    def make_env():
        return DummyVecEnv([lambda seed=seed: Scripted(space, seed) for seed in range(n_envs)])

    model, reference, watch = (
        A3C("MlpPolicy", make_env(), n_workers=1, **dict.fromkeys(NORMALIZATIONS, False), **settings),
        A2C("MlpPolicy", make_env(), **settings),
        Watch(),
    )
    model.policy.action_net.weight.data.normal_(std=0.3)
    reference.policy.load_state_dict(model.policy.state_dict())
    before = model.policy.parameters_to_vector()
    model.learn(24 * n_envs, watch)
    replay_in_a2c(reference, watch.steps)

    ends = {info["TimeLimit.truncated"] for step in watch.steps for info in step["infos"] if "terminal_observation" in info}
    assert ends == {True, False}
    assert model._n_updates == reference._n_updates == 4
    change, expected = model.policy.parameters_to_vector() - before, reference.policy.parameters_to_vector() - before
    assert np.linalg.norm(change - expected) < 1e-3 * np.linalg.norm(expected)
    state, expected_state = (agent.policy.optimizer.state_dict()["state"] for agent in (model, reference))
    th.testing.assert_close({key: part for key, part in state.items() if part}, expected_state, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("tolerance", "shares"), [(2, [1, 2 / 3, 1 / 2]), (None, [1, 1, 1])])
def test_a_stale_gradient_takes_a_shorter_step(tolerance, shares):
    policy = A3C("MlpPolicy", RandomEnv, policy_kwargs={"optimizer_class": th.optim.SGD}).policy
    store = Store(policy, 1)
    applier, update = (
        Applier(store, policy, True),
        Update(np.ones(len(store.weights), np.float32), np.zeros(0), 0, 0.1, tolerance),
    )
    for staleness, share in enumerate(shares):
        before = store.weights.clone()
        assert applier.apply(0, update) == staleness
        np.testing.assert_allclose(before - store.weights, 0.1 * share, atol=1e-6)


def test_a_memory_is_trained_on_what_it_recalled_while_acting():
    model = A3C("MlpLstmPolicy", DummyVecEnv([lambda: RandomEnv(length=4)] * 2), n_workers=1, n_steps=7, seed=0)
    orders = Orders(model.settings, 0, 100, [], [part.numpy() for part in scaling_statistics(model.policy)])
    job = Job(0, 0, EnvShare(model.env, 0, 1), model.policy, model.adapter, orders)
    with training_runtime(threads=False):
        worker = GradientWorker(job)
        _, rollout = worker._collect(), worker._collect()
    dones, size = rollout.steps.dones, len(rollout.steps.dones)
    assert rollout.cut_rows and rollout.states[:2].any() and rollout.states[size + 2 :].any(1).all()
    assert rollout.states[2 : size + 2].any(1).tolist() == (~dones).tolist()
    step_by_step = worker._values(rollout)
    np.testing.assert_allclose(worker.runner.values(worker._inputs(rollout), False), step_by_step[:size], atol=1e-5)


@pytest.mark.parametrize("stack_first", [True, False])
def test_vec_normalize_sees_every_workers_samples(stack_first):
    env = DummyVecEnv(
        [lambda centre=centre: RandomEnv(spaces.Box(centre - 1, centre + 1, (2,)), length=99) for centre in (0, 10)]
    )
    env = VecNormalize(VecFrameStack(env, 3)) if stack_first else VecFrameStack(VecNormalize(env), 3)
    model = A3C("MlpPolicy", env, 0.001, n_steps=16, seed=0, normalize_observations=False, shortcuts=False)
    merged, store = Statistics(model.env), Store(model.policy, 2)

    def orders():
        return Orders(model.settings, 0, 10**6, merged.get(), [part.numpy() for part in scaling_statistics(model.policy)])

    with training_runtime(threads=False):
        jobs = [Job(index, index, EnvShare(model.env, index, 2), model.policy, model.adapter, orders()) for index in (0, 1)]
        workers, answers, newest = [GradientWorker(pickle.loads(job.dumps())) for job in jobs], [orders(), orders()], {}
        for index in (1, 1, 0, 1, 0, 1, 1, 1, 0, 1):
            workers[index].compute(store.weights, store.buffers, 0)
            report = workers[index].report([])
            workers[index].adopt(answers[index], report)  # A worker goes on before its report is answered.
            merged.add(report.statistics)
            answers[index], newest[index] = orders(), report.steps.new_obs[:, -1].mean()
    statistics = model.get_vec_normalize_env()
    assert (statistics.obs_rms.count, statistics.ret_rms.count) == pytest.approx((162, 160), abs=0.01)
    assert statistics.obs_rms.mean[-1] == pytest.approx(7, abs=0.2)
    # With only its own samples, a worker's observations would centre on 0.
    assert newest[0] < -0.5 and newest[1] > 0.4


def test_all_workers_step_one_optimizer():
    policy = A3C("MlpPolicy", RandomEnv).policy
    store, reference = Store(policy, 2), copy_to_cpu(policy)
    appliers = [Applier(store, copy_to_cpu(policy), shortcuts) for shortcuts in (True, False)]
    for worker, gradient in zip((0, 1, 1, 0, 1), th.randn(5, len(store.weights)), strict=True):
        appliers[worker].apply(worker, Update(gradient.numpy(), np.zeros(0), store.version(), 0.01, None))
        for parameter, part in zip(parameters := list(reference.parameters()), views(gradient, parameters), strict=True):
            parameter.grad = part
        reference.optimizer.param_groups[0]["lr"] = 0.01
        reference.optimizer.step()
    Mirror(store, policy).pull()
    assert store.applied.tolist() == [2, 3]
    th.testing.assert_close(policy.state_dict(), reference.state_dict())
    th.testing.assert_close(*(each.optimizer.state_dict()["state"] for each in (policy, reference)))


@given(st.integers(1, 10_000), st.integers(1, 50), st.sampled_from([0.0, 1e3]))
def test_the_added_samples_are_recovered(n_before, n_added, offset):
    rng, running = np.random.default_rng(n_before), RunningMeanStd(shape=(2,))
    running.update(offset + rng.normal(size=(n_before, 2)))
    before, samples = Moments(running.mean, running.var, running.count), offset + 3 * rng.normal(size=(n_added, 2))
    for sample in samples:
        running.update(sample[None])
    added = added_since(before, Moments(running.mean, running.var, running.count))
    assert added.n == pytest.approx(n_added)
    np.testing.assert_allclose([added.mean, added.var], [samples.mean(0), samples.var(0)], atol=1e-5)
