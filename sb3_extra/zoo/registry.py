"""Make our algorithms known to rl_zoo3."""

from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS

import sb3_extra
from sb3_extra.common.base.algorithm import copy_settings
from sb3_extra.common.checks import nearest
from sb3_extra.registry import ALGORITHMS
from sb3_extra.zoo.config.configs import load_settings, zoo_config
from sb3_extra.zoo.config.environments import register_minatar
from sb3_extra.zoo.config.settings import without_unset
from sb3_extra.zoo.tuning.spaces import convert_for_zoo, sample_for_zoo

_stock_read_hyperparameters = ExperimentManager.read_hyperparameters


def register() -> None:
    """Add our algorithms, with their configs and search spaces, and MinAtar's games to rl_zoo3.

    Call it before rl-zoo parses its arguments. rl-zoo's own algorithms run as they did.
    """
    add_algorithms()
    register_minatar()
    # rl-zoo has no table of config files to add to.
    ExperimentManager.read_hyperparameters = _read_hyperparameters  # type: ignore[method-assign]


def add_algorithms() -> None:
    for name, entry in ALGORITHMS.items():
        ALGOS[name] = getattr(sb3_extra, entry.class_name)
        HYPERPARAMS_SAMPLER[name] = partial(sample_for_zoo, name)
        HYPERPARAMS_CONVERTER[name] = partial(convert_for_zoo, name)


def find_algorithm(algo: str | type) -> str:
    """rl-zoo's name for a class, or for a name in any letter case."""
    add_algorithms()
    if not isinstance(algo, str):
        for name, cls in ALGOS.items():
            if cls is algo:
                return name
        raise ValueError(f"rl-zoo doesn't know {algo!r}. Add it first: rl_zoo3.ALGOS['my_name'] = MyAlgorithm.")
    spellings = {name.lower().replace("_", ""): name for name in ALGOS}
    if (found := spellings.get(algo.lower().replace("_", "").replace("-", ""))) is None:
        raise ValueError(f"There is no algorithm {algo!r}.{nearest(algo, ALGOS)} The choices are {', '.join(sorted(ALGOS))}.")
    return found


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
    settings, origin = load_settings(self.algo, self.env_name.gym_id, conf_file, overrides)
    settings = without_unset(settings)
    settings.setdefault("policy", "MlpPolicy")
    self.eval_env_kwargs = self.eval_env_kwargs or settings.get("env_kwargs") or {}
    print(f"Settings from {origin}: {settings}")
    return copy_settings(settings), OrderedDict(sorted(settings.items()))
