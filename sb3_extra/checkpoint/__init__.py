"""Checkpoints from which a run goes on as if it had never stopped. See docs/saving.md."""

from sb3_extra.checkpoint.callback import ResumeCallback
from sb3_extra.checkpoint.resuming import resume

__all__ = ["ResumeCallback", "resume"]
