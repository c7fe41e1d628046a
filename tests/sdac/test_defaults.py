import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.utils import LinearSchedule

from sb3_extra import SDAC, Rainbow
from sb3_extra.common.nets.obs_scaler import Scaler
from sb3_extra.sdac.exploration import search_rate
from tests.envs import RandomEnv, tiny

BOX = spaces.Box(-1, 1, (2,))


def sized(n_observed):
    return RandomEnv(spaces.Box(-1, 1, (n_observed,)), BOX)


@pytest.mark.parametrize(
    "given",
    [
        {"entropy_floor": (0.5, 0)},
        {"action_embedding": "square_wave"},
        {"exploration_modes": (0.5, 0.3, 0.2)},
        {"exploration_interval": 100},
        {"novelty_rate": 0.05},
    ],
    ids=lambda given: next(iter(given)),
)
def test_an_argument_of_the_published_update_needs_it(given):
    with pytest.raises(ValueError, match=f'{next(iter(given))}.*update="published"'):
        SDAC("MlpPolicy", sized(20), **given)
    model = SDAC("MlpPolicy", sized(20), buffer_size=10, update="published", **given)
    assert (model.action_embedding, model.batch_norm, model.policy.n_critics) == ("square_wave", False, 2)
    assert (model.ent_coef, model.entropy_floor, model.exploration_modes) == (0.5, (0.5, 0), (0.5, 0.3, 0.2))
    assert (model.cut_returns, model.normalize_observations) == (False, "all")
    assert (model.learning_rate, model.batch_size, model.n_steps, model.policy.net_arch) == (1e-3, 64, 5, [128, 128])


def test_the_update_follows_the_spaces_and_an_argument_wins():
    small, large = (SDAC("MlpPolicy", sized(n), buffer_size=10) for n in (3, 20))
    assert small.update == large.update == "pathwise" and small.batch_size < large.batch_size
    assert SDAC("MlpPolicy", "CartPole-v1", buffer_size=10).action_embedding == "one_hot"
    model = SDAC("MlpPolicy", sized(20), buffer_size=10, batch_size=7, layer_norm=True, ent_coef="auto_0.3")
    assert (model.batch_size, model.batch_norm, model.critic.layer_norm) == (7, False, True)
    assert model.log_ent_coef.exp().item() == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("n_observed", "expected"),
    [(6, (64, 5, 1, True)), (7, (128, 3, 2, False)), (48, (128, 3, 2, False)), (49, (256, 1, 2, False))],
)
def test_the_defaults_follow_the_size_of_the_task(n_observed, expected):
    model = SDAC("MlpPolicy", sized(n_observed), buffer_size=10)
    assert (model.batch_size, model.n_steps, model.policy.n_critics, model.cut_returns) == expected


@pytest.mark.parametrize(
    ("algorithm", "env", "given", "refused"),
    [
        (SDAC, "Pendulum-v1", {"replay_buffer_class": NStepReplayBuffer}, "cut_returns"),
        (Rainbow, "CartPole-v1", {"replay_buffer_class": NStepReplayBuffer}, "cut_returns"),
        (SDAC, "Pendulum-v1", {"batch_norm": False}, "bfloat16"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_off_unasked_and_refused_if_given(algorithm, env, given, refused):
    assert not getattr(algorithm("MlpPolicy", env, buffer_size=10, **given), refused)
    with pytest.raises(ValueError, match=refused):
        algorithm("MlpPolicy", env, buffer_size=10, **given, **{refused: True})


def test_the_scale_of_observations_forgets_a_wild_start():
    rng, scalers = np.random.default_rng(0), [Scaler((1,), kind) for kind in ("recent", "standard")]
    for step in range(400):
        for scaler in scalers:
            scaler.observe(rng.normal(0, 100 if step < 8 else 1, (64, 1)))
    recent, standard = (1 / scaler.transform[2].item() for scaler in scalers)
    assert recent == pytest.approx(1, abs=0.1) and standard > 10


def test_the_budget_grows_with_the_task_unless_it_is_set():
    class Brief(SDAC):
        default_timesteps = 50

    models = [SDAC("MlpPolicy", sized(n), buffer_size=10) for n in (3, 20, 100)]
    assert [each.default_timesteps for each in (SDAC, *models)] == [100_000, 100_000, 300_000, 1_000_000]
    models[2].default_timesteps = 70
    assert (models[2].default_timesteps, Brief("MlpPolicy", sized(20), buffer_size=10).default_timesteps) == (70, 50)


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
@pytest.mark.parametrize("cost", [0, 0.1])
@pytest.mark.parametrize(("n_prizes", "rate"), [(0, 1), (2, 1), (3, 0.2), (100, 0)])
def test_bursts_search_for_a_sparse_reward(unit, cost, n_prizes, rate):
    buffer, actions = ReplayBuffer(1000, BOX, BOX), np.random.default_rng(0).uniform(-1, 1, (1000, 2))
    buffer.actions[:, 0], buffer.full = actions, True
    buffer.rewards[:, 0] = unit * (100 * (np.arange(1000) < n_prizes) - 1 - cost * (actions**2).sum(1))
    assert search_rate(buffer) == rate


@pytest.mark.parametrize(("factor", "settings", "bursts"), [(0, {}, True), (1, {}, False), (0, {"burst_rate": 0}, False)])
def test_only_a_task_without_news_gets_bursts_unasked(factor, settings, bursts):
    env = gym.wrappers.TransformReward(sized(3), lambda reward: factor * reward)
    assert bool(tiny(SDAC, env, **settings).learn(64)._bursts.left) == bursts


@pytest.mark.parametrize(
    ("steps", "total", "rate"), [(2_000, 4_000, 1.65e-3), (10_000, 100_000, 1.65e-3), (50_000, 100_000, 3e-4)]
)
def test_the_default_rate_of_a_small_task_falls_within_20_000_steps(steps, total, rate, tmp_path):
    def rate_then(model):
        model.num_timesteps = steps
        model._update_current_progress_remaining(steps, total)
        return model._rate_of(model.learning_rate)

    SDAC("MlpPolicy", sized(2), buffer_size=10).save(tmp_path / "agent")
    assert rate_then(SDAC.load(tmp_path / "agent")) == pytest.approx(rate)
    given = SDAC.load(tmp_path / "agent", learning_rate=LinearSchedule(3e-3, 3e-4, 1.0))
    assert rate_then(given) == pytest.approx(3e-3 - 2.7e-3 * steps / total)
