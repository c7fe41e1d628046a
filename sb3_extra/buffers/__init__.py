"""Replay buffers. Zips and pickles name these classes by their modules, so moving one takes a migration."""

from sb3_extra.buffers.batches import Batch, Step, Transitions
from sb3_extra.buffers.prioritized import PrioritizedReplayBuffer
from sb3_extra.buffers.replay import TransitionBuffer

__all__ = ["Batch", "PrioritizedReplayBuffer", "Step", "TransitionBuffer", "Transitions"]
