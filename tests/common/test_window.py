import numpy as np
import pygame

from sb3_extra import REINFORCE


def test_a_models_environment_shows_its_picture_without_opencvs_window(monkeypatch):
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(name, "dummy")
    env = REINFORCE("MlpPolicy", "CartPole-v1").get_env()
    env.reset()
    env.render("human")
    assert np.array_equal(pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1), env.render())
    env.close()
