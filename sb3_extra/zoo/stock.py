"""Run our algorithms in a stock rl_zoo3 script."""

from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS

from sb3_extra.common.settings import copy_nested
from sb3_extra.envs.atari import is_atari
from sb3_extra.envs.ids import find_spec
from sb3_extra.registry import ALGORITHMS
from sb3_extra.saving.secrets import without_secrets
from sb3_extra.zoo.config.configs import ATARI_WRAPPERS, is_ram, load_settings, zoo_config
from sb3_extra.zoo.config.environments import default_timesteps
from sb3_extra.zoo.config.settings import without_unset
from sb3_extra.zoo.registry import add_algorithms
from sb3_extra.zoo.tuning.spaces import convert_for_zoo, sample_for_zoo

_stock_read_hyperparameters = ExperimentManager.read_hyperparameters


def register() -> None:
    """Add our algorithms, with their configs and search spaces, and MinAtar's games to rl_zoo3.

    Call it before rl-zoo parses its arguments. rl-zoo's own algorithms run as they did.
    """
    add_algorithms()
    find_spec("MinAtar/Breakout-v1")
    for name in ALGORITHMS:
        HYPERPARAMS_SAMPLER[name], HYPERPARAMS_CONVERTER[name] = partial(sample_for_zoo, name), partial(convert_for_zoo, name)
    # rl-zoo has no table of config files to add to.
    ExperimentManager.read_hyperparameters = _read_hyperparameters  # type: ignore[method-assign]


def _read_hyperparameters(self: ExperimentManager) -> tuple[dict[str, Any], dict[str, Any]]:
    if self.algo not in ALGORITHMS:
        return _stock_read_hyperparameters(self)
    overrides = {}
    if self.storage and self.study_name and self.trial_id is not None:
        overrides = self.load_trial(self.storage, self.study_name, self.trial_id)
    overrides |= self.custom_hyperparams or {}
    if self.env_kwargs:
        overrides["env_kwargs"] = self.env_kwargs
    conf_file = None if Path(self.config) == zoo_config(self.algo) else self.config
    env_id = self.env_name.gym_id
    settings, origin = load_settings(self.algo, env_id, conf_file, overrides)
    if is_atari(env_id) and not settings.keys() & ATARI_WRAPPERS.keys() and not is_ram(env_id, settings):
        # rl-zoo makes the games itself, so the algorithm can't preprocess them.
        settings, origin = load_settings(self.algo, env_id, conf_file, {"policy": "CnnPolicy"} | ATARI_WRAPPERS | overrides)
    settings = {"policy": "MlpPolicy", "n_timesteps": default_timesteps(ALGOS[self.algo]), **without_unset(settings)}
    self.eval_env_kwargs = self.eval_env_kwargs or settings.get("env_kwargs") or {}
    print(f"Settings from {origin}: {without_secrets(settings)}")
    return copy_nested(settings), OrderedDict(sorted(settings.items()))
