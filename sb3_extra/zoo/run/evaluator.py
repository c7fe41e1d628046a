"""Evaluate a run of ``train``, and keep its evaluations and its best model where rl-zoo does."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from sb3_extra.common.evaluation import evaluator
from sb3_extra.common.evaluation.history import Evaluation
from sb3_extra.common.evaluation.playing import Episode
from sb3_extra.common.evaluation.state import Plan
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.runs import Run
from sb3_extra.zoo.run.writing import save_or_warn, write_or_warn


class Evaluator(evaluator.Evaluator):
    def __init__(self, files: Run, experiment: Experiment, interval: int, quiet: bool) -> None:
        plan, deterministic = Plan(interval, experiment.n_eval_episodes), experiment.deterministic_eval
        super().__init__(plan, seed=experiment.eval_seed, deterministic=deterministic, on_evaluation=self._log, quiet=quiet)
        self.files, self.experiment = files, experiment
        self.log: dict[str, list[Any]] = defaultdict(list)

    def _init_callback(self) -> None:
        self.env = self.env or self.experiment.create_envs(self.experiment.n_eval_envs, eval_env=True)

    def _log(self, evaluation: Evaluation, episodes: list[Episode], leads: bool) -> None:
        row: dict[str, Any] = {"timesteps": evaluation.steps, "seconds": evaluation.seconds}
        row |= {"results": [each.score for each in episodes], "ep_lengths": [each.length for each in episodes]}
        for name, value in row.items():
            self.log[name].append(value)
        write_or_warn(self.files.evaluations, partial(np.savez, **self.log))  # type: ignore[arg-type]
        self.logger.dump(evaluation.steps)
        if leads:
            self._save_best()

    def _save_best(self) -> None:
        save_or_warn(self.model, self.files.best_model, self.files.best_statistics, self.files.final_statistics)

    def _on_training_end(self) -> None:
        super()._on_training_end()
        with self.best_policy():
            self._save_best()
