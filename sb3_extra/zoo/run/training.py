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
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_zoo3.utils import get_callback_list, get_latest_run_id
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_extra.base.off_policy import ExtraOffPolicyAlgorithm
from sb3_extra.checkpoint import ResumeCallback, resume
from sb3_extra.evaluation.evaluator import Evaluator
from sb3_extra.evaluation.history import Evaluation
from sb3_extra.evaluation.live import show
from sb3_extra.evaluation.playing import Episode
from sb3_extra.evaluation.state import UNLIMITED_STEPS, Plan
from sb3_extra.saving.secrets import redact, without_secrets
from sb3_extra.zoo.config.environments import default_timesteps
from sb3_extra.zoo.config.yaml_io import dump_yaml
from sb3_extra.zoo.run.callbacks import Keeper, Status, StatusReport
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.loading import load_baseline, load_to_train
from sb3_extra.zoo.run.runs import Run, plain_attributes
from sb3_extra.zoo.run.writing import EvaluationLog, save_or_warn, write_or_warn

_EVAL_EPISODES = 5


def flags_of(args: argparse.Namespace) -> dict[str, Any]:
    """The flags alone, without what the command line keeps beside them."""
    return {name: value for name, value in vars(args).items() if name not in ("given", "words", "secrets")}


class Training:
    """
    :param args: The flags of ``train``, with one seed.
    :param report: Is told how the run is doing, a few times a second.
    """

    def __init__(self, args: argparse.Namespace, settings: dict[str, Any], report: StatusReport | None = None) -> None:
        self.args, self.report, self.quiet = args, report, args.verbose == 0 or args.progress
        self.experiment = Experiment(args.algo, args.env, settings, args.seed, args.device, args.vec_env, args.eval_env_kwargs)
        self.name = args.env.replace("/", "-")
        self.evaluator: Evaluator | None = None
        self.run: Run

    def start(self) -> None:
        """Train a new run. One that can't begin leaves no folder."""
        args, experiment = self.args, self.experiment
        with contextlib.closing(experiment):
            board = os.path.join(args.tensorboard_log, self.name) if args.tensorboard_log else None
            options = {"verbose": args.verbose or 0, "tensorboard_log": board}
            if args.trained_agent:
                start = Path(args.trained_agent)
                model = load_to_train(experiment, start, args.allow_pickle, args.truncate_last_trajectory, **options)
            else:
                model = experiment.new_model(**options)
            if args.demos and isinstance(model, ExtraOffPolicyAlgorithm):
                model.add_demonstrations(args.demos, allow_pickle=args.allow_pickle)
            callbacks = self._evaluation()
            self._make_folder()
            steps = UNLIMITED_STEPS if args.minutes else experiment.settings.get("n_timesteps", default_timesteps(model))
            logging = {} if args.log_interval == -1 else {"log_interval": args.log_interval if args.log_interval > 0 else None}
            with self._saving(callbacks):
                experiment.learn(model, steps, callbacks, **logging)

    def resume(self, run: Run) -> None:
        """Go on with a run from its newest checkpoint, adding to its logs."""
        self.run = run
        if run.settings().get("normalize"):  # It may have come with the model of -i.
            self.experiment.settings["normalize"] = self.experiment.settings.get("normalize") or True
        with contextlib.closing(self.experiment), self._saving(callbacks := self._evaluation()):
            if run.best_model.is_file():  # It may be newer than the checkpoint, and only exact resume would find it again.
                with contextlib.suppress(OSError):
                    shutil.copyfile(run.best_model, run.snapshot_files(plain_attributes(run.best_model)["num_timesteps"])[0])
            resume(
                run.checkpoints, self.experiment.training_env(), callbacks, self.args.device, verbose=self.args.verbose or 0
            )

    def _make_folder(self) -> None:
        args, settings = self.args, self.experiment.settings
        parent, suffix = Path(args.log_folder, args.algo), f"_{uuid.uuid4()}" * args.uuid
        for number in itertools.count(get_latest_run_id(str(parent), self.name) + 1):
            with contextlib.suppress(FileExistsError):  # Another run began at the same moment.
                (folder := parent / f"{self.name}_{number}{suffix}").mkdir(parents=True)
                break
        # rl-zoo's `enjoy` takes the flag's `env_kwargs` in place of the config's.
        self.run = Run(folder, folder / self.name, flags_of(args) | {"env_kwargs": settings.get("env_kwargs")})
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
        if args.eval_freq is None or args.eval_freq > 0:
            stops = not args.minutes and "n_timesteps" not in experiment.settings
            plan = Plan(
                interval=args.eval_freq and self._in_whole_steps(args.eval_freq),
                episodes=args.eval_episodes or (None if stops else _EVAL_EPISODES),
                stops=stops,
                minutes=args.minutes,
                info_keywords=tuple(args.info_keywords),
            )
            self.evaluator = Evaluator(
                plan,
                # Several share the cost of `predict`, as they do in training.
                experiment.evaluation_env(args.n_eval_envs or min(experiment.n_envs, plan.episodes or 1)),
                deterministic=experiment.deterministic,
                baseline=load_baseline(args.baseline, args.allow_pickle),
                on_evaluation=self._record,
                quiet=self.quiet,
            )
            callbacks.append(self.evaluator)
        return callbacks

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
        keeper, status = Keeper(run, self._in_whole_steps(args.save_freq)), Status(evaluator, self.report)
        if self.experiment.is_ours and (args.checkpoint_freq or args.checkpoint_minutes):
            callbacks.insert(0, ResumeCallback(run.checkpoints, args.checkpoint_freq, args.checkpoint_minutes or None, keep=2))
        callbacks += [keeper, *[ProgressBarCallback()] * args.progress]
        callbacks += [status] * bool(self.report or not (evaluator or self.quiet))
        try:
            yield
        except BaseException as error:
            status.close()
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
        finally:
            keeper.close()
            if evaluator:
                evaluator.close()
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
