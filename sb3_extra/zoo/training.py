"""One training run in rl-zoo's folder layout, with evaluation, the best model and checkpoints."""

import contextlib
import itertools
import shutil
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER
from rl_zoo3.utils import get_latest_run_id
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, ProgressBarCallback

from sb3_extra.common.checks import check_choice
from sb3_extra.zoo.experiment import Experiment
from sb3_extra.zoo.runs import BEST_STATISTICS
from sb3_extra.zoo.scoring import uses_masks
from sb3_extra.zoo.storage import open_storage
from sb3_extra.zoo.yaml_io import parse_yaml

_EVALUATIONS_PER_RUN, _LONGEST_EVAL_FREQ = 20, 25_000


class _Evaluator(MaskableEvalCallback):
    """Passes masks to a model that takes them."""

    def _init_callback(self) -> None:
        self.use_masking = uses_masks(self.model, self.eval_env)
        super()._init_callback()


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
    """With ``eval_freq=None``, it evaluates 20 times, or every 25,000 steps if that is more often."""

    def start(self) -> BaseAlgorithm:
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
            )
            self.callbacks.append(evaluator)

    def train(self, model: BaseAlgorithm) -> None:
        """Train and save. Ctrl-C saves the model as it stands, too."""
        assert model.env is not None
        try:
            self.learn(model)
        except KeyboardInterrupt:
            self.save_trained_model(model)
            raise
        else:
            self.save_trained_model(model)
        finally:
            with contextlib.suppress(EOFError, OSError):
                model.env.close()


def trial_settings(algo: str, storage: str, study_name: str | None, number: int | None) -> dict[str, Any]:
    """The settings of a trial of ``tune`` or of rl-zoo's own search. By default, of the one that scored best."""
    if "://" not in storage and not Path(storage).is_file():
        raise ValueError(f"There is no study file {storage}.")
    with open_storage(storage) as opened:
        names = optuna.get_all_study_names(opened)
        name = study_name or next(iter(names), "")
        check_choice("--study-name", name, names)
        study = optuna.load_study(study_name=name, storage=opened)
        trials = study.get_trials(states=[TrialState.COMPLETE] if number is None else None)
        if not trials or (number is not None and not 0 <= number < len(trials)):
            raise ValueError(f"The study {name!r} has {len(trials)} trials to choose from, numbered from 0.")
        trial = study.best_trial if number is None else trials[number]
    if "config" in trial.user_attrs:
        return parse_yaml(trial.user_attrs["config"], f"Trial {trial.number}")
    return HYPERPARAMS_CONVERTER[algo](trial.params)
