import gymnasium as gym
import optuna
import pytest
from rl_zoo3 import ALGOS

from sb3_extra.zoo.config.configs import load_settings
from sb3_extra.zoo.config.settings import evaluate
from sb3_extra.zoo.registry import add_algorithms
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.tuning.spaces import apply_point, build_space, model_choices, point_of, sample_for_zoo

add_algorithms()


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize("algo", sorted(ALGOS))
def test_every_value_of_a_built_in_space_builds_a_model(algo):
    env_id = "CartPole-v1" if "dqn" in algo or algo == "rainbow" else "Pendulum-v1"
    start = load_settings(algo, env_id)[0]
    space = build_space(algo, start, gym.make(env_id).action_space)
    for index in range(max(len(dimension.samples()) for dimension in space.values())):
        point = {name: dimension.samples()[index % len(dimension.samples())] for name, dimension in space.items()}
        model = Experiment(algo, env_id, apply_point(algo, start, space, point)).new_model()
        assert model.lr_schedule(1) == point["learning_rate"]


@pytest.mark.parametrize(
    ("algo", "env_id"),
    [("sdac", "Pendulum-v1"), ("sdac", "CartPole-v1"), ("rainbow", "CartPole-v1"), ("reinforce", "CartPole-v1")],
)
def test_the_defaults_are_a_point_of_the_space_and_that_point_builds_the_same_model(algo, env_id):
    def choices(settings):
        return model_choices(Experiment(algo, env_id, settings).new_model())

    start = {"n_timesteps": 1}
    chosen = choices(start)
    space = build_space(algo, start, gym.make(env_id).action_space, chosen=chosen)
    point = point_of(algo, start, space, chosen)
    assert space.keys() - point.keys() <= {"n_episodes"}  # REINFORCE's follows the episodes' length.
    again = choices(apply_point(algo, start, space, point))
    assert [name for name in chosen if again[name] != chosen[name]] == ["policy_kwargs"]


def test_a_study_of_rl_zoos_own_search_keeps_its_space():
    study = optuna.create_study()
    floor = {"entropy_floor": optuna.distributions.CategoricalDistribution(["[0.25, 0.0]"])}
    study.add_trial(optuna.create_trial(params={"entropy_floor": "[0.25, 0.0]"}, distributions=floor, value=0))
    assert sample_for_zoo("sdac", study.ask(), 1, 1, {"using_her_replay_buffer": False}) == {
        "entropy_floor": (0.25, 0.0),
        "update": "published",
    }


def test_a_built_in_space_stretches_to_hold_the_start_and_a_narrowed_one_does_not():
    start = {"learning_rate": "lin_1e-06", "gamma": 0.5, "tau": 0.9}
    space = build_space("sdac", start, narrow={"tau": {"low": 0.01, "high": 0.1}, "batch_size": None})
    point = point_of("sdac", start, space)
    assert (point["learning_rate"], point["gamma"]) == (1e-6, 0.5)
    assert "tau" not in point
    assert "batch_size" not in space
    assert apply_point("sdac", start, space, {"learning_rate": 0.002})["learning_rate"] == "lin_0.002"


def test_settings_without_effect_are_left_out():
    assert "n_bins" in build_space("sdac", {}, gym.spaces.Box(-1, 1))
    assert "n_bins" not in build_space("sdac", {}, gym.spaces.Discrete(2))
    assert "n_steps" not in build_space("sdac", {"replay_buffer_class": "HerReplayBuffer"})
    assert "exploration_fraction" not in build_space("extra_dqn", {"noisy": True})
    assert "exploration_fraction" in build_space("extra_dqn", {"noisy": False})
    assert "entropy_floor" not in build_space("sdac", {})
    assert "entropy_floor" in build_space("sdac", {"update": "published"})
    assert "policy_kwargs.net_arch" not in build_space("rainbow", {"policy": "CnnLstmPolicy"})


def test_a_replaced_space_is_all_there_is_and_ranges_take_their_settings_type():
    given = {"batch_size": {"low": 8, "high": 64, "step": 8}, "terminal_bonus": {"low": 0, "high": 1}, "n_bins": 7}
    given["tau"] = optuna.distributions.FloatDistribution(0.1, 0.2)
    space = build_space("sdac", {}, replace=given)
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)).ask()
    settings = apply_point("sdac", {}, space, {name: dimension.suggest(trial, name) for name, dimension in space.items()})
    assert settings.keys() == given.keys()
    assert settings["batch_size"] in range(8, 65, 8)
    assert 0 < settings["terminal_bonus"] < 1
    assert settings["n_bins"] == 7


@pytest.mark.parametrize("old", ["dict(net_arch=[4], normalize_images=False)", {"net_arch": [4], "normalize_images": False}])
def test_a_nested_setting_leaves_its_neighbours(old):
    space = build_space("sdac", {}, replace={"policy_kwargs.net_arch": [[8, 8]]})
    settings = apply_point("sdac", {"policy_kwargs": old}, space, {"policy_kwargs.net_arch": "[8, 8]"})
    assert evaluate("policy_kwargs", settings["policy_kwargs"]) == {"net_arch": [8, 8], "normalize_images": False}
    assert evaluate("policy_kwargs", old)["net_arch"] == [4]


@pytest.mark.parametrize(
    ("narrow", "message"),
    [
        ({"gama": [0.9]}, "Did you mean 'gamma'"),
        ({"gama": None}, "Did you mean 'gamma'"),
        ({"policy_kwargs.net_arc": [[4]]}, "Did you mean 'net_arch'"),
        ({"gamma": []}, "no choices"),
        ({"gamma": (0.9, 0.99)}, "Write a list"),
        ({"gamma": {"low": 0.9, "hi": 1}}, "Did you mean 'high'"),
        ({"gamma": {"low": 0.9, "high": 0.5}}, "gamma.high"),
        ({"tau": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"n_timesteps": [5]}, "one budget"),
        ([0.9], "maps each setting"),
    ],
)
def test_a_mistake_in_a_space_is_named(narrow, message):
    with pytest.raises(ValueError, match=message):
        build_space("sdac", {}, narrow=narrow)
