import re

import pytest
import torch as th
import yaml
from hypothesis import given
from hypothesis import strategies as st
from rl_zoo3 import ALGOS
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_extra.nets.activations import ACTIVATIONS
from sb3_extra.saving.migrations.zoo import upgrade_config
from sb3_extra.zoo.config.configs import load_settings, merge_settings, zoo_config
from sb3_extra.zoo.config.environments import find_env
from sb3_extra.zoo.config.settings import clean_settings
from sb3_extra.zoo.config.yaml_io import dump_yaml, parse_yaml, read_yaml
from sb3_extra.zoo.registry import add_algorithms, find_algorithm
from sb3_extra.zoo.run.experiment import Experiment

CLEAN = """\
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 100000
  learning_rate: 0.001
  buffer_size: 50000
  batch_size: 10
  gradient_steps: null
  train_freq: [8, step]
  policy_kwargs:
    net_arch: [100, 100]
"""
TYPED = {
    "exponents": CLEAN.replace("0.001", "1e-3").replace("100000", "1e5").replace("50000", "5.0E4").replace("100,", "1e2,"),
    "underscores": CLEAN.replace("100000", "100_000"),
    "quotes": CLEAN.replace("0.001", "'1e-3'").replace("50000", '"50_000"'),
    "quotes inside": CLEAN.replace("[100, 100]", "['100', '1e2']").replace("[8,", '["8",'),
    "a key twice in other entries": CLEAN + "default: {tau: 1, tau: 2}\nHopper-v5: {}\nHopper-v5: {}",
    "float for an integer": CLEAN.replace("50000", "50000.0").replace("100000", "!!float 1e5"),
    "leading zero": CLEAN.replace(": 10\n", ": 010\n"),
    "python's None": CLEAN.replace("null", "None"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "no-break spaces": CLEAN.replace("  ", "\xa0\xa0"),
    "anchors": CLEAN.replace("Pendulum-v1:", "cartpole: &base").replace("0.001", "5")
    + "Pendulum-v1: {<<: *base, learning_rate: 1e-3}",
    "utf-16": CLEAN.encode("utf-16"),
}


@pytest.fixture(autouse=True)
def _algorithms():
    add_algorithms()


def load(tmp_path, content, algo="sdac", env_id="Pendulum-v1", name="my.yml"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(algo, env_id, path)[0]


def build(algo, env_id, settings):
    return Experiment(algo, env_id, settings).new_model()


@pytest.mark.parametrize("typed", TYPED)
def test_a_config_as_typed_equals_the_clean_one(tmp_path, typed):
    expected = yaml.safe_load(CLEAN)["Pendulum-v1"] | {"train_freq": (8, "step")}
    assert repr(load(tmp_path, TYPED[typed])) == repr(expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learning_rat: 0.1", "no setting `learning_rat`. Did you mean 'learning_rate'"),
        ("n_timestep: 5", "Did you mean 'n_timesteps'"),
        ("policy: MLPPolicy", "Did you mean 'MlpPolicy'"),
        ("policy: MlpPolicy.", "Did you mean 'MlpPolicy'"),
        ("policy_kwargs: dict(net_arc=[4])", "Did you mean 'net_arch'"),
        ("policy_kwargs: {activation_fn: rellu}", "Did you mean 'relu'"),
        ("policy_kwargs: {activation_fn: }", "`activation_fn` must be one of"),
        ("policy_kwargs: dict(net_arch=[4)", "evaluated as Python"),
        ("normalize: {norm_rewards: false}", "Did you mean 'norm_reward'"),
        ("activation_fn: relu", "under `policy_kwargs`"),
        ("buffer_size: 100,000", "`buffer_size` must be a number"),
        ("learning_rate: 0,001", "`learning_rate` must be a number"),
        ("batch_size: 2.5", "whole number"),
        ("buffer_size:", "no value"),
        ("layer_norm: nope", "true or false"),
        ("n_timesteps: 0", "at least 1"),
        ("seed: 3", "--seed"),
        ("gamma: 0.9\n  gamma: 0.8", "line 3: `gamma` is already set on line 2"),
        ("gamma: 0.9\nPendulum-v1: {}", "line 3: `Pendulum-v1` is already set on line 1"),
        ("gamma: 0.9\n\ttau: 0.1", "line 3.*not tabs"),
        ("gamma: !!python/object/apply:os.getpid []", "line 2"),
    ],
)
def test_a_mistake_is_named(tmp_path, line, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, f"Pendulum-v1:\n  {line}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("default: {}\nPendlum-v1: {gamma: 0.5}", "'Pendlum-v1'.*Did you mean 'Pendulum-v1'"),
        ("CartPole-v1: {gamma: 0.5}", "no entry for 'Pendulum-v1'"),
        ("gamma: 0.5", "under an environment's id"),
        ("", "holds no entries"),
        ("Pendulum-v1: {gamma: 0.9}\ntau: 0.5", "`tau` stands outside"),
        ("Pendulum-v1: {gamma: 0.9}\npolicy_kwargs: {net_arch: [4]}", "`policy_kwargs` stands outside"),
        ("Pendulum-v1: {gamma: 0.9}\npendulum: {tau: 0.5}", "'pendulum', and there is no such"),
        ("default: {gamma: 0.9}\nPendulum: {}", "'Pendulum', and there is no such"),
        ("default: {gamma: 0.9}\nPendulum-v0: {}", "'Pendulum-v0'"),
        ("default: {gamma: 0.9}\nmine:Pendulum-v1: {}", "'mine:Pendulum-v1'"),
        ("default: {gamma: 0.9}\nHopper-v5:\n  Pendulum-v1: {}", "indented under 'Hopper-v5'"),
        ("default: {gamma: 0.9, noise_std: 0.1}", "`noise_std` has no effect"),
    ],
)
def test_a_line_that_is_meant_but_missed_is_an_error(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, content)


@pytest.mark.filterwarnings("error")
def test_the_entries_of_other_tasks_pass_in_silence(tmp_path):
    content = "cartpole: &base {gamma: 0.5}\ndefault: {}\natari: {}\nCartPole-v0: {}\nCartPole-v1: {<<: *base}\nMine-v0:"
    assert load(tmp_path, content, env_id="CartPole-v1")["gamma"] == 0.5


def test_a_file_in_a_legacy_encoding_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"my\.yml .* Save it as UTF-8"):
        load(tmp_path, ("# réglé\n" + CLEAN).encode("cp1252"))


def test_an_override_keeps_the_rest_of_a_mapping():
    merged = merge_settings({"policy_kwargs": "dict(net_arch=[4])"}, {"policy_kwargs": {"activation_fn": "elu"}})
    assert merged == {"policy_kwargs": {"net_arch": [4], "activation_fn": "elu"}}


def test_a_released_config_keeps_the_update_that_it_selected():
    assert upgrade_config("sdac", {"novelty_rate": 0.1, "action_embedding": "auto"}) == {
        "novelty_rate": 0.1,
        "update": "published",
    }
    config = {"ent_coef": 0.2, "normalize_observations": True}
    assert upgrade_config("sdac", config) == upgrade_config("sdac", config, 3) == config
    assert upgrade_config("sdac", config, 2) == {"ent_coef": 0.2, "normalize_observations": "range", "update": "published"}


def test_a_released_config_with_a_decay_keeps_its_falling_rate(tmp_path):
    settings = load(tmp_path, "default: {learning_rate: 0.004, learning_rate_decay: 0.75}", "rainbow", "CartPole-v1")
    schedule = build("rainbow", "CartPole-v1", settings).learning_rate
    assert [schedule(1), schedule(0)] == pytest.approx([0.004, 0.001])


@pytest.mark.parametrize("none", ["None", "'None'", "null", ""])
def test_none_is_the_same_as_no_line(tmp_path, none):
    keys = "env_wrapper vec_env_wrapper callback env_kwargs monitor_kwargs normalize frame_stack noise_type policy_kwargs"
    settings = load(tmp_path, "default:" + "".join(f"\n  {key}: {none}" for key in keys.split()))
    assert type(build("sdac", "Pendulum-v1", settings).env) is DummyVecEnv


def test_quotes_keep_text_only_for_the_users_own_code(tmp_path):
    settings = load(tmp_path, "default: {normalize: {norm_reward: 'false'}, env_kwargs: {a: '1', b: None, c: 'None'}}")
    assert (settings["normalize"], settings["env_kwargs"]) == ({"norm_reward": False}, {"a": "1", "b": None, "c": "None"})


def test_the_lookup_is_id_then_atari_then_default(tmp_path):
    pytest.importorskip("ale_py")
    content = "default: {gamma: 0.1}\natari: {gamma: 0.2}\nPongNoFrameskip-v4: {gamma: 0.3}\nAcrobot-v1: {gamma: 0.4}"
    ids = ["CartPole-v1", "BreakoutNoFrameskip-v4", "PongNoFrameskip-v4"]
    assert [load(tmp_path, content, "rainbow", env_id)["gamma"] for env_id in ids] == [0.1, 0.2, 0.3]


def test_misspelt_names_get_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'rainbow'"):
        find_algorithm("rainbwo")
    with pytest.raises(ValueError, match="Did you mean 'Pendulum-v1'"):
        find_env("pendulum-v1")
    assert find_algorithm("DoubleDQN") == "double_dqn"


@pytest.mark.parametrize("algo", ["sdac", "ppo", "sac"])
def test_activations_go_by_name_in_any_case(tmp_path, algo):
    for index, (name, module) in enumerate(ACTIVATIONS.items()):
        spelt = [name, name.upper(), name.title()][index % 3]
        value = f"{{activation_fn: {spelt}, net_arch: [2]}}" if index % 2 else f"dict(activation_fn='{spelt}', net_arch=[2])"
        model = build(algo, "Pendulum-v1", load(tmp_path, f"default:\n  policy_kwargs: {value}", algo))
        assert any(type(layer) is module for layer in model.policy.modules())


def test_python_expressions_and_files_keep_working(tmp_path):
    lines = ["policy_kwargs: dict(activation_fn=\xa0nn.ELU)", "learning_rate: lin_1e-3", "normalize: dict(norm_reward=False)"]
    in_yaml = load(tmp_path, "default:\n  " + "\n  ".join(lines), "ppo")
    source = "import torch\nhyperparams = {'default': dict(policy_kwargs=dict(activation_fn=torch.nn.ELU), "
    in_python = load(tmp_path, source + "learning_rate='lin_0.001', normalize=dict(norm_reward=False))}", "ppo", name="my.py")
    for settings in (in_yaml, in_python):
        model = build("ppo", "Pendulum-v1", settings)
        assert model.policy.activation_fn is th.nn.ELU
        assert model.lr_schedule(0.5) == 0.0005
        assert not model.get_vec_normalize_env().norm_reward


@pytest.mark.parametrize(
    "algo", ["a2c", "ars", "crossq", "ddpg", "dqn", "ppo", "ppo_lstm", "qrdqn", "sac", "td3", "tqc", "trpo"]
)
def test_rl_zoos_own_files_read_as_rl_zoo_reads_them(algo):
    theirs, cls = yaml.safe_load(zoo_config(algo).read_text()), ALGOS[algo]
    ours = read_yaml(zoo_config(algo))
    assert list(ours) == list(theirs)
    ours.get("default", {}).pop("policy", None)  # Ours is chosen by the observations, and rl-zoo's is wrong for ppo_lstm.
    for name, entry in theirs.items():
        for key, value in clean_settings(cls, ours[name]).items():
            if isinstance(value, str) and value.startswith("lin_"):
                assert float(value[4:]) == float(entry[key][4:])
            else:
                assert (list(value) if isinstance(value, tuple) else value) == entry[key], (name, key)


def test_an_environment_without_an_entry_gets_defaults_and_a_fitting_policy():
    pytest.importorskip("minatar")
    env_id = find_env("MinAtar/Breakout-v0")
    for algo, policy in (("rainbow", "CnnPolicy"), ("dqn", "MlpPolicy"), ("ppo_lstm", "MlpLstmPolicy")):
        model = build(algo, env_id, load_settings(algo, env_id, None, {"n_steps": 2})[0])
        assert type(model.policy) is model.policy_aliases[policy]


def test_names_stay_text():
    assert list(parse_yaml("1e5: {}\nno: {}\n007: {}", "text")) == ["1e5", "no", "007"]
    assert parse_yaml("a: [2024-01-01, 1:30, 1e5x]", "text") == {"a": ["2024-01-01", "1:30", "1e5x"]}


_LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("0123456789e-_.:x yno", max_size=6)


@given(st.dictionaries(st.text("ab1e", min_size=1), _LEAVES | st.lists(_LEAVES) | st.tuples(_LEAVES) | st.just(th.nn.ELU)))
def test_what_is_written_reads_back(settings):
    assert parse_yaml(dump_yaml(settings), "text") == settings


def test_text_that_looks_like_a_number_is_quoted():
    for text in ("1e5", "08", "None", "1_0", "0x1F"):
        assert re.fullmatch(r"a: '.*'\n", dump_yaml({"a": text}))


def test_an_earlier_config_opens_without_the_parts_that_are_gone():
    assert upgrade_config("sdac", {"batch_norm": True, "burst_rate": None, "gamma": 0.9}) == {"gamma": 0.9}
    assert upgrade_config("rainbow", {"burst_when_stuck": True, "burst_rate": 0.1}) == {"burst_rate": 0.1}
