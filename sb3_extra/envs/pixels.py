"""What an environment draws: learn from it, or show it."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_extra.envs.images import height_and_width


class RenderedPixels(gym.ObservationWrapper):
    """Replaces the observation by the rendered frame, grey and resized, as bytes of shape (height, width, 1).

    One frame shows no motion, so put SB3's ``VecFrameStack`` around it.

    :param size: The side of a square frame, or (height, width).
    """

    def __init__(self, env: gym.Env, size: int | tuple[int, int] = 84) -> None:
        if env.render_mode != "rgb_array":
            raise ValueError(
                f'RenderedPixels needs an environment made with render_mode="rgb_array", not {env.render_mode!r}.'
            )
        super().__init__(env)
        self.height, self.width = height_and_width(size, "size")
        self.observation_space = gym.spaces.Box(0, 255, (self.height, self.width, 1), np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        import cv2

        frame = np.asarray(self.env.render())
        if frame.dtype != np.uint8:  # Some environments, such as MinAtar, draw with floats from 0 to 1.
            frame = (frame * (255 if frame.dtype.kind in "fb" else 1)).clip(0, 255).astype(np.uint8)
        if frame.ndim == 3 and frame.shape[2] > 1:
            frame = cv2.cvtColor(np.ascontiguousarray(frame[..., :3]), cv2.COLOR_RGB2GRAY)
        return cv2.resize(frame, (self.width, self.height), interpolation=cv2.INTER_AREA).reshape(self.height, self.width, 1)


class WindowVecEnv(DummyVecEnv):
    """Its ``render("human")`` opens pygame's window. SB3's needs OpenCV's, which the headless wheel lacks."""

    #: Whether the user gave one environment and not a vectorised one, and what makes it anew if she gave an id or a function.
    is_single = False
    source: Callable[[], Any] | None = None

    def render(self, mode: str | None = None) -> np.ndarray | None:
        if mode != "human" or self.render_mode != "rgb_array":
            return super().render(mode)
        import pygame

        picture = pygame.surfarray.make_surface(np.asarray(super().render()).swapaxes(0, 1))
        pygame.display.init()
        window = pygame.display.get_surface()
        if window is None or window.get_size() != picture.get_size():
            window = pygame.display.set_mode(picture.get_size())
        window.blit(picture, (0, 0))
        pygame.event.pump()
        pygame.display.flip()
        return None
