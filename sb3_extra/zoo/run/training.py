"""One training run in rl-zoo's folder layout, with evaluation, the best model and checkpoints."""

import contextlib
import io
import itertools
import shlex
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_zoo3.utils import ALGOS, get_latest_run_id
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import ProgressBarCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.checkpoint import ResumeCallback, resume
from sb3_extra.zoo.run.callbacks import Keeper, Status, StatusReport
from sb3_extra.zoo.run.evaluator import Evaluator
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.monitors import ContinueMonitors
from sb3_extra.zoo.run.runs import Run
from sb3_extra.zoo.run.writing import save_or_warn, write_or_warn

_EVALUATIONS_PER_RUN, _LONGEST_EVAL_FREQ = 20, 25_000


class Training(Experiment):
    """With ``eval_freq=None``, it evaluates 20 times, or every 25,000 steps if that is more often.

    :param checkpoint_freq: Steps between the checkpoints of one of our algorithms.
    :param checkpoint_minutes: Minutes between them. With neither, there are none.
    :param quiet: Show no live line.
    :param report: Is told how the run is doing, a few times a second.
    """

    def __init__(
        self,
        *args: Any,
        checkpoint_freq: int | None = None,
        checkpoint_minutes: float | None = None,
        quiet: bool = False,
        report: StatusReport | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self.intervals = (checkpoint_freq or None, checkpoint_minutes or None)
        self.quiet, self.report = quiet or self.show_progress, report
        self.evaluator: Evaluator | None = None

    @property
    def run(self) -> Run:
        return Run(Path(self.save_path), Path(self.params_path), vars(self.args))

    def _use_folder(self, folder: Path) -> None:
        self.save_path, self.params_path = str(folder), str(folder / self.env_name)

    def start(self, demos: str | None = None) -> BaseAlgorithm:
        """Make the run's folder and its model, with any demonstrations. A run that can't start leaves no folder."""
        folder = Path(self.save_path)
        for index in itertools.count(get_latest_run_id(self.log_path, self.env_name) + 1):
            try:
                folder.mkdir(parents=True)
                break
            except FileExistsError:  # Another run began at the same moment.
                folder = folder.with_name(f"{self.env_name}_{index}")
        self._use_folder(folder)
        try:
            with contextlib.nullcontext() if self.verbose else contextlib.redirect_stdout(io.StringIO()):
                model: Any = self.setup_experiment()[0]  # type: ignore[index]
            if demos:
                model.add_demonstrations(demos)
            if self.evaluator is not None:
                self.evaluator.init_callback(model)
            return model
        except BaseException:
            self.close()
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        policy, policy_kwargs = self.settings.get("policy"), hyperparams.get("policy_kwargs") or {}
        model = super()._load_pretrained_agent(hyperparams, env)
        lost = [f"policy_kwargs.{key}" for key, value in policy_kwargs.items() if model.policy_kwargs.get(key) != value]
        lost += ["policy"] * (model.policy_aliases.get(policy or "", model.policy_class) is not model.policy_class)
        if lost:
            warnings.warn(
                f"{self.trained_agent} keeps its network, so the config's {', '.join(lost)} can't apply.", stacklevel=2
            )
        return model

    def create_callbacks(self) -> None:
        if any(self.intervals) and issubclass(ALGOS[self.algo], ExtraAlgorithm):
            self.callbacks.insert(0, ResumeCallback(self.run.checkpoints, *self.intervals, keep=2))
        if self.show_progress:
            self.callbacks.append(ProgressBarCallback())
        self.keeper = Keeper(self.run, self._in_whole_steps(self.save_freq))
        self.callbacks.append(self.keeper)
        if self.eval_freq is None:
            self.eval_freq = max(min(self.n_timesteps // _EVALUATIONS_PER_RUN, _LONGEST_EVAL_FREQ), 1)
        if self.eval_freq > 0:
            self.evaluator = Evaluator(self.run, self, self._in_whole_steps(self.eval_freq), self.quiet)
            self.callbacks.append(self.evaluator)
        if self.report or not (self.evaluator or self.quiet):
            self.callbacks.append(Status(self.evaluator, self.report))

    def _in_whole_steps(self, interval: int) -> int:
        return max(interval // self.n_envs, 1) * self.n_envs if interval > 0 else 0

    def train(self, model: BaseAlgorithm) -> None:
        """Train the model from ``start``, and save it."""
        with self._saving_if_stopped():
            self.learn(model)
        self._finish(model)

    def resume(self, folder: Path) -> None:
        """Go on with the run in ``folder`` from its newest checkpoint, adding to its logs."""
        self._use_folder(folder)
        self.prepare()
        self.create_callbacks()
        self.monitor_kwargs = self.monitor_kwargs | {"override_existing": False}
        with self._saving_if_stopped():
            env, everyone = self.training_env(no_log=False), [*self.callbacks, ContinueMonitors(folder)]
            model = resume(self.run.checkpoints, env, everyone, device=self.device, verbose=self.verbose)
        self._finish(model)

    @contextlib.contextmanager
    def _saving_if_stopped(self) -> Iterator[None]:
        """Whatever stops the run, its model is saved as it stands."""
        try:
            yield
        except BaseException:
            for callback in self.callbacks:
                if isinstance(callback, Evaluator | Status):
                    callback.close()
            if self.keeper.n_calls:
                save_or_warn(self.keeper.model, self.run.final_model, self.run.final_statistics)
            raise
        finally:
            self.close()

    def _finish(self, model: BaseAlgorithm) -> None:
        run = self.run
        if not save_or_warn(model, run.final_model, run.final_statistics):
            spare = Path(tempfile.mkdtemp(prefix="sb3-extra-"), run.final_model.name)
            is_saved = save_or_warn(model, spare, spare.with_name(run.final_statistics.name))
            raise OSError(
                f"The final model can't be written to {run.folder}, {'so it is in' if is_saved else 'nor to'} {spare}."
            )
        write_or_warn(run.summary, f"{self.summary()}\n".encode())
        save_buffer = getattr(model, "save_replay_buffer", None) if self.save_replay_buffer else None
        if save_buffer is None or write_or_warn(run.folder / "replay_buffer.pkl", save_buffer):
            # They hold replay buffers, which are large, and which are kept only on request.
            shutil.rmtree(run.checkpoints, ignore_errors=True)

    def summary(self) -> str:
        """How a finished run did, and where its models are. Only a run that has learned something is worth watching."""
        run, report = self.run, getattr(self.evaluator, "report", None)
        lines = [f"Final model: {run.final_model}"]
        if report is not None:
            lines = [str(report), *lines, f"The kept policy: {run.best_model}"]
        if report is None or report.findings.keys() <= {"rising", "collapsed"}:
            lines.append(f"Watch it with: sb3-extra enjoy {shlex.quote(str(run.folder))}{' --load-best' * bool(report)}")
        return "\n".join(lines)
