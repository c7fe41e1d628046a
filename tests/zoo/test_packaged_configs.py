"""Every entry of zoo_configs/."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_extra.registry import ALGORITHMS
from sb3_extra.zoo.config.configs import load_settings, packaged_config
from sb3_extra.zoo.config.environments import find_env
from sb3_extra.zoo.config.yaml_io import read_yaml
from sb3_extra.zoo.registry import find_algorithm
from sb3_extra.zoo.run.experiment import Experiment

ROOT = Path(__file__).parents[2]
ENTRIES = [(algo, name) for algo in ALGORITHMS for name in read_yaml(packaged_config(algo))]
STAND_INS = {"default": "CliffWalking-v1", "atari": "PongNoFrameskip-v4"}
# Only what brings the first update forward and saves processes. The rest of each entry is used as it stands.
SOON = {"learning_starts": 8, "train_freq": 4, "batch_size": 4, "n_episodes": 1, "n_steps": 4}


@pytest.mark.parametrize(("algo", "name"), ENTRIES)
def test_an_entry_builds_and_steps(algo, name, monkeypatch):
    goal_task = EnvSpec("FetchReach-v4", BitFlippingEnv, kwargs={"n_bits": 3, "continuous": True})  # Needs no robot.
    monkeypatch.setitem(gym.registry, goal_task.id, goal_task)
    env_id = find_env(STAND_INS.get(name, name))
    if "box2d" in str(gym.spec(env_id).entry_point):
        pytest.importorskip("Box2D")
    settings, origin = load_settings(find_algorithm(algo), env_id)
    assert f"the entry {name!r}" in origin
    keys = {"reinforce": ["n_episodes"], "a3c": ["n_steps"]}.get(algo, ["learning_starts", "train_freq", "batch_size"])
    settings |= {key: SOON[key] for key in keys} | {"n_timesteps": 16, "n_envs": min(settings.get("n_envs", 1), 2)}
    settings.pop("n_workers", None)
    if algo == "reinforce":
        settings["env_kwargs"] = settings.get("env_kwargs", {}) | {"max_episode_steps": 8 if name != "atari" else 100}
    experiment = Experiment(algo, env_id, settings)
    experiment.learn(model := experiment.new_model(), 16, [])
    model.env.close()
    assert model.num_timesteps >= 16
    assert model._n_updates > 0


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_file_is_in_rl_zoos_format_and_says_what_was_measured(algo):
    text = packaged_config(algo).read_text(encoding="utf-8")
    entries = yaml.safe_load(text)
    assert entries == read_yaml(packaged_config(algo))
    blocks = re.split(r"(?m)^(?=[^\s#])", text)[1:]
    assert len(blocks) == len(entries)
    assert [block for block in blocks if not re.search(r"(?m)^ +# (Measured|Not measured)", block)] == []


def test_the_wheel_holds_the_configs_where_they_are_looked_for(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("sb3_extra", "zoo_configs"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    show = "from sb3_extra.zoo.config.configs import *; print(*map(packaged_config, ALGORITHMS), sep='\\n')"
    paths = subprocess.check_output([sys.executable, "-c", show], cwd=site, text=True).splitlines()
    assert len(paths) == len(ALGORITHMS)
    assert all(Path(path).is_file() and Path(path).is_relative_to(site.resolve()) for path in paths)
