"""One training run in rl-zoo's folder layout, with evaluation, the best model and checkpoints."""

import argparse
import contextlib
import itertools
import json
import os
import shlex
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rl_zoo3.utils import get_callback_list, get_latest_run_id
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import set_random_seed

from sb3_extra.base.off_policy import ExtraOffPolicyAlgorithm
from sb3_extra.checkpoint import ResumeCallback, resume
from sb3_extra.cli.run_flags import fingerprint, flags_of
from sb3_extra.cli.tracking import tracking
from sb3_extra.evaluation.evaluator import Evaluator
from sb3_extra.evaluation.history import Evaluation
from sb3_extra.evaluation.live import show
from sb3_extra.evaluation.playing import FEW_EPISODES, Episode
from sb3_extra.evaluation.progress import Progress
from sb3_extra.evaluation.state import UNLIMITED_STEPS, Plan
from sb3_extra.saving.secrets import redact, without_secrets
from sb3_extra.version import __version__
from sb3_extra.zoo.config.environments import default_timesteps
from sb3_extra.zoo.config.yaml_io import dump_yaml
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.keeper import Keeper
from sb3_extra.zoo.run.loading import load_baseline, load_to_train
from sb3_extra.zoo.run.runs import Run, plain_attributes
from sb3_extra.zoo.run.writing import EvaluationLog, save_or_warn, write_or_warn

#: rl-zoo's episodes in an evaluation. A short run has fewer, so that it can afford a curve.
_ZOO_EPISODES, _STEPS_FOR_AN_EPISODE = 5, 10_000


class Training:
    """Starts a run or resumes it, and writes its files.

    :param args: The flags of ``train``, with one seed.
    :param send: Gets the text of the live line, which is then not shown.
    """

    def __init__(self, args: argparse.Namespace, settings: dict[str, Any], send: Callable[[str], None] | None = None) -> None:
        self.args, self.settings, self.send = args, settings, send
        self.experiment = Experiment(args.algo, args.env, settings, args.seed, args.device, args.vec_env, args.eval_env_kwargs)
        self.name = args.env.replace("/", "-")
        self.evaluator: Evaluator | None = None
        self.run: Run

    def start(self) -> None:
        """Train a new run. One that can't begin leaves no folder."""
        args, experiment = self.args, self.experiment
        marks = {"fingerprint": fingerprint(args, self.settings), "release": __version__}
        set_random_seed(args.seed)
        with tracking(args, self.settings), contextlib.closing(experiment):
            model, callbacks = self._model(), self._evaluation()
            self._make_folder(marks)
            steps = UNLIMITED_STEPS if args.minutes else experiment.settings.get("n_timesteps", default_timesteps(model))
            logging = {} if args.log_interval == -1 else {"log_interval": args.log_interval if args.log_interval > 0 else None}
            with self._saving(callbacks):
                experiment.learn(model, steps, callbacks, **logging)

    def resume(self, run: Run) -> None:
        """Go on with a run from its newest checkpoint, adding to its logs."""
        args, experiment, self.run = self.args, self.experiment, run
        if run.settings().get("normalize"):  # It may have come with the model of -i.
            experiment.settings["normalize"] = experiment.settings.get("normalize") or True
        with tracking(args, self.settings), contextlib.closing(experiment), self._saving(callbacks := self._evaluation()):
            if run.best_model.is_file():  # It may be newer than the checkpoint, and only exact resume would find it again.
                with contextlib.suppress(OSError):
                    shutil.copyfile(run.best_model, run.snapshot_files(plain_attributes(run.best_model)["num_timesteps"])[0])
            resume(run.checkpoints, experiment.training_env(), callbacks, args.device, verbose=args.verbose or 0)

    def _model(self) -> BaseAlgorithm:
        args = self.args
        board = os.path.join(args.tensorboard_log, self.name) if args.tensorboard_log else None
        options = {"verbose": args.verbose or 0, "tensorboard_log": board}
        if args.trained_agent:
            start = Path(args.trained_agent)
            model = load_to_train(self.experiment, start, args.allow_pickle, args.truncate_last_trajectory, **options)
        else:
            model = self.experiment.new_model(**options)
        if args.demos and isinstance(model, ExtraOffPolicyAlgorithm):
            model.add_demonstrations(args.demos, allow_pickle=args.allow_pickle)
        return model

    def _make_folder(self, marks: dict[str, str]) -> None:
        """:param marks: Stored beside the flags."""
        args, settings = self.args, self.experiment.settings
        parent, suffix = Path(args.log_folder, args.algo), f"_{uuid.uuid4()}" if args.uuid else ""
        for number in itertools.count(get_latest_run_id(str(parent), self.name) + 1):
            with contextlib.suppress(FileExistsError):  # Another run began at the same moment.
                (folder := parent / f"{self.name}_{number}{suffix}").mkdir(parents=True)
                break
        # rl-zoo's `enjoy` takes the flag's `env_kwargs` in place of the config's.
        self.run = Run(folder, folder / self.name, flags_of(args) | marks | {"env_kwargs": settings.get("env_kwargs")})
        texts = {"command.txt": shlex.join(["sb3-extra", *(redact(word, args.secrets) for word in args.words)])}
        for name, content in (("config.yml", settings), ("args.yml", self.run.args)):
            texts[name] = dump_yaml(without_secrets(dict(sorted(content.items()))))
        self.run.params.mkdir()
        for name, text in texts.items():
            (self.run.params / name).write_text(text, encoding="utf-8")

    def _evaluation(self) -> list[BaseCallback]:
        """The config's callbacks and the evaluator. Without a step count or a time, that stops the run as in ``learn()``."""
        args, experiment = self.args, self.experiment
        callbacks = get_callback_list(experiment.settings)
        if args.eval_freq is not None and args.eval_freq <= 0:
            return callbacks
        steps, episodes = experiment.settings.get("n_timesteps"), None
        # rl-zoo's readers of evaluations.npz expect the same number each time. A tail or a cost needs more than that.
        if steps and experiment.settings.get("cvar") in (None, 1) and experiment.settings.get("cost_limit") is None:
            episodes = min(max(steps // _STEPS_FOR_AN_EPISODE, FEW_EPISODES), _ZOO_EPISODES)
        plan = Plan(
            interval=args.eval_freq and self._in_whole_steps(args.eval_freq),
            episodes=args.eval_episodes or episodes,
            stops=not (args.minutes or steps),
            minutes=args.minutes,
            info_keywords=tuple(args.info_keywords),
        )
        baseline = load_baseline(args.baseline, args.allow_pickle)
        self.evaluator = experiment.evaluator(plan, args.n_eval_envs, baseline=baseline, on_evaluation=self._record)
        return [*callbacks, self.evaluator]

    def _in_whole_steps(self, interval: int) -> int:
        return max(interval // self.experiment.n_envs, 1) * self.experiment.n_envs if interval > 0 else 0

    def _record(self, evaluation: Evaluation, episodes: list[Episode], leads: bool) -> None:
        assert self.evaluator is not None
        model = self.evaluator.model
        self.log.add(evaluation, episodes)
        if model.verbose:
            show(f"Eval num_timesteps={evaluation.steps}, episode_reward={evaluation.score:.2f} +/- {evaluation.spread:.2f}")
        model.logger.record("time/total_timesteps", evaluation.steps, exclude="tensorboard")
        model.logger.dump(evaluation.steps)
        if leads:
            self._save_best(model)

    def _save_best(self, model: BaseAlgorithm) -> None:
        # rl-zoo reads the second file for every model, and the final model's statistics replace it.
        save_or_warn(model, self.run.best_model, self.run.best_statistics, self.run.final_statistics)

    @contextlib.contextmanager
    def _saving(self, callbacks: list[BaseCallback]) -> Iterator[None]:
        """Add the callbacks that write the run's files. However the block ends, save the model and say what to do next."""
        args, run, evaluator = self.args, self.run, self.evaluator
        self.log = EvaluationLog(run.evaluations)
        keeper, progress = Keeper(run, self._in_whole_steps(args.save_freq)), Progress(evaluator, send=self.send)
        if args.progress:
            callbacks.append(ProgressBarCallback())
        elif self.send or args.verbose != 0:
            callbacks.insert(0, progress)
        if self.experiment.is_ours and (args.checkpoint_freq or args.checkpoint_minutes):
            callbacks.insert(0, ResumeCallback(run.checkpoints, args.checkpoint_freq, args.checkpoint_minutes or None, keep=2))
        callbacks.append(keeper)
        try:
            with contextlib.closing(keeper), contextlib.closing(progress):
                yield
        except BaseException as error:
            if keeper.n_calls:
                save_or_warn(keeper.model, run.final_model, run.final_statistics)
            if evaluator and isinstance(error, KeyboardInterrupt):
                evaluator.interrupt()
            if evaluator and evaluator.report:
                show(str(evaluator.report))
                with evaluator.best_policy():
                    self._save_best(evaluator.model)
            if run.checkpoints.is_dir():
                show(f"Go on with: sb3-extra train --resume {shlex.quote(str(run.folder))}")
            elif run.final_model.is_file():
                show(f"The model as it stood is {run.final_model}. A new run can start from it with -i.")
            raise
        self._finish(keeper.model)

    def _finish(self, model: BaseAlgorithm) -> None:
        run, report = self.run, self.evaluator.report if self.evaluator else None
        lines = [f"Final model: {run.final_model}"]
        if not self._save_models(model, run):
            spare = Path(tempfile.mkdtemp(prefix="sb3-extra-"))
            where = "so they are in" if self._save_models(model, Run(spare, spare / self.name, {})) else "nor to"
            show(str(report or ""))
            raise OSError(f"The models can't be written to {run.folder}, {where} {spare}.")
        if report is not None:
            lines = [str(report), *lines, f"The kept policy: {run.best_model}"]
            measures = report.behaviour() | ({} if report.baseline is None else {"baseline": report.baseline})
            numbers = {"score": report.score, "measures": measures, "is_over_limit": "over_limit" in report.findings}
            write_or_warn(run.report, json.dumps(numbers).encode())
        packages = ["--gym-packages", *self.args.gym_packages] if self.args.gym_packages else []
        lines.append(f"Watch it with: {shlex.join(['sb3-extra', 'enjoy', str(run.folder), *packages])}")
        write_or_warn(run.summary, "\n".join([*lines, ""]).encode())
        show("\n".join(lines))
        keeps_buffer = self.args.save_replay_buffer and isinstance(model, OffPolicyAlgorithm)
        if not keeps_buffer or write_or_warn(run.folder / "replay_buffer.pkl", model.save_replay_buffer):  # type: ignore[attr-defined]
            # They hold replay buffers, which are large, and which are kept only on request.
            shutil.rmtree(run.checkpoints, ignore_errors=True)

    def _save_models(self, model: BaseAlgorithm, run: Run) -> bool:
        """Whether the kept policy and the final one were both written."""
        with self.evaluator.best_policy() if self.evaluator else contextlib.nullcontext():
            has_best = self.evaluator is None or save_or_warn(model, run.best_model, run.best_statistics)
        return save_or_warn(model, run.final_model, run.final_statistics) and has_best
