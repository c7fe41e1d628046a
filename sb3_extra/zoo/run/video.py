"""Film an environment, also where there is no display."""

import contextlib
import ctypes.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

_SMALLEST_VIDEO_SIDE = 200


def has_display() -> bool:
    return sys.platform in ("win32", "darwin") or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def render_off_screen() -> None:
    """Choose backends that need no display. It must come before pygame or MuJoCo is imported."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    for library in ("OSMesa", "EGL"):
        if ctypes.util.find_library(library):
            os.environ.setdefault("MUJOCO_GL", library.lower())


@contextlib.contextmanager
def filming(env: VecEnv, path: Path) -> Iterator[Callable[[], None]]:
    """A function that adds the first environment's picture to an MP4 file."""
    writer = None

    def add_frame() -> None:
        nonlocal writer
        try:
            frame = env.get_images()[0]
        except NotImplementedError:
            frame = None
        except Exception as error:
            raise RuntimeError(f"The environment can't render: {error} MuJoCo needs a display, OSMesa or EGL.") from error
        if not isinstance(frame, np.ndarray) or frame.ndim != 3:
            raise ValueError("This environment draws no pictures, so there can be no video. Pass --no-render.")
        if frame.dtype != np.uint8:
            frame = (frame * 255).clip(0, 255).astype(np.uint8)
        zoom = max(_SMALLEST_VIDEO_SIDE // min(frame.shape[:2]), 1)
        frame = frame.repeat(zoom, axis=0).repeat(zoom, axis=1)
        if writer is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            fps: Any = env.metadata.get("render_fps") or 30
            writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), fps, frame.shape[1::-1])
            if not writer.isOpened():
                raise OSError(f"Can't write the video {path}.")
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    try:
        yield add_frame
    finally:
        if writer is not None:
            writer.release()
