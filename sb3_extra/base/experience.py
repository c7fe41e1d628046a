"""How an off-policy model gives access to its replay buffer, and saves and loads it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import cloudpickle
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_extra.base.algorithm import ExtraAlgorithm
from sb3_extra.buffers.packing import dump_buffer, read_buffer
from sb3_extra.buffers.tools import cut_episodes
from sb3_extra.saving.files import Target, atomic_write
from sb3_extra.saving.pickles import read_pickle
from sb3_extra.training.replay import Replay


class ExperienceAlgorithm(ExtraAlgorithm, OffPolicyAlgorithm):
    """The part of an off-policy algorithm that faces its stored transitions."""

    _replay: Replay

    @property  # type: ignore[override]
    def replay_buffer(self) -> ReplayBuffer:
        if self._replay.is_deleted:
            raise AttributeError("`replay_buffer` was deleted. Load one, or set it to None for an empty one.")
        return self._replay.buffer

    @replay_buffer.setter
    def replay_buffer(self, buffer: ReplayBuffer | None) -> None:
        self._replay.replace(buffer)

    @replay_buffer.deleter
    def replay_buffer(self) -> None:
        self._replay.replace(None)
        self._replay.is_deleted = True

    def save_replay_buffer(self, path: Target) -> None:
        """Pickle the filled part of the buffer. An earlier file stays whole unless this succeeds."""
        with atomic_write(path, ".pkl") as file:
            dump_buffer(self.replay_buffer, file)

    def load_replay_buffer(self, path: Target, truncate_last_traj: bool = True, *, allow_pickle: bool = False) -> None:
        """Load a buffer saved by this package or by SB3, without running any code that the file names.

        :param truncate_last_traj: End the unfinished episodes. Pass False only if the environment is still in them.
        :param allow_pickle: Trust the file to run any code, which a buffer that holds objects of other classes needs.
        """
        self._replay.follow(replace(self._replay.plan, device=self.device))  # SB3 lets a user set `device` by hand.
        self._replay.adopt(read_buffer(path, allow_pickle), str(path))
        if truncate_last_traj:
            cut_episodes(self.replay_buffer)

    def save_experience(self, buffer_path: Path, demonstrations_path: Path) -> None:
        """Write what a checkpoint needs beside the zip. The second file is written only if there are demonstrations."""
        self.save_replay_buffer(buffer_path)
        if self._replay.demonstrations is not None:
            with atomic_write(demonstrations_path) as file:
                cloudpickle.dump(self._replay.demonstrations, file)

    def restore_experience(self, buffer_path: Path, demonstrations_path: Path, may_drop: bool) -> None:
        """Read those of :meth:`save_experience`'s files that exist. They are trusted.

        :param may_drop: Keep only the newest transitions, if there are more than ``buffer_size``.
        """
        if buffer_path.exists():
            self._replay.adopt(read_buffer(buffer_path, allow_pickle=True), str(buffer_path), may_drop)
        if demonstrations_path.exists():
            self._replay.keep_demonstrations(read_pickle(demonstrations_path, allow_pickle=True))

    def save(self, path: Target, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        if "replay_buffer" in (include := list(include or ())):
            vars(self)["replay_buffer"] = self.replay_buffer
        try:
            super().save(path, exclude, include)
        finally:
            vars(self).pop("replay_buffer", None)
