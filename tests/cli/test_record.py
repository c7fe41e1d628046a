"""From a saved agent to a Minari dataset, and from that into a new run."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_extra import load

minari = pytest.importorskip("minari")
QUICK = "-n 8 --eval-freq -1 --seed 0 -params policy_kwargs:dict(net_arch=[8]) batch_size:8 learning_starts:4"


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def test_a_dataset_holds_raw_steps_that_a_new_run_learns_from(cli):
    train = f"train --algo sdac --env Pendulum-v1 --env-kwargs max_episode_steps:5 {QUICK} normalize:True frame_stack:2"
    cli(train)
    assert "3 episodes" in cli("record --dataset plant/agent-v0 --episodes 3 --n-envs 2 --stochastic")
    dataset, env = minari.load_dataset("plant/agent-v0"), gym.make("Pendulum-v1").unwrapped
    assert (dataset.total_episodes, dataset.total_steps) == (3, 15)
    for episode in dataset:
        cosine, sine, speed = episode.observations[0]
        env.state = np.array([np.arctan2(sine, cosine), speed])
        observations, rewards, *_ = zip(*map(env.step, episode.actions), strict=True)
        np.testing.assert_allclose(observations, episode.observations[1:], atol=1e-4)
        np.testing.assert_allclose(rewards, episode.rewards, atol=1e-4)
        assert episode.truncations.tolist() == [False] * 4 + [True] and not episode.terminations.any()
    assert dataset.recover_environment().spec.max_episode_steps == 5
    cli(f"{train} --demos plant/agent-v0")
    without, with_them = (load(f"logs/sdac/Pendulum-v1_{number}/Pendulum-v1.zip")._n_updates for number in (1, 2))
    assert with_them > without
    assert "exists" in cli("record --dataset plant/agent-v0", status=1)


def test_nested_spaces_and_masks_go_there_and_back(cli):
    train = f"train --algo sdac --env Tools-v0 {QUICK} action_masks:info"
    cli(train)
    cli("record --dataset tools-v0 --episodes 2")
    assert [episode.actions["tool"].tolist() for episode in minari.load_dataset("tools-v0")] == [[0, 1, 2]] * 2
    assert minari.load_dataset("tools-v0")[0].infos["action_mask"][:3].tolist() == np.eye(3, 4).tolist()
    cli(f"{train} --demos tools-v0")


def test_a_mistake_is_named_and_leaves_nothing_behind(cli):
    assert "minari list local" in cli(f"train --env Dial-v0 {QUICK} --demos absent-v0", status=1)
    assert "--demos" in cli("train --algo reinforce --env Dial-v0 --demos absent-v0", status=1)
    assert not list(Path("logs").glob("*/*"))
    cli(f"train --env Dial-v0 {QUICK}")
    assert "plant/agent-v0" in cli("record --dataset no-version", status=1)
    assert not list(Path("datasets").glob("*"))
