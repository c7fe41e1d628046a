"""Evaluate a run of ``train``, and keep its evaluations and its best model where rl-zoo does."""

import contextlib
import pickle
from collections import defaultdict
from functools import partial
from typing import Any
from zipfile import BadZipFile

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_extra.common.envs.layers import normalizer_statistics
from sb3_extra.common.evaluation.history import Evaluation
from sb3_extra.common.evaluation.playing import reward_threshold
from sb3_extra.common.evaluation.progress import AutoRun, Candidate
from sb3_extra.common.evaluation.snapshots import Snapshot
from sb3_extra.common.evaluation.verdict import summarize
from sb3_extra.common.evaluation.watcher import Watcher
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.runs import Run
from sb3_extra.zoo.run.scoring import Scorer
from sb3_extra.zoo.run.writing import save_or_warn, write_or_warn


class _Gathered(BaseCallback):
    """The part of an ``Evaluator`` that a checkpoint holds."""

    def __init__(self) -> None:
        super().__init__()
        self.run: AutoRun

    def _on_step(self) -> bool:
        return True


class Evaluator(Watcher):
    _keeps_no_progress = True

    def __init__(self, files: Run, experiment: Experiment, interval: int, quiet: bool) -> None:
        super().__init__(None, interval, experiment.n_eval_episodes, None, experiment.eval_seed, self._record, quiet=quiet)
        self.files, self.experiment, self.gathered = files, experiment, _Gathered()
        self.gathered.run = self.run
        #: The arrays of ``evaluations.npz``.
        self.log: dict[str, list[Any]] = defaultdict(list)
        #: The best model that a resumed run finds in its folder. It may be newer than the checkpoint.
        self.found: Candidate | None = None

    def _init_callback(self) -> None:
        if self.play is None:
            self.scorer = Scorer(self.experiment, self.model)
            self.play, self.threshold = self.scorer.play, reward_threshold(self.scorer.env)

    def _on_training_start(self) -> None:
        super()._on_training_start()
        with contextlib.suppress(OSError, EOFError, BadZipFile, ValueError), np.load(self.files.evaluations) as log:
            steps, results = log["timesteps"], log["results"].tolist()
            self.log |= {name: column[steps <= self.model.num_timesteps].tolist() for name, column in log.items()}
            # A checkpoint of the first release doesn't hold the history.
            self.run.history = [summarize(*pair, 0.0) for pair in zip(results, self.log["timesteps"], strict=False)]
            best = type(self.model).load(self.files.best_model, device="cpu")
            saved = self.files.statistics(self.files.best_model)
            statistics = normalizer_statistics(pickle.loads(saved.read_bytes())) if saved.is_file() else {}
            evaluation = summarize(results[steps.tolist().index(best.num_timesteps)], best.num_timesteps, 0.0)
            self.found = Candidate(evaluation, Snapshot(best.num_timesteps, best.policy.state_dict(), statistics))

    def _on_step(self) -> bool:
        self.run = self.gathered.run
        return super()._on_step()

    def _record(self, evaluation: Evaluation, returns: list[float], lengths: list[int], leads: bool) -> None:
        row: dict[str, Any] = {"timesteps": evaluation.steps, "results": returns, "ep_lengths": lengths}
        row["seconds"] = evaluation.seconds
        self.logger.record("eval/mean_ep_length", float(np.mean(lengths)))
        if len(successes := self.scorer.env.successes) >= len(returns):
            row["successes"] = successes[: len(returns)]
            self.logger.record("eval/success_rate", float(np.mean(row["successes"])))
        for name, value in row.items():
            self.log[name].append(value)
        whole = {name: column for name, column in self.log.items() if len(column) == len(self.log["timesteps"])}
        write_or_warn(self.files.evaluations, partial(np.savez, **whole))  # type: ignore[arg-type]
        if self.model.verbose:
            print(f"Eval num_timesteps={evaluation.steps}, episode_reward={evaluation.score:.2f} +/- {np.std(returns):.2f}")
        self.logger.record("time/total_timesteps", evaluation.steps, exclude="tensorboard")
        self.logger.dump(evaluation.steps)
        if leads and (self.found is None or evaluation.score >= self.found.evaluation.score):
            self._save_best()

    def _save_best(self) -> None:
        # rl-zoo reads the second file for every model, and the final model's statistics replace it.
        save_or_warn(self.model, self.files.best_model, self.files.best_statistics, self.files.final_statistics)

    def _on_training_end(self) -> None:
        self.run, found = self.gathered.run, self.found
        if found and all(found.evaluation.score > each.evaluation.score for each in self.run.candidates):
            self.run.candidates.append(found)
        super()._on_training_end()
        with self.best_policy():
            self._save_best()
