"""One training run in rl-zoo's folder layout, with evaluation, the best model and checkpoints."""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from rl_zoo3.utils import ALGOS, get_latest_run_id
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, ProgressBarCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.checkpoint import ResumeCallback, resume
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.monitors import ContinueMonitors
from sb3_extra.zoo.run.runs import BEST_STATISTICS, CHECKPOINTS
from sb3_extra.zoo.run.scoring import uses_masks

_EVALUATIONS_PER_RUN, _LONGEST_EVAL_FREQ = 20, 25_000


class _Evaluator(MaskableEvalCallback):
    """Passes masks to a model that takes them, and evaluates a resumed run as it would have one that never stopped."""

    def __init__(self, *args: Any, seed: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.seed = seed

    def _init_callback(self) -> None:
        self.use_masking = uses_masks(self.model, self.eval_env)
        super()._init_callback()

    def _on_training_start(self) -> None:
        # The best model may be newer than the checkpoint, and a worse one must not replace it.
        with contextlib.suppress(OSError, EOFError, BadZipFile), np.load(f"{self.log_path}.npz") as log:
            if Path(str(self.best_model_save_path), "best_model.zip").is_file():
                self.best_mean_reward = max(self.best_mean_reward, float(log["results"].mean(axis=1).max()))

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq == 0:
            self.eval_env.seed((self.seed + self.n_calls * self.eval_env.num_envs) % 2**31)
        return super()._on_step()


class _SaveStatistics(BaseCallback):
    """rl-zoo overwrites the best model's ``VecNormalize`` with the last one's, so keep a second file."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    def _on_step(self) -> bool:
        if (normalizer := self.model.get_vec_normalize_env()) is not None:
            for name in (BEST_STATISTICS, "vecnormalize.pkl"):
                normalizer.save(f"{self.folder}/{name}")
        return True


class Training(Experiment):
    """With ``eval_freq=None``, it evaluates 20 times, or every 25,000 steps if that is more often.

    :param checkpoint_freq: Steps between the checkpoints of one of our algorithms.
    :param checkpoint_minutes: Minutes between them. With neither, there are none.
    """

    def __init__(
        self, *args: Any, checkpoint_freq: int | None = None, checkpoint_minutes: float | None = None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self.intervals = (checkpoint_freq or None, checkpoint_minutes or None)

    @property
    def checkpoints(self) -> Path:
        return Path(self.save_path, CHECKPOINTS)

    def _start(self) -> BaseAlgorithm:
        """Make the run's folder and its model. A run that can't start leaves no folder."""
        folder = Path(self.save_path)
        for number in itertools.count(get_latest_run_id(self.log_path, self.env_name) + 1):
            try:
                folder.mkdir(parents=True)
                break
            except FileExistsError:  # Another run began at the same moment.
                folder = folder.with_name(f"{self.env_name}_{number}")
        self._use_folder(folder)
        try:
            return self.setup_experiment()[0]  # type: ignore[index]
        except BaseException:
            shutil.rmtree(folder)
            raise

    def _use_folder(self, folder: Path) -> None:
        self.save_path, self.params_path = str(folder), str(folder / self.env_name)

    def create_callbacks(self) -> None:
        if any(self.intervals) and issubclass(ALGOS[self.algo], ExtraAlgorithm):
            # First, because it gives the others back their progress.
            self.callbacks.insert(0, ResumeCallback(self.checkpoints, *self.intervals, keep=2))
        if self.show_progress:
            self.callbacks.append(ProgressBarCallback())
        if self.save_freq > 0:
            self.callbacks.append(
                CheckpointCallback(max(self.save_freq // self.n_envs, 1), self.save_path, save_vecnormalize=True)
            )
        if self.eval_freq is None:
            self.eval_freq = max(min(self.n_timesteps // _EVALUATIONS_PER_RUN, _LONGEST_EVAL_FREQ), 1)
        if self.eval_freq > 0:
            evaluator = _Evaluator(
                self.create_envs(self.n_eval_envs, eval_env=True),
                callback_on_new_best=_SaveStatistics(self.params_path),
                n_eval_episodes=self.n_eval_episodes,
                eval_freq=max(self.eval_freq // self.n_envs, 1),
                log_path=self.save_path,
                best_model_save_path=self.save_path,
                deterministic=self.deterministic_eval,
                verbose=self.verbose,
                seed=self.eval_seed,
            )
            self.callbacks.append(evaluator)

    def train(self) -> None:
        """Train and save. Ctrl-C saves the model as it stands, too."""
        model = self._start()
        assert model.env is not None
        with _closing(model.env):
            try:
                self.learn(model)
            except KeyboardInterrupt:
                self.save_trained_model(model)
                raise
            self._finish(model)

    def resume(self, folder: Path) -> None:
        """Go on with the run in ``folder`` from its newest checkpoint, adding to its logs."""
        self._use_folder(folder)
        self.prepare()
        self.create_callbacks()
        self.monitor_kwargs = self.monitor_kwargs | {"override_existing": False}
        env = self.training_env(no_log=False)
        with _closing(env):
            self._finish(resume(self.checkpoints, env, [*self.callbacks, ContinueMonitors(folder)], device=self.device))

    def _finish(self, model: BaseAlgorithm) -> None:
        self.save_trained_model(model)
        # They hold replay buffers, which are large, and which are kept only on request.
        shutil.rmtree(self.checkpoints, ignore_errors=True)

    def summary(self) -> str:
        """Where the models of a finished run are, and what they scored."""
        final = f"Final model: {Path(self.save_path, f'{self.env_name}.zip')}"
        evaluator = next((callback for callback in self.callbacks if isinstance(callback, _Evaluator)), None)
        if evaluator is None or not evaluator.evaluations_timesteps:
            return final
        return (
            f"{final} (mean return {evaluator.last_mean_reward:.1f} at the last evaluation)\n"
            f"Best model: {Path(self.save_path, 'best_model.zip')} (mean return {evaluator.best_mean_reward:.1f})"
        )


@contextlib.contextmanager
def _closing(env: VecEnv) -> Iterator[None]:
    try:
        yield
    finally:
        with contextlib.suppress(EOFError, OSError):  # A signal may have ended SubprocVecEnv's workers.
            env.close()
