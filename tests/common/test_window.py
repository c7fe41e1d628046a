import numpy as np
import pygame
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_extra import DQN, REINFORCE, resume
from tests.envs import RandomEnv, same_weights, tiny
from tests.saving.test_resume import crashed


def test_a_models_environment_shows_its_picture_without_opencvs_window(monkeypatch):
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(name, "dummy")
    env = REINFORCE("MlpPolicy", "CartPole-v1").get_env()
    env.reset()
    env.render("human")
    assert np.array_equal(pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1), env.render())
    env.close()


@pytest.mark.filterwarnings("error:New episodes start")
def test_its_run_resumes_exactly_in_sb3s_own_vec_env(tmp_path):
    resumed = resume(crashed(tiny(DQN, RandomEnv()), tmp_path), make_vec_env(RandomEnv))
    assert same_weights(resumed, tiny(DQN, RandomEnv()).learn(200))
