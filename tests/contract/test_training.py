"""What any SB3 algorithm does, and the ways in which SB3's own would bite a subclass."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_extra import A3C
from tests.envs import VECTOR, Counter, Poisoned, RandomEnv, has_trained, same_weights, tiny, weights

OBS = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32)


def envs(n_envs=1, make=RandomEnv):
    return make_vec_env(make, n_envs)


def test_a_seed_decides_the_run(cls):
    first, again, other = (tiny(cls, envs(), seed=seed).learn(48) for seed in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)


def test_a_second_learn_and_another_number_of_environments(cls):
    model = tiny(cls, envs(2)).learn(48)
    steps, before = model.num_timesteps, weights(model)
    assert model.learn(48, reset_num_timesteps=False).num_timesteps >= steps + 48
    assert has_trained(model, before)
    steps, before = model.num_timesteps, weights(model)
    with pytest.raises(ValueError, match="spaces do not match"):
        model.set_env(envs(3, Counter))
    assert model.n_envs == 2
    model.set_env(envs(3))
    assert model.learn(48, reset_num_timesteps=False).n_envs == 3 and has_trained(model, before)
    if hasattr(model, "replay_buffer"):
        assert 3 * model.replay_buffer.size() == model.num_timesteps
    assert 48 <= model.learn(48).num_timesteps < steps


def test_parameters_move_between_models_with_their_optimizers(cls):
    source, target = tiny(cls, envs()).learn(48), tiny(cls, envs(), seed=5).learn(24)
    parameters = copy.deepcopy(source.get_parameters())
    assert all("optim" in name for name in parameters.keys() - {"policy"})
    target.set_parameters(parameters)
    th.testing.assert_close(target.get_parameters()["policy"], parameters["policy"])
    for name in parameters.keys() - {"policy"}:
        th.testing.assert_close(target.get_parameters()[name]["state"], parameters[name]["state"])
    assert has_trained(target.learn(48), weights(source))


def test_a_policy_saves_alone(cls, tmp_path):
    model = tiny(cls, envs(), policy_kwargs={"activation_fn": "Leaky_ReLU", "net_arch": [5]}).learn(48)
    model.policy.save(tmp_path / "policy.pt")
    policy = type(model.policy).load(tmp_path / "policy.pt", device="cpu")
    assert policy.activation_fn is th.nn.LeakyReLU
    np.testing.assert_array_equal(policy.predict(OBS, deterministic=True)[0], model.predict(OBS, deterministic=True)[0])
    assert not [name for name in policy.state_dict() if "atoms" in name or "noise" in name]


class Normed(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.linear, self.norm = th.nn.Linear(3, 4), th.nn.BatchNorm1d(4)

    def forward(self, observations):
        return self.norm(self.linear(observations))


@pytest.mark.parametrize("shared", [True, False])
def test_batch_norm_learns_in_updates_alone(cls, shared):
    policy_kwargs = {"features_extractor_class": Normed}
    settings = {"target_update_interval": 2} if hasattr(cls, "replay_buffer") else {}
    if not hasattr(cls, "_default_width"):
        policy_kwargs["share_features_extractor"] = shared
    model = tiny(cls, envs(), policy_kwargs=policy_kwargs, **settings).learn(64)
    means = [value for name, value in weights(model).items() if "running_mean" in name]
    assert means and all(mean.any() for mean in means)
    before = weights(model)
    model.predict(OBS[0]), model.predict(OBS, deterministic=True)
    assert same_weights(model, before)


def test_the_callers_arguments_are_left_alone(cls):
    settings = {"policy_kwargs": {"net_arch": [4], "optimizer_kwargs": {}, "features_extractor_kwargs": {}}}
    if hasattr(cls, "replay_buffer"):
        settings |= {"replay_buffer_kwargs": {"n_steps": 2}}
    before = copy.deepcopy(settings)
    cls("MlpPolicy", envs(), **settings)
    assert settings == before


def test_a_linear_learning_rate_stops_at_zero(cls):
    asked = []
    tiny(cls, envs(3), learning_rate=lambda left: asked.append(left) or 1e-3 * left).learn(50)
    assert min(asked) == 0


def test_stock_callbacks_and_the_logger(cls, tmp_path):
    seen, env = [], envs(2)

    def look(variables, _):
        seen.append([len(variables[name]) for name in ("dones", "infos", "new_obs", "rewards", "actions")])
        return variables["total_timesteps"] == 80

    evaluation = callbacks.EvalCallback(envs(), n_eval_episodes=1, eval_freq=10, best_model_save_path=tmp_path, verbose=0)
    checkpoints = callbacks.CheckpointCallback(20, tmp_path, save_replay_buffer=True)
    model = tiny(cls, env)
    model.set_logger(configure(str(tmp_path), ["csv", "tensorboard"]))
    model.learn(
        80,
        [callbacks.ConvertCallback(look), evaluation, checkpoints, callbacks.LogEveryNTimesteps(20)],
        log_interval=1,
        progress_bar=True,
    )
    assert 2 * len(seen) == model.num_timesteps >= 80 and {size for sizes in seen for size in sizes} == {2}
    assert cls.load(tmp_path / "rl_model_40_steps.zip").num_timesteps == 40 and cls.load(tmp_path / "best_model")
    assert {"rollout/ep_rew_mean", "train/n_updates"} <= set(
        (tmp_path / "progress.csv").read_text().splitlines()[0].split(",")
    )
    assert np.isfinite(evaluate_policy(model, envs(), 2)).all()
    for stopper in (
        callbacks.StopTrainingOnMaxEpisodes(2),
        callbacks.EvalCallback(envs(), callbacks.StopTrainingOnRewardThreshold(-99), eval_freq=5, n_eval_episodes=1),
        callbacks.EvalCallback(envs(), None, callbacks.StopTrainingOnNoModelImprovement(0), eval_freq=5, n_eval_episodes=1),
    ):
        assert model.learn(5000, stopper).num_timesteps < 500


@pytest.mark.parametrize("stack_first", [True, False])
def test_vec_normalize_and_frame_stack_in_either_order(cls, stack_first):
    def make():
        env = envs(2, lambda: Counter(length=5))
        return VecNormalize(VecFrameStack(env, 2)) if stack_first else VecFrameStack(VecNormalize(env), 2)

    evaluation = callbacks.EvalCallback(make(), n_eval_episodes=2, eval_freq=10, verbose=0)
    model = tiny(cls, make()).learn(64, evaluation)
    assert model.get_vec_normalize_env().obs_rms.mean[-1] > 5 and evaluation.best_mean_reward == 5
    if hasattr(model, "replay_buffer"):
        (batch,) = model._replay.sample(1, 64)
        assert batch.observations.shape == (64, 2) and batch.observations.abs().max() < 4


def test_stops_and_restarts_store_no_false_transition(off_policy):
    model = tiny(off_policy, Counter(length=50), n_steps=4, gamma=1.0)
    for reset in (True, False, True, False):
        model.learn(99, lambda variables, _: variables["self"].num_timesteps % 5 != 0, reset_num_timesteps=reset)
    with pytest.raises(ZeroDivisionError):
        model.learn(99, lambda *_: 1 / 0, reset_num_timesteps=False)
    model.learn(8, reset_num_timesteps=False)
    assert model.replay_buffer.size() == 4 * 5 + 8
    batch = model.replay_buffer.transitions(np.arange(28))
    # Each step adds 1 to the observation and pays 1, and a reset only adds.
    assert (batch.next_observations - batch.observations).equal(batch.rewards) and not batch.dones.any()


@pytest.mark.parametrize(("what", "value"), [("reward", np.nan), ("observation", np.inf)])
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_stops_training_before_it_does_harm(cls, what, value, normalized):
    steps = iter([-1, 30])
    env = envs(2, lambda: Poisoned(RandomEnv(VECTOR), next(steps), what, value))
    model = tiny(cls, VecNormalize(env) if normalized else env)
    with pytest.raises(
        Exception, match=rf"Environment 1 returned a NaN or infinite .*{what}.* at step {'' if cls is A3C else 60}"
    ):
        model.learn(100_000)
    assert all(value.isfinite().all() for value in weights(model).values())
    if normalized:
        assert np.isfinite([*model.env.obs_rms.mean, model.env.ret_rms.var]).all()
    if cls is not A3C:  # Its workers would start again from the same poisoned copy.
        assert all(value.isfinite().all() for value in weights(model.learn(64, reset_num_timesteps=False)).values())


def test_a_misspelt_policy(cls):
    with pytest.raises(ValueError, match="Did you mean 'MlpPolicy'"):
        cls("MLPPolicy", envs())


def test_all_tensors_of_an_update_are_on_the_models_device(off_policy, monkeypatch):
    # The meta device computes nothing, but like a GPU it refuses to mix with the CPU's tensors.
    # Priorities and cut returns are read back, which it can't do.
    model = tiny(off_policy, envs(), prioritized_replay=False, n_steps=1).learn(32)
    model.device = model.replay_buffer.device = th.device("meta")
    on_cpu = list(model.policy.parameters())
    moved = dict(zip(on_cpu, model.policy.to("meta").parameters(), strict=True))
    getattr(model, "_grid", model.policy).to("meta")
    monkeypatch.setattr(type(model._return_scale), "is_due", lambda *_: False)
    for optimizer in model._optimizers():
        optimizer.state.clear()
        for group in optimizer.param_groups:
            group["params"] = [moved[parameter] for parameter in group["params"]]
    before = model._n_updates
    model.train(2, 8)
    assert model._n_updates == before + 2


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_trains_and_its_zip_opens_on_the_cpu(cls, tmp_path):
    model = tiny(cls, envs(2), device="cuda").learn(64)
    model.save(tmp_path / "model")
    actions = cls.load(tmp_path / "model", device="cpu").predict(OBS, deterministic=True)[0]
    np.testing.assert_array_equal(actions, model.predict(OBS, deterministic=True)[0])


def test_importing_the_algorithms_brings_in_no_zoo_and_patches_nothing():
    code = """
import sys, gymnasium, stable_baselines3 as sb3
before = gymnasium.wrappers.TimeLimit, dict(vars(sb3.DQN)), dict(vars(sb3.common.base_class.BaseAlgorithm))
from sb3_extra import A3C, REINFORCE, SDAC, Rainbow, load, resume
assert before == (gymnasium.wrappers.TimeLimit, dict(vars(sb3.DQN)), dict(vars(sb3.common.base_class.BaseAlgorithm)))
assert not {"rl_zoo3", "optuna", "ray"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
