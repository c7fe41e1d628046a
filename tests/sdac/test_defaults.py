import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_extra import SDAC, Rainbow
from sb3_extra.nets.obs_scaler import Scaler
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
    asked, plain = (SDAC("MlpPolicy", sized(20), buffer_size=10, update="published", **each) for each in (given, {}))
    assert asked.settings == plain.settings and asked.policy.n_critics == 2


def test_only_the_action_space_chooses_the_update():
    assert SDAC("MlpPolicy", sized(3), buffer_size=10, ent_coef=0.2).update == "pathwise"
    assert SDAC("MlpPolicy", "CartPole-v1", buffer_size=10).update == "published"


def test_the_defaults_have_no_cliff():
    models = [SDAC("MlpPolicy", sized(n), buffer_size=10) for n in (1, 2, 4, 6, 7, 9, 13, 18, 25, 35, 48, 49, 62, 400)]
    sizes = np.array([(each.policy.net_arch["qf"][0], each.batch_size, 1 / each.tau) for each in models])
    ratios = sizes[1:] / sizes[:-1]
    assert ratios.min() >= 1 and ratios.max() < 1.3 and (sizes[-1] >= 2 * sizes[0]).all()


@pytest.mark.parametrize(
    ("n_observed", "limit", "steps"), [(2, 1000, 500), (10, 1000, 1900), (90, 200, 800), (90, 9000, 4000)]
)
def test_the_warm_up_grows_with_the_task_and_its_episodes(n_observed, limit, steps):
    assert SDAC("MlpPolicy", gym.wrappers.TimeLimit(sized(n_observed), limit), buffer_size=10).learning_starts == steps


def bits():
    return BitFlippingEnv(n_bits=3, continuous=True, max_steps=4)


def test_a_task_with_goals_gets_hindsight_replay_unless_something_rules_it_out(tmp_path):
    assert type(tiny(SDAC, bits(), shortcuts=False).learn(24).replay_buffer) is HerReplayBuffer
    for given in ({"replay_buffer_class": DictReplayBuffer}, {"n_steps": 2}, {"prioritized_replay": True}):
        tiny(SDAC, bits(), **given).save(tmp_path / "agent")
        assert not isinstance(SDAC.load(tmp_path / "agent", bits()).replay_buffer, HerReplayBuffer)
    needs_infos = bits()
    needs_infos.compute_reward = lambda achieved, desired, infos: np.array([info["speed"] for info in infos])
    assert tiny(SDAC, needs_infos).replay_buffer_class is None


def test_hindsight_is_refused_where_a_wrapper_changes_the_rewards():
    with pytest.raises(ValueError, match=r"compute_reward.*DictReplayBuffer"):
        tiny(SDAC, gym.wrappers.TransformReward(bits(), lambda reward: reward + 1)).learn(24)


def test_a_default_gives_way_to_the_buffer_and_an_argument_is_refused():
    given = {"buffer_size": 10, "replay_buffer_class": NStepReplayBuffer}
    assert not Rainbow("MlpPolicy", "CartPole-v1", **given).cut_returns
    with pytest.raises(ValueError, match="cut_returns"):
        SDAC("MlpPolicy", "Pendulum-v1", **given, n_steps=3, cut_returns=True)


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

    models = [SDAC("MlpPolicy", sized(n), buffer_size=10) for n in (2, 18, 100)]
    assert [each.default_timesteps for each in (SDAC, *models)] == [100_000, 100_000, 400_000, 1_000_000]
    models[2].default_timesteps = 70
    assert (models[2].default_timesteps, Brief("MlpPolicy", sized(20), buffer_size=10).default_timesteps) == (70, 50)
